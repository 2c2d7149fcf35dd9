"""Matmuls on 4-bit floats beside Humming and Marlin, with every result checked."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import peers
import torch
import vllm_kernels
from humming_kernels import Humming, compile_all
from matmul_suite import BATCHES, SHAPES, Weights
from timing import Call, Record, gpu_microseconds


def _checked(calls: Sequence[Call], x: torch.Tensor, dense: torch.Tensor) -> float:
    y: Any = calls[0]()
    exact = torch.mm(x, dense.T, out_dtype=torch.float32)
    if not (y - exact).norm() < 0.01 * exact.norm():
        raise AssertionError(f"a peer's product is wrong, for {dense.shape} and M={len(x)}")
    return gpu_microseconds(calls)


def _marlins(weights: Weights) -> list[vllm_kernels.Product]:
    try:
        return [vllm_kernels.marlin(weights.scheme, weights.dtype, one) for one in weights.copies]
    except ImportError as error:
        print(f"Marlin is left out: {error}")
        return []


def fp4_matmuls() -> Iterator[Record]:
    cases = [Weights(one, torch.bfloat16, shape) for one in ("mxfp4", "nvfp4") for shape in SHAPES]
    hummings = {}
    if peers.installed("humming"):
        hummings = {weights: Humming(weights.scheme, weights.dense) for weights in cases}
    compile_all(hummings.values(), BATCHES)
    for weights in cases:
        marlins = _marlins(weights)
        for m in BATCHES:
            record, x = weights.measure(m), weights.activations(m)
            if calls := [functools.partial(marlin, x) for marlin in marlins]:
                record["marlin_us"] = _checked(calls, x, weights.dense)
            if humming := hummings.get(weights):
                record["humming_us"] = _checked(humming.calls(x), x, humming.dense)
            yield record
