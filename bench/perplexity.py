#!/usr/bin/env python3
"""Measures a model's size and perplexity in each scheme, through a running server."""

import argparse
import json
import math
import re
import subprocess
import sys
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
CALIBRATED = ("affine:bits=4,group=64", "int4:group=64,symmetric=false", "int4:group=64")
WINDOW, WINDOWS, SAMPLES = 1024, 4, 16
EVALUATION = ("GPL-3",)
CALIBRATION = ("Apache-2.0", "MPL-2.0", "GFDL-1.3", "Artistic", "CC0-1.0", "MPL-1.1")
QUANTCTL = str(Path(__file__).parents[1] / "build/bin/quantctl")


def licences(names: tuple[str, ...]) -> str:
    """Debian's copies, with their white space collapsed."""
    texts = (Path("/usr/share/common-licenses", name).read_text() for name in names)
    return " ".join(word for text in texts for word in text.split())


def _perplexity(folder: Path, tokens: torch.Tensor) -> float:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        losses = [float(model(row[None], labels=row[None]).loss) for row in tokens]
    return math.exp(sum(losses) / len(losses))


def _mebibytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors")) / 2**20


def _convert(
    model: Path, out: Path, scheme: str, method: str, arguments: argparse.Namespace
) -> None:
    options = [str(model), str(out), f"--scheme={scheme}", f"--server={arguments.server}"]
    if method == "nearest":
        subprocess.check_output([arguments.quantctl, "quantize", *options, "--skip-error"])
        return
    (text := out.with_suffix(".txt")).write_text(licences(CALIBRATION))
    options += [f"--text={text}", f"--samples={SAMPLES}", f"--length={WINDOW}"]
    options.append(f"--quantctl={arguments.quantctl}")
    subprocess.check_output([sys.executable, "-m", "quantd", "calibrate", *options])


def _measure(
    scheme: str, method: str, tokens: torch.Tensor, arguments: argparse.Namespace
) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as scratch:
        small = plain = arguments.model
        if scheme != "none":
            small, plain = Path(scratch, "small"), Path(scratch, "plain")
            _convert(arguments.model, small, scheme, method, arguments)
            restore = ["dequantize", str(small), str(plain), f"--server={arguments.server}"]
            subprocess.check_output([arguments.quantctl, *restore])
        mib, perplexity = _mebibytes(small), _perplexity(plain, tokens)
    return {"scheme": scheme, "method": method, "mib": mib, "perplexity": perplexity}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a model's directory")
    parser.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/GPL-3"))
    parser.add_argument("--server", default="127.0.0.1:50051")
    parser.add_argument("--quantctl", default=QUANTCTL)
    parser.add_argument("--only", default="", help="a pattern for 'SCHEME METHOD'")
    parser.add_argument("--json", type=Path, help="renew the results here")
    arguments = parser.parse_args()

    text = " ".join(arguments.text.read_text().split())
    ids = AutoTokenizer.from_pretrained(arguments.model)(text).input_ids
    if len(ids) < WINDOW * WINDOWS:
        parser.error(f"the text has {len(ids)} tokens, and {WINDOW * WINDOWS} are needed")
    tokens = torch.tensor(ids[: WINDOW * WINDOWS]).view(WINDOWS, WINDOW)
    records = {}
    if arguments.json and arguments.json.exists():
        earlier = json.loads(arguments.json.read_text())["perplexity"]
        records = {(one["scheme"], one["method"]): one for one in earlier}
    rows = [(one, "nearest") for one in ("none", *SCHEMES)] + [(one, "gptq") for one in CALIBRATED]
    for row in rows:
        if re.search(arguments.only, " ".join(row)):
            records[row] = _measure(*row, tokens, arguments)
            print(records[row], flush=True)
            if arguments.json:
                results = {"perplexity": list(records.values())}
                arguments.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
