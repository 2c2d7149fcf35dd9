"""Writes the vectors of w8 and gptq8 with compressed-tensors and vLLM, and lists them."""

import json
from importlib.metadata import version
from pathlib import Path

import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import save_file
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.scalar_type import scalar_types

HERE = Path(__file__).parent
TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def w8(dtype):
    w = torch.randn(12, 200) * torch.logspace(-4, 2, 12)[:, None]
    w[3], w[4] = 0, (torch.arange(200) - 127.5) / 128
    w = w.to(dtype)
    arguments = QuantizationArgs(num_bits=8, type="int", symmetric=True, strategy="channel")
    scale, zero = calculate_qparams(w.amin(1, keepdim=True), w.amax(1, keepdim=True), arguments)
    codes = quantize(w, scale, zero, arguments, dtype=torch.int8)
    return {"w": w, "weight": codes, "weight_scale": scale, "dq": dequantize(codes, scale)}


def gptq8(ordered):
    k, n = 128, 20
    values, codes, scales, zeros = quant_utils.quantize_weights(
        torch.randn(k, n).half(), scalar_types.uint8, 32, zero_points=True
    )
    order = torch.randperm(k) if ordered else torch.arange(k)
    return {
        "qweight": quant_utils.gptq_pack(codes[order], 8, k, n),
        # Version 1 of the format stores each less one.
        "qzeros": quant_utils.pack_cols((zeros - 1) % 256, 8, k // 32, n),
        "scales": scales,
        "g_idx": (order // 32).int(),
        "dq": values[order].T,
    }


def main():
    torch.manual_seed(0)
    library = f"compressed-tensors {version('compressed-tensors')}"
    cases = [("ct_int8", name, library, w8(dtype)) for name, dtype in TYPES.items()]
    library = "vLLM 0.32.0, quant_utils"
    cases += [("gptq8", name, library, gptq8(name == "actorder")) for name in ("plain", "actorder")]
    manifest = json.loads((HERE / "manifest.json").read_text())
    listed = [case for case in manifest["cases"] if case["scheme"] not in ("ct_int8", "gptq8")]
    for scheme, variant, library, tensors in cases:
        name = f"{scheme}_{variant}"
        save_file({key: x.contiguous() for key, x in tensors.items()}, HERE / f"{name}.safetensors")
        entry = {"name": name, "file": f"{name}.safetensors", "scheme": scheme, "producer": library}
        listed.append(entry | {"tensors": {"dq": {"compare": "bit-exact"}}})
    lines = ",\n".join(map(json.dumps, listed))
    text = f'{{"about": {json.dumps(manifest["about"])},\n"cases": [\n{lines}\n]}}\n'
    (HERE / "manifest.json").write_text(text)


if __name__ == "__main__":
    main()
