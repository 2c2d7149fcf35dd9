"""ggml's types and the microscaled formats on the GPU: their searches, and their matmuls."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import peers
import torch
import vllm_kernels
from bridge import Kernel
from codec_suite import SEARCHED
from matmul_suite import AFFINE, BATCHES, SHAPES, Weights
from timing import Call, Record, copies_for, eager_microseconds, gpu_microseconds

FP4 = ("mxfp4", "nvfp4")
# Each beside affine weights of about its width.
GGML = {"q4_0": AFFINE, "q4_k": AFFINE} | dict.fromkeys(["q6_k", "q8_0"], "affine:bits=8,group=128")
DTYPE = torch.bfloat16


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


def _checked(calls: Sequence[Call], x: torch.Tensor, dense: torch.Tensor) -> float:
    y: Any = calls[0]()
    exact = torch.mm(x, dense.T, out_dtype=torch.float32)
    if not (y - exact).norm() < 0.01 * exact.norm():
        raise AssertionError(f"a peer's product is wrong, for {dense.shape} and M={len(x)}")
    return gpu_microseconds(calls)


class Humming:
    """With its own quantizer, and the entry of its default table for each M."""

    def __init__(self, scheme: str, values: torch.Tensor) -> None:
        from humming.layer import HummingLayer

        config = {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}
        if scheme == "nvfp4":
            config |= {"group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"}
        with torch.device("cuda"):
            self._layer = layer = HummingLayer(
                *values.shape, weight_config=config, torch_dtype=DTYPE
            )
        layer.load_from_unquantized(values)
        self.dense = layer.weight_schema.dequant_tensors(layer.state_dict()).to(DTYPE)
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

    def compiler(self, m: int) -> Callable[[], object]:
        from humming.kernel.humming import HummingKernel

        layer = self._layer.humming_config.to_str()
        return functools.partial(HummingKernel.prepare_kernels, layer, **self._configs(m), device=0)

    def calls(self, x: torch.Tensor) -> list[Call]:
        from humming.forward import humming_forward

        layer, configs = self._layer, self._configs(len(x))
        return [
            functools.partial(
                humming_forward, layer.humming_config, x, locks=layer.locks, **configs, **parts
            )
            for parts in self._copies
        ]


def fp4_matmuls() -> Iterator[Record]:
    cases = {(scheme, shape): Weights(scheme, DTYPE, shape) for scheme in FP4 for shape in SHAPES}
    hummings = {}
    if peers.installed("humming"):
        hummings = {case: Humming(case[0], weights.dense) for case, weights in cases.items()}
    with ThreadPoolExecutor() as pool:
        jobs = [one.compiler(m) for one, m in itertools.product(hummings.values(), BATCHES)]
        list(pool.map(lambda job: job(), jobs))
    for case, weights in cases.items():
        try:
            marlins = [vllm_kernels.marlin(case[0], DTYPE, parts) for parts in weights.copies]
        except ImportError as error:
            print(f"Marlin is left out: {error}")
            marlins = []
        for m in BATCHES:
            record, x = weights.measure(m), torch.randn(m, case[1][1], device="cuda").to(DTYPE)
            if calls := [functools.partial(marlin, x) for marlin in marlins]:
                record["marlin_us"] = _checked(calls, x, weights.dense)
            if humming := hummings.get(case):
                record["humming_us"] = _checked(humming.calls(x), x, humming.dense)
            yield record
