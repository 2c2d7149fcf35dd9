"""Quantizes several layers as one matrix, whose rows are independent given their common input."""

import sys
from collections.abc import Callable, Sequence

import numpy as np

from quantd._arrays import Array, device_of
from quantd._errors import InvalidArgumentError
from quantd._values import QuantizedTensor

# int4 packs the zero points of so many rows together.
_ROWS = 8


def _split(joint: QuantizedTensor, heights: list[int]) -> list[QuantizedTensor]:
    """Every part has a row for each row or for each eight, but for NVFP4's one scale."""
    tensors, top = [], 0
    for height in heights:
        parts = {}
        for name, part in joint.parts.items():
            step = 1 if len(part) == joint.shape[0] else _ROWS
            mine = slice(top // step, -(-(top + height) // step))
            parts[name] = part if name == "global_scale" else part[mine]
        tensors.append(QuantizedTensor(joint.scheme, joint.dtype, (height, joint.shape[1]), parts))
        top += height
    return tensors


def in_one_call(
    layers: Sequence[Array], quantize: Callable[[Array], QuantizedTensor]
) -> list[QuantizedTensor]:
    """A layer whose rows are no multiple of 8 ends a call, and the rest take another."""
    kinds = [(layer.dtype, tuple(layer.shape[1:]), device_of(layer)) for layer in layers]
    for i, layer in enumerate(layers):
        if layer.ndim != 2 or kinds[i] != kinds[0]:
            raise InvalidArgumentError(
                f"layer {i} is {layer.dtype} {list(layer.shape)}, but all must be matrices of one"
                " type, with the same columns, on one device"
            )
    tensors: list[QuantizedTensor] = []
    for end, last in enumerate(layers, 1):
        if len(last) % _ROWS != 0 or end == len(layers):
            run = list(layers[len(tensors) : end])
            join = np.concatenate if device_of(last) is None else sys.modules["torch"].cat
            joint = quantize(join(run) if len(run) > 1 else last)
            tensors += _split(joint, [len(layer) for layer in run])
    return tensors
