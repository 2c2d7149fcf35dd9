"""Quantize and Dequantize, cut between the format's units into stripes that go side by side."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np

from quantd._arrays import Buffer, Bytes
from quantd._call import Call
from quantd._connection import Connection
from quantd._methods import Method
from quantd._schema import Message, message_class
from quantd._streams import Operation

# Of the values. A stripe's start and end leave its connection idle, and a retry repeats all of it.
_LEAST, _MOST = 8 << 20, 128 << 20


@dataclass(frozen=True)
class Codec:
    """One operation. `layout` is the server's description of `info`; `values` is their buffer."""

    rpc: str
    info: Message
    layout: Message
    values: Bytes
    parts: dict[str, Bytes]
    method: Method

    def run(self, connection: Connection, call: Call) -> dict[str, Buffer]:
        """Fills the outputs. Returns the ragged ones, which only an uncut operation has."""
        operations = list(self._cut(connection.count))
        if len(operations) == 1:
            outcome = connection.run(call, self.rpc, operations[0])
            call.warnings += outcome.warnings
            return outcome.outputs
        pool = ThreadPoolExecutor(connection.count)
        try:
            # In order, so that the failure is the one that a single call would have met.
            for stripe in [pool.submit(connection.run, call, self.rpc, one) for one in operations]:
                # A wait without end would miss a Ctrl-C that came just before it.
                while not wait([stripe], 0.1).done:
                    pass
                stripe.result()
        except BaseException:
            call.abort()
            raise
        finally:
            pool.shutdown(cancel_futures=True)
        return {}

    def _cut(self, workers: int) -> Iterator[Operation]:
        layout, shape = self.layout, tuple(self.info.tensor.shape)
        whole = layout.whole_quantize if self.rpc == "Quantize" else layout.whole_dequantize
        # A stripe of a flat format has other columns than those that a method's input is for.
        if whole or self.method.inputs or workers < 2 or self.values.size < 2 * _LEAST:
            yield self._operation(self.values, self.parts)
            return
        width = 1 if layout.flat else shape[-1]
        total = math.prod(shape) // width
        units = -(-total // layout.unit)
        wanted = min(max(self.values.size // (2 * workers), _LEAST), _MOST)
        step = -(-units // -(-self.values.size // wanted))
        for first in range(0, units, step):
            begin, end = first * layout.unit, min((first + step) * layout.unit, total)
            parts = {
                part.name: self.parts[part.name][first * size : (first + step) * size or None]
                for part in layout.parts
                if not part.ragged
                for size in [part.unit_bytes]
            }
            values = np.reshape(self.values, (total, -1))[begin:end].reshape(-1)
            operation = self._operation(values, parts)
            operation.request.options.origin.shape[:] = shape
            operation.request.options.origin.first_element = begin * width
            operation.request.header.info.tensor.shape[:] = self._shape(end - begin, width)
            yield operation

    def _shape(self, length: int, width: int) -> list[int]:
        if not self.layout.flat:
            return [length, width]
        unit = self.layout.unit
        return [length // unit, unit] if length % unit == 0 else [length]

    def _operation(self, values: Bytes, parts: dict[str, Bytes]) -> Operation:
        request = message_class(f"{self.rpc}Request")(header={"info": self.info})
        if self.rpc == "Quantize":
            if self.method.message is not None:
                request.header.method.CopyFrom(self.method.message)
            inputs = {name: buffer.data for name, buffer in self.method.inputs.items()}
            return Operation(request, inputs, {"values": values}, parts)
        shared = {part.name for part in self.layout.parts if part.unit_bytes == 0}
        first = {name: data for name, data in parts.items() if name in shared}
        abreast = {name: data for name, data in parts.items() if name not in shared}
        return Operation(request, first, abreast, {"values": values})
