"""4-bit matmuls beside Humming, Marlin and Machete, in one type and with every result checked."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import peers
import torch
import vllm_kernels
from humming_kernels import Humming, compile_all
from matmul_suite import BATCHES, SHAPES, Weights, check_norm, dense_microseconds
from timing import Call, Record, gpu_microseconds

# The layers of Llama-8B and 70B, Qwen2-7B and Qwen3-4B.
GRID_SHAPES = (
    *((4096, 4096), (14336, 4096), (4096, 14336), (1024, 4096)),
    *((3584, 18944), (6144, 2560), (28672, 8192), (8192, 28672)),
)
GRID_BATCHES = (1, 8, 16, 48, 64, 128, 256, 700, 4096)


def _checked(calls: Sequence[Call], x: torch.Tensor, dense: torch.Tensor) -> float:
    """The time of a peer whose product is right."""
    y: Any = calls[0]()
    check_norm(y, x, dense, 0.01)
    return gpu_microseconds(calls)


def _vllm_products(weights: Weights) -> dict[str, list[vllm_kernels.Product]]:
    if not vllm_kernels.installed():
        return {}
    kernels = [vllm_kernels.marlin]
    if weights.scheme == "int4" and torch.cuda.get_device_capability() == (9, 0):
        kernels.append(vllm_kernels.machete)
    return {
        kernel.__name__: [kernel(weights.scheme, weights.dtype, parts) for parts in weights.copies]
        for kernel in kernels
    }


def hummings_for(
    cases: list[Weights], batches: Sequence[int], fp8: bool = False
) -> dict[Weights, Humming]:
    """Compiled for those batches. It is empty if Humming is not installed."""
    if not peers.installed("humming"):
        return {}
    hummings = {weights: Humming(weights.scheme, weights.dense, fp8=fp8) for weights in cases}
    compile_all(hummings.values(), batches)
    return hummings


def _cells(cases: list[Weights], batches: Sequence[int]) -> Iterator[tuple[Weights, int, Record]]:
    hummings = hummings_for(cases, batches)
    for weights in cases:
        products = _vllm_products(weights)
        for m in batches:
            record, x = weights.measure(m), weights.activations(m)
            for name, copies in products.items():
                calls = [functools.partial(product, x) for product in copies]
                record[f"{name}_us"] = _checked(calls, x, weights.dense)
            if humming := hummings.get(weights):
                record["humming_us"] = _checked(humming.calls(x), x, humming.dense)
            yield weights, m, record


def four_bit() -> Iterator[Record]:
    cases = [Weights("int4", torch.float16, shape) for shape in GRID_SHAPES]
    for weights, m, record in _cells(cases, GRID_BATCHES):
        record["portable_us"] = weights.measure(m, portable=True)["us"]
        yield record | {"dense_us": dense_microseconds(weights.shape, m)}


def fp4_matmuls() -> Iterator[Record]:
    cases = [Weights(one, torch.bfloat16, shape) for one in ("mxfp4", "nvfp4") for shape in SHAPES]
    for _, _, record in _cells(cases, BATCHES):
        yield record
