#!/usr/bin/env python3
"""Times `quantctl quantize` with its default flags, beside a bitsandbytes script, in one run.

The model has Llama-8B's layers in bf16, and goes from a file system in memory to the same.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import bitsandbytes.functional as bnb
import torch
from safetensors.torch import load_file, save_file
from serving import serving

SHAPES = {
    "self_attn.q_proj": (4096, 4096),
    "self_attn.k_proj": (1024, 4096),
    "self_attn.v_proj": (1024, 4096),
    "self_attn.o_proj": (4096, 4096),
    "mlp.gate_proj": (14336, 4096),
    "mlp.up_proj": (14336, 4096),
    "mlp.down_proj": (4096, 14336),
}
WEIGHTS = "model.safetensors"


def write_model(folder: Path, layers: int) -> None:
    folder.mkdir()
    tensors = {
        f"model.layers.{i}.{name}.weight": (torch.randn(shape, device="cuda") / 50).bfloat16().cpu()
        for i in range(layers)
        for name, shape in SHAPES.items()
    }
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "dtype": "bfloat16"}))


def script(model: Path, out: Path) -> None:
    """It runs in this process, so it does not pay for starting Python, PyTorch or CUDA."""
    tensors: dict[str, torch.Tensor] = {}
    for name, weight in load_file(model / WEIGHTS).items():
        codes, state = bnb.quantize_4bit(weight.cuda(), quant_type="nf4")
        tensors |= {name: codes.cpu(), f"{name}.absmax": state.absmax.cpu()}
    out.mkdir()
    save_file(tensors, out / WEIGHTS)


def quantctl(programs: Path, address: str, model: Path, out: Path) -> None:
    command = [
        programs / "quantctl",
        "--server",
        address,
        "quantize",
        model,
        out,
        "--scheme",
        "nf4",
    ]
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)


def same_bytes(ours: Path, theirs: Path) -> bool:
    tensors = {
        key: x for shard in ours.glob("*.safetensors") for key, x in load_file(shard).items()
    }
    return all(torch.equal(tensors[key], x) for key, x in load_file(theirs / WEIGHTS).items())


def measure(
    ways: dict[str, Callable[[Path], None]], root: Path, repeats: int
) -> dict[str, list[float]]:
    """The ways take turns, after a round that is not timed."""
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(repeats + 1):
        for name, way in ways.items():
            shutil.rmtree(root / name, ignore_errors=True)
            start = time.perf_counter()
            way(root / name)
            seconds[name].append(round(time.perf_counter() - start, 3))
    return {name: spans[1:] for name, spans in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="the programs' folder")
    parser.add_argument("--folder", default="/dev/shm", help="with room for twice the model")
    parser.add_argument("--layers", type=int, default=12, help="436 MB each")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", type=Path, help="write the results here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        root = Path(name)
        write_model(model := root / "model", arguments.layers)
        flags = ["--backend=cuda", "--listen=127.0.0.1:0", "--metrics_listen="]
        flags += [f"--unix_socket={root}/socket", "--shared_memory_mib=1024"]
        with serving([str(arguments.bin / "quantd"), *flags], r"listening on [\d.]+:(\d+)") as tcp:
            ways: dict[str, Callable[[Path], None]] = {
                "bitsandbytes": partial(script, model),
                "tcp": partial(quantctl, arguments.bin, tcp, model),
                "local": partial(quantctl, arguments.bin, f"unix:{root}/socket", model),
            }
            seconds = measure(ways, root, arguments.repeats)
        if not all(same_bytes(root / way, root / "bitsandbytes") for way in ("tcp", "local")):
            raise SystemExit("quantctl's codes or scales are not those of bitsandbytes")
        size = (model / WEIGHTS).stat().st_size
    medians = {name: statistics.median(spans) for name, spans in seconds.items()}
    for name, median in medians.items():
        print(f"{name:12} {median:.2f} s  {medians['bitsandbytes'] / median:.2f}x  {seconds[name]}")
    if arguments.json:
        results = {"gpu": torch.cuda.get_device_name(), "bytes": size, "seconds": seconds}
        arguments.json.write_text(json.dumps({"convert": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
