"""Where a call's results go: into new arrays, or into the caller's own."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from quantd._arrays import Array, Buffer, Shape, check_part, device_of, short_name
from quantd._errors import InvalidArgumentError


def _writable(array: Array, role: str, home: Any) -> Buffer:
    """Its own bytes; or, for a tensor that the call cannot reach, others to copy from later."""
    device = device_of(array)
    if device is None and not isinstance(array, np.ndarray):
        raise InvalidArgumentError(f"{role} is a {type(array).__name__}, not an array or a tensor")
    if not (array.flags.c_contiguous if device is None else array.is_contiguous()):
        raise InvalidArgumentError(f"{role} is not contiguous")
    if device is None and not (array.flags.writeable and array.dtype.isnative):
        raise InvalidArgumentError(f"{role} is read-only or big-endian")
    if _reachable(device, home):
        return Buffer.of(array, role, home)
    return Buffer.empty(short_name(array.dtype, role), tuple(array.shape))


def _reachable(device: Any, home: Any) -> bool:
    return device is None or device == home or device.type == "cpu"


class Outputs:
    """`given` has the caller's arrays by name, or is None. New ones go on `device`.

    `home` is as in `Buffer.of`.
    """

    def __init__(
        self, given: Mapping[str, Array] | None, inputs: Iterable[Buffer], device: Any, home: Any
    ) -> None:
        self._given, self._inputs, self._device, self._home = given, inputs, device, home
        self.buffers: dict[str, Buffer] = {}

    def add(self, name: str, dtype: str, shape: Shape, is_part: bool = False) -> Buffer:
        if name in self.buffers:
            return self.buffers[name]
        if self._given is None:
            buffer = Buffer.empty(dtype, shape, self._home)
        else:
            role = f"out['{name}']" if is_part else "out"
            if name not in self._given:
                raise InvalidArgumentError(f"out has no part '{name}'")
            buffer = _writable(self._given[name], role, self._home)
            check_part(buffer, role, name, dtype, shape)
            if buffer.dtype == dtype and buffer.shape != shape:
                raise InvalidArgumentError(
                    f"{role} has shape {list(buffer.shape)}, but should have {list(shape)}"
                )
            if any(map(buffer.overlaps, (*self._inputs, *self.buffers.values()))):
                raise InvalidArgumentError(f"{role} overlaps another of the call's arrays")
        self.buffers[name] = buffer
        return buffer

    def finish(self, name: str) -> Array:
        """After the call has filled the buffer."""
        buffer = self.buffers[name]
        if self._given is None:
            return buffer.to_array(self._device)
        array = self._given[name]
        if not _reachable(device_of(array), self._home):
            with sys.modules["torch"].inference_mode():
                array.copy_(buffer.to_array("cpu"))
        return array
