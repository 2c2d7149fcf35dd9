"""NumPy arrays and PyTorch tensors, as typed bytes and back. PyTorch is never imported here."""

import functools
import importlib
import math
import sys
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from quantd._errors import InvalidArgumentError
from quantd._schema import DTYPE_NAMES, Message

Bytes = npt.NDArray[np.uint8]
# A NumPy array or a PyTorch tensor.
Array = Any
Shape = tuple[int, ...]

# As both libraries spell them, and their sizes.
_TYPES = {
    "f32": ("float32", 4),
    "f16": ("float16", 2),
    "bf16": ("bfloat16", 2),
    "u8": ("uint8", 1),
    "i8": ("int8", 1),
    "u32": ("uint32", 4),
    "i32": ("int32", 4),
    "i64": ("int64", 8),
    "f8_e4m3": ("float8_e4m3fn", 1),
}
_SHORT_NAMES = {long: short for short, (long, _) in _TYPES.items()}


def device_of(array: Array) -> Any:
    """A tensor's device, or None for an array."""
    torch = sys.modules.get("torch")
    return array.device if torch is not None and isinstance(array, torch.Tensor) else None


def gpu_of(*arrays: Array) -> Any:
    """The device of the first that is on an NVIDIA GPU, or None."""
    for array in arrays:
        if getattr(array, "is_cuda", False) and sys.modules["torch"].version.cuda:
            return array.device
    return None


def cpu_of(array: Array) -> Any:
    """The device of a plain tensor on the CPU, or None."""
    torch = sys.modules.get("torch")
    plain = torch is not None and type(array) is torch.Tensor and array.is_cpu
    return array.device if plain else None


@functools.cache
def _long_name(dtype: Any) -> str:
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def short_name(dtype: Any, role: str) -> str:
    """Of a NumPy or PyTorch dtype."""
    if (name := _SHORT_NAMES.get(_long_name(dtype))) is None:
        raise InvalidArgumentError(
            f"{role} has dtype {_long_name(dtype)}; convert it to one of {', '.join(_SHORT_NAMES)}"
        )
    return name


@functools.cache
def library_dtype(dtype: str, for_torch: bool) -> Any:
    if for_torch:
        return getattr(sys.modules["torch"], _TYPES[dtype][0])
    if dtype != "bf16":
        return np.dtype(np.uint8 if dtype == "f8_e4m3" else _TYPES[dtype][0])
    try:
        return np.dtype(importlib.import_module("ml_dtypes").bfloat16)
    except ImportError:
        raise InvalidArgumentError(
            "NumPy has no bfloat16; pass PyTorch tensors, or install ml_dtypes"
        ) from None


def size_of(dtype: str, shape: Shape) -> int:
    return math.prod(shape) * _TYPES[dtype][1]


class Buffer(NamedTuple):
    """`data` is a flat NumPy array of uint8, or a contiguous PyTorch tensor.

    A tensor keeps its type and shape, since a few views take as long as a kernel does.
    """

    dtype: str
    shape: Shape
    data: Array

    @staticmethod
    def of(array: Array, role: str, home: Any = None) -> "Buffer":
        """Copies only what is not contiguous, little-endian, and on the host or at `home`.

        That is a device whose tensors the call reaches by their addresses.
        """
        if (device := device_of(array)) is None:
            array = np.asarray(array)
            dtype, shape = short_name(array.dtype, role), array.shape
            if not (array.flags.c_contiguous and array.dtype.isnative):
                array = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
            return Buffer(dtype, shape, array.reshape(-1).view(np.uint8))
        dtype, shape = short_name(array.dtype, role), tuple(array.shape)
        if 0 in shape:
            return Buffer(dtype, shape, np.empty(0, np.uint8))
        if device == home:
            return Buffer(dtype, shape, array.resolve_neg().contiguous())
        dense = array.detach().cpu().contiguous()
        flat = dense.as_strided((dense.numel(),), (1,)).view(sys.modules["torch"].uint8)
        return Buffer(dtype, shape, flat.numpy())

    @staticmethod
    def empty(dtype: str, shape: Shape, home: Any = None) -> "Buffer":
        if home is None or 0 in shape:
            return Buffer(dtype, shape, np.empty(size_of(dtype, shape), np.uint8))
        tensor = sys.modules["torch"].empty(shape, dtype=library_dtype(dtype, True), device=home)
        return Buffer(dtype, shape, tensor)

    @staticmethod
    def of_part(part: Message, data: Bytes) -> "Buffer":
        """A ragged part is a list of i64, as long as its bytes."""
        shape = (data.size // 8,) if part.ragged else tuple(part.tensor.shape)
        return Buffer(DTYPE_NAMES[part.tensor.dtype], shape, data)

    def to_array(self, device: Any) -> Array:
        if not isinstance(self.data, np.ndarray):
            return self.data if self.data.device == device else self.data.to(device)
        dtype = library_dtype(self.dtype, device is not None)
        if device is None:
            return self.data.view(dtype).reshape(self.shape)
        torch = sys.modules["torch"]
        if len(self.data) == 0:
            return torch.empty(self.shape, dtype=dtype, device=device)
        return torch.from_numpy(self.data).view(dtype).reshape(self.shape).to(device)

    def overlaps(self, other: "Buffer") -> bool:
        a, b = self.data, other.data
        if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
            return device_of(a) is device_of(b) and np.may_share_memory(a, b)
        return bool(-a.nbytes < a.data_ptr() - b.data_ptr() < b.nbytes)


def check_part(buffer: Buffer, role: str, name: str, dtype: str, shape: Shape) -> None:
    """Checks the type, which a server cannot see, and the size."""
    # Libraries keep codes as whichever integers they have, and NumPy has no FP8.
    raw = name == "codes" or dtype == "f8_e4m3"
    fits = buffer.dtype == dtype or (raw and buffer.dtype[0] in "ui")
    if not fits or buffer.data.nbytes != size_of(dtype, shape):
        raise InvalidArgumentError(
            f"{role} is {buffer.dtype} {list(buffer.shape)}, but should be {dtype} {list(shape)}"
        )
