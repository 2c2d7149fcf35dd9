"""The way to a server through grpcio, which needs no compiled module of ours."""

from typing import Any

import numpy as np

from quantd._arrays import Array, Buffer, Bytes
from quantd._call import Attempt, Call
from quantd._connection import Connection
from quantd._errors import QuantdError
from quantd._methods import Method
from quantd._schema import DTYPE_NAMES, Message, message_class
from quantd._streams import KeptStream, Operation, Outcome
from quantd._stripes import Codec
from quantd._values import Block, Resident, Weights
from quantd._way import Action, Matmul, Room

# A matmul with more input than this goes over the connections for bulk work.
_SMALL_BYTES = 1 << 20
# Each miss after an upload means that someone dropped the weights in between.
_MOST_MISSES = 8


def _data(buffers: dict[str, Buffer]) -> dict[str, Bytes]:
    return {name: buffer.data for name, buffer in buffers.items()}


def _product(
    request: Message, first: dict[str, Buffer], rows: dict[str, Buffer], room: Room
) -> Operation:
    """Only the server knows an output's type, so its buffer is asked for when the reply begins."""

    def room_for(part: Message) -> Bytes:
        data: Bytes = room(part.name, DTYPE_NAMES[part.tensor.dtype], tuple(part.tensor.shape)).data
        return data

    return Operation(request, _data(first), _data(rows), room=room_for)


def _upload(stream: KeptStream, attempt: Attempt, resident: Resident, call: Call) -> None:
    request = message_class("ApplyRequest" if stream.rpc == "Apply" else "MatmulRequest")
    is_block = isinstance(resident, Block)
    put = Operation(request(**resident._put), _data(resident._inputs), {}, in_turn=is_block)
    handle = stream.run(put, attempt, call.left()).handle
    # Its bytes may be those of a mapped file.
    if is_block and resident.handle not in ("", handle):
        raise QuantdError("the block's bytes have changed since it was first put", "DATA_LOSS")
    resident.handle = handle
    resident._uploads += 1


def _use(
    stream: KeptStream, attempt: Attempt, resident: Resident, operation: Operation, call: Call
) -> Outcome:
    """After a miss, puts the weights on the same stream, and so on the same replica."""
    for misses in range(_MOST_MISSES):
        seen = resident._uploads
        operation.request.header.handle = resident.handle
        outcome = stream.run(operation, attempt, call.left())
        if not outcome.weights_missing:
            return outcome
        while not resident._uploading.acquire(timeout=0.01):
            call.left()
        try:
            # Another caller's upload since the miss gets one chance.
            if resident._uploads == seen or misses > 0:
                _upload(stream, attempt, resident, call)
        finally:
            resident._uploading.release()
    raise QuantdError("the server lost the weights as often as they were put", "NOT_FOUND")


class Plain:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def close(self) -> None:
        self._connection.close()

    def gpu_of(self, *arrays: Array) -> Any:
        return None

    def cpu_of(self, _array: Array) -> Any:
        return None

    def unary(self, call: Call, rpc: str, **fields: Any) -> Message:
        return self._connection.unary(call, rpc, **fields)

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
        codec = Codec(rpc, info, layout, values.data, _data(parts), method)
        outputs = codec.run(self._connection, call)
        return {name: one for name, one in outputs.items() if name not in (*parts, "values")}

    def put(
        self, call: Call, header: Message, inputs: dict[str, Buffer]
    ) -> tuple[str, dict[str, Buffer]]:
        operation = Operation(message_class("PutWeightsRequest")(header=header), _data(inputs), {})
        outcome = self._connection.run(call, "PutWeights", operation)
        call.warnings += outcome.warnings
        return outcome.handle, outcome.outputs

    def multiply(self, call: Call, weights: Weights, matmul: Matmul, room: Room) -> None:
        request = matmul.request(reproducible=matmul.reproducible, report_missing=True)
        operation = _product(request, matmul.whole(), matmul.rows(), room)
        self._on_resident(call, "QuantizedMatmul", weights, operation)

    def _on_resident(self, call: Call, rpc: str, resident: Resident, operation: Operation) -> None:
        x = operation.abreast.get("x")
        self._connection.with_stream(
            call,
            rpc,
            x is None or len(x) > _SMALL_BYTES,
            lambda stream, attempt: _use(stream, attempt, resident, operation, call),
        )

    def multiply_by_parts(
        self, call: Call, request: Message, parts: dict[str, Buffer], matmul: Matmul, room: Room
    ) -> None:
        operation = _product(request, parts | matmul.whole(), matmul.rows(), room)
        self._connection.run(call, "QuantizedMatmul", operation)

    def put_block(self, call: Call, block: Block) -> None:
        self._connection.with_stream(
            call, "Apply", True, lambda stream, attempt: _upload(stream, attempt, block, call)
        )

    def apply(
        self, call: Call, resident: Resident, action: Action, rows: dict[str, Buffer], room: Room
    ) -> None:
        self._on_resident(call, "Apply", resident, _product(action.request(), {}, rows, room))

    def allocate(self, call: Call, size: int) -> Bytes:
        return np.empty(size, np.uint8)

    def share(self, call: Call, buffer: Buffer) -> None:
        raise QuantdError(
            "only the native form of the client shares device memory", "FAILED_PRECONDITION"
        )
