"""vLLM's own GPU kernels multiply what quantd writes."""

import importlib
import sys

import pytest
import torch
from programs import ROOT


@pytest.fixture(scope="module")
def kernels():
    sys.path.append(str(ROOT / "bench"))
    module = importlib.import_module("vllm_kernels")
    if not module.installed():
        pytest.skip("vLLM is not installed, and QUANTD_VLLM_KERNELS is not set")
    return module


@pytest.mark.parametrize("method", ["search", "gptq"])
@pytest.mark.parametrize(
    ("kernel", "scheme", "dtype"),
    [
        *(("marlin", f"int4:group={group}", torch.bfloat16) for group in (32, 64, 128)),
        ("marlin", "int4", torch.float16),
        ("marlin", "mxfp4", torch.bfloat16),
        ("marlin", "nvfp4", torch.bfloat16),
        ("machete", "int4", torch.bfloat16),
        ("machete", "int4:group=64", torch.float16),
    ],
)
def test_every_weight_is_the_one_that_we_decode(local, kernels, kernel, scheme, dtype, method):
    if kernel == "machete" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("Machete needs a Hopper GPU")
    w, x = (torch.randn(rows, 512, device="cuda").to(dtype) for rows in (256, 2000))
    options = {"activations": x} if method == "gptq" else {}
    quantized = local.quantize(w / 50, scheme, method=method, **options)
    if scheme.startswith("int4"):
        assert 0.3 < (quantized.parts["scales"] < 0).float().mean() < 0.7
    product, dense = (
        getattr(kernels, kernel)(scheme, dtype, quantized.parts),
        local.dequantize(quantized),
    )
    # Marlin applies NVFP4's global scale to its sums.
    rounding = torch.finfo(dtype).eps if scheme == "nvfp4" else 0
    identity = torch.eye(512, dtype=dtype, device="cuda")
    for rows in (1, 16, 512):
        torch.testing.assert_close(product(identity[:rows]), dense.T[:rows], rtol=rounding, atol=0)
        exact = x[:rows].float() @ dense.float().T
        assert (product(x[:rows]) - exact).norm() < torch.finfo(dtype).eps * exact.norm()
