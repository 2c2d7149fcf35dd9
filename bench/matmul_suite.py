"""QuantizedMatmul on the GPU, against dense cuBLAS and the quantized peers."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import peers
import timing
import torch
from bridge import Kernel, NoSuchPlanError, Plan, dequantize, quantize, size_of
from timing import Record, copies_for, gpu_microseconds

SHAPES = ((4096, 4096), (14336, 4096), (8192, 28672))
BATCHES = (1, 16, 64, 256, 4096)
AFFINE = "affine:bits=4,group=128"
FOUR_BIT = (
    (AFFINE, torch.float16),
    (AFFINE, torch.bfloat16),
    ("int4", torch.float16),
    ("int4", torch.bfloat16),
    ("nf4", torch.float16),
)
OTHER_FORMATS = (
    "affine:bits=2,group=128",
    "affine:bits=8,group=128",
    "rowwise:bits=4",
    "rowwise:bits=8",
    "blockwise8",
    "fp8:scale=channel",
    "fp8:scale=block",
)
# Shapes off the table, where a rule that was fitted to it would show.
CLIFF_SHAPES = ((4096, 11008), (1024, 4096), (11008, 4096))
CLIFF_BATCHES = (3, 33, 100, 700)


def _random(shape: Sequence[int], dtype: torch.dtype, scale: float = 1.0) -> torch.Tensor:
    return (torch.randn(tuple(shape), device="cuda") * scale).to(dtype)


class Weights:
    """Random quantized weights, in enough copies to rotate past L2."""

    def __init__(self, scheme: str, dtype: torch.dtype, shape: Sequence[int]) -> None:
        self.scheme, self.dtype, self.shape = scheme, dtype, shape
        first = quantize(scheme, _random(shape, dtype, 0.02))
        self.size = size_of(first)
        self.dense = dequantize(scheme, dtype, shape, first)
        # The fast kernels do not round these weights to their type.
        self._exact = dequantize(scheme, torch.float32, shape, first) if scheme == "nvfp4" else None
        self.copies = [
            {name: part.clone() for name, part in first.items()}
            for _ in range(copies_for(self.size))
        ]

    def kernels(self, portable: bool = False, **inputs: torch.Tensor) -> list[Kernel]:
        return [
            Kernel("matmul", self.scheme, self.dtype, self.shape, parts | inputs, portable=portable)
            for parts in self.copies
        ]

    def activations(self, m: int) -> torch.Tensor:
        return _random((m, self.shape[1]), self.dtype)

    def measure(self, m: int, *, portable: bool = False) -> Record:
        x = self.activations(m)
        kernels = self.kernels(portable, x=x)
        self.check(kernels[0]()["y"], x)
        return {
            "scheme": self.scheme,
            "dtype": "f16" if self.dtype == torch.float16 else "bf16",
            "n": self.shape[0],
            "k": self.shape[1],
            "m": m,
            "us": gpu_microseconds(kernels),
            "weight_bytes": self.size,
            "plan": str(kernels[0].plan),
        }

    def check(self, y: torch.Tensor, x: torch.Tensor) -> None:
        """Holds every element to the f32 product, within its own rounding and the sum's."""
        if self._exact is None:
            exact = torch.mm(x, self.dense.T, out_dtype=torch.float32)
        else:
            exact = x.float() @ self._exact.T
        summing = 8 * x.shape[1] ** 0.5 * 2**-24
        norms = x.float().norm(dim=1)[:, None] * self.dense.float().norm(dim=1)
        bound = exact.abs() * torch.finfo(y.dtype).eps / 2 + norms * summing
        if not bool(((y.float() - exact).abs() <= bound).all()):
            raise AssertionError(f"{self.scheme} {self.shape} M={x.shape[0]}: wrong result")


def _dense_microseconds(shape: Sequence[int], m: int) -> float:
    x = _random((m, shape[1]), torch.float16)
    y = x.new_empty((m, shape[0]))
    copies = [_random(shape, x.dtype, 0.02) for _ in range(copies_for(2 * shape[0] * shape[1]))]
    return gpu_microseconds([functools.partial(torch.mm, x, w.T, out=y) for w in copies])


