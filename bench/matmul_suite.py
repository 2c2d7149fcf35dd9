"""QuantizedMatmul on the GPU, against dense cuBLAS and the quantized peers."""

import functools
from collections.abc import Iterator, Sequence

import peers
import torch
from bridge import Kernel, dequantize, name_of, quantize, size_of
from timing import Record, copies_for, gpu_microseconds

SHAPES = ((4096, 4096), (14336, 4096), (8192, 28672))
BATCHES = (1, 16, 64, 256, 4096)
AFFINE = "affine:bits=4,group=128"
OTHER_FORMATS = (
    "affine:bits=2,group=128",
    "affine:bits=8,group=128",
    "rowwise:bits=4",
    "rowwise:bits=8",
    "blockwise8",
    "fp8:scale=channel",
    "fp8:scale=block",
)


def random(shape: Sequence[int], dtype: torch.dtype, scale: float = 1.0) -> torch.Tensor:
    return (torch.randn(tuple(shape), device="cuda") * scale).to(dtype)


def product(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """x Wᵀ, with sums and a result in f32."""
    if x.dtype == weights.dtype != torch.float32:
        return torch.mm(x, weights.T, out_dtype=torch.float32)
    return x.float() @ weights.float().T


def check_norm(y: torch.Tensor, x: torch.Tensor, weights: torch.Tensor, share: float) -> None:
    """Holds the error's norm to `share` of the product's."""
    exact = product(x, weights)
    if not (error := float((y - exact).norm() / exact.norm())) < share:
        raise AssertionError(f"the product of {x.shape} and {weights.shape} is off by {error}")


class Weights:
    """Random quantized weights, in enough copies to rotate past L2. `shape` is N by K."""

    def __init__(
        self, scheme: str, dtype: torch.dtype, shape: Sequence[int], *, transpose: bool = True
    ) -> None:
        self.scheme, self.dtype, self.shape, self.transpose = scheme, dtype, shape, transpose
        self._stored = stored = shape if transpose else shape[::-1]
        # Weights have no outliers of their own, and Quantize writes no `g_idx`.
        plain = "int8" if scheme.startswith("int8") else scheme
        first = quantize(plain.replace("g_idx=true", "g_idx=false"), random(stored, dtype, 0.02))
        if "g_idx=true" in scheme:
            span = stored[1] // first["scales"].shape[1]
            first["g_idx"] = torch.randperm(stored[1], device="cuda", dtype=torch.int32) // span
        self.size = size_of(first)
        # The fast kernels do not round these weights to their type.
        unrounded = scheme == "nvfp4" and transpose
        exact = dequantize(plain, torch.float32 if unrounded else dtype, stored, first)
        self._exact = exact if transpose else exact.T
        self.dense = self._exact.to(dtype)
        self.copies = [
            {name: part.clone() for name, part in first.items()}
            for _ in range(copies_for(self.size))
        ]

    def kernels(
        self, portable: bool = False, fp8: bool = False, **inputs: torch.Tensor
    ) -> list[Kernel]:
        """One for each copy. They write to one output, as the peers do."""
        problem = ("matmul", self.scheme, self.dtype, self._stored)
        kernels: list[Kernel] = []
        for parts in self.copies:
            kernels.append(
                Kernel(
                    *problem, parts | inputs, portable=portable, transpose=self.transpose, fp8=fp8
                )
            )
            kernels[-1].renew_outputs(kernels[0].outputs)
        return kernels

    def activations(self, m: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """One column in 512 is an outlier, where the scheme has a threshold."""
        x = random((m, self.shape[1]), dtype or self.dtype)
        if "threshold" in self.scheme:
            x[:, ::512] = 8
        return x

    def measure(
        self, m: int, dtype: torch.dtype | None = None, *, portable: bool = False
    ) -> Record:
        x = self.activations(m, dtype)
        kernels = self.kernels(portable, x=x)
        self.check(kernels[0]()["y"], x)
        return self.record(m) | {"us": gpu_microseconds(kernels), "plan": kernels[0].plan}

    def record(self, m: int) -> Record:
        cell: Record = {
            "scheme": self.scheme,
            "dtype": name_of(self.dtype),
            "transpose": self.transpose,
        }
        return cell | {"n": self.shape[0], "k": self.shape[1], "m": m, "weight_bytes": self.size}

    def check(self, y: torch.Tensor, x: torch.Tensor) -> None:
        """Holds every element to the f32 product, within its own rounding and the sum's."""
        if self.scheme.startswith("int8") and self.transpose:
            # The tests hold it to the CPU backend's bytes. Here `x` is not yet quantized.
            return check_norm(y, x, self._exact, 0.03)
        exact = product(x, self._exact)
        summing = 8 * x.shape[1] ** 0.5 * 2**-24
        norms = x.float().norm(dim=1)[:, None] * self.dense.float().norm(dim=1)
        bound = exact.abs() * torch.finfo(y.dtype).eps / 2 + norms * summing
        if not bool(((y.float() - exact).abs() <= bound).all()):
            raise AssertionError(f"{self.scheme} {self.shape} M={x.shape[0]}: wrong result")


def dense_microseconds(shape: Sequence[int], m: int, dtype: torch.dtype = torch.float16) -> float:
    x = random((m, shape[1]), dtype)
    y = x.new_empty((m, shape[0]))
    copies = [
        random(shape, x.dtype, 0.02)
        for _ in range(copies_for(dtype.itemsize * shape[0] * shape[1]))
    ]
    return gpu_microseconds([functools.partial(torch.mm, x, w.T, out=y) for w in copies])


def nf4() -> Iterator[Record]:
    for shape in SHAPES:
        weights, peer = Weights("nf4", torch.float16, shape), peers.nf4_matmul(shape)
        for m in BATCHES:
            times = {"bitsandbytes_us": gpu_microseconds(peer(m))} if peer else {}
            yield weights.measure(m) | times


def other_formats() -> Iterator[Record]:
    for scheme in OTHER_FORMATS:
        weights = Weights(scheme, torch.float16, SHAPES[-1])
        for m in (1, 16):
            yield weights.measure(m)


def prepack() -> Iterator[Record]:
    for n, k in SHAPES:
        kernels = Weights(AFFINE, torch.float16, (n, k)).kernels(x=random((1, k), torch.float16))
        yield {"n": n, "k": k, "us": gpu_microseconds([kernel.prepack for kernel in kernels])}


def w8a8() -> Iterator[Record]:
    for n, k in SHAPES:
        weights = Weights("int8", torch.float16, (n, k))
        bias = random((n,), torch.float16)
        for m in BATCHES[2:]:
            x = quantize("int8", random((m, k), torch.float16))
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
                "plan": kernels[0].plan,
            }
