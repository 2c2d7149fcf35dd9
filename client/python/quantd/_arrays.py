"""NumPy arrays and PyTorch tensors, as typed bytes and back. PyTorch is never imported here."""

import importlib
import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from quantd._errors import InvalidArgumentError
from quantd._schema import DTYPE_NAMES, Message

Bytes = npt.NDArray[np.uint8]
# A NumPy array or a PyTorch tensor.
Array = Any

# As both libraries spell them.
_NAMES = {
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "u8": "uint8",
    "i8": "int8",
    "u32": "uint32",
    "i32": "int32",
    "i64": "int64",
    "f8_e4m3": "float8_e4m3fn",
}
_SHORT_NAMES = {long: short for short, long in _NAMES.items()}


def device_of(array: Array) -> Any:
    """A tensor's device, or None for an array."""
    torch = sys.modules.get("torch")
    return array.device if torch is not None and isinstance(array, torch.Tensor) else None


@dataclass(frozen=True)
class Buffer:
    dtype: str
    shape: tuple[int, ...]
    data: Bytes

    @staticmethod
    def of(array: Array, role: str) -> "Buffer":
        """Copies only what is not contiguous, little-endian and on the host."""
        is_tensor = device_of(array) is not None
        if not is_tensor:
            array = np.asarray(array)
        name = str(array.dtype).removeprefix("torch.") if is_tensor else array.dtype.name
        if name not in _SHORT_NAMES:
            raise InvalidArgumentError(
                f"{role} has dtype {name}; convert it to one of {', '.join(_SHORT_NAMES)}"
            )
        if math.prod(array.shape) == 0:
            data = np.empty(0, np.uint8)
        elif is_tensor:
            flat = array.detach().cpu().contiguous().as_strided((array.numel(),), (1,))
            data = flat.view(sys.modules["torch"].uint8).numpy()
        else:
            native = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
            data = native.reshape(-1).view(np.uint8)
        return Buffer(_SHORT_NAMES[name], tuple(array.shape), data)

    @staticmethod
    def of_part(part: Message, data: Bytes) -> "Buffer":
        """A ragged part is a list of i64, as long as its bytes."""
        shape = (data.size // 8,) if part.ragged else tuple(part.tensor.shape)
        return Buffer(DTYPE_NAMES[part.tensor.dtype], shape, data)

    def to_array(self, device: Any) -> Array:
        if device is not None:
            torch = sys.modules["torch"]
            dtype = getattr(torch, _NAMES[self.dtype])
            if self.data.size == 0:
                return torch.empty(self.shape, dtype=dtype, device=device)
            return torch.from_numpy(self.data).view(dtype).reshape(self.shape).to(device)
        return self.data.view(_numpy_dtype(self.dtype)).reshape(self.shape)


def _numpy_dtype(dtype: str) -> Any:
    if dtype == "f8_e4m3":
        return np.uint8
    if dtype != "bf16":
        return _NAMES[dtype]
    try:
        return importlib.import_module("ml_dtypes").bfloat16
    except ImportError:
        raise InvalidArgumentError(
            "NumPy has no bfloat16; pass PyTorch tensors, or install ml_dtypes"
        ) from None
