"""Finds, among a block's weights, the matrices that the converter will quantize.

They are known by their values. A loader may rename them, join them or transpose them.
"""

import collections
import hashlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch


class Matrix(NamedTuple):
    name: str
    key: str
    scheme: str
    dtype: torch.dtype
    # Of the block's weights, as the converter has it, but for the order of its rows.
    view: torch.Tensor
    # The view's row for each of the converter's, if they differ.
    order: torch.Tensor | None = None

    def as_stored(self, rows: torch.Tensor) -> torch.Tensor:
        return rows if self.order is None else rows[self.order]

    def as_viewed(self, rows: torch.Tensor) -> torch.Tensor:
        return rows if self.order is None else rows[self.order.argsort()]


def _views(parameter: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    """Lists of views, each of which covers one matrix of the parameter, the likeliest first."""
    for matrix in {2: [parameter], 3: parameter}.get(parameter.ndim, []):
        for side in (matrix, matrix.T):
            yield [side]
            yield list(side.chunk(2))
            yield [side[0::2], side[1::2]]


class Plan:
    """`tensors` are those of the converter's plan.json.

    A GGUF file can have the two halves of each head's rows interleaved. `head` is its size.
    """

    def __init__(self, tensors: list[dict[str, Any]], head: int | None = None) -> None:
        self.tensors = tensors
        self._head = head
        self._dtypes: dict[tuple[int, ...], set[str]] = {}
        self._by_hash: dict[tuple[str, tuple[int, ...]], tuple[dict[str, Any], str]] = {}
        for tensor in tensors:
            shape = tuple(tensor["shape"])
            self._dtypes.setdefault(shape, set()).add(tensor["dtype"])
            for matrix in tensor["matrices"]:
                self._by_hash[matrix["sha256"], shape] = tensor, matrix["key"]
        keys = collections.Counter(one["key"] for tensor in tensors for one in tensor["matrices"])
        self.repeated = {key for key, count in keys.items() if count > 1}

    def matrices_of(self, weights: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> list[Matrix]:
        """Each of the weights comes with its values as they were loaded, which may be itself."""
        found: list[Matrix] = []
        for parameter, loaded in weights:
            covered = 0
            for views, values in zip(_views(parameter), _views(loaded), strict=True):
                if covered < parameter.numel():
                    pairs = zip(views, values, strict=True)
                    matrices = [matrix for pair in pairs for matrix in self._match(*pair)]
                    covered += sum(matrix.view.numel() for matrix in matrices)
                    found += matrices
        return found

    def _match(self, view: torch.Tensor, loaded: torch.Tensor) -> Iterator[Matrix]:
        shape = tuple(view.shape)
        for name in sorted(self._dtypes.get(shape, ())):
            dtype = getattr(torch, name)
            for order in self._orders(len(view)):
                rows = loaded if order is None else loaded[order]
                values = rows.to(dtype).cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
                if known := self._by_hash.get((hashlib.sha256(values).hexdigest(), shape)):
                    tensor, key = known
                    yield Matrix(tensor["name"], key, tensor["scheme"], dtype, view, order)
                    break

    def _orders(self, rows: int) -> Iterator[torch.Tensor | None]:
        yield None
        if self._head and self._head % 2 == 0 and rows % self._head == 0:
            yield torch.arange(rows).view(-1, 2, self._head // 2).transpose(1, 2).flatten()

    def without(self, keys: set[str]) -> list[str]:
        """The names of the tensors that have a matrix whose key is not among these."""
        return [
            tensor["name"]
            for tensor in self.tensors
            if not keys.issuperset(matrix["key"] for matrix in tensor["matrices"])
        ]
