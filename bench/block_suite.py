"""ggml's types on the GPU: their searches, and their matmuls."""

from collections.abc import Iterator

import torch
from bridge import Kernel
from codec_suite import SEARCHED
from matmul_suite import AFFINE, SHAPES, Weights
from timing import Record, eager_microseconds

# Each beside affine weights of about its width.
GGML = {"q4_0": AFFINE, "q4_k": AFFINE} | dict.fromkeys(["q6_k", "q8_0"], "affine:bits=8,group=128")


def searches() -> Iterator[Record]:
    """Billions of weights a second, by ggml's rules. The first rows are held to the CPU's bytes."""
    values = (torch.randn(SHAPES[1], device="cuda") * 0.02).half()
    importance = torch.randn(values.shape[1], device="cuda").exp()
    for scheme in SEARCHED:
        record: Record = {"scheme": scheme}
        for name, more in (("plain", {}), ("importance", {"importance": importance})):
            kernel = Kernel(
                "quantize", scheme, values.dtype, values.shape, {"values": values} | more
            )
            few = {key: one.cpu() for key, one in ({"values": values[:512]} | more).items()}
            expected = Kernel("quantize", scheme, values.dtype, few["values"].shape, few)()["codes"]
            if not torch.equal(kernel()["codes"][:512].cpu(), expected):
                raise AssertionError(f"{scheme}, {name}: the bytes differ from the CPU backend's")
            record[name] = values.numel() / eager_microseconds(kernel) / 1e3
        yield record


def ggml_matmuls() -> Iterator[Record]:
    for shape in SHAPES:
        weights = {one: Weights(one, torch.float16, shape) for one in {*GGML, *GGML.values()}}
        for m in (1, 16):
            times = {scheme: one.measure(m) for scheme, one in weights.items()}
            for scheme, affine in GGML.items():
                yield times[scheme] | {
                    f"affine_{key}": times[affine][key] for key in ("us", "weight_bytes")
                }
