"""Runs the server's kernels on PyTorch tensors, through libquantd_bench.so."""

import ctypes
import functools
import json
import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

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


class NoSuchPlanError(Exception):
    """The tile and split that were asked for do not fit the problem."""


class Plan(ctypes.Structure):
    """Overrides the server's choice of matmul kernel; all zeros leaves it alone."""

    _fields_ = (
        ("portable", ctypes.c_bool),
        ("narrow", ctypes.c_bool),
        ("tokens", ctypes.c_int),
        ("splits", ctypes.c_int),
    )

    def __str__(self) -> str:
        return f"{'narrow ' if self.narrow else ''}{self.tokens}x{self.splits}"


class _Buffers(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_void_p)
        for name in ("inputs", "outputs", "constants", "workspace", "scratch", "fault")
    )


@functools.cache
def _library() -> ctypes.CDLL:
    default = Path(__file__).parents[1] / "build/bin/libquantd_bench.so"
    library = ctypes.CDLL(os.environ.get("QUANTD_BENCH_LIBRARY", str(default)))
    library.QuantdCreate.restype = ctypes.c_void_p
    library.QuantdDescribe.restype = ctypes.c_char_p
    for name in ("QuantdCpuScratchBytes", "QuantdCudaScratchBytes", "QuantdCudaWorkspaceBytes"):
        if hasattr(library, name):
            getattr(library, name).restype = ctypes.c_int64
    return library


def _name_of(dtype: torch.dtype) -> str:
    return next(name for name, known in DTYPES.items() if known == dtype)


def _stream() -> ctypes.c_void_p:
    return ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)


def _pointers(parts: Parts) -> ctypes.Array[ctypes.c_void_p]:
    return (ctypes.c_void_p * len(parts))(*(part.data_ptr() for part in parts.values()))


class Kernel:
    """One operation bound to its inputs, on their device. Calling it fills `outputs`."""

    def __init__(
        self,
        op: str,
        scheme: str,
        dtype: torch.dtype,
        shape: Sequence[int],
        inputs: Mapping[str, torch.Tensor],
        *,
        portable: bool = False,
    ) -> None:
        request: dict[str, object] = {"op": op, "scheme": scheme, "dtype": _name_of(dtype)}
        request |= {"shape": list(shape), "bias": "bias" in inputs}
        for name in inputs.keys() & {"x", "importance"}:
            request[name] = {
                "dtype": _name_of(inputs[name].dtype),
                "shape": list(inputs[name].shape),
            }
        self._library = _library()
        self._problem = ctypes.c_void_p(self._library.QuantdCreate(json.dumps(request).encode()))
        if not self._problem:
            raise ValueError(f"not a valid operation: {request}")
        weakref.finalize(self, self._library.QuantdDestroy, self._problem)
        described = json.loads(self._library.QuantdDescribe(self._problem))

        self._device = next(iter(inputs.values())).device
        self.inputs: Parts = {part["name"]: inputs[part["name"]] for part in described["inputs"]}
        self._output_specs = described["outputs"]
        self._buffers = _Buffers()
        self._input_pointers = _pointers(self.inputs)
        self._buffers.inputs = ctypes.addressof(self._input_pointers)
        self.renew_outputs()
        for output in self.outputs.values():
            output.view(torch.uint8).fill_(0xFF)
        self.plan = Plan(portable=portable)
        self._portable = portable
        self._kept: list[object] = []
        constants = torch.tensor(described["constants"], dtype=torch.uint8)
        self._buffers.constants = self._keep(constants)
        self._buffers.fault = self._keep(torch.zeros(1, dtype=torch.int64))
        self._reserve()

    def __call__(self, plan: Plan | None = None) -> Parts:
        """Runs once, and leaves in `self.plan` the matmul plan that ran."""
        if self._device.type == "cpu":
            self._call("QuantdCpuRun")
            return self.outputs
        self.plan = Plan(self._portable) if plan is None else Plan.from_buffer_copy(plan)
        self._check(self._call("QuantdCudaRun", ctypes.byref(self.plan), _stream()))
        return self.outputs

    def renew_outputs(self) -> None:
        """Allocates the outputs afresh."""
        empty = functools.partial(torch.empty, device=self._device)
        self.outputs: Parts = {
            part["name"]: empty(part["shape"], dtype=DTYPES[part["dtype"]])
            for part in self._output_specs
        }
        self._output_pointers = _pointers(self.outputs)
        self._buffers.outputs = ctypes.addressof(self._output_pointers)

    def prepack(self) -> None:
        """Repeats the repacking of a matmul's weights, which the constructor has done once."""
        self._check(self._call("QuantdCudaSetup", _stream()))

    def _reserve(self) -> None:
        if self._device.type == "cpu":
            self._buffers.scratch = self._allocate(
                self._library.QuantdCpuScratchBytes(self._problem)
            )
            return
        scratch = self._library.QuantdCudaScratchBytes(self._problem, ctypes.byref(self.plan))
        self._buffers.scratch = self._allocate(scratch)
        if workspace := self._library.QuantdCudaWorkspaceBytes(self._problem):
            self._buffers.workspace = self._allocate(workspace)
            self.prepack()

    def _call(self, name: str, *arguments: object) -> int:
        function = getattr(self._library, name)
        return int(function(self._problem, ctypes.byref(self._buffers), *arguments))

    @staticmethod
    def _check(error: int) -> None:
        if error == -1:
            raise NoSuchPlanError
        if error != 0:
            raise RuntimeError(f"CUDA error {error}")

    def _allocate(self, size: int) -> int:
        return self._keep(torch.empty(size, dtype=torch.uint8, device=self._device))

    def _keep(self, tensor: torch.Tensor) -> int:
        tensor = tensor.to(self._device)
        self._kept.append(tensor)
        return int(tensor.data_ptr())


def quantize(scheme: str, values: torch.Tensor) -> Parts:
    return Kernel("quantize", scheme, values.dtype, values.shape, {"values": values})()


def dequantize(scheme: str, dtype: torch.dtype, shape: Sequence[int], parts: Parts) -> torch.Tensor:
    return Kernel("dequantize", scheme, dtype, shape, parts)()["values"]


def size_of(parts: Mapping[str, torch.Tensor]) -> int:
    return sum(part.numel() * part.element_size() for part in parts.values())
