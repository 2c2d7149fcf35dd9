"""Puts a model's matrices on servers: as blocks, as shards of blocks, or one by one."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from quantd._client import Client
from quantd._errors import InvalidArgumentError
from quantd._offload.activations import as_slice
from quantd._offload.remote import Blocks, Remote, Servers, Tile
from quantd._values import Block, QuantizedTensor

# The most experts in a block.
_MOST_EXPERTS = 256
# A network is cut at multiples of this, which every scheme's groups divide.
_INNER_STEP = 256


class Matrix(NamedTuple):
    """`values` are [out, in]: floats to quantize, or a QuantizedTensor of a checkpoint."""

    values: Any
    bias: torch.Tensor | None

    @property
    def quantized(self) -> bool:
        return isinstance(self.values, QuantizedTensor)

    def cut(self, rows: range, cols: range | None = None) -> "Matrix":
        """The bias goes with the first columns."""
        cols = cols or range(self.values.shape[1])
        if (len(rows), len(cols)) == tuple(self.values.shape):
            return self
        if self.quantized:
            raise InvalidArgumentError("weights that are quantized already cannot be cut")
        bias = None if self.bias is None or cols.start > 0 else self.bias[as_slice(rows)]
        return Matrix(self.values[as_slice(rows), as_slice(cols)], bias)


def _ranges(size: int, count: int, step: int = 1) -> list[range]:
    count = max(min(count, size // step), 1)
    starts = [size // step * i // count * step for i in range(count)]
    return list(itertools.starmap(range, itertools.pairwise([*starts, size])))


class Placer:
    """Its methods raise InvalidArgumentError for what does not fit the scheme or a block."""

    def __init__(self, client: Servers, scheme: str, shards: int) -> None:
        if shards < 1:
            raise InvalidArgumentError(f"shards is {shards}; it must be at least 1")
        self.client, self._scheme, self._shards = client, scheme, shards
        self.kinds = client.info().blocks

    def _block(self, matrices: Sequence[Matrix], **recipe: Any) -> Block:
        layers = [
            one.values if one.quantized else self.client.quantize(one.values.cpu(), self._scheme)
            for one in matrices
        ]
        return self.client.put_block(layers, biases=[one.bias for one in matrices], **recipe)

    def _whole(self, matrix: Matrix, weights: Any) -> Remote:
        return Remote(self.client, matrix.values.shape, [Tile(weights)], matrix.quantized)

    def alone(self, matrix: Matrix) -> Remote:
        if not isinstance(self.client, Client):
            return self._whole(matrix, self._block([matrix]).layer(0))
        scheme = None if matrix.quantized else self._scheme
        return self._whole(matrix, self.client.put_weights(matrix.values, scheme, bias=matrix.bias))

    def projections(self, matrices: list[Matrix]) -> tuple[Blocks, list[Remote]]:
        block = self._block(matrices)
        remotes = [self._whole(matrix, block.layer(i)) for i, matrix in enumerate(matrices)]
        return Blocks(self.client, [block]), remotes

    def network(
        self, activation: str, layers: list[tuple[str, range]], matrices: dict[str, Matrix]
    ) -> tuple[Blocks, dict[str, Remote]]:
        """Its shards are ranges of the inner dimension."""
        *first, (down, outputs) = layers
        count = 1 if any(one.quantized for one in matrices.values()) else self._shards
        blocks, tiles = [], {name: list[Tile]() for name in matrices}
        for inner in _ranges(len(first[0][1]), count, _INNER_STEP):
            spans = [(name, rows[as_slice(inner)]) for name, rows in first]
            cut = [matrices[name].cut(rows) for name, rows in spans]
            block = self._block([*cut, matrices[down].cut(outputs, inner)], activation=activation)
            for i, (name, rows) in enumerate(spans):
                tiles[name].append(Tile(block.layer(i), as_slice(rows)))
            tiles[down].append(Tile(block.layer(len(spans)), cols=as_slice(inner)))
            blocks.append(block)
        return Blocks(self.client, blocks), {
            name: Remote(self.client, matrices[name].values.shape, own)
            for name, own in tiles.items()
        }

    def experts(
        self, activation: str, experts: list[list[Matrix]]
    ) -> tuple[Blocks, list[list[Remote]]]:
        """Its shards are ranges of the experts."""
        total, blocks, remotes = len(experts), [], []
        for numbers in _ranges(total, max(self._shards, -(-total // _MOST_EXPERTS))):
            own = experts[as_slice(numbers)]
            matrices = list(itertools.chain.from_iterable(own))
            block = self._block(
                matrices, activation=activation, experts=numbers, total_experts=total
            )
            layers = map(block.layer, itertools.count())
            remotes += [[self._whole(matrix, next(layers)) for matrix in one] for one in own]
            blocks.append(block)
        return Blocks(self.client, blocks), remotes
