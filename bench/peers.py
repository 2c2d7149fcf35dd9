"""Other libraries' kernels for the same work. One that is not installed is left out."""

import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

import torch
from timing import Call, copies_for

# For a batch size, the calls that rotate over the copies of the weights.
MatmulPeer = Callable[[int], list[Call]]


class Peer(NamedTuple):
    name: str
    call: Call


@functools.cache
def installed(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        print(f"{name} is left out: {error}")
        return None


def _unpack_uint4(packed: torch.Tensor) -> torch.Tensor:
    return torch.stack((packed >> 4, packed & 15), dim=-1).flatten(-2)


def _bitsandbytes_codec(op: str, scheme: str, values: torch.Tensor) -> Peer | None:
    bnb = installed("bitsandbytes.functional")
    if bnb is None:
        return None
    if scheme == "int8" and op == "quantize":
        return Peer("bitsandbytes", functools.partial(bnb.int8_vectorwise_quant, values))
    if scheme == "blockwise8":
        forward, back = bnb.quantize_blockwise, bnb.dequantize_blockwise
    elif scheme in ("nf4", "fp4"):
        forward = functools.partial(bnb.quantize_4bit, blocksize=64, quant_type=scheme)
        back = bnb.dequantize_4bit
    else:
        return None
    if op == "quantize":
        return Peer("bitsandbytes", functools.partial(forward, values))
    return Peer("bitsandbytes", functools.partial(back, *forward(values)))


def codec(op: str, scheme: str, values: torch.Tensor) -> Peer | None:
    """The peer for quantizing `values` on the GPU, or for dequantizing them again."""
    if scheme == "uint4" and op == "dequantize" and installed("triton"):
        packed = values[..., ::2] * 16 + values[..., 1::2]
        return Peer("torch.compile", functools.partial(torch.compile(_unpack_uint4), packed))
    return _bitsandbytes_codec(op, scheme, values)


def cpu_codec(op: str, scheme: str, values: torch.Tensor) -> Peer | None:
    """Likewise on the CPU, where each format has one library that writes it."""
    if not scheme.startswith("affine"):
        return _bitsandbytes_codec(op, scheme, values)
    mx = installed("mlx.core")
    if mx is None:
        return None
    fields = dict(item.split("=") for item in scheme.partition(":")[2].split(","))
    options = {"group_size": int(fields["group"]), "bits": int(fields["bits"]), "stream": mx.cpu}
    w = mx.array(values.float().numpy()).astype(
        getattr(mx, str(values.dtype).removeprefix("torch."))
    )
    parts = mx.quantize(w, **options)
    mx.eval(w, parts)
    if op == "quantize":
        return Peer("MLX", lambda: mx.eval(mx.quantize(w, **options)))
    return Peer("MLX", lambda: mx.eval(mx.dequantize(*parts, **options)))


def nf4_matmul(shape: Sequence[int]) -> MatmulPeer | None:
    bnb = installed("bitsandbytes")
    if bnb is None:
        return None
    random = functools.partial(torch.randn, device="cuda", dtype=torch.float16)
    quantize = functools.partial(bnb.functional.quantize_4bit, blocksize=64, quant_type="nf4")
    weights = [quantize(random(shape) * 0.02) for _ in range(copies_for(shape[0] * shape[1] // 2))]

    def calls(m: int) -> list[Call]:
        x = random(m, shape[1])
        return [functools.partial(bnb.matmul_4bit, x, w.t(), state) for w, state in weights]

    return calls
