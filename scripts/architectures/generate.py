"""Writes the converter's table of model types, from the loaders of requirements-interop.txt.

docs/development.md says how to run it, and the table's reader says what its fields mean.
"""

import argparse
import contextlib
import importlib.metadata
import json
import logging
import multiprocessing
import warnings
from pathlib import Path
from typing import Any

import from_mlx
import from_transformers
import from_vllm
import tiny
import torch
import transformers

TABLE = Path(__file__).parents[2] / "client/convert/architectures/types.json"

Described = tuple[str, from_transformers.Facts, dict[str, Any]]


def quiet() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    logging.disable()
    torch.set_num_threads(1)


def write_table(table: dict[str, Any]) -> None:
    TABLE.write_text(json.dumps(table, indent=0, sort_keys=True) + "\n")


def _text(key: str, tensor: from_transformers.Tensor) -> str:
    renamed = tensor.module != key.rpartition(".")[0] and tensor.role not in ("other", "embedding")
    return " ".join([tensor.role, *sorted(tensor.flags), *[f"as={tensor.module}"] * renamed])


def describe(model_type: str) -> Described | None:
    quiet()
    small = None
    with contextlib.suppress(ValueError):
        small = tiny.build(model_type)
    if (facts := from_transformers.facts_of(model_type, small)) is None:
        return None
    entry = {
        "prefix": facts.prefix,
        "init_reads_weights": facts.init_reads_weights,
        "must_cut": facts.must_cut,
        "cuts": facts.cuts,
        "tensors": {key: _text(key, tensor) for key, tensor in facts.tensors.items()},
        "mlx": from_mlx.facts_of(model_type, facts, small),
    }
    return model_type, facts, {key: value for key, value in entry.items() if value}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm_wheel", type=Path)
    parser.add_argument("types", nargs="*", help="to renew; by default all")
    arguments = parser.parse_args()
    wheel = from_vllm.Wheel(arguments.vllm_wheel)
    types = json.loads(TABLE.read_text())["types"] if arguments.types else {}
    with multiprocessing.get_context("spawn").Pool(maxtasksperchild=60) as pool:
        for found in pool.imap_unordered(describe, arguments.types or tiny.model_types()):
            if found is not None:
                model_type, facts, types[found[0]] = found
                if (vllm := wheel.facts_of(model_type, facts)) is not None:
                    types[model_type]["vllm"] = vllm
                print(model_type, flush=True)
    loaders = {name: importlib.metadata.version(name) for name in ("transformers", "mlx-lm")}
    loaders["vllm"] = arguments.vllm_wheel.name.split("-")[1]
    write_table({"loaders": loaders, "types": types})


if __name__ == "__main__":
    main()
