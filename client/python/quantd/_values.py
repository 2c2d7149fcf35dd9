"""What the client's calls take and give, besides arrays."""

import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from quantd._arrays import Array, Buffer, Shape


class Part(NamedTuple):
    """What an array for a quantized tensor's part must be. `dtype` is NumPy's or PyTorch's."""

    shape: Shape
    dtype: Any


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """`dtype`, such as "bf16", and `shape` are those of the values. `scheme` is a SPEC."""

    scheme: str
    dtype: str
    shape: tuple[int, ...]
    parts: dict[str, Array] = field(repr=False)

    @property
    def nbytes(self) -> int:
        return sum(int(part.nbytes) for part in self.parts.values())


class Weights:
    """Weights that a server keeps on its device. `Client.put_weights` makes them.

    This holds their quantized bytes too, and sends them again to a server that lacks them.
    """

    def __init__(
        self, handle: str, tensor: QuantizedTensor, transpose: bool, inputs: dict[str, Buffer]
    ) -> None:
        self.handle = handle
        self.tensor = tensor
        self.transpose = transpose
        self._inputs = inputs
        # Held during an upload, so that callers who miss together do not all send the weights.
        self._uploading = threading.Lock()
        self._uploads = 0
        # What the C++ client keeps for them.
        self._native: Any = None
