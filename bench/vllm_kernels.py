"""vLLM's GPU matmuls, on the parts that quantd writes.

They come from an installed vLLM, or from the libraries that QUANTD_VLLM_KERNELS lists.
"""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import peers
import torch

Product = Callable[[torch.Tensor], torch.Tensor]
# Of e4m3 codes and a scale for each of their rows.
Fp8Product = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
Parts = Mapping[str, torch.Tensor]
# The ids of vLLM's ScalarTypes uint4b8 and float4_e2m1f.
_INT4, _FP4 = 1125899907892224, 562949953487106


@functools.cache
def installed() -> bool:
    libraries = os.environ.get("QUANTD_VLLM_KERNELS")
    if not libraries:
        return peers.installed("vllm._custom_ops") is not None
    for library in libraries.split(os.pathsep):
        torch.ops.load_library(library)
    return True


def operators() -> Any:
    return torch.ops._C


def _transposed_in_squares(scales: torch.Tensor, side: int) -> torch.Tensor:
    return scales.reshape(-1, side, side).mT.reshape(scales.shape)


def marlin(scheme: str, dtype: torch.dtype, parts: Parts) -> Product:
    """For symmetric int4 in groups, mxfp4 and nvfp4."""
    words = parts["codes"].view(torch.int32)
    n, k = len(words), 8 * words.shape[1]
    codes = operators().gptq_marlin_repack(words.T.contiguous(), k, n, 4)
    scales, gain, kind = _transposed_in_squares(parts["scales"].T, 8), None, _FP4
    if scheme == "mxfp4":
        scales = _transposed_in_squares(scales, 2).view(torch.float8_e8m0fnu)
    elif scheme == "nvfp4":
        # It wants the exponent and first mantissa bits of an f16 that is 2^7 times the scale.
        halves = _transposed_in_squares(scales, 2).view(torch.float8_e4m3fn).half() * 2**7
        scales = (halves.view(torch.int16) >> 7).to(torch.uint8).view(torch.float8_e4m3fn)
        gain = 2.0 ** (119 if dtype == torch.bfloat16 else 7) / parts["global_scale"]
    else:
        kind = _INT4
    count = 4 * torch.cuda.get_device_properties().multi_processor_count
    locks = torch.zeros(count, dtype=torch.int32, device="cuda")
    weights = (None, codes, None, scales, gain, None, locks, kind)
    return lambda x: operators().marlin_gemm(x, *weights, len(x), n, k, False, True, False)


def machete(scheme: str, dtype: torch.dtype, parts: Parts) -> Product:
    """For symmetric int4 in groups, on Hopper."""
    words, scales = parts["codes"].view(torch.int32), parts["scales"].T.contiguous()
    codes = operators().machete_prepack_B(words.T, dtype, _INT4, dtype)
    weights = (codes, _INT4, None, scales, None, 8 * words.shape[1] // len(scales))
    return lambda x: operators().machete_mm(x, *weights, None, None, None)


def cutlass_fp8(dtype: torch.dtype, parts: Parts) -> Fp8Product:
    """For fp8 with a scale for each channel."""
    codes, scales = parts["codes"].view(torch.float8_e4m3fn).T, parts["scales"].float()

    def multiply(x: torch.Tensor, gains: torch.Tensor) -> torch.Tensor:
        y = x.new_empty((len(x), len(scales)), dtype=dtype)
        operators().cutlass_scaled_mm(y, x, codes, gains, scales, None)
        return y

    return multiply


def cutlass_w4a8(parts: Parts) -> tuple[Fp8Product, torch.Tensor]:
    """For symmetric int4 in groups of 128. Its scales are e4m3, so it has weights of its own."""
    words, scales = parts["codes"].view(torch.int32), parts["scales"].float()
    # A level of -8 times its scale must fit e4m3 too.
    channels = scales.abs().amax(1, keepdim=True) / (448 / 8)
    narrow = (scales / channels).to(torch.float8_e4m3fn)
    levels = (words[..., None] >> torch.arange(0, 32, 4, device="cuda") & 15).flatten(1) - 8
    products = levels * narrow.float().repeat_interleave(128, 1)
    dense = products.to(torch.float8_e4m3fn).float() * channels
    codes = operators().cutlass_encode_and_reorder_int4b((words ^ -0x77777778).T)
    packed = operators().cutlass_pack_scale_fp8(narrow.T.contiguous())

    def multiply(x: torch.Tensor, gains: torch.Tensor) -> Any:
        return operators().cutlass_w4a8_mm(x, codes, packed, 128, channels, gains, None, None)

    return multiply, dense
