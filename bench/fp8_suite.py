"""Matmuls with activations in FP8, beside cuBLAS, CUTLASS and Humming.

The peers are given `x` already quantized, so our quantizing is timed apart from the product.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import vllm_kernels
from bridge import Phase
from matmul_suite import Weights, check_norm
from rival_suite import hummings_for
from timing import Call, Record, gpu_microseconds

SHAPES = ((4096, 4096), (14336, 4096), (4096, 14336), (28672, 8192))
BATCHES = (256, 700, 4096)
E4M3 = torch.float8_e4m3fn


class Cell:
    def __init__(self, weights: Weights, m: int) -> None:
        x = weights.activations(m)
        # With a divisor that is no tensor, PyTorch would multiply by its reciprocal.
        self.gains = x.float().abs().amax(1, keepdim=True) / torch.tensor(448.0, device="cuda")
        self.codes = (x.float() * self.gains.reciprocal()).to(E4M3)
        kernels = weights.kernels(fp8=True, x=x)
        self._check(kernels[0]()["y"], weights.dense, 0.005)
        self.record = weights.record(m) | {"plan": kernels[0].plan}
        for name, phase in (("quantize_us", Phase.STAGING), ("us", Phase.PRODUCT)):
            self.record[name] = gpu_microseconds([functools.partial(one, phase) for one in kernels])
        self.record["whole_us"] = gpu_microseconds(kernels)

    def time(self, peer: str, calls: Sequence[Call], dense: torch.Tensor) -> None:
        self._check(calls[0](), dense, 0.04)
        self.record[f"{peer}_us"] = gpu_microseconds(calls)

    def bind(self, products: Sequence[vllm_kernels.Fp8Product]) -> list[Call]:
        return [functools.partial(product, self.codes, self.gains) for product in products]

    def _check(self, y: Any, dense: torch.Tensor, share: float) -> None:
        check_norm(y / self.gains, self.codes.to(dense.dtype), dense, share)


def _scaled_mm(parts: vllm_kernels.Parts, fast: bool) -> vllm_kernels.Fp8Product:
    codes, scales = parts["codes"].view(E4M3).T, parts["scales"].float().view(1, -1)
    return lambda x, gains: torch._scaled_mm(
        x, codes, gains, scales, out_dtype=torch.bfloat16, use_fast_accum=fast
    )


def w8a8() -> Iterator[Record]:
    for shape in SHAPES:
        weights = Weights("fp8:scale=channel", torch.bfloat16, shape)
        products = {
            name: [_scaled_mm(parts, fast) for parts in weights.copies]
            for name, fast in (("scaled_mm", False), ("scaled_mm_fast", True))
        }
        if vllm_kernels.installed():
            products["cutlass"] = [
                vllm_kernels.cutlass_fp8(weights.dtype, parts) for parts in weights.copies
            ]
        for m in BATCHES:
            cell = Cell(weights, m)
            for name, copies in products.items():
                cell.time(name, cell.bind(copies), weights.dense)
            yield cell.record


def w4a8() -> Iterator[Record]:
    cases = [Weights("int4", torch.bfloat16, shape) for shape in SHAPES]
    hummings = hummings_for(cases, BATCHES, fp8=True)
    for weights in cases:
        copies = weights.copies if vllm_kernels.installed() else []
        cutlass = [vllm_kernels.cutlass_w4a8(parts) for parts in copies]
        for m in BATCHES:
            cell = Cell(weights, m)
            if cutlass:
                cell.time(
                    "cutlass", cell.bind([one for one, _ in cutlass]), cutlass[0][1].bfloat16()
                )
            if humming := hummings.get(weights):
                cell.time(
                    "humming", humming.calls(cell.codes, input_scale=cell.gains), humming.dense
                )
            yield cell.record
