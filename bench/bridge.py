"""Runs the server's kernels on PyTorch tensors, through libquantd_bench.so."""

import ctypes
import enum
import functools
import json
import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch

DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "u8": torch.uint8,
    "i8": torch.int8,
    "u32": torch.int32,
    "i32": torch.int32,
    "i64": torch.int64,
    "f8_e4m3": torch.uint8,
}

Parts = dict[str, torch.Tensor]


class Phase(enum.IntEnum):
    """Which of a matmul's kernels run. The product reads what the staging of `x` last left."""

    ALL = 0
    STAGING = 1
    PRODUCT = 2


class _Override(ctypes.Structure):
    _fields_ = (("portable", ctypes.c_bool), ("phase", ctypes.c_uint8), ("plan", ctypes.c_int))


class _Buffers(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_void_p)
        for name in ("inputs", "outputs", "constants", "workspace", "scratch", "fault", "weights")
    )


@functools.cache
def _library() -> ctypes.CDLL:
    default = Path(__file__).parents[1] / "build/bin/libquantd_bench.so"
    library = ctypes.CDLL(os.environ.get("QUANTD_BENCH_LIBRARY", str(default)))
    results = {
        ctypes.c_void_p: ("QuantdCreate", "QuantdCudaCreateExperts"),
        ctypes.c_char_p: ("QuantdDescribe", "QuantdCudaPlans"),
        ctypes.c_int64: (
            *("QuantdCpuScratchBytes", "QuantdCudaScratchBytes", "QuantdCudaWorkspaceBytes"),
        ),
    }
    for result, names in results.items():
        for name in names:
            if hasattr(library, name):
                getattr(library, name).restype = result
    return library


@functools.cache
def _scratch(device: torch.device, bits: int) -> torch.Tensor:
    return torch.empty(1 << bits, dtype=torch.uint8, device=device)


def name_of(dtype: torch.dtype) -> str:
    return next(name for name, known in DTYPES.items() if known == dtype)


def _info(dtype: torch.dtype, shape: Sequence[int]) -> dict[str, object]:
    return {"dtype": name_of(dtype), "shape": list(shape)}


def _stream() -> ctypes.c_void_p:
    return ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)


def _pointers(parts: Parts) -> ctypes.Array[ctypes.c_void_p]:
    return (ctypes.c_void_p * len(parts))(*(part.data_ptr() for part in parts.values()))


class _Program:
    """One operation bound to its inputs, on their device. Calling it fills `outputs`."""

    def __init__(
        self, create: str, request: object, inputs: Mapping[str, torch.Tensor], portable: bool
    ) -> None:
        self._library = _library()
        self._problem = ctypes.c_void_p(
            getattr(self._library, create)(json.dumps(request).encode())
        )
        if not self._problem:
            raise ValueError(f"not a valid operation: {request}")
        weakref.finalize(self, self._library.QuantdDestroy, self._problem)
        self._described = described = json.loads(self._library.QuantdDescribe(self._problem))

        self._device = next(iter(inputs.values())).device
        self.inputs: Parts = {part["name"]: inputs[part["name"]] for part in described["inputs"]}
        self._buffers = _Buffers()
        self._input_pointers = _pointers(self.inputs)
        self._buffers.inputs = ctypes.addressof(self._input_pointers)
        self.renew_outputs()
        for output in self.outputs.values():
            output.view(torch.uint8).fill_(0xFF)
        self._override = _Override(portable)
        self._kept: dict[str, torch.Tensor] = {}
        self._keep("constants", torch.tensor(described["constants"], dtype=torch.uint8))
        self._keep("fault", torch.zeros(1, dtype=torch.int64))
        self.use_plan(-1)

    def __call__(self, phase: Phase = Phase.ALL) -> Parts:
        if self._device.type == "cpu":
            self._library.QuantdCpuRun(self._problem, ctypes.byref(self._buffers))
        else:
            self._override.phase = phase
            self._launch("QuantdCudaRun", ctypes.byref(self._override))
        return self.outputs

    def renew_outputs(self, shared: Parts | None = None) -> None:
        """Allocates the outputs afresh, or takes another program's."""
        empty = functools.partial(torch.empty, device=self._device)
        self.outputs: Parts = shared or {
            part["name"]: empty(part["shape"], dtype=DTYPES[part["dtype"]])
            for part in self._described["outputs"]
        }
        self._output_pointers = _pointers(self.outputs)
        self._buffers.outputs = ctypes.addressof(self._output_pointers)

    def use_plan(self, index: int) -> None:
        """Takes one of a matmul's `plans`, or with -1 the planner's choice."""
        self._override.plan = index
        if self._device.type == "cpu":
            size = self._library.QuantdCpuScratchBytes(self._problem)
        else:
            size = self._library.QuantdCudaScratchBytes(self._problem, ctypes.byref(self._override))
        self._keep("scratch", _scratch(self._device, size.bit_length()))

    def prepack(self) -> None:
        """Repeats the repacking of the weights, which the constructor has done once."""
        self._launch("QuantdCudaSetup")

    def _launch(self, name: str, *arguments: object) -> None:
        function = getattr(self._library, name)
        if error := function(self._problem, ctypes.byref(self._buffers), *arguments, _stream()):
            raise RuntimeError(f"CUDA error {error}")

    def _allocate(self, name: str, size: int) -> None:
        self._keep(name, torch.empty(size, dtype=torch.uint8, device=self._device))

    def _keep(self, name: str, tensor: torch.Tensor) -> None:
        self._kept[name] = tensor.to(self._device)
        setattr(self._buffers, name, self._kept[name].data_ptr())


