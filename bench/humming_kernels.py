"""Humming's matmuls, with its own quantizer and the entry of its default table for each M."""

import functools
import itertools
import json
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from timing import Call, copies_for

_FORMATS: dict[str, dict[str, object]] = {
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "nvfp4": {
        "dtype": "float4e2m1",
        "group_size": 16,
        "scale_dtype": "float8e4m3",
        "scale_2_type": "tensor",
    },
}


class Humming:
    def __init__(self, scheme: str, values: torch.Tensor) -> None:
        from humming.layer import HummingLayer

        with torch.device("cuda"):
            self._layer = layer = HummingLayer(
                *values.shape, weight_config=dict(_FORMATS[scheme]), torch_dtype=values.dtype
            )
        layer.load_from_unquantized(values)
        self.dense = layer.weight_schema.dequant_tensors(layer.state_dict()).to(values.dtype)
        layer.transform()
        names = ("weight", "weight_scale", "weight_scale_2")
        parts = {name: part for name in names if (part := getattr(layer, name, None)) is not None}
        self._copies = [
            {name: part.clone() for name, part in parts.items()}
            for _ in range(copies_for(values.numel() // 2))
        ]

    def _configs(self, m: int) -> dict[str, str]:
        from humming.tune import get_heuristics_config

        tuning = get_heuristics_config(self._layer.humming_config, shape_m=m, gemm_type="dense")
        return {"compute_config": '{"gemm_type": "dense"}', "tuning_config": json.dumps(tuning)}

    def compile(self, m: int) -> None:
        from humming.kernel.humming import HummingKernel

        layer = self._layer.humming_config.to_str()
        HummingKernel.prepare_kernels(layer, **self._configs(m), device=0)

    def calls(self, x: torch.Tensor) -> list[Call]:
        from humming.forward import humming_forward

        layer, configs = self._layer, self._configs(len(x))
        return [
            functools.partial(
                humming_forward, layer.humming_config, x, locks=layer.locks, **configs, **parts
            )
            for parts in self._copies
        ]


def compile_all(layers: Iterable[Humming], batches: Sequence[int]) -> None:
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(one.compile, m) for one, m in itertools.product(layers, batches)]
        for job in jobs:
            job.result()
