"""What differs between the client's two forms: how its calls reach a server."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from quantd._arrays import Array, Buffer, Bytes, Shape
from quantd._call import Call
from quantd._methods import Method
from quantd._schema import Message, dtype_number, message_class, tensor_info
from quantd._values import Block, Resident, Weights

# Gives the buffer for the output of this name, type and shape; the same one each time.
Room = Callable[[str, str, Shape], Buffer]


class Matmul(NamedTuple):
    """All of a matmul but its weights. `output` and `activations` are types' numbers, or 0."""

    x: Buffer
    bias: Buffer | None
    x_stats: Buffer | None
    output: int
    reproducible: bool
    activations: int

    def request(self, **fields: Any) -> Message:
        header = {
            "x": tensor_info(self.x.dtype, self.x.shape),
            "bias": 0 if self.bias is None else dtype_number(self.bias.dtype),
            "output": self.output,
            "activations": self.activations,
        }
        return message_class("MatmulRequest")(header=header | fields)

    def rows(self) -> dict[str, Buffer]:
        return {"x": self.x} | ({} if self.x_stats is None else {"x_stats": self.x_stats})

    def whole(self) -> dict[str, Buffer]:
        return {} if self.bias is None else {"bias": self.bias}


class Action(NamedTuple):
    """The fields of an ApplyHeader that say what to do. `x` is a type and a shape."""

    action: str
    layer: int = 0
    x: tuple[str, Shape] | None = None
    top_k: int = 0
    output: int = 0
    reproducible: bool = False

    def request(self) -> Message:
        header = self._asdict() | {"x": self.x and tensor_info(*self.x), "report_missing": True}
        return message_class("ApplyRequest")(header=header)


class Way(Protocol):
    def close(self) -> None:
        """Leaves it fit to connect again."""

    def gpu_of(self, *arrays: Array) -> Any:
        """The GPU on which a call with these arrays may leave them, or None."""

    def cpu_of(self, array: Array) -> Any:
        """The CPU, if a call may take this tensor by its address, which is quicker; or None."""

    def unary(self, call: Call, rpc: str, **fields: Any) -> Message: ...

    def codec(
        self,
        call: Call,
        rpc: str,
        info: Message,
        layout: Message,
        values: Buffer,
        parts: dict[str, Buffer],
        method: Method,
    ) -> dict[str, Buffer]:
        """Quantize or Dequantize. Returns the ragged outputs, for which no buffer is given."""

    def put(
        self, call: Call, header: Message, inputs: dict[str, Buffer]
    ) -> tuple[str, dict[str, Buffer]]:
        """Returns the handle, and any parts that come back, on the host."""

    def multiply(self, call: Call, weights: Weights, matmul: Matmul, room: Room) -> None: ...

    def multiply_by_parts(
        self, call: Call, request: Message, parts: dict[str, Buffer], matmul: Matmul, room: Room
    ) -> None: ...

    def put_block(self, call: Call, block: Block) -> None: ...

    def apply(
        self, call: Call, resident: Resident, action: Action, rows: dict[str, Buffer], room: Room
    ) -> None: ...

    def allocate(self, call: Call, size: int) -> Bytes:
        """In shared memory, if there is any to be had."""

    def share(self, call: Call, buffer: Buffer) -> None:
        """Raises unless the server can reach it on its GPU."""
