"""The client's calls."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from quantd._arrays import Array, Buffer, Bytes, device_of
from quantd._call import Attempt, Call
from quantd._channels import Channels
from quantd._connection import Connection
from quantd._credentials import Credentials, PathLike, Tls
from quantd._errors import InvalidArgumentError, QuantdError
from quantd._schema import (
    DTYPE_NAMES,
    Message,
    dtype_number,
    message_class,
    quantized_info,
    tensor_info,
)
from quantd._streams import MatmulStream, Operation, Outcome
from quantd._stripes import Codec
from quantd._target import target_for
from quantd._values import QuantizedTensor, Weights

# A matmul with more input than this goes over the connections for bulk work.
_SMALL_BYTES = 1 << 20
# Each miss after an upload means that someone dropped the weights in between.
_MOST_MISSES = 8
_VALUE_BYTES = {"f32": 4, "f16": 2, "bf16": 2}


@dataclass(frozen=True)
class ServerInfo:
    """`limits` and each device have the fields of quantd.v1.Limits and DeviceInfo."""

    version: str
    devices: list[dict[str, Any]]
    schemes: list[str]
    limits: dict[str, int]


def _as_dict(message: Message) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}


def _data(buffers: dict[str, Buffer]) -> dict[str, Bytes]:
    return {name: buffer.data for name, buffer in buffers.items()}


def _info(tensor: QuantizedTensor) -> Message:
    return quantized_info(tensor.scheme, tensor.dtype, tensor.shape)


def _bias_type(inputs: dict[str, Buffer]) -> int:
    return dtype_number(inputs["bias"].dtype) if "bias" in inputs else 0


def _optional(**arrays: Array | None) -> dict[str, Buffer]:
    return {name: Buffer.of(array, name) for name, array in arrays.items() if array is not None}


class Client:
    """A connection to one or more servers. Thread-safe; make one and share it.

    `address` is HOST:PORT, several with commas between them, unix:PATH, or any gRPC target.
    `connections` bounds those to each server for bulk work; by default it is 2 to 4, by the
    cores. A failed call is tried again for `retry_timeout` seconds.

    Every call takes NumPy arrays or PyTorch tensors, and gives the same kind on the same device.
    `timeout` is in seconds, for the whole call, and `metadata` has headers such as "traceparent".
    """

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        tls: Tls | None = None,
        token: str | None = None,
        token_file: PathLike | None = None,
        connections: int | None = None,
        retry_timeout: float = 5.0,
    ) -> None:
        if connections is None:
            connections = min(max((os.cpu_count() or 1) // 4, 2), 4)
        if not 1 <= connections <= 256:
            raise InvalidArgumentError(f"connections is {connections}; it must be from 1 to 256")
        channels = Channels(target_for(address), Credentials(tls, token, token_file))
        self._connection = Connection(address, channels, connections, retry_timeout)
        self._layouts: dict[bytes, Message] = {}

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def info(self, *, timeout: float | None = None) -> ServerInfo:
        reply = self._connection.unary(Call(timeout, None), "GetInfo")
        devices = [_as_dict(device) for device in reply.devices]
        return ServerInfo(reply.version, devices, list(reply.schemes), _as_dict(reply.limits))

    def quantize(
        self,
        tensor: Array,
        scheme: str,
        *,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> QuantizedTensor:
        call = Call(timeout, metadata)
        values = Buffer.of(tensor, "the tensor")
        info = quantized_info(scheme, values.dtype, values.shape)
        layout = self._layout(info, call)
        parts = {
            part.name: Buffer.of_part(part, np.empty(part.bytes, np.uint8))
            for part in layout.parts
            if not part.ragged
        }
        parts |= Codec("Quantize", info, layout, values.data, _data(parts)).run(
            self._connection, call
        )
        arrays = {name: part.to_array(device_of(tensor)) for name, part in parts.items()}
        return QuantizedTensor(scheme, values.dtype, values.shape, arrays)

    def dequantize(
        self,
        tensor: QuantizedTensor,
        *,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Array:
        call = Call(timeout, metadata)
        parts = self._parts(tensor, call)
        size = math.prod(tensor.shape) * _VALUE_BYTES.get(tensor.dtype, 1)
        values = Buffer(tensor.dtype, tuple(tensor.shape), np.empty(size, np.uint8))
        info = _info(tensor)
        Codec("Dequantize", info, self._layout(info, call), values.data, _data(parts)).run(
            self._connection, call
        )
        return values.to_array(device_of(tensor.parts["codes"]))

    def matmul(
        self,
        weights: QuantizedTensor | Weights,
        x: Array,
        *,
        bias: Array | None = None,
        transpose: bool | None = None,
        output: str | None = None,
        x_stats: Array | None = None,
        reproducible: bool = False,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Array:
        """`x @ W.T + bias`, or with `transpose=False`, `x @ W + bias`.

        Resident weights bring their own `transpose`, and their own bias unless one is given.
        `output` is the result's type, such as "f32". `x_stats` goes with i8 `x`. `reproducible`
        keeps the call out of batches, in which its last bits depend on the other callers.
        """
        call = Call(timeout, metadata)
        rows = {"x": Buffer.of(x, "x")} | _optional(x_stats=x_stats)
        first = _optional(bias=bias)
        if "x_stats" in rows and rows["x_stats"].dtype != "f32":
            raise InvalidArgumentError(f"x_stats is {rows['x_stats'].dtype}, but must be f32")
        request = message_class("MatmulRequest")()
        header = request.header
        header.x.CopyFrom(tensor_info(rows["x"].dtype, rows["x"].shape))
        header.bias = _bias_type(first)
        header.output = 0 if output is None else dtype_number(output)
        if isinstance(weights, Weights):
            if transpose not in (None, weights.transpose):
                raise InvalidArgumentError(f"the weights were put with transpose={not transpose}")
            header.reproducible, header.report_missing = reproducible, True
            operation = Operation(request, _data(first), _data(rows))
            outcome = self._connection.with_matmul_stream(
                call,
                rows["x"].data.size > _SMALL_BYTES,
                lambda stream, attempt: self._multiply(stream, attempt, weights, operation, call),
            )
        else:
            header.weights.CopyFrom(_info(weights))
            header.transpose = transpose is None or transpose
            operation = Operation(request, _data(self._parts(weights, call) | first), _data(rows))
            outcome = self._connection.run(call, "QuantizedMatmul", operation)
        return outcome.outputs["y"].to_array(device_of(x))

    def put_weights(
        self,
        weights: QuantizedTensor | Array,
        scheme: str | None = None,
        *,
        bias: Array | None = None,
        transpose: bool = True,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Weights:
        """Weights that are already quantized, or values with a `scheme` for the server to apply.

        The result shares a QuantizedTensor's memory, which must not change afterwards.
        """
        call = Call(timeout, metadata)
        if isinstance(weights, QuantizedTensor) == (scheme is not None):
            raise InvalidArgumentError("give either a QuantizedTensor, or values and a scheme")
        kept = {
            name: Buffer(one.dtype, one.shape, one.data.copy())
            for name, one in _optional(bias=bias).items()
        }
        if scheme is None:
            tensor, sent = weights, self._parts(weights, call)
        else:
            sent = {"values": Buffer.of(weights, "the tensor")}
            tensor = QuantizedTensor(scheme, sent["values"].dtype, sent["values"].shape, {})
        header = self._put_header(tensor, transpose, kept)
        header.quantize = header.return_parts = scheme is not None
        operation = Operation(
            message_class("PutWeightsRequest")(header=header), _data(kept | sent), {}
        )
        outcome = self._connection.run(call, "PutWeights", operation)
        for name, part in outcome.outputs.items():
            tensor.parts[name] = part.to_array(None if device_of(weights) is None else "cpu")
        return Weights(outcome.handle, tensor, transpose, kept | (outcome.outputs or sent))

    def drop_weights(self, weights: Weights, *, timeout: float | None = None) -> bool:
        """Reaches one server, and says whether it had them. Other replicas evict them in time."""
        reply = self._connection.unary(Call(timeout, None), "DropWeights", handle=weights.handle)
        return bool(reply.found)

    def _layout(self, info: Message, call: Call) -> Message:
        key = info.SerializeToString()
        if (layout := self._layouts.get(key)) is None:
            if len(self._layouts) >= 1024:
                self._layouts.clear()
            layout = self._layouts[key] = self._connection.unary(call, "Describe", info=info)
        return layout

    def _parts(self, tensor: QuantizedTensor, call: Call) -> dict[str, Buffer]:
        """Checks their types, which the server cannot see."""
        buffers = {}
        for part in self._layout(_info(tensor), call).parts:
            if part.ragged:
                continue
            if part.name not in tensor.parts:
                raise InvalidArgumentError(f"the tensor has no part '{part.name}'")
            buffer = buffers[part.name] = Buffer.of(tensor.parts[part.name], f"part '{part.name}'")
            dtype = DTYPE_NAMES[part.tensor.dtype]
            # Libraries keep codes as whichever integers they have.
            fits = buffer.dtype == dtype or (part.name == "codes" and buffer.dtype[0] in "ui")
            if not fits or buffer.data.size != part.bytes:
                raise InvalidArgumentError(
                    f"part '{part.name}' is {buffer.dtype} {list(buffer.shape)}, "
                    f"but should be {dtype} {list(part.tensor.shape)}"
                )
        return buffers

    @staticmethod
    def _put_header(tensor: QuantizedTensor, transpose: bool, inputs: dict[str, Buffer]) -> Message:
        return message_class("PutWeightsHeader")(
            weights=_info(tensor), transpose=transpose, bias=_bias_type(inputs)
        )

    def _multiply(
        self,
        stream: MatmulStream,
        attempt: Attempt,
        weights: Weights,
        operation: Operation,
        call: Call,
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
                    header = self._put_header(weights.tensor, weights.transpose, weights._inputs)
                    request = message_class("MatmulRequest")(put=header)
                    put = Operation(request, _data(weights._inputs), {})
                    weights.handle = stream.run(put, attempt, call.left()).handle
                    weights._uploads += 1
            finally:
                weights._uploading.release()
        raise QuantdError("the server lost the weights as often as they were put", "NOT_FOUND")
