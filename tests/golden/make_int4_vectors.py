"""Writes the ct_quantize vectors: int4 tensors as compressed-tensors itself quantizes them.

Needs torch, safetensors and compressed-tensors. The tests need only the files that it wrote.
"""

from pathlib import Path

import torch
from compressed_tensors.compressors.quantized_compressors.pack_quantized import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import quantize
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import save_file

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
GROUP = 32


def weights(dtype: torch.dtype) -> torch.Tensor:
    w = torch.randn(21, 4 * GROUP) * 0.05
    w[0] = 0
    w[1] = w[1].abs()
    w[2] = -w[2].abs()
    w[3] = 0.37
    w[4] *= 1e-6
    w[5] *= 1e-38
    w[6] *= 1e4
    w[7] = (torch.arange(4 * GROUP) % 31 - 15) / 2
    return w.to(dtype)


def quantized(w: torch.Tensor, symmetric: bool) -> dict[str, torch.Tensor]:
    args = QuantizationArgs(num_bits=4, strategy="group", group_size=GROUP, symmetric=symmetric)
    groups = w.unflatten(1, (-1, GROUP))
    scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), args)
    codes = quantize(w, scale, zero, args, dtype=torch.int8)
    parts = {"codes": pack_to_int32(codes, 4), "scales": scale}
    if not symmetric:
        parts["zeros"] = pack_to_int32(zero, 4, packed_dim=0).contiguous()
    return parts


def main() -> None:
    torch.manual_seed(0)
    for name, dtype in DTYPES.items():
        tensors = {"w": weights(dtype)}
        for prefix, symmetric in (("symmetric", True), ("asymmetric", False)):
            for part, tensor in quantized(tensors["w"], symmetric).items():
                tensors[f"{prefix}.{part}"] = tensor
        save_file(tensors, Path(__file__).parent / f"ct_quantize_g{GROUP}_{name}.safetensors")


if __name__ == "__main__":
    main()