def four_bit() -> Iterator[Record]:
    for shape in SHAPES:
        candidates = [Weights(scheme, dtype, shape) for scheme, dtype in FOUR_BIT]
        rivals = peers.four_bit_matmuls(shape)
        for m in BATCHES:
            context: Record = {"dense_us": _dense_microseconds(shape, m)}
            for name, calls_for in rivals.items():
                if calls := calls_for(m):
                    context[f"{name}_us"] = gpu_microseconds(calls)
            for weights in candidates:
                yield weights.measure(m) | context


def portable() -> Iterator[Record]:
    weights = Weights(AFFINE, torch.float16, SHAPES[1])
    for m in BATCHES:
        yield weights.measure(m, portable=True) | {"dense_us": _dense_microseconds(SHAPES[1], m)}


def other_formats() -> Iterator[Record]:
    for scheme in OTHER_FORMATS:
        weights = Weights(scheme, torch.float16, SHAPES[-1])
        for m in (1, 16):
            yield weights.measure(m)


def cliffs() -> Iterator[Record]:
    for shape in CLIFF_SHAPES:
        weights = Weights(AFFINE, torch.float16, shape)
        for m in CLIFF_BATCHES:
            yield weights.measure(m) | {"dense_us": _dense_microseconds(shape, m)}


def prepack() -> Iterator[Record]:
    for n, k in SHAPES:
        kernels = Weights(AFFINE, torch.float16, (n, k)).kernels(x=_random((1, k), torch.float16))
        yield {"n": n, "k": k, "us": gpu_microseconds([kernel.prepack for kernel in kernels])}


def w8a8() -> Iterator[Record]:
    for n, k in SHAPES:
        weights = Weights("int8", torch.float16, (n, k))
        bias = _random((n,), torch.float16)
        for m in BATCHES[2:]:
            x = quantize("int8", weights.activations(m))
            kernels = weights.kernels(x=x["codes"], x_stats=x["stats"], bias=bias)
            codes = [kernel.inputs["codes"].T for kernel in kernels]
            stats = x["stats"][:, None] * kernels[0].inputs["stats"]
            expected = (torch._int_mm(x["codes"], codes[0]) * stats * 6.200124e-05 + bias).half()
            if not torch.equal(kernels[0]()["y"], expected):
                raise AssertionError(f"int8 {n}x{k} M={m}: wrong result")
            peer = [functools.partial(torch._int_mm, x["codes"], w) for w in codes]
            yield {
                "n": n,
                "k": k,
                "m": m,
                "us": gpu_microseconds(kernels),
                "int_mm_us": gpu_microseconds(peer),
                "plan": str(kernels[0].plan),
            }


def _plans(m: int) -> Iterator[Plan]:
    if m <= 16:
        yield Plan(narrow=True, tokens=m)
    for tokens in (16, 32, 64, 128, 192, 256):
        if min(m / 12, 128) <= tokens < max(2 * m, 17):
            splits = (1, 2, 3, 4, 6, 8) if m < 4096 else (1,)
            yield from (Plan(tokens=tokens, splits=count) for count in splits)


def _time_plans(weights: Weights, m: int) -> dict[str, float]:
    x = weights.activations(m)
    if weights.scheme == "int8":
        parts = quantize("int8", x)
        kernels = weights.kernels(x=parts["codes"], x_stats=parts["stats"])
    else:
        kernels = weights.kernels(x=x)
    chosen = kernels[0]()["y"].clone()
    times = {}
    for plan in _plans(m):
        kernels[0].outputs["y"].fill_(float("nan"))
        try:
            y = kernels[0](plan)["y"]
        except NoSuchPlanError:
            continue
        if weights.scheme != "int8":
            weights.check(y, x)
        elif not torch.equal(y, chosen):
            raise AssertionError(f"int8 {weights.shape} M={m}: {plan} gives another result")
        calls = [functools.partial(kernel, plan) for kernel in kernels]
        times[str(kernels[0].plan)] = round(gpu_microseconds(calls, replays=5), 1)
    return times


def sweep() -> Iterator[Record]:
    """Times every plan, to fit the rule in kernels/cuda/matmul/plan.cc."""
    timing.PAUSE_SECONDS = 0.01
    for scheme, shape in itertools.product((AFFINE, "int8"), SHAPES + CLIFF_SHAPES):
        weights = Weights(scheme, torch.float16, shape)
        for m in (8, *BATCHES) if shape in SHAPES else (16, *CLIFF_BATCHES):
            times = _time_plans(weights, m)
            yield {"scheme": scheme, "n": shape[0], "k": shape[1], "m": m, "us": times}
