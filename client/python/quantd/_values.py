"""What the client's calls take and give, besides arrays."""

import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from quantd._arrays import Array, Buffer, Shape
from quantd._schema import Message, dtype_number, message_class, quantized_info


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


def put_header(tensor: QuantizedTensor, transpose: bool, bias: Buffer | None) -> Message:
    return message_class("PutWeightsHeader")(
        weights=quantized_info(tensor.scheme, tensor.dtype, tensor.shape),
        transpose=transpose,
        bias=0 if bias is None else dtype_number(bias.dtype),
    )


class Resident:
    """What a server keeps under one handle, and all that it takes to put that again."""

    def __init__(self, handle: str, put: dict[str, Message], inputs: dict[str, Buffer]) -> None:
        self.handle = handle
        # The field of a request that starts the put.
        self._put = put
        self._inputs = inputs
        # Held during an upload, so that callers who miss together do not all send the weights.
        self._uploading = threading.Lock()
        self._uploads = 0
        # What the C++ client keeps for it.
        self._native: Any = None


class Weights(Resident):
    """Weights that a server keeps on its device. `Client.put_weights` makes them.

    This holds their quantized bytes too, and sends them again to a server that lacks them.
    """

    def __init__(
        self, handle: str, tensor: QuantizedTensor, transpose: bool, inputs: dict[str, Buffer]
    ) -> None:
        super().__init__(handle, {"put": put_header(tensor, transpose, inputs.get("bias"))}, inputs)
        self.tensor = tensor
        self.transpose = transpose


class Block(Resident):
    """Layers that a server keeps together, and runs in one call. `Client.put_block` makes it.

    It is sent again as `Weights` are. `experts` has the numbers of its own, if it has any.
    """

    def __init__(
        self, info: Message, tensors: list[QuantizedTensor], inputs: dict[str, Buffer]
    ) -> None:
        super().__init__("", {"put_block": info}, inputs)
        first, count = info.experts.first, info.experts.count
        self.experts = range(first, first + count) if count else None
        self._projects = not info.activation
        self._tensors = tensors

    def layer(self, number: int) -> "BlockLayer":
        """By its place in the list from which the block was made."""
        return BlockLayer(self, range(len(self._tensors))[number])


class BlockLayer:
    """One of a block's layers. `matmul`, `dequantize` and `drop_weights` take it as `Weights`."""

    transpose = True

    def __init__(self, block: Block, number: int) -> None:
        self.block, self.number = block, number
        self.tensor = block._tensors[number]

    @property
    def handle(self) -> str:
        return self.block.handle


def home_of(weights: Resident | BlockLayer) -> tuple[Resident, int]:
    """What a handle names, and the layer of that."""
    return (weights.block, weights.number) if isinstance(weights, BlockLayer) else (weights, 0)
