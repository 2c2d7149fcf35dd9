"""Quantize and Dequantize on the GPU, against the copy ceiling."""

from collections.abc import Iterator

import peers
import torch
from bridge import Kernel, Parts, quantize, size_of
from timing import Record, eager_microseconds

SHAPE = (8192, 28672)
WRITABLE = (
    "affine:bits=4,group=64",
    "affine:bits=4,group=128",
    "affine:bits=2,group=32",
    "affine:bits=3,group=64",
    "affine:bits=8,group=64",
    "rowwise:bits=4",
    "rowwise:bits=8",
    "uint4",
    "blockwise8",
    "nf4",
    "nf4:nested=true",
    "fp4",
    "int8",
    "fp8:scale=tensor",
    "fp8:scale=channel",
    "fp8:scale=block",
    "int4",
    "int4:symmetric=false",
)
SHORT_BLOCKS = (
    *("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "mxfp4:recipe=ggml"),
    *("mxfp4", "mxfp4:recipe=mlx", "mxfp8", "nvfp4", "nvfp4:amax=0.125", "nvfp4:recipe=mlx"),
)
# Their Quantize is bound by arithmetic.
SEARCHED = ("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs")
READ_ONLY = ("gptq", "awq", "int8_product:bias=f16")


def _random_words(*shape: int) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31 - 1, shape, dtype=torch.int32, device="cuda")


def _random_parts(scheme: str) -> Parts:
    n, k = SHAPE
    if scheme.startswith("int8_product"):
        return {
            "codes": _random_words(n, k) >> 12,
            "row_stats": torch.rand(n, device="cuda"),
            "col_stats": torch.rand(k, device="cuda"),
            "bias": torch.randn(k, device="cuda").half(),
        }
    return {
        "codes": _random_words(k // 8, n) if scheme == "gptq" else _random_words(k, n // 8),
        "scales": torch.rand(k // 128, n, device="cuda").half(),
        "zeros": _random_words(k // 128, n // 8),
    }


def _measure(op: str, scheme: str, like: torch.Tensor, inputs: Parts, check: bool) -> Record:
    kernel = Kernel(op, scheme, like.dtype, like.shape, inputs)
    outputs = kernel()
    if check:
        on_cpu = {name: part.cpu() for name, part in inputs.items()}
        for name, expected in Kernel(op, scheme, like.dtype, like.shape, on_cpu)().items():
            if not torch.equal(outputs[name].view(torch.uint8), expected.view(torch.uint8).cuda()):
                raise AssertionError(f"{op} {scheme}: {name} differs from the CPU backend's")
    moved = size_of(kernel.inputs) + size_of(outputs)
    record: Record = {"op": op, "scheme": scheme, "gbps": moved / eager_microseconds(kernel) / 1e3}
    if peer := peers.codec(op, scheme, like):
        record["peer"] = peer.name
        record["peer_gbps"] = moved / eager_microseconds(peer.call) / 1e3
    return record


def run(check: bool) -> Iterator[Record]:
    floats = (torch.randn(SHAPE, device="cuda") * 0.02).half()
    nibbles = torch.randint(0, 16, SHAPE, dtype=torch.uint8, device="cuda")
    for scheme in WRITABLE:
        values = nibbles if scheme == "uint4" else floats
        yield _measure("quantize", scheme, values, {"values": values}, check)
        yield _measure("dequantize", scheme, values, quantize(scheme, values), check)
    for scheme in READ_ONLY:
        yield _measure("dequantize", scheme, floats, _random_parts(scheme), check)


def short_blocks() -> Iterator[Record]:
    floats = (torch.randn(SHAPE, device="cuda") * 0.02).half()
    for scheme in SHORT_BLOCKS + SEARCHED:
        if scheme not in SEARCHED:
            yield _measure("quantize", scheme, floats, {"values": floats}, check=True)
        yield _measure("dequantize", scheme, floats, quantize(scheme, floats), check=True)
