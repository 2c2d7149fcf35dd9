#!/usr/bin/env python3
"""Times offloaded layers from a PyTorch process on the CPU, each beside its alternative."""

import argparse
import copy
import dataclasses
import json
import statistics
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from serving import figures_of, serving

import quantd
from quantd.torch import RemoteLinear, offload

SCHEME = "int4"
CORES = torch.get_num_threads()
RESIDENT = (
    *("int4", "int4:g_idx=true", "affine", "nf4", "mxfp4", "nvfp4", "q4_0", "q4_k"),
    *("affine:bits=8", "fp8", "w8", "int8", "blockwise8", "mxfp8", "q8_0"),
)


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
    return row(work, baseline, *(statistics.median(own) * 1e3 for own in times))


def row(work: str, baseline: str, ms: float, baseline_ms: float) -> Any:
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


def on(threads: int, call: Callable[[], Any]) -> Callable[[], Any]:
    """The same call, with so many of PyTorch's threads."""

    def run() -> None:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        call()

    return run


def hollow(model: Any) -> Any:
    """A copy in which all that could be offloaded takes no time."""
    model = copy.deepcopy(model)
    for layer in model.layers:
        linear = [one for one in layer.self_attn.children() if isinstance(one, torch.nn.Linear)]
        for module in (*linear, layer.mlp):
            width = getattr(module, "out_features", model.config.hidden_size)
            y = torch.zeros(1, 1, width, dtype=model.dtype)
            module.forward = lambda _x, y=y: y
    return model


def decode(client: quantd.Client) -> list[Any]:
    local, token = llama(4096, 14336, 2), torch.zeros(1, 1, dtype=torch.long)
    remote, rest = offload(copy.deepcopy(local), client, SCHEME), hollow(local)
    works = {
        "One token through two of Llama-8B's layers": on(CORES, lambda: remote(token)),
        "The same, on one PyTorch thread": on(1, lambda: remote(token)),
        "What stays in PyTorch of that, with no calls": on(1, lambda: rest(token)),
    }
    theirs = on(CORES, lambda: local(token))
    baseline = f"local bf16 on {CORES} threads"
    return [compare(work, baseline, ours, theirs) for work, ours in works.items()]


def network(client: quantd.Client, wire: list[str]) -> list[Any]:
    """`wire` is the command that times the same block from C++, and a bare echo."""
    figures = figures_of(wire)
    shapes = ((14336, 4096), (14336, 4096), (4096, 14336))
    layers = [client.quantize((torch.randn(shape) / 50).half().numpy(), SCHEME) for shape in shapes]
    block, x = client.put_block(layers, activation="silu"), torch.randn(1, 4096).half().numpy()
    calls = timeit.repeat(lambda: client.run_block(block, x), number=1, repeat=4000)
    echo = ("a bare gRPC echo of 8 KiB", figures["bare_echo_1_p50_us"] / 1e3)
    work = "One token through Llama-8B's feed-forward block"
    return [
        row(f"{work}, from Python", echo[0], statistics.median(calls) * 1e3, echo[1]),
        row("The same from C++", echo[0], figures["block_1_p50_us"] / 1e3, echo[1]),
        row(
            "The time between its answers, to 64 C++ callers",
            "to one caller",
            *(1e3 / figures[f"block_{callers}_per_second"] for callers in (64, 1)),
        ),
    ]


def residence(client: quantd.Client, scheme: str) -> float:
    """The device's bytes for each byte of a 4096×4096 layer's parts."""
    written = scheme.removesuffix(":g_idx=true")
    quantized = client.quantize(torch.randn(4096, 4096).half().numpy(), written)
    if written != scheme:
        parts = quantized.parts | {"g_idx": (torch.randperm(4096).int() // 128).numpy()}
        quantized = dataclasses.replace(quantized, scheme=scheme, parts=parts)
    before = client.info().devices[0]["weights_used_bytes"]
    client.put_weights(quantized)
    taken: float = client.info().devices[0]["weights_used_bytes"] - before
    return taken / sum(int(part.nbytes) for part in quantized.parts.values())


def backward(client: quantd.Client) -> list[Any]:
    layer = RemoteLinear(client, SCHEME, torch.randn(14336, 4096, dtype=torch.bfloat16))
    x = torch.randn(16, 4096, dtype=torch.bfloat16, requires_grad=True)
    works = {
        "`RemoteLinear` of 14336×4096, 16 rows, forward and backward": CORES,
        "The same, on one PyTorch thread": 1,
    }
    both, forward = lambda: layer(x).sum().backward(), lambda: layer(x)
    return [
        compare(work, "forward", on(threads, both), on(threads, forward))
        for work, threads in works.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, default="build/bin")
    parser.add_argument("--backend", default="cuda")
    parser.add_argument("--json", type=Path, help="write the results here")
    arguments = parser.parse_args()
    server = [str(arguments.programs / "quantd"), f"--backend={arguments.backend}"]
    server += ["--listen=127.0.0.1:0", "--metrics_listen=127.0.0.1:0"]
    wire = str(arguments.programs / "quantd_wire")
    with (
        serving(server, r"listening on 127.0.0.1:(\d+)") as address,
        serving([wire], r"^(\d+)\n") as bare,
        quantd.Client(address) as client,
    ):
        sizes = {scheme: residence(client, scheme) for scheme in RESIDENT}
        print(sizes)
        records = [*network(client, [wire, bare, address]), *decode(client), *backward(client)]
    if arguments.json:
        results = {"offload": records, "residence": sizes}
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
