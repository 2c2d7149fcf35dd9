#!/usr/bin/env python3
"""Checks and times the kernels that the server dispatches, beside their peers, in one run."""

import argparse
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import block_suite
import cliff_suite
import codec_suite
import cpu_suite
import expert_suite
import fp8_suite
import matmul_suite
import rival_suite
import sweep_suite
import torch
from timing import Record, copy_bandwidth

Suites = dict[str, Callable[[], Iterator[Record]]]

# The name of a group stands for all its suites.
GROUPS: dict[str, Suites] = {
    "codecs": {"codecs": lambda: codec_suite.run(check=True)},
    "blocks": {"block_codecs": codec_suite.short_blocks, "searches": block_suite.searches},
    "matmuls": {
        "four_bit": rival_suite.four_bit,
        "cliffs": cliff_suite.steps,
        "random": cliff_suite.at_random,
        "fp8_w8a8": fp8_suite.w8a8,
        "fp8_w4a8": fp8_suite.w4a8,
        "experts": expert_suite.run,
        "nf4": matmul_suite.nf4,
        "other_formats": matmul_suite.other_formats,
        "w8a8": matmul_suite.w8a8,
        "prepack": matmul_suite.prepack,
        "ggml_matmuls": block_suite.ggml_matmuls,
        "fp4_matmuls": rival_suite.fp4_matmuls,
    },
}
SUITES = {name: suite for group in GROUPS.values() for name, suite in group.items()}
SUITES |= {"sweep": sweep_suite.run, "cpu": cpu_suite.run}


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
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; or {', '.join(GROUPS)}")
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--seed", type=int, default=0, help="of the data, and of the random cells")
    arguments = parser.parse_args()
    names = [name for one in arguments.suites or GROUPS for name in GROUPS.get(one, [one])]
    if unknown := set(names) - set(SUITES):
        parser.error(f"unknown suites: {', '.join(unknown)}")

    torch.manual_seed(arguments.seed)
    results: Record = {"torch": torch.__version__}
    if names == ["cpu"]:
        results |= {"processor": _cpu_name(), "cores": len(os.sched_getaffinity(0))}
    elif torch.cuda.is_available():
        results |= {"gpu": torch.cuda.get_device_name(), "copy_gbps": copy_bandwidth()}
    else:
        parser.error("PyTorch sees no GPU; only the suite 'cpu' can run")
    print(_brief(results), flush=True)
    for name in names:
        records = results[name] = list[Record]()
        for record in SUITES[name]():
            print(name, _brief(record), flush=True)
            records.append(record)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
