"""The client's calls."""

import importlib
import importlib.util
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from quantd._arrays import (
    Array,
    Buffer,
    Shape,
    check_part,
    device_of,
    gpu_of,
    library_dtype,
    short_name,
    size_of,
)
from quantd._blocks import choices_of, make_block, sum_shards
from quantd._call import Call
from quantd._channels import Channels
from quantd._connection import Connection
from quantd._credentials import Credentials, PathLike, Tls
from quantd._errors import InvalidArgumentError, QuantdError, QuantdWarning
from quantd._layers import in_one_call
from quantd._methods import NEAREST, method_of
from quantd._outputs import Outputs
from quantd._plain import Plain
from quantd._schema import DTYPE_NAMES, Message, dtype_number, quantized_info
from quantd._target import target_for
from quantd._values import Block, BlockLayer, Part, QuantizedTensor, Weights, home_of, put_header
from quantd._way import Action, Matmul, Room, Way


@dataclass(frozen=True)
class ServerInfo:
    """`limits` and each device have the fields of quantd.v1.Limits and DeviceInfo."""

    version: str
    devices: list[dict[str, Any]]
    schemes: list[str]
    limits: dict[str, int]
    methods: list[str] = field(default_factory=list)
    blocks: list[str] = field(default_factory=list)


def _as_dict(message: Message) -> dict[str, Any]:
    return {name: getattr(message, name) for name in message.DESCRIPTOR.fields_by_name}


def _warn(call: Call) -> None:
    for text in call.warnings:
        warnings.warn(text, QuantdWarning, stacklevel=3)


class _Layout(NamedTuple):
    """A QuantizedInfo, its DescribeResponse, and the type and shape of each part of fixed size."""

    info: Message
    described: Message
    parts: dict[str, tuple[str, Shape]]


