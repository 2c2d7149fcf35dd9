"""The CPU backend's kernels, beside their peers on the same cores."""

import functools
from collections.abc import Iterator

import peers
import torch
from bridge import Kernel, dequantize, quantize
from timing import Call, Record, copies_for, cpu_microseconds

SHAPE = (4096, 4096)
CODECS = ("affine:bits=4,group=64", "affine:bits=8,group=64", "nf4", "blockwise8")
MATMULS = ("affine:bits=4,group=64", "affine:bits=4,group=128", "int4", "nf4")
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def _with_new_outputs(kernel: Kernel) -> Call:
    """The peers allocate their results, and so pay for page faults. This does too."""

    def call() -> object:
        kernel.renew_outputs()
        return kernel()

    return call


def _codecs() -> Iterator[Record]:
    for scheme in CODECS:
        for name, dtype in DTYPES.items():
            values = (torch.randn(SHAPE) * 0.02).to(dtype)
            inputs = {"quantize": {"values": values}, "dequantize": quantize(scheme, values)}
            error = dequantize(scheme, dtype, SHAPE, inputs["dequantize"]).float() - values
            if error.norm() > 0.11 * values.float().norm():
                raise AssertionError(f"{scheme} {name}: wrong result")
            for op, parts in inputs.items():
                kernel = Kernel(op, scheme, dtype, SHAPE, parts)
                record: Record = {"op": op, "scheme": scheme, "dtype": name}
                record["us"] = cpu_microseconds([kernel])
                record["allocating_us"] = cpu_microseconds([_with_new_outputs(kernel)])
                if peer := peers.cpu_codec(op, scheme, values):
                    record |= {"peer": peer.name, "peer_us": cpu_microseconds([peer.call])}
                yield record


def _matmuls() -> Iterator[Record]:
    dense = [torch.randn(SHAPE) * 0.02 for _ in range(copies_for(4 * SHAPE[0] * SHAPE[1]))]
    x = torch.randn(1, SHAPE[1])
    # PyTorch and NumPy each bring their own BLAS.
    blas = min(
        cpu_microseconds([functools.partial(torch.mm, x, w.T) for w in dense]),
        cpu_microseconds([functools.partial(w.numpy().dot, x[0].numpy()) for w in dense]),
    )
    for scheme in MATMULS:
        for name, dtype in DTYPES.items():
            parts = quantize(scheme, dense[0].to(dtype)) | {"x": x.to(dtype)}
            kernels = [
                Kernel("matmul", scheme, dtype, SHAPE, {k: v.clone() for k, v in parts.items()})
                for _ in range(copies_for(SHAPE[0] * SHAPE[1] // 2))
            ]
            exact = parts["x"].float() @ dequantize(scheme, dtype, SHAPE, parts).float().T
            tolerance = torch.finfo(dtype).eps
            torch.testing.assert_close(kernels[0]()["y"].float(), exact, rtol=tolerance, atol=1e-4)
            record: Record = {"op": "matmul", "scheme": scheme, "dtype": name}
            yield record | {"us": cpu_microseconds(kernels), "peer": "f32 BLAS", "peer_us": blas}


def run() -> Iterator[Record]:
    yield from _codecs()
    yield from _matmuls()
