"""Times a matmul's plans, beside what kernels/cuda/matmul/cost.cc expects of them."""

import itertools
from collections.abc import Iterator

import torch
from bridge import name_of
from matmul_suite import Weights
from rival_suite import GRID_SHAPES
from timing import Record, gpu_microseconds

BATCHES = (1, 8, 16, 32, 48, 64, 100, 128, 256, 400, 700, 2048)
# Unpackers that have more to do than int4's, on fewer cells.
LABORIOUS = ("affine:bits=2", "affine:bits=8", "nf4", "blockwise8", "q4_k", "q6_k", "mxfp4")
# So many of the plans that are expected to be fastest are timed.
PLANS = 8
# A pause for each clock of work keeps the GPU below its power limit.
SECONDS_A_CLOCK = 2e-8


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
    # Cuts of one tile differ little, so only the likeliest is taken.
    ranked = sorted(costs, key=costs.__getitem__)
    kinds = {name.partition("-")[:2]: name for name in reversed(ranked)}
    for name in [one for one in ranked if one in kinds.values()][:PLANS]:
        cost = costs[name]
        pause = min(0.003 + SECONDS_A_CLOCK * cost, 0.05)
        for kernel in kernels:
            kernel.use_plan(list(costs).index(name))
        kernels[0].outputs["y"].fill_(float("nan"))
        if not (kernels[0]()["y"] - chosen).norm() < 0.01 * chosen.norm():
            raise AssertionError(f"{weights.record(m)}: {name} gives another result")
        times[name] = (round(gpu_microseconds(kernels, 3, pause), 2), round(cost))
    return weights.record(m) | {
        "x": name_of(x.dtype),
        "portable": portable,
        "fp8": fp8,
        "plan": kernels[0].plan,
        "us_and_clocks": times,
    }


def run() -> Iterator[Record]:
    for shape in GRID_SHAPES:
        int4, int8 = (Weights(scheme, torch.float16, shape) for scheme in ("int4", "int8"))
        for weights, m, portable in itertools.product((int4, int8), BATCHES, (False, True)):
            yield cell(weights, m, portable)
        fp8 = Weights("fp8:scale=channel", torch.float16, shape)
        yield from (cell(one, m, fp8=True) for one in (int4, fp8) for m in BATCHES[5::2])
    for shape in GRID_SHAPES[1:4]:
        others = [Weights(scheme, torch.bfloat16, shape) for scheme in LABORIOUS]
        others.append(Weights("nf4", torch.float16, shape, transpose=False))
        others.append(Weights("int4", torch.float32, shape))
        for weights, m, portable in itertools.product(others, (1, 16, 64, 700), (False, True)):
            yield cell(weights, m, portable)
        bf16 = Weights("int4", torch.bfloat16, shape)
        yield from (cell(bf16, m, dtype=torch.float16) for m in BATCHES)
