"""From the arguments to the report."""

import argparse
import collections
import hashlib
import json
import math
import sys
import time
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers

from quantd import Client
from quantd._calibrate import options, text
from quantd._calibrate.blocks import Quality, Walk
from quantd._calibrate.folder import Folder
from quantd._calibrate.matrices import Plan
from quantd._calibrate.solver import Solver

# Raise it with any change to the folder's files, or to what is computed from them.
_VERSION = 2
# In nats. Above it, `verify` takes a model for broken.
_POOR_KL = 1


def _directory(name: str) -> Path:
    if Path(name).exists():
        if not (Path(name) / "config.json").is_file():
            raise ValueError(f"{name!r} is not a model's directory: it has no config.json")
        return Path(name)
    wanted = ["*.jinja", "*.json", "*.model", "*.safetensors", "*.txt"]
    try:
        return Path(
            huggingface_hub.snapshot_download(name, allow_patterns=wanted, ignore_patterns="*/*")
        )
    except (ValueError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"{name!r} is no directory, nor a model on the hub: {reason}") from None


def _samples(directory: Path, arguments: argparse.Namespace) -> text.Samples:
    config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
    if hasattr(config, "quantization_config") or hasattr(config, "quantization"):
        raise ValueError(f"{directory} is quantized already; calibrate its original")
    if not any(directory.glob("tokenizer*")) and not any(directory.glob("vocab*")):
        raise ValueError(f"{directory} has no tokenizer")
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    most = getattr(config.get_text_config(), "max_position_embeddings", None) or arguments.length
    return text.read(arguments.text, tokenizer, arguments.samples, min(arguments.length, most))


def _head_size(directory: Path) -> int | None:
    whole = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
    config = whole.get_text_config()
    heads = getattr(config, "num_attention_heads", None)
    return getattr(config, "head_dim", None) or (config.hidden_size // heads if heads else None)


def _load(directory: Path, plan: Plan) -> Any:
    """In the planned weights' type, whatever the config says, so that their values are those."""
    if not plan.tensors:
        raise ValueError("the scheme quantizes no tensor")
    dtype = collections.Counter(tensor["dtype"] for tensor in plan.tensors).most_common(1)[0][0]
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        directory,
        dtype=getattr(torch, dtype),
        experts_implementation="eager",
        output_loading_info=True,
        trust_remote_code=False,
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{directory} is no whole language model: it lacks {missing[0]!r}")
    return model.eval()


def _device(name: str) -> torch.device:
    try:
        return torch.empty(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"--device {name!r} cannot be used: {error}") from None


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _calibrate(walk: Walk, samples: text.Samples) -> Quality:
    start, count = time.monotonic(), len(walk.blocks)
    tokens = sum(map(len, samples.calibration))
    _say(f"Calibrating {count} blocks on {tokens} tokens, in {len(samples.calibration)} samples.")

    def report(number: int, what: str) -> None:
        _say(f"Block {number + 1} of {count}: {what}; {time.monotonic() - start:.0f} s so far")

    quality = walk.run(report)
    if not math.isfinite(quality.kl_divergence):
        raise ValueError("the model's outputs are not finite, so nothing was written")
    return quality


def _check_server(client: Client, address: str) -> None:
    if "gptq" not in client.info().methods:
        raise ValueError(
            f"the server {address} lacks the method gptq: it is too old, or has GPUs and no cuBLAS"
        )


def run(arguments: argparse.Namespace) -> None:
    transformers.logging.disable_progress_bar()
    device = _device(arguments.device)
    with options.connect(arguments) as client:
        _check_server(client, arguments.server)
        directory = _directory(arguments.model)
        samples = _samples(directory, arguments)
        flags = options.recipe_flags(arguments)
        digest = hashlib.sha256(json.dumps(samples.calibration).encode()).hexdigest()
        recipe = json.dumps({"version": _VERSION, "flags": flags, "tokens": digest})
        flags += options.other_flags(arguments)
        source = arguments.like or directory
        with Folder(source, arguments.out, arguments.quantctl, flags, recipe) as folder:
            planned = folder.plan()
            if planned["finished"]:
                print(f"{arguments.out} is this calibration already.")
                return
            plan = Plan(planned["tensors"], _head_size(directory) if arguments.like else None)
            solver = Solver(client, arguments.signed_scales, plan.repeated)
            quality = _calibrate(
                Walk(_load(directory, plan), plan, solver, folder, samples, device), samples
            )
            if not solver.done:
                raise ValueError(
                    "the model's blocks have none of the tensors that would be quantized"
                    + (f"; is {source} made from this model?" if arguments.like else "")
                )
            folder.write_output()
    for warning in solver.warnings():
        print(f"Warning: {warning}.")
    if others := plan.without(solver.done):
        print(
            f"Warning: {len(others)} tensors, such as {others[0]!r}, were not found in the model's"
            " blocks. They were only searched, and the figures below leave that out."
        )
    if quality.kl_divergence > _POOR_KL:
        print("Warning: the result is far from the original. Use more bits, or smaller groups.")
    print(
        f"On {quality.tokens} held-out tokens, the perplexity is {quality.perplexity:.4g}"
        f" (originally {quality.original_perplexity:.4g}),"
        f" and the KL divergence is {quality.kl_divergence:.4g} nats."
    )
