"""Tiny exports in vLLM, against the same weights as floats in transformers."""

import json
import os
from pathlib import Path

import pytest
import tiny
import torch
from from_vllm import TRIED
from programs import ROOT, Server, run
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

PROMPT = list(range(3, 19))
DYNAMIC = ["--activations", "dynamic"]
# With the relative error that bf16, and quantized activations, add to the logits.
EXPORTS = {
    "int4": (["--scheme", "int4"], 0.03),
    "asymmetric": (["--scheme", "int4:group=64,symmetric=false"], 0.03),
    "int8": (["--scheme", "int8", *DYNAMIC], 0.05),
    "fp8": (["--scheme", "fp8:scale=channel", *DYNAMIC], 0.12),
    "mixed": (["--scheme", "int4:group=32", "--rule", r"\.0\..*(k|qkv)_proj=w8", *DYNAMIC], 0.05),
    "part": (["--scheme", "int4", "--exclude", r"\.1\..*(v|qkv)_proj"], 0.03),
}
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
}


def halve_int8(path):
    """Without VNNI, oneDNN adds pairs of products in 16 bits, which only codes of 7 bits fit."""
    tensors = {key: x.clone() for key, x in load_file(path).items()}
    for key in [key for key, x in tensors.items() if x.dtype == torch.int8]:
        tensors[key] >>= 1
        tensors[f"{key}_scale"] *= 2
    save_file(tensors, path, {"format": "pt"})


@pytest.fixture(scope="module", params=TRIED)
def folder(request, tmp_path_factory):
    """vLLM is slow to start, so one command runs all of a type's exports."""
    root = tmp_path_factory.mktemp(request.param)
    tiny.build(request.param).bfloat16().save_pretrained(root / "original")
    with Server() as server:
        for name, (flags, _) in EXPORTS.items():
            report = server.quantctl("quantize", root / "original", root / name, *flags)
            assert "Loads in vLLM" in report
            if "vnni" not in Path("/proc/cpuinfo").read_text():
                halve_int8(root / name / "model.safetensors")
            server.quantctl("dequantize", root / name, root / f"{name}.plain")
    engine = [ROOT / "build/tools/vllm/bin/python", Path(__file__).with_name("engine.py")]
    print(run(*engine, PROMPT, *(root / name for name in EXPORTS), env=os.environ | ENVIRONMENT))
    return root


@pytest.mark.parametrize("name", EXPORTS)
def test_vllm_gives_the_logits_of_the_quantized_weights(folder, name):
    result = json.loads((folder / name / "vllm.json").read_text())
    assert isinstance(result, list), result
    plain = AutoModelForCausalLM.from_pretrained(folder / f"{name}.plain", dtype=torch.float32)
    logits = plain(torch.tensor([PROMPT])).logits[0, :-1].detach()
    got, expected = (x - x.mean(-1, keepdim=True) for x in (torch.tensor(result), logits))
    error = (got - expected).norm() / expected.norm()
    print(f"the logits differ by {error:.2g}")
    assert error < EXPORTS[name][1]