class Kernel(_Program):
    """Quantize, Dequantize or QuantizedMatmul. With `fp8`, a matmul quantizes its `x`."""

    def __init__(
        self,
        op: str,
        scheme: str,
        dtype: torch.dtype,
        shape: Sequence[int],
        inputs: Mapping[str, torch.Tensor],
        *,
        portable: bool = False,
        transpose: bool = True,
        fp8: bool = False,
    ) -> None:
        request = {"op": op, "scheme": scheme, "bias": "bias" in inputs} | _info(dtype, shape)
        request |= {"transpose": transpose, "fp8": fp8}
        for name in inputs.keys() & {"x", "importance"}:
            request[name] = _info(inputs[name].dtype, inputs[name].shape)
        super().__init__("QuantdCreate", request, inputs, portable)
        if self._device.type != "cpu" and (
            size := self._library.QuantdCudaWorkspaceBytes(self._problem)
        ):
            self._allocate("workspace", size)
            self.prepack()

    @property
    def plan(self) -> str:
        """The name of the planner's choice for a matmul."""
        return str(self._planning()["chosen"])

    @property
    def plans(self) -> dict[str, float]:
        """All that it chooses from, and what it expects each to cost."""
        return dict(self._planning()["all"])

    def _planning(self) -> Any:
        return json.loads(
            self._library.QuantdCudaPlans(self._problem, ctypes.byref(self._override))
        )


class Experts(_Program):
    """A layer of gated experts on the GPU. It needs `put` or `share` before it is called."""

    def __init__(
        self, scheme: str, count: int, inner: int, inputs: Parts, *, portable: bool = False
    ) -> None:
        x = inputs["x"]
        shapes = ((inner, x.shape[1]), (inner, x.shape[1]), (x.shape[1], inner))
        request = {
            "layers": [{"scheme": scheme} | _info(x.dtype, shape) for shape in shapes],
            "count": count,
            "x": _info(x.dtype, x.shape),
            "top_k": inputs["experts"].shape[1],
        }
        super().__init__("QuantdCudaCreateExperts", request, inputs, portable)

    def put(self, layers: Sequence[Parts]) -> Self:
        """Takes the gate, up and down layers of each expert in turn."""
        self._allocate("weights", self._described["bytes"])
        self._allocate("workspace", self._library.QuantdCudaWorkspaceBytes(self._problem))
        offset, tables = self._described["tables"]
        self._kept["weights"][offset:][: len(tables)] = torch.tensor(tables, dtype=torch.uint8)
        for name, (kept, offset) in self._described["items"].items():
            layer, part = name.split(".")
            data = layers[int(layer)][part].flatten().view(torch.uint8)
            self._kept["weights" if kept else "workspace"][offset:][: len(data)] = data
        self.prepack()
        return self

    def share(self, other: Self) -> Self:
        """Runs on the weights that `other` has put, and writes to its outputs."""
        self._keep("weights", other._kept["weights"])
        self.renew_outputs(other.outputs)
        return self


def quantize(scheme: str, values: torch.Tensor) -> Parts:
    return Kernel("quantize", scheme, values.dtype, values.shape, {"values": values})()


def dequantize(scheme: str, dtype: torch.dtype, shape: Sequence[int], parts: Parts) -> torch.Tensor:
    return Kernel("dequantize", scheme, dtype, shape, parts)()["values"]


def size_of(parts: Mapping[str, torch.Tensor]) -> int:
    return sum(part.numel() * part.element_size() for part in parts.values())
