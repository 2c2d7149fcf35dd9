"""The way to a server through the C++ client, which the platform wheel carries."""

import dataclasses
import functools
import os
import sys
import threading
from typing import Any, NamedTuple

import numpy as np

import _quantd
from quantd._arrays import Array, Buffer, Bytes, Shape, cpu_of, gpu_of
from quantd._call import Call
from quantd._credentials import PathLike, Tls
from quantd._errors import InvalidArgumentError, QuantdError
from quantd._methods import Method
from quantd._schema import DTYPE_NAMES, DTYPE_NUMBERS, Message, message_class
from quantd._values import Block, Resident, Weights
from quantd._way import Action, Matmul, Room

# Shared memory through which bulk work on a local socket is copied, as far as the server offers it.
_STAGING_BYTES = 256 << 20


class _Process:
    """The C++ client's gRPC does not survive a fork, once it has started."""

    started = False
    spoilt = False


os.register_at_fork(after_in_child=lambda: setattr(_Process, "spoilt", _Process.started))


def _handed(buffer: Buffer | None) -> Any:
    if buffer is None or isinstance(buffer.data, np.ndarray):
        return buffer and buffer.data
    if not (address := buffer.data.data_ptr()):
        raise InvalidArgumentError(f"a {type(buffer.data).__name__} has no memory of its own")
    return address, buffer.data.nbytes


def _all_handed(buffers: dict[str, Buffer]) -> dict[str, Any]:
    return {name: _handed(buffer) for name, buffer in buffers.items()}


def _begin(call: Call) -> _quantd.Call:
    stream = None
    if call.gpu is not None:
        # As Triton does: torch.cuda.current_stream takes as long as a launch.
        stream = sys.modules["torch"]._C._cuda_getCurrentRawStream(call.gpu.index)
    main = threading.current_thread() is threading.main_thread()
    native = _quantd.Call(call.left(), dict(call.headers), stream, call.in_scope, main)
    if call.in_scope:
        call.attempts.add(native)
        call.left()
    return native


class _Prepared(NamedTuple):
    request: _quantd.Request
    outputs: dict[str, Message]


@functools.lru_cache(1024)
def _prepared(rpc: str, message: bytes) -> _Prepared:
    request = _quantd.Request(rpc, message)
    parts = message_class("ResponseHeader").FromString(request.outputs()).parts
    return _Prepared(request, {part.name: part for part in parts})


@functools.lru_cache(1024)
def _prepared_codec(rpc: str, info: bytes, method: bytes) -> _Prepared:
    request = message_class(f"{rpc}Request")()
    request.header.info.ParseFromString(info)
    if method:
        request.header.method.ParseFromString(method)
    return _prepared(rpc, request.SerializeToString())


class _Borrowed:
    """Weights or a block as the C++ client has them, and the last few actions on them."""

    def __init__(self, resident: Resident) -> None:
        put = message_class("ApplyRequest")(**resident._put).SerializeToString()
        self.weights = _quantd.Weights(
            _quantd.Request("Apply", put), _all_handed(resident._inputs), resident.handle
        )
        self._actions: dict[Action, tuple[_quantd.Application, list[tuple[str, str, Shape]]]] = {}

    @staticmethod
    def of(resident: Resident) -> "_Borrowed":
        borrowed: _Borrowed = resident._native or _Borrowed(resident)
        resident._native = borrowed
        return borrowed

    def prepare(self, action: Action) -> tuple[_quantd.Application, list[tuple[str, str, Shape]]]:
        """With each output's name, type and shape."""
        if (prepared := self._actions.get(action)) is None:
            request = _quantd.Request("Apply", action.request().SerializeToString())
            application = _quantd.Application(self.weights, request)
            outputs = [
                (part.name, DTYPE_NAMES[part.tensor.dtype], tuple(part.tensor.shape))
                for part in message_class("ResponseHeader").FromString(application.outputs()).parts
            ]
            if len(self._actions) >= 32:
                self._actions.clear()
            prepared = self._actions[action] = application, outputs
        return prepared


