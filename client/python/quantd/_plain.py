"""The way to a server through grpcio, which needs no compiled module of ours."""

from typing import Any

import numpy as np

from quantd._arrays import Array, Buffer, Bytes
from quantd._call import Attempt, Call
from quantd._connection import Connection
from quantd._errors import QuantdError
from quantd._methods import Method
from quantd._schema import DTYPE_NAMES, Message, message_class
from quantd._streams import MatmulStream, Operation, Outcome
from quantd._stripes import Codec
from quantd._values import Weights
from quantd._way import Matmul, Room, put_header

# A matmul with more input than this goes over the connections for bulk work.
_SMALL_BYTES = 1 << 20
# Each miss after an upload means that someone dropped the weights in between.
_MOST_MISSES = 8


def _data(buffers: dict[str, Buffer]) -> dict[str, Bytes]:
    return {name: buffer.data for name, buffer in buffers.items()}


def _product(request: Message, first: dict[str, Buffer], matmul: Matmul, room: Room) -> Operation:
    """Only the server knows y's type, so its buffer is asked for when the reply begins."""
    made: dict[str, Bytes] = {}

    def room_for(part: Message) -> Bytes:
        if part.name not in made:
            made[part.name] = room(DTYPE_NAMES[part.tensor.dtype], tuple(part.tensor.shape)).data
        return made[part.name]

    return Operation(request, _data(first | matmul.whole()), _data(matmul.rows()), room=room_for)


def _multiply(
    stream: MatmulStream, attempt: Attempt, weights: Weights, operation: Operation, call: Call
) -> Outcome:
    """After a miss, puts the weights on the same stream, and so on the same replica."""
    for misses in range(_MOST_MISSES):
        seen = weights._uploads
        operation.request.header.handle = weights.handle
        outcome = stream.run(operation, attempt, call.left())
        if not outcome.weights_missing:
            return outcome
        while not weights._uploading.acquire(timeout=0.01):
            call.left()
        try:
            # Another caller's upload since the miss gets one chance.
            if weights._uploads == seen or misses > 0:
                header = put_header(weights.tensor, weights.transpose, weights._inputs.get("bias"))
                request = message_class("MatmulRequest")(put=header)
                put = Operation(request, _data(weights._inputs), {})
                weights.handle = stream.run(put, attempt, call.left()).handle
                weights._uploads += 1
        finally:
            weights._uploading.release()
    raise QuantdError("the server lost the weights as often as they were put", "NOT_FOUND")


class Plain:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def close(self) -> None:
        self._connection.close()

    def gpu_of(self, *arrays: Array) -> Any:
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
        operation = _product(request, {}, matmul, room)
        self._connection.with_matmul_stream(
            call,
            len(matmul.x.data) > _SMALL_BYTES,
            lambda stream, attempt: _multiply(stream, attempt, weights, operation, call),
        )

    def multiply_by_parts(
        self, call: Call, request: Message, parts: dict[str, Buffer], matmul: Matmul, room: Room
    ) -> None:
        self._connection.run(call, "QuantizedMatmul", _product(request, parts, matmul, room))

    def allocate(self, call: Call, size: int) -> Bytes:
        return np.empty(size, np.uint8)

    def share(self, call: Call, buffer: Buffer) -> None:
        raise QuantdError(
            "only the native form of the client shares device memory", "FAILED_PRECONDITION"
        )
