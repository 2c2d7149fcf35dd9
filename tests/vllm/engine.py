"""Runs in vLLM's environment. Saves, in each model's folder, its log-probabilities for a prompt."""

import json
import multiprocessing
import sys
from pathlib import Path

import torch
import vllm.v1.worker.cpu_worker  # noqa: F401  (slow to import, so the children share it)
from vllm import LLM, SamplingParams
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    unpack_quantized_values_into_int32 as unpack,
)
from vllm.platforms import PlatformEnum


class PlainInt4(linear.CPUWNA16LinearKernel):
    """vLLM's int4 kernel needs AVX-512. This multiplies the same loaded parameters without it."""

    def process_weights_after_loading(self, layer):
        kind = self.config.weight_type
        codes = unpack(layer.weight_packed, kind, 1).unflatten(1, (layer.weight_scale.shape[1], -1))
        zeros = (
            unpack(layer.weight_zero_point, kind, 0)[..., None] if self.config.zero_points else 8
        )
        layer.plain = ((codes - zeros) * layer.weight_scale[..., None]).flatten(1)

    def apply_weights(self, layer, x, bias=None):
        return torch.nn.functional.linear(x, layer.plain, bias)


def run(folder, tokens):
    if not hasattr(torch.ops._C, "cpu_gemm_wna16"):
        print("int4 is multiplied in PyTorch, since this CPU lacks AVX-512")
        linear._POSSIBLE_KERNELS[PlatformEnum.CPU].insert(0, PlainInt4)
    wanted = SamplingParams(max_tokens=1, prompt_logprobs=-1, detokenize=False)
    options = {"max_model_len": 64, "max_num_seqs": 1, "max_logprobs": -1, "dtype": "bfloat16"}
    options |= {"kv_cache_memory_bytes": 16 << 20, "gpu_memory_utilization": 0.1}
    # vLLM's own PyTorch form of this, since its compiled one needs AVX-512 too.
    options["compilation_config"] = {"custom_ops": ["all", "-quant_fp8"]}
    try:
        engine = LLM(folder, enforce_eager=True, skip_tokenizer_init=True, **options)
        (reply,) = engine.generate([{"prompt_token_ids": tokens}], wanted, use_tqdm=False)
        result = [
            [row[token].logprob for token in sorted(row)] for row in reply.prompt_logprobs[1:]
        ]
    except Exception as error:
        result = repr(error)
    Path(folder, "vllm.json").write_text(json.dumps(result))


if __name__ == "__main__":
    # A process can hold only one engine.
    for folder in sys.argv[2:]:
        child = multiprocessing.get_context("fork").Process(
            target=run, args=(folder, json.loads(sys.argv[1]))
        )
        child.start()
        child.join()
