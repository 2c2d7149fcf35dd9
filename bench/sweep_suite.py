"""Times a matmul's plans, beside what kernels/cuda/matmul/cost.cc expects of them."""

import itertools
from collections.abc import Iterator

import timing
import torch
from bridge import name_of
from matmul_suite import Weights
from rival_suite import GRID_SHAPES
from timing import Record, gpu_microseconds

BATCHES = (1, 8, 16, 32, 48, 64, 100, 128, 256, 400, 700, 2048)
# Unpackers that have more to do than int4's, on fewer cells.
LABORIOUS = ("affine:bits=2", "affine:bits=8", "nf4", "blockwise8", "q4_k", "q6_k", "mxfp4")
# Plans that are expected to take this many times as long as the best are left out.
MARGIN = 1.3


def cell(
    weights: Weights,
    m: int,
    portable: bool = False,
    fp8: bool = False,
    dtype: torch.dtype | None = None,
) -> Record:
    x = weights.activations(m, dtype)
    kernels = weights.kernels(portable, fp8, x=x)
    chosen, costs = kernels[0]()["y"].float(), kernels[0].plans
    times = {}
    for index, (name, cost) in enumerate(costs.items()):
        if cost > MARGIN * min(costs.values()):
            continue
        for kernel in kernels:
            kernel.use_plan(index)
        kernels[0].outputs["y"].fill_(float("nan"))
        if not (kernels[0]()["y"] - chosen).norm() < 0.01 * chosen.norm():
            raise AssertionError(f"{weights.record(m)}: {name} gives another result")
        times[name] = (round(gpu_microseconds(kernels, replays=3), 2), round(cost))
    return weights.record(m) | {
        "x": name_of(x.dtype),
        "portable": portable,
        "fp8": fp8,
        "plan": kernels[0].plan,
        "us_and_clocks": times,
    }


def run() -> Iterator[Record]:
    timing.PAUSE_SECONDS = 0.005
    for shape in GRID_SHAPES:
        int4, int8 = (Weights(scheme, torch.float16, shape) for scheme in ("int4", "int8"))
        for weights, m, portable in itertools.product((int4, int8), BATCHES, (False, True)):
            yield cell(weights, m, portable)
        yield from (cell(int4, m, fp8=True) for m in BATCHES)
    for shape in GRID_SHAPES[1:4]:
        others = [Weights(scheme, torch.bfloat16, shape) for scheme in LABORIOUS]
        others.append(Weights("nf4", torch.float16, shape, transpose=False))
        others.append(Weights("int4", torch.float32, shape))
        for weights, m, portable in itertools.product(others, (1, 8, 64, 700), (False, True)):
            yield cell(weights, m, portable)
        bf16 = Weights("int4", torch.bfloat16, shape)
        yield from (cell(bf16, m, dtype=torch.float16) for m in BATCHES)
