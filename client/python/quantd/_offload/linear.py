"""Linear layers whose weights are on a server, alone or as projections of one input."""

import copy
import functools
import threading
from collections.abc import Iterator
from typing import Any, Self

import torch

from quantd._client import Client
from quantd._offload.frozen import FrozenModule, ReadOnly
from quantd._offload.remote import Blocks, Product, Remote, Shared, Tile, is_recorded

# So many times in a row, results may go unused before projections stop sharing a call.
_MOST_WASTED = 3


class Projections(Shared):
    """The first of them to get an input runs them all, and keeps the others' results."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks, self._wasted, self._kept = blocks, 0, threading.local()

    def multiply(self, number: int, remote: Remote, x: torch.Tensor) -> Any:
        seen, results = vars(self._kept).pop("last", (None, {}))
        # By value, since a tensor may have been written to since.
        if not (number in results and _same(seen, x)):
            self._wasted += bool(results)
            ran = None if self._wasted >= _MOST_WASTED else self._blocks.run(x)
            if ran is None:
                return remote.multiply(x)
            seen, results = x.detach().clone(), dict(enumerate(ran))
        result = results.pop(number)
        if results:
            self._kept.last = seen, results
        else:
            self._wasted = 0
        return result


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(a.dtype == b.dtype and a.device == b.device and torch.equal(a, b))


def is_conv1d(module: Any) -> bool:
    """transformers' linear layer whose weights are [in, out]."""
    kind = type(module)
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def is_linear(module: Any) -> bool:
    """A subclass of Linear may compute anything, so it is tried with small weights."""
    kind = type(module)
    if kind is torch.nn.Linear or is_conv1d(module):
        return True
    if not issubclass(kind, torch.nn.Linear) or kind.__module__.startswith("torch."):
        return False
    parameters = dict(module.named_parameters())
    if not {"weight"} <= set(module.state_dict()) == set(parameters) <= {"weight", "bias"}:
        return False
    if type(parameters["weight"]) is not torch.nn.Parameter:
        return False
    values = torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(0), device="cpu")
    twin = copy.copy(module)
    bias = values[1, 0] if "bias" in parameters else None
    twin._parameters = {"weight": values[0], "bias": bias}
    try:
        result = kind.forward(twin, values[2:])
        expected = torch.nn.functional.linear(values[2:], values[0], bias)
        return bool(result.shape == expected.shape and torch.allclose(result, expected, atol=1e-5))
    except Exception:
        return False


class RemoteLinear(FrozenModule):
    """A frozen linear layer whose quantized weights are on a server. Gradients reach its input."""

    def __init__(
        self, client: Client, scheme: str, weight: torch.Tensor, bias: torch.Tensor | None = None
    ) -> None:
        """`weight` is [out_features, in_features]."""
        weights = client.put_weights(weight, scheme, bias=bias)
        self._adopt(Remote(client, weight.shape, [Tile(weights)]), bias, False)

    @classmethod
    def _of(cls, remote: Remote, bias: torch.Tensor | None, conv1d: bool) -> Self:
        layer = cls.__new__(cls)
        layer._adopt(remote, bias, conv1d)
        return layer

    def _adopt(self, remote: Remote, bias: torch.Tensor | None, conv1d: bool) -> None:
        super().__init__()
        self._remote, self._conv1d = remote, conv1d
        self._bias = None if bias is None else bias.detach().clone()
        self.out_features, self.in_features = remote.shape
        # Its group, and its place in that.
        self._among: tuple[Projections, int] | None = None

    @property
    def client(self) -> Any:
        return self._remote.client

    @client.setter
    def client(self, client: Client) -> None:
        self._remote, self._among = Remote(client, self._remote.shape, self._remote.tiles), None

    @property
    def weights(self) -> Any:
        """For `Client.matmul`. Those of a layer that lies in several tiles are put anew."""
        first, *others = (tile.weights for tile in self._remote.tiles)
        if not others:
            return first
        return self.client.put_weights(self._remote.values(), first.tensor.scheme, bias=self._bias)

    @property
    def weight(self) -> Any:
        """The dequantized weights, fetched each time, for code that reads them directly."""
        return self._remote.values().as_subclass(ReadOnly)

    @property
    def bias(self) -> Any:
        return None if self._bias is None else self._bias.as_subclass(ReadOnly)

    def forward(self, x: torch.Tensor) -> Any:
        multiply: Any = self._remote.multiply
        if self._among is not None:
            multiply = functools.partial(self._among[0].multiply, self._among[1], self._remote)
        return Product.apply(x, self._remote, multiply) if is_recorded(x) else multiply(x)

    def extra_repr(self) -> str:
        scheme = self._remote.tiles[0].weights.tensor.scheme
        return f"{self.in_features} -> {self.out_features}, {scheme}"

    def _stored(self) -> Iterator[tuple[str, torch.Tensor]]:
        values = self._remote.values()
        yield "weight", values.T if self._conv1d else values
        if self._bias is not None:
            yield "bias", self._bias.clone()
