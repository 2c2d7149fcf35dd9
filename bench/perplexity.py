#!/usr/bin/env python3
"""Measures a model's size and perplexity in each scheme, through a running server."""

import argparse
import json
import math
import subprocess
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

SCHEMES = (
    "int8",
    "fp8:scale=channel",
    "affine:bits=8,group=64",
    "affine:bits=6,group=64",
    "affine:bits=4,group=32",
    "affine:bits=4,group=64",
    "nf4",
    "nf4:nested=true",
    "fp4",
    "int4:group=64,symmetric=false",
    "int4:group=64",
    "affine:bits=3,group=64",
)
WINDOW, WINDOWS = 1024, 4


def _perplexity(folder: Path, tokens: torch.Tensor) -> float:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        losses = [float(model(row[None], labels=row[None]).loss) for row in tokens]
    return math.exp(sum(losses) / len(losses))


def _mebibytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors")) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a model's directory")
    parser.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/GPL-3"))
    parser.add_argument("--server", default="127.0.0.1:50051")
    parser.add_argument("--json", type=Path, help="write the results here")
    arguments = parser.parse_args()
    quantctl = [str(Path(__file__).parents[1] / "build/bin/quantctl"), "--server", arguments.server]

    text = " ".join(arguments.text.read_text().split())
    ids = AutoTokenizer.from_pretrained(arguments.model)(text).input_ids
    if len(ids) < WINDOW * WINDOWS:
        parser.error(f"the text has {len(ids)} tokens, and {WINDOW * WINDOWS} are needed")
    tokens = torch.tensor(ids[: WINDOW * WINDOWS]).view(WINDOWS, WINDOW)
    records = []
    for scheme in ("none", *SCHEMES):
        with tempfile.TemporaryDirectory() as scratch:
            small = plain = arguments.model
            if scheme != "none":
                small, plain = Path(scratch, "small"), Path(scratch, "plain")
                options = ["--scheme", scheme, "--skip-error"]
                subprocess.check_output([*quantctl, "quantize", arguments.model, small, *options])
                subprocess.check_output([*quantctl, "dequantize", small, plain])
            record = {
                "scheme": scheme,
                "mib": _mebibytes(small),
                "perplexity": _perplexity(plain, tokens),
            }
        print(record, flush=True)
        records.append(record)
    if arguments.json:
        arguments.json.write_text(json.dumps({"perplexity": records}, indent=1) + "\n")


if __name__ == "__main__":
    main()
