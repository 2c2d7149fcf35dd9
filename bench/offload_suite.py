#!/usr/bin/env python3
"""Times offloaded layers from a PyTorch process on the CPU, each beside its alternative."""

import argparse
import copy
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from serving import serving

import quantd
from quantd.torch import RemoteLinear, offload

SCHEME = "int4"


def compare(work: str, baseline: str, ours: Callable[[], Any], theirs: Callable[[], Any]) -> Any:
    """The medians of runs that take turns for some seconds."""
    times: list[list[float]] = [[], []]
    end = time.perf_counter() + 5
    while len(times[0]) < 5 or time.perf_counter() < end:
        for own, call in zip(times, (ours, theirs), strict=True):
            call()
            start = time.perf_counter()
            call()
            own.append(time.perf_counter() - start)
    ms, baseline_ms = (statistics.median(own) * 1e3 for own in times)
    record = {"work": work, "baseline": baseline, "ms": ms, "baseline_ms": baseline_ms}
    print(record, flush=True)
    return record


def llama(hidden: int, inner: int, layers: int) -> Any:
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    heads = {"num_attention_heads": hidden // 128, "num_key_value_heads": max(hidden // 512, 1)}
    config = transformers.LlamaConfig(vocab_size=8, **sizes, **heads)
    return (
        transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
        .eval()
        .requires_grad_(False)
    )


def decode(client: quantd.Client) -> Any:
    local, token = llama(4096, 14336, 2), torch.zeros(1, 1, dtype=torch.long)
    remote = offload(copy.deepcopy(local), client, SCHEME)
    work = "One token through two of Llama-8B's layers"
    return compare(work, "local bf16", lambda: remote(token), lambda: local(token))


def network(client: quantd.Client) -> Any:
    mlp = offload(llama(128, 256, 1), client, SCHEME).layers[0].mlp
    x = torch.ones(1, 128, dtype=torch.bfloat16)
    work = "A feed-forward block of 128×256, one token"
    return compare(work, "a call for each layer", lambda: mlp(x), lambda: type(mlp).forward(mlp, x))


def backward(client: quantd.Client) -> Any:
    layer = RemoteLinear(client, SCHEME, torch.randn(14336, 4096, dtype=torch.bfloat16))
    x = torch.randn(16, 4096, dtype=torch.bfloat16, requires_grad=True)
    work = "`RemoteLinear` of 14336×4096, 16 rows, forward and backward"
    return compare(work, "forward", lambda: layer(x).sum().backward(), lambda: layer(x))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, default="build/bin")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--json", type=Path, help="write the results here")
    arguments = parser.parse_args()
    server = [str(arguments.programs / "quantd"), f"--backend={arguments.backend}"]
    server += ["--listen=127.0.0.1:0", "--metrics_listen=127.0.0.1:0"]
    with (
        serving(server, r"listening on 127.0.0.1:(\d+)") as address,
        quantd.Client(address) as client,
    ):
        records = [measure(client) for measure in (decode, network, backward)]
    if arguments.json:
        arguments.json.write_text(json.dumps({"offload": records}, indent=1) + "\n")


if __name__ == "__main__":
    main()