class Client:
    """A connection to one or more servers. Thread-safe; make one and share it.

    `address` is HOST:PORT, several with commas between them, unix:PATH, or any gRPC target.
    `connections` bounds those to each server for bulk work; by default it is 2 to 4, by the
    cores. A failed call is tried again for `retry_timeout` seconds.

    Every call takes NumPy arrays or PyTorch tensors, and gives the same kind on the same device.
    `out` is for arrays of your own to fill, which must be contiguous.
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
        self._plain = Plain(Connection(address, channels, connections, retry_timeout))
        self._native: Any = None
        if os.environ.get("QUANTD_PLAIN") != "1" and importlib.util.find_spec("_quantd"):
            self._native = importlib.import_module("quantd._native").Native(
                address, tls, token, token_file, connections, retry_timeout
            )
        self._layouts: dict[tuple[str, str, Shape], _Layout] = {}

    @property
    def native(self) -> bool:
        """Whether its calls go through the C++ client."""
        return self._way is not self._plain

    @property
    def _way(self) -> Way:
        native = self._native
        return native if native is not None and native.usable else self._plain

    def close(self) -> None:
        self._way.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def info(self, *, timeout: float | None = None) -> ServerInfo:
        reply = self._way.unary(Call(timeout, None), "GetInfo")
        devices = [_as_dict(device) for device in reply.devices]
        limits, methods = _as_dict(reply.limits), list(reply.methods) or ["nearest"]
        schemes, blocks = list(reply.schemes), list(reply.blocks)
        return ServerInfo(reply.version, devices, schemes, limits, methods, blocks)

    def quantize(
        self,
        tensor: Array,
        scheme: str,
        *,
        method: str = "nearest",
        importance: Array | None = None,
        activations: Array | None = None,
        hessian: Array | None = None,
        tokens: int | None = None,
        signed_scales: bool | None = None,
        out: QuantizedTensor | Mapping[str, Array] | None = None,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> QuantizedTensor:
        """`method` says how codes are chosen. K is the tensor's last dimension.

        "nearest" is the format's own rule. "search" takes an optional `importance` [K], and so
        does "nearest" for ggml's types. "gptq"
        takes the layer's `activations` [..., K], or their `hessian` [K, K] and count of `tokens`.
        Unless `signed_scales` is False, those two may give symmetric int4 negative scales.

        `out` is an earlier result to fill again, or an array for each of `parts_of`.
        """
        way, device = self._way, device_of(tensor)
        given = out.parts if isinstance(out, QuantizedTensor) else out
        if not (given is None or isinstance(given, Mapping)):
            raise InvalidArgumentError("out is neither a QuantizedTensor nor a dict of its parts")
        call = Call(timeout, metadata, way.gpu_of(tensor, *(given or {}).values()))
        values = Buffer.of(tensor, "the tensor", call.gpu)
        layout = self._layout(scheme, values.dtype, values.shape, call)
        if isinstance(out, QuantizedTensor) and self._layout_of(out, call).info != layout.info:
            raise InvalidArgumentError(
                f"out is {out.scheme} of {out.dtype} {list(out.shape)}, "
                f"but should be {scheme} of {values.dtype} {list(values.shape)}"
            )
        chosen = method_of(
            method,
            call.gpu,
            importance=importance,
            activations=activations,
            hessian=hessian,
            tokens=tokens,
            signed_scales=signed_scales,
        )
        outputs = Outputs(given, [values, *chosen.inputs.values()], device, call.gpu)
        parts = {name: outputs.add(name, *part, True) for name, part in layout.parts.items()}
        ragged = way.codec(call, "Quantize", layout.info, layout.described, values, parts, chosen)
        _warn(call)
        arrays = {name: outputs.finish(name) for name in parts}
        arrays |= {name: part.to_array(device) for name, part in ragged.items()}
        if not isinstance(out, QuantizedTensor):
            return QuantizedTensor(scheme, values.dtype, values.shape, arrays)
        out.parts.update(arrays)
        return out

    def quantize_layers(
        self, /, layers: Sequence[Array], scheme: str, **options: Any
    ) -> list[QuantizedTensor]:
        """The method "gptq" for matrices with one input, which share the work on its Hessian.

        It takes `quantize`'s options, apart from `out`.
        """
        if options.pop("method", "gptq") != "gptq" or "out" in options:
            raise InvalidArgumentError("quantize_layers is for the method gptq, and takes no out")
        return in_one_call(
            layers, lambda joint: self.quantize(joint, scheme, method="gptq", **options)
        )

    def dequantize(
        self,
        tensor: QuantizedTensor | Weights | BlockLayer,
        *,
        out: Array | None = None,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Array:
        """Resident weights are not sent to a server that has them."""
        own = tensor if isinstance(tensor, QuantizedTensor) else tensor.tensor
        way, codes = self._way, own.parts.get("codes")
        call = Call(timeout, metadata, way.gpu_of(codes, out))
        layout, parts = self._layout_of(own, call), self._parts(own, call, call.gpu)
        given = None if out is None else {"values": out}
        outputs = Outputs(given, parts.values(), device_of(codes), call.gpu)
        values = outputs.add("values", own.dtype, tuple(own.shape))
        if isinstance(tensor, QuantizedTensor) or not self._apply(
            call, tensor, Action("ACTION_DEQUANTIZE"), {}, lambda *_: values
        ):
            way.codec(call, "Dequantize", layout.info, layout.described, values, parts, NEAREST)
        return outputs.finish("values")

    def _apply(
        self,
        call: Call,
        layer: Weights | BlockLayer,
        action: Action,
        rows: dict[str, Buffer],
        room: Room,
    ) -> bool:
        """False if the server cannot, and so needs the layer's parts."""
        resident, number = home_of(layer)
        try:
            self._way.apply(call, resident, action._replace(layer=number), rows, room)
        except QuantdError as error:
            if error.code != "UNIMPLEMENTED":
                raise
            return False
        return True

    def matmul(
        self,
        weights: QuantizedTensor | Weights | BlockLayer,
        x: Array,
        *,
        bias: Array | None = None,
        transpose: bool | None = None,
        output: str | None = None,
        x_stats: Array | None = None,
        activations: str | None = None,
        reproducible: bool = False,
        out: Array | None = None,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Array:
        """`x @ W.T + bias`, or with `transpose=False`, `x @ W + bias`.

        Resident weights bring their own `transpose`, and their own bias unless one is given. Those
        of shape [N, K] also take `transpose=False`, as a backward pass does, which adds no bias.
        `output` is the result's type, such as "f32"; with `out`, it is that one's by default.
        `x_stats` goes with i8 `x`. `reproducible` keeps the call out of batches, in which its last
        bits depend on the other callers. With `activations="fp8"`, the server first quantizes each
        row of `x`.
        """
        if activations not in (None, "fp8"):
            raise InvalidArgumentError(f"activations is {activations!r}, but must be 'fp8' or None")
        way = self._way
        gpu = way.gpu_of(x, out)
        call = Call(timeout, metadata, gpu)
        home = way.cpu_of(x) if gpu is None and out is None else gpu
        if output is None and out is not None and hasattr(out, "dtype"):
            output = short_name(out.dtype, "out")
        matmul = Matmul(
            Buffer.of(x, "x", home),
            None if bias is None else Buffer.of(bias, "bias", gpu),
            None if x_stats is None else Buffer.of(x_stats, "x_stats", gpu),
            0 if output is None else dtype_number(output),
            bool(reproducible),
            0 if activations is None else dtype_number("f8_e4m3"),
        )
        if matmul.x_stats is not None and matmul.x_stats.dtype != "f32":
            raise InvalidArgumentError(f"x_stats is {matmul.x_stats.dtype}, but must be f32")
        inputs = [one for one in matmul[:3] if isinstance(one, Buffer)]
        outputs = Outputs(None if out is None else {"y": out}, inputs, device_of(x), home)

        if isinstance(weights, Weights) and transpose in (None, weights.transpose):
            way.multiply(call, weights, matmul, outputs.add)
            return outputs.finish("y")
        transpose = transpose is None or transpose
        if not isinstance(weights, QuantizedTensor):
            if not weights.transpose:
                raise InvalidArgumentError("the weights were put with transpose=False")
            name = "ACTION_MULTIPLY" if transpose else "ACTION_MULTIPLY_BACK"
            action = Action(name, x=matmul.x[:2], output=matmul.output)
            plain = bias is None and activations is None
            if plain and self._apply(call, weights, action, matmul.rows(), outputs.add):
                return outputs.finish("y")
            if bias is None and transpose and isinstance(weights, BlockLayer):
                matmul = matmul._replace(bias=weights.block._inputs.get(f"{weights.number}.bias"))
            weights = weights.tensor
        info, parts = self._layout_of(weights, call).info, self._parts(weights, call, gpu)
        inputs += parts.values()
        request = matmul.request(weights=info, transpose=transpose)
        way.multiply_by_parts(call, request, parts, matmul, outputs.add)
        return outputs.finish("y")

    def put_weights(
        self,
        weights: QuantizedTensor | Array,
        scheme: str | None = None,
        *,
        bias: Array | None = None,
        transpose: bool = True,
        method: str = "nearest",
        importance: Array | None = None,
        activations: Array | None = None,
        hessian: Array | None = None,
        tokens: int | None = None,
        signed_scales: bool | None = None,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Weights:
        """Weights that are already quantized, or values with a `scheme` for the server to apply.

        For values, `method` and its options are those of `quantize`.
        The result shares a QuantizedTensor's memory, which must not change afterwards.
        """
        way = self._way
        call = Call(timeout, metadata, way.gpu_of(weights))
        if isinstance(weights, QuantizedTensor) == (scheme is not None):
            raise InvalidArgumentError("give either a QuantizedTensor, or values and a scheme")
        kept = {}
        if bias is not None:
            own = Buffer.of(bias, "bias")
            kept["bias"] = own._replace(data=own.data.copy())
        if scheme is None:
            tensor, sent = weights, self._parts(weights, call, None)
        else:
            sent = {"values": Buffer.of(weights, "the tensor", call.gpu)}
            tensor = QuantizedTensor(scheme, sent["values"].dtype, sent["values"].shape, {})
        header = put_header(tensor, transpose, kept.get("bias"))
        header.quantize = header.return_parts = scheme is not None
        chosen = method_of(
            method,
            call.gpu,
            importance=importance,
            activations=activations,
            hessian=hessian,
            tokens=tokens,
            signed_scales=signed_scales,
        )
        if chosen.message is not None:
            header.method.CopyFrom(chosen.message)
        handle, parts = way.put(call, header, kept | sent | chosen.inputs)
        _warn(call)
        for name, part in parts.items():
            tensor.parts[name] = part.to_array(None if device_of(weights) is None else "cpu")
        return Weights(handle, tensor, transpose, kept | (parts or sent))

    def put_block(
        self,
        layers: Sequence[QuantizedTensor],
        *,
        biases: Sequence[Array | None] | None = None,
        activation: str | None = None,
        experts: int | range | None = None,
        total_experts: int | None = None,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Block:
        """With no `activation`, the layers are projections of one input. Each is [N, K].

        With one, they are a feed-forward network: up and down, or gate, up and down.
        With `experts`, a count or a range of `total_experts`, there is such a network for each.
        The result shares the layers' memory, which may be a mapped file, and must not change.
        """
        call = Call(timeout, metadata)
        block = make_block(
            layers,
            lambda tensor: self._parts(tensor, call, None),
            biases,
            activation,
            experts,
            total_experts,
        )
        self._way.put_block(call, block)
        return block

    def run_block(
        self,
        block: Block | Sequence[Block],
        x: Array,
        *,
        experts: Array | None = None,
        expert_weights: Array | None = None,
        output: str | None = None,
        reproducible: bool = False,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Array:
        """Gives a list for projections. `experts` and `expert_weights` are [..., top_k].

        Several blocks are shards of one, whose results are summed. The rest is as in `matmul`.
        """
        if not isinstance(block, Block):
            options = {"experts": experts, "expert_weights": expert_weights, "output": output}
            options |= {"reproducible": reproducible, "timeout": timeout, "metadata": metadata}
            return sum_shards(self.run_block, block, x, options)
        way = self._way
        call = Call(timeout, metadata, way.gpu_of(x))
        home = call.gpu or way.cpu_of(x)
        rows = Buffer.of(x, "x", home)
        choices = choices_of(block, rows, experts, expert_weights)
        top_k = choices["experts"].shape[-1] if choices else 0
        dtype = 0 if output is None else dtype_number(output)
        outputs = Outputs(None, (), device_of(x), home)
        action = Action("ACTION_RUN", 0, rows[:2], top_k, dtype, bool(reproducible))
        way.apply(call, block, action, {"x": rows} | choices, outputs.add)
        results = [outputs.finish(name) for name in outputs.buffers]
        return results if block._projects else results[0]

    def drop_weights(
        self, weights: Weights | Block | BlockLayer, *, timeout: float | None = None
    ) -> bool:
        """Reaches one server, and says whether it had them. Other replicas evict them in time."""
        reply = self._way.unary(Call(timeout, None), "DropWeights", handle=weights.handle)
        return bool(reply.found)

    def parts_of(
        self, tensor: Array, scheme: str, *, timeout: float | None = None
    ) -> dict[str, Part]:
        """The arrays that `quantize` needs as `out` for this tensor, whose values are not read."""
        dtype, for_torch = short_name(tensor.dtype, "the tensor"), device_of(tensor) is not None
        layout = self._layout(scheme, dtype, tuple(tensor.shape), Call(timeout, None))
        return {
            name: Part(shape, library_dtype(dtype, for_torch))
            for name, (dtype, shape) in layout.parts.items()
        }

    def empty(
        self, shape: int | Iterable[int], dtype: Any, *, timeout: float | None = None
    ) -> Array:
        """An array, or for a PyTorch dtype a tensor, that a server on this host reaches by itself.

        Where the server shares no memory, or has no more to spare, it is an ordinary one.
        """
        for_torch = type(dtype).__module__ == "torch"
        name = short_name(dtype if for_torch else np.dtype(dtype), "the array")
        sides = tuple(map(int, shape)) if isinstance(shape, Iterable) else (shape,)
        if min(sides, default=0) < 0:
            raise InvalidArgumentError(f"the shape {list(sides)} has a negative dimension")
        data = self._way.allocate(Call(timeout, None), size_of(name, sides))
        return Buffer(name, sides, data).to_array("cpu" if for_torch else None)

    def share(self, tensor: Array, *, timeout: float | None = None) -> None:
        """Raises, with the reason, unless calls can leave this tensor on its GPU."""
        if (gpu := gpu_of(tensor)) is None:
            raise InvalidArgumentError("the tensor is not on a GPU")
        self._way.share(Call(timeout, None, gpu), Buffer.of(tensor, "the tensor", gpu))

    def _layout(self, scheme: str, dtype: str, shape: Shape, call: Call) -> _Layout:
        if (layout := self._layouts.get((scheme, dtype, shape))) is None:
            info = quantized_info(scheme, dtype, shape)
            described = self._way.unary(call, "Describe", info=info)
            parts = {
                part.name: (DTYPE_NAMES[part.tensor.dtype], tuple(part.tensor.shape))
                for part in described.parts
                if not part.ragged
            }
            if len(self._layouts) >= 1024:
                self._layouts.clear()
            layout = self._layouts[scheme, dtype, shape] = _Layout(info, described, parts)
        return layout

    def _layout_of(self, tensor: QuantizedTensor, call: Call) -> _Layout:
        return self._layout(tensor.scheme, tensor.dtype, tuple(tensor.shape), call)

    def _parts(self, tensor: QuantizedTensor, call: Call, gpu: Any) -> dict[str, Buffer]:
        buffers = {}
        for name, (dtype, shape) in self._layout_of(tensor, call).parts.items():
            if name not in tensor.parts:
                raise InvalidArgumentError(f"the tensor has no part '{name}'")
            buffers[name] = Buffer.of(tensor.parts[name], f"part '{name}'", gpu)
            check_part(buffers[name], f"part '{name}'", name, dtype, shape)
        return buffers