class Native:
    def __init__(
        self,
        address: str,
        tls: Tls | None,
        token: str | None,
        token_file: PathLike | None,
        connections: int,
        retry_timeout: float,
    ) -> None:
        files = [os.fsencode(one or "") for one in dataclasses.astuple(tls)] if tls else None
        self._connect = functools.partial(
            _quantd.Connection,
            address,
            files,
            token or "",
            os.fsencode(token_file or ""),
            connections,
            retry_timeout,
            _STAGING_BYTES,
        )
        self._open: _quantd.Connection | None = self._connect()

    @property
    def usable(self) -> bool:
        return not _Process.spoilt

    @property
    def _connection(self) -> _quantd.Connection:
        _Process.started = True
        if (connection := self._open) is None:
            connection = self._open = self._connect()
        return connection

    def close(self) -> None:
        """Calls that are under way keep the connection until they end."""
        self._open = None

    def gpu_of(self, *arrays: Array) -> Any:
        return gpu_of(*arrays)

    def cpu_of(self, array: Array) -> Any:
        return cpu_of(array)

    def unary(self, call: Call, rpc: str, **fields: Any) -> Message:
        request = message_class(f"{rpc}Request")(**fields).SerializeToString()
        if rpc == "Describe":
            reply = _quantd.describe(request)
        else:
            reply = self._connection.unary(_begin(call), rpc, request)
        return message_class(f"{rpc}Response").FromString(reply)

    def _run(
        self, call: Call, prepared: _Prepared, inputs: dict[str, Buffer], outputs: dict[str, Buffer]
    ) -> tuple[str, dict[str, Buffer]]:
        """Returns a put's handle, and the outputs for which no buffer was given."""
        request, parts = prepared
        new = {name: np.empty(parts[name].bytes, np.uint8) for name in parts if name not in outputs}
        handle, sizes, call.warnings = self._connection.run(
            _begin(call), request, _all_handed(inputs), _all_handed(outputs) | new
        )
        return handle, {name: Buffer.of_part(parts[name], new[name][: sizes[name]]) for name in new}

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
        chosen = b"" if method.message is None else method.message.SerializeToString()
        request = _prepared_codec(rpc, info.SerializeToString(), chosen)
        sides = ({"values": values} | method.inputs, parts)
        return self._run(call, request, *(sides if rpc == "Quantize" else sides[::-1]))[1]

    def put(
        self, call: Call, header: Message, inputs: dict[str, Buffer]
    ) -> tuple[str, dict[str, Buffer]]:
        request = message_class("PutWeightsRequest")(header=header).SerializeToString()
        return self._run(call, _prepared("PutWeights", request), inputs, {})

    def multiply(self, call: Call, weights: Weights, matmul: Matmul, room: Room) -> None:
        resident = _Borrowed.of(weights).weights
        x, bias, x_stats, output, reproducible, activations = matmul
        bias_type = 0 if bias is None else DTYPE_NUMBERS[bias.dtype]
        product = _quantd.Product(
            resident, DTYPE_NUMBERS[x.dtype], x.shape, bias_type, output, reproducible, activations
        )
        y = room("y", DTYPE_NAMES[product.dtype], tuple(product.shape))
        weights.handle = self._connection.multiply(
            _begin(call), resident, weights.handle, product, *map(_handed, (x, y, bias, x_stats))
        )

    def multiply_by_parts(
        self, call: Call, request: Message, parts: dict[str, Buffer], matmul: Matmul, room: Room
    ) -> None:
        prepared = _prepared("QuantizedMatmul", request.SerializeToString())
        tensor = prepared.outputs["y"].tensor
        y = room("y", DTYPE_NAMES[tensor.dtype], tuple(tensor.shape))
        self._run(call, prepared, parts | matmul.whole() | matmul.rows(), {"y": y})

    def put_block(self, call: Call, block: Block) -> None:
        weights = _Borrowed.of(block).weights
        block.handle = self._connection.put_block(_begin(call), weights, block.handle)

    def apply(
        self, call: Call, resident: Resident, action: Action, rows: dict[str, Buffer], room: Room
    ) -> None:
        borrowed = _Borrowed.of(resident)
        application, wanted = borrowed.prepare(action)
        outputs = {output[0]: _handed(room(*output)) for output in wanted}
        resident.handle = self._connection.apply(
            _begin(call), borrowed.weights, resident.handle, application, _all_handed(rows), outputs
        )

    def allocate(self, call: Call, size: int) -> Bytes:
        try:
            return self._connection.allocate(_begin(call), size)
        except QuantdError:
            call.left()
            return np.empty(size, np.uint8)

    def share(self, call: Call, buffer: Buffer) -> None:
        self._connection.share(_begin(call), _handed(buffer))
