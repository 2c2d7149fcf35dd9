"""Makes blocks of their layers, checks what a run takes, and sums the results of shards."""

import contextvars
import functools
import operator
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from quantd._arrays import Array, Buffer, device_of, library_dtype, short_name
from quantd._errors import InvalidArgumentError
from quantd._schema import ACTIVATIONS, dtype_number, message_class, quantized_info
from quantd._values import Block, QuantizedTensor


def _range_of(experts: int | range | None, total: int | None) -> dict[str, int] | None:
    if experts is None:
        if total is not None:
            raise InvalidArgumentError("total_experts is given, but experts is not")
        return None
    own = experts if isinstance(experts, range) else range(experts)
    if own.step != 1 or not own:
        raise InvalidArgumentError(f"experts is {experts}, but must be one or more in a row")
    if total is None and own.start != 0:
        raise InvalidArgumentError(f"experts is {experts}, so total_experts is needed")
    return {"first": own.start, "count": len(own), "total": len(own) if total is None else total}


def make_block(
    layers: Sequence[QuantizedTensor],
    parts_of: Callable[[QuantizedTensor], dict[str, Buffer]],
    biases: Sequence[Array | None] | None = None,
    activation: str | None = None,
    experts: int | range | None = None,
    total_experts: int | None = None,
) -> Block:
    """One that no server has yet. Those check its shapes."""
    biases = [None] * len(layers) if biases is None else biases
    if len(biases) != len(layers):
        raise InvalidArgumentError(f"there are {len(layers)} layers, but {len(biases)} biases")
    if activation is not None and activation not in ACTIVATIONS:
        known = ", ".join(ACTIVATIONS)
        raise InvalidArgumentError(f"unknown activation '{activation}'; they are {known}")
    numbers = _range_of(experts, total_experts)
    each, rest = divmod(len(layers), numbers["count"] if numbers else 1)
    if rest:
        raise InvalidArgumentError(f"the experts cannot share {len(layers)} layers evenly")
    infos, inputs = [], dict[str, Buffer]()
    for number, (tensor, bias) in enumerate(zip(layers, biases, strict=True)):
        if not isinstance(tensor, QuantizedTensor):
            raise InvalidArgumentError(f"layer {number} is no QuantizedTensor; quantize it first")
        info = {"weights": quantized_info(tensor.scheme, tensor.dtype, tensor.shape)}
        parts = parts_of(tensor)
        if bias is not None:
            own = Buffer.of(bias, f"bias {number}")
            if own.shape != tuple(tensor.shape[:1]):
                raise InvalidArgumentError(
                    f"bias {number} has shape {list(own.shape)}, for weights {list(tensor.shape)}"
                )
            parts["bias"], info["bias"] = (
                own._replace(data=own.data.copy()),
                dtype_number(own.dtype),
            )
        infos.append(info)
        if info != infos[number % each]:
            raise InvalidArgumentError(
                f"layer {number} differs from the first expert's in scheme, type, shape or bias"
            )
        inputs |= {f"{number}.{name}": part for name, part in parts.items()}
    message = message_class("BlockInfo")(
        layers=infos[:each], activation=ACTIVATIONS.get(activation or "", 0), experts=numbers
    )
    return Block(message, list(layers), inputs)


def _on_host(array: Array, floats: bool) -> Any:
    if device_of(array) is None:
        return np.asarray(array)
    return (array.detach().float() if floats else array).cpu().numpy()


def choices_of(block: Block, x: Buffer, experts: Array, weights: Array) -> dict[str, Buffer]:
    """The parts that say which experts each row takes."""
    if block.experts is None:
        if experts is not None or weights is not None:
            raise InvalidArgumentError("experts are given, but the block has none")
        return {}
    if experts is None or weights is None:
        raise InvalidArgumentError("a block of experts needs experts and expert_weights")
    numbers, shares = _on_host(experts, False), _on_host(weights, True)
    if numbers.dtype.kind not in "iu":
        raise InvalidArgumentError(f"experts has dtype {numbers.dtype}, but must be integers")
    if numbers.ndim == 0 or numbers.shape[:-1] != x.shape[:-1] or shares.shape != numbers.shape:
        raise InvalidArgumentError(
            f"experts is {list(numbers.shape)} and expert_weights {list(shares.shape)}, but both"
            f" must be x's {list(x.shape)} with the last dimension replaced by top_k"
        )
    narrow = numbers.astype(np.int32)
    # So that the server refuses one that would wrap around to another.
    narrow[narrow != numbers] = -1
    return {
        "experts": Buffer.of(narrow, "experts"),
        "expert_weights": Buffer.of(shares.astype(np.float32), "expert_weights"),
    }


@functools.cache
def _threads(_process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(64, "quantd-shard")


def sum_shards(
    run: Callable[..., Array], shards: Sequence[Block], x: Array, options: dict[str, Any]
) -> Array:
    """Runs them side by side, and adds in their order, so that no bit depends on their servers."""
    if not shards or any(shard._projects for shard in shards):
        raise InvalidArgumentError("shards are one or more feed-forward networks or their experts")
    device = device_of(x)
    # Other threads would not follow this one's CUDA stream.
    x = np.asarray(x) if device is None else x.cpu()
    dtype = library_dtype(options["output"] or short_name(x.dtype, "x"), device is not None)
    if options["experts"] is not None and options["expert_weights"] is not None:
        numbers = _on_host(options["experts"], False)
        options |= {"experts": numbers, "expert_weights": _on_host(options["expert_weights"], True)}
        used = [
            shard
            for shard in shards
            if shard.experts is None
            or ((numbers >= shard.experts.start) & (numbers < shard.experts.stop)).any()
        ]
        # Any one checks all the numbers.
        shards = used or shards[:1]
    one = functools.partial(run, x=x, **options | {"output": "f32"})
    submit = _threads(os.getpid()).submit
    others = [submit(contextvars.copy_context().run, one, shard) for shard in shards[1:]]
    results = [one(shards[0]), *(other.result() for other in others)]
    if len({tuple(result.shape) for result in results}) > 1:
        raise InvalidArgumentError("the shards give results of different shapes")
    total = functools.reduce(operator.add, results)
    return total.astype(dtype) if device is None else total.to(device, dtype)
