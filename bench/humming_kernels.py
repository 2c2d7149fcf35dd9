"""Humming's matmuls, with its own quantizer and the entry of its default table for each M."""

import functools
import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from timing import Call, copies_for

_FORMATS: dict[str, dict[str, object]] = {
    "int4": {"dtype": "uint4", "group_size": 128},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "nvfp4": {
        "dtype": "float4e2m1",
        "group_size": 16,
        "scale_dtype": "float8e4m3",
        "scale_2_type": "tensor",
    },
}


class Humming:
    """`values` is a layer's weights, or those of each expert. With `fp8`, `x` is in e4m3."""

    def __init__(self, scheme: str, values: torch.Tensor, *, fp8: bool = False) -> None:
        from humming.layer import HummingLayer

        experts = len(values) if values.dim() == 3 else None
        self._kind = "indexed" if experts else "dense"
        with torch.device("cuda"):
            self._layer = layer = HummingLayer(
                *values.shape[-2:],
                weight_config=dict(_FORMATS[scheme]),
                input_config={"dtype": "float8e4m3"} if fp8 else None,
                torch_dtype=values.dtype,
                num_experts=experts,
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

    def tuning(self, m: int) -> Any:
        from humming.tune import get_heuristics_config

        # Its table has an entry for each M below 8, and then for each multiple.
        rows = m if m < 8 else m + -m % 8
        return get_heuristics_config(self._layer.humming_config, shape_m=rows, gemm_type=self._kind)

    def _configs(self, m: int) -> dict[str, str]:
        configs = {"compute_config": {"gemm_type": self._kind}, "tuning_config": self.tuning(m)}
        return {name: json.dumps(config) for name, config in configs.items()}

    def compile(self, m: int) -> None:
        from humming.kernel.humming import HummingKernel

        layer = self._layer.humming_config.to_str()
        HummingKernel.prepare_kernels(layer, **self._configs(m), device=0)

    def products(self, m: int) -> list[Callable[..., torch.Tensor]]:
        """One for each copy of the weights. It takes `x`, and any more of Humming's arguments."""
        from humming.forward import humming_forward

        layer, configs = self._layer, self._configs(m)
        return [
            functools.partial(
                humming_forward, layer.humming_config, locks=layer.locks, **configs, **parts
            )
            for parts in self._copies
        ]

    def calls(self, x: torch.Tensor, **more: torch.Tensor) -> list[Call]:
        return [functools.partial(product, x, **more) for product in self.products(len(x))]


def compile_all(layers: Iterable[Humming], batches: Sequence[int]) -> None:
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(one.compile, m) for one, m in itertools.product(layers, batches)]
        for job in jobs:
            job.result()
