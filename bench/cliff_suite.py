"""Matmuls off the tuned path: one step from it, and at random."""

import math
import random
from collections.abc import Iterator
from typing import NamedTuple

import torch
from bridge import name_of
from matmul_suite import AFFINE, Weights, dense_microseconds
from timing import Record, copy_bandwidth

BATCHES = (1, 16, 64, 256, 2048)
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


class Case(NamedTuple):
    scheme: str = "int4"
    weights: torch.dtype = F16
    x: torch.dtype = F16
    shape: tuple[int, int] = (14336, 4096)
    transpose: bool = True

    def make(self) -> Weights:
        return Weights(self.scheme, self.weights, self.shape, transpose=self.transpose)


# Each with the tuned case that it is a step from.
CASES = {
    "`g_idx`": (Case("int4:g_idx=true"), Case()),
    "f16 `x`, bf16 weights": (Case(weights=BF16), Case(weights=BF16, x=BF16)),
    "bf16 `x`, f16 weights": (Case(x=BF16), Case()),
    "`transpose=false`": (Case(transpose=False), Case()),
    "`nf4`, K of 4104": (Case("nf4", shape=(14336, 4104)), Case("nf4")),
    "N of 14333, K of 4064": (Case("int4:group=32", shape=(14333, 4064)), Case("int4:group=32")),
    "f32 `x`": (Case(x=F32), Case()),
    "f32 `x`, f32 `affine`": (Case(AFFINE, F32, F32), Case(AFFINE)),
    "f32 `x`, f32 `nf4`": (Case("nf4", F32, F32), Case("nf4")),
    "`int8` with outliers": (Case("int8:threshold=6"), Case("int8")),
}

# Each with what its K must be a multiple of.
SCHEMES = {
    "int4": 128,
    "int4:group=32,symmetric=false": 32,
    "int4:g_idx=true": 128,
    "affine:bits=2,group=64": 64,
    "affine:bits=3,group=64": 64,
    "affine:bits=4,group=64": 64,
    "affine:bits=6,group=64": 64,
    "affine:bits=8,group=64": 64,
    "rowwise:bits=4": 8,
    "nf4": 8,
    "fp4:nested=true": 64,
    "blockwise8": 8,
    "int8:threshold=6": 8,
    "fp8:scale=channel": 8,
    "fp8:scale=block": 8,
    "mxfp4": 32,
    "mxfp8": 32,
    "nvfp4": 16,
    "q4_0": 32,
    "q8_0": 32,
    "q4_k": 256,
    "q6_k": 256,
    "iq4_xs": 256,
}
DRAWS = 150


def steps() -> Iterator[Record]:
    for name, (case, tuned) in CASES.items():
        weights, tuned_weights = case.make(), tuned.make()
        for m in BATCHES:
            yield weights.measure(m, case.x) | {
                "case": name,
                "tuned_us": tuned_weights.measure(m, tuned.x)["us"],
                "dense_us": dense_microseconds(case.shape, m, case.x),
            }


def _draw(dice: random.Random) -> tuple[Case, int]:
    def between(least: int, most: int, step: int = 1) -> int:
        return max(round(math.exp(dice.uniform(math.log(least), math.log(most))) / step), 1) * step

    scheme, step = dice.choice(list(SCHEMES.items()))
    weights = dice.choices((F16, BF16, F32), (9, 9, 2))[0]
    x = dice.choices((weights, F16, BF16, F32), (7, 1, 1, 1))[0]
    transpose = dice.random() < 0.85 or "threshold" in scheme
    stored = (between(512, 20000, dice.choice((1, 8, 128))), between(512, 20000, step))
    return Case(scheme, weights, x, stored if transpose else stored[::-1], transpose), between(
        1, 4096
    )


def at_random() -> Iterator[Record]:
    """A cell's floor is a launch, and then its bytes at a copy's rate or its sums at cuBLAS's."""
    dice = random.Random(torch.initial_seed())
    bytes_a_us = copy_bandwidth() * 1e3
    launch = dense_microseconds((1024, 512), 1)
    sums_a_us = 8192**3 / dense_microseconds((8192, 8192), 8192)
    for _ in range(DRAWS):
        case, m = _draw(dice)
        (n, k), weights = case.shape, case.make()
        moved = weights.size + m * (n + k) * case.x.itemsize
        wide = F32 if F32 in (case.x, case.weights) else case.x
        yield weights.measure(m, case.x) | {
            "x": name_of(case.x),
            "floor_us": launch + max(moved / bytes_a_us, m * n * k / sums_a_us),
            "dense_us": dense_microseconds(case.shape, m, wide),
        }
