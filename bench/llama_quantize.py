#!/usr/bin/env python3
"""Times `quantctl quantize` over TCP beside llama-quantize, and checks that their files are equal.

The model has blocks of Llama-8B's shapes in f16, and goes from a file system in memory to the same.
"""

import argparse
import filecmp
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from serving import serving

SHAPES = {
    **dict.fromkeys(["attn_q", "attn_output"], (4096, 4096)),
    **dict.fromkeys(["attn_k", "attn_v"], (1024, 4096)),
    **dict.fromkeys(["ffn_gate", "ffn_up"], (14336, 4096)),
    "ffn_down": (4096, 14336),
}
# With whether each takes importance.
RUNS = [
    *(("Q4_K_M", False), ("Q4_K_M", True), ("Q2_K", True), ("Q6_K", False)),
    *(("IQ4_XS", True), ("Q4_0", False), ("Q8_0", False)),
]


def _write(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_inputs(folder: Path, blocks: int) -> None:
    model = gguf.GGUFWriter(folder / "f16.gguf", "llama")
    model.add_block_count(blocks)
    model.add_context_length(8192)
    model.add_embedding_length(4096)
    model.add_head_count(32)
    model.add_head_count_kv(8)
    model.add_layer_norm_rms_eps(1e-5)
    imatrix = gguf.GGUFWriter(folder / "imatrix.gguf", "")
    imatrix.add_array("imatrix.datasets", ["none"])
    imatrix.add_uint32("imatrix.chunk_count", 1)
    imatrix.add_uint32("imatrix.chunk_size", 512)
    rng = np.random.default_rng(0)
    for block in range(blocks):
        for kind, shape in SHAPES.items():
            name = f"blk.{block}.{kind}.weight"
            model.add_tensor(name, (rng.standard_normal(shape, np.float32) / 50).astype(np.float16))
            imatrix.add_tensor(f"{name}.in_sum2", rng.lognormal(size=shape[1]).astype(np.float32))
            imatrix.add_tensor(f"{name}.counts", np.ones(1, np.float32))
    _write(model)
    _write(imatrix)


def seconds(*command: object) -> float:
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return time.perf_counter() - start


def measure(
    arguments: argparse.Namespace, address: str, folder: Path, mix: str, weighted: bool
) -> dict[str, Any]:
    source, ours, theirs = (folder / f"{name}.gguf" for name in ("f16", "ours", "theirs"))
    flags = ["--imatrix", folder / "imatrix.gguf"] if weighted else []
    quantctl = [arguments.programs / "quantctl", "--server", address, "quantize", source, ours]
    cores = len(os.sched_getaffinity(0))
    times = [
        (
            seconds(*quantctl, "--scheme", mix, *flags),
            seconds(arguments.peer, *flags, source, theirs, mix, cores),
        )
        for _ in range(arguments.repeat)
    ]
    if not filecmp.cmp(ours, theirs, shallow=False):
        raise SystemExit(f"the files of {mix} differ")
    own, peer = map(statistics.median, zip(*times, strict=True))
    return {"mix": mix, "imatrix": weighted, "quantctl_s": own, "llama_quantize_s": peer}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, default="build/bin")
    parser.add_argument("--peer", default="build/tools/llama/bin/llama-quantize")
    parser.add_argument("--backend", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--mix", action="append", help="only these")
    parser.add_argument("--blocks", type=int, default=1)
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--json", type=Path, help="write the results here")
    arguments = parser.parse_args()
    server = [
        str(arguments.programs / "quantd"),
        f"--backend={arguments.backend}",
        "--listen=127.0.0.1:0",
        "--metrics_listen=127.0.0.1:0",
    ]
    records = []
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
        serving(server, r"listening on 127.0.0.1:(\d+)") as address,
    ):
        write_inputs(Path(folder), arguments.blocks)
        for mix, weighted in RUNS:
            if arguments.mix and mix not in arguments.mix:
                continue
            records.append(measure(arguments, address, Path(folder), mix, weighted))
            print(records[-1], flush=True)
    if arguments.json:
        name = "llama_quantize" if arguments.backend == "cpu" else "llama_quantize_gpu"
        arguments.json.write_text(json.dumps({name: records}, indent=1) + "\n")


if __name__ == "__main__":
    main()
