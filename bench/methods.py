#!/usr/bin/env python3
"""Measures each method's error on real layers, and its speed, through a running server."""

import argparse
import json
import math
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from perplexity import CALIBRATION, EVALUATION, licences
from transformers import AutoModel, AutoTokenizer

import quantd

# Each model's layers, of which the first rows are taken.
MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": [
        *("layers.1.self_attn.q_proj", "layers.3.mlp.gate_proj", "layers.5.mlp.down_proj"),
        *("layers.24.mlp.down_proj", "layers.26.self_attn.o_proj", "layers.27.mlp.up_proj"),
    ],
    "openai-community/gpt2": [
        *("h.0.attn.c_attn", "h.2.mlp.c_proj", "h.4.attn.c_proj"),
        *("h.7.mlp.c_fc", "h.9.attn.c_attn", "h.11.mlp.c_proj"),
    ],
}
WINDOW, WINDOWS, ROWS, FEW = 512, 32, 128, 256
# With whether scales may be negative.
SCHEMES = [
    ("int4:group=64", True),
    ("int4:group=64", False),
    ("int4:group=64,symmetric=false", True),
    ("affine:bits=4,group=64", True),
    ("affine:bits=3,group=64", True),
    ("nf4", True),
    ("fp8:scale=channel", True),
    *((one, True) for one in ("nvfp4", "mxfp4", "q2_k", "q4_k", "iq4_xs")),
]
# They get the columns that fill blocks of 256. ggml's own rule for them takes importance.
GGML = ("q2_k", "q4_k", "iq4_xs")
# Weights, the inputs that calibrate, and unseen ones.
Layer = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def _layers(name: str) -> Iterator[Layer]:
    model = AutoModel.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    seen: dict[Any, list[torch.Tensor]] = {model.get_submodule(one): [] for one in MODELS[name]}
    for module in seen:
        module.register_forward_pre_hook(lambda one, x: seen[one].append(x[0][0].bfloat16()))
    for names, count in ((CALIBRATION, WINDOWS), (EVALUATION, 1)):
        ids = tokenizer(licences(names), verbose=False).input_ids
        for row in torch.tensor(ids[: count * WINDOW]).view(count, WINDOW):
            model(row[None], use_cache=False)
    for module, inputs in seen.items():
        weights = module.weight if isinstance(module, torch.nn.Linear) else module.weight.T
        yield weights[:ROWS].bfloat16(), torch.cat(inputs[:-1]), inputs[-1].float()


def _errors(
    client: quantd.Client, layers: list[Layer], scheme: str, signed: bool
) -> dict[str, float]:
    """The geometric mean over layers of the outputs' relative error, in percent."""
    logs: dict[str, float] = {}
    for layer in layers:
        cols = layer[0].shape[1] // 256 * 256 if scheme in GGML else None
        w, x, unseen = (one[:, :cols].contiguous() for one in layer)
        search = {"method": "search", "signed_scales": signed}
        ways: dict[str, Any] = {"nearest": {}, "search": search}
        ways["importance"] = search | {"importance": x.float().square().mean(0)}
        if scheme in GGML:
            ways["nearest"] = {"importance": ways["importance"]["importance"]}
        if not scheme.startswith(("nf4", "fp8")):
            for way, tokens in (("few", x[:FEW]), ("gptq", x)):
                ways[way] = search | {"method": "gptq", "activations": tokens}
        for way, options in ways.items():
            miss = client.dequantize(client.quantize(w, scheme, **options)).float() - w
            error = (unseen @ miss.T).norm() / (unseen @ w.float().T).norm()
            logs[way] = logs.get(way, 0) + math.log(error) / len(layers)
    return {way: 100 * math.exp(log) for way, log in logs.items()}


def _times(client: quantd.Client) -> Iterator[dict[str, Any]]:
    w, x = torch.randn(2, 4096, 4096).bfloat16()
    hessian = x.float().T @ x.float()
    for scheme, options in [
        *((one, {"method": "search"}) for one in ("int4", "affine", "nf4", "fp8:scale=channel")),
        ("int4", {"method": "gptq", "hessian": hessian}),
    ]:
        start = time.perf_counter()
        client.quantize(w, scheme, **options)
        yield {"scheme": scheme, "method": options["method"], "s": time.perf_counter() - start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", default="127.0.0.1:50051")
    parser.add_argument("--json", type=Path, help="write the results here")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    warnings.simplefilter("ignore", quantd.QuantdWarning)
    errors = []
    with quantd.Client(arguments.server) as client:
        for name in MODELS:
            layers = list(_layers(name))
            for scheme, signed in SCHEMES:
                record = {"model": name, "scheme": scheme, "signed": signed}
                errors.append(record | _errors(client, layers, scheme, signed))
                print(errors[-1], flush=True)
        times = list(_times(client))
        print(times)
    if arguments.json:
        results = {"layer_errors": errors, "method_times": times}
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
