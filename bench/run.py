#!/usr/bin/env python3
"""Checks and times the kernels that the server dispatches, beside their peers, in one run."""

import argparse
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import block_suite
import codec_suite
import cpu_suite
import matmul_suite
import rival_suite
import torch
from timing import Record, copy_bandwidth

GPU_SUITES: dict[str, Callable[[], Iterator[Record]]] = {
    "codecs": lambda: codec_suite.run(check=True),
    "four_bit": matmul_suite.four_bit,
    "other_formats": matmul_suite.other_formats,
    "w8a8": matmul_suite.w8a8,
    "cliffs": matmul_suite.cliffs,
    "portable": matmul_suite.portable,
    "prepack": matmul_suite.prepack,
}
# Together they are the suite "blocks".
BLOCK_SUITES: dict[str, Callable[[], Iterator[Record]]] = {
    "block_codecs": codec_suite.short_blocks,
    "searches": block_suite.searches,
    "ggml_matmuls": block_suite.ggml_matmuls,
    "fp4_matmuls": rival_suite.fp4_matmuls,
}
SUITES = GPU_SUITES | BLOCK_SUITES | {"sweep": matmul_suite.sweep, "cpu": cpu_suite.run}


def _brief(record: Record) -> str:
    return " ".join(
        f"{key}={value:.1f}" if isinstance(value, float) else f"{key}={value}"
        for key, value in record.items()
    )


def _cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.split(": ")[1] for line in lines if line.startswith("model name")), "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; or blocks")
    parser.add_argument("--json", type=Path, help="write the results here")
    arguments = parser.parse_args()
    if arguments.suites == ["blocks"]:
        arguments.suites = list(BLOCK_SUITES)
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suites: {', '.join(unknown)}")

    torch.manual_seed(0)
    results: Record = {"torch": torch.__version__}
    if arguments.suites == ["cpu"]:
        results |= {"processor": _cpu_name(), "cores": len(os.sched_getaffinity(0))}
    elif torch.cuda.is_available():
        results |= {"gpu": torch.cuda.get_device_name(), "copy_gbps": copy_bandwidth()}
    else:
        parser.error("PyTorch sees no GPU; only the suite 'cpu' can run")
    print(_brief(results), flush=True)
    for name in arguments.suites or GPU_SUITES:
        records = results[name] = list[Record]()
        for record in SUITES[name]():
            print(name, _brief(record), flush=True)
            records.append(record)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
