"""A layer's weights on servers, whole or in tiles, and the products with them."""

from typing import Any, NamedTuple, Self

import torch
from torch.autograd.forward_ad import unpack_dual

from quantd._client import Client
from quantd._errors import QuantdError
from quantd._fleet import Fleet
from quantd._values import Block

Servers = Client | Fleet
OUTPUTS = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


class Shared:
    """What servers hold never changes, so a model's copies share it."""

    def __deepcopy__(self, _memo: object) -> Self:
        return self

    def __reduce__(self) -> Any:
        raise TypeError("an offloaded model cannot be pickled; save its state_dict")


class Tile(NamedTuple):
    """`weights` are Weights or a BlockLayer. The others say which of a matrix's they are."""

    weights: Any
    rows: slice = slice(None)
    cols: slice = slice(None)


class Remote(Shared):
    """A matrix [out, in], with its bias. If `pinned`, its bytes are those of a mapped file."""

    def __init__(self, client: Any, shape: Any, tiles: list[Tile], pinned: bool = False) -> None:
        self.client, self.shape, self.tiles = client, tuple(shape), tiles
        self._handle = tiles[0].weights.handle if pinned else None

    def _checked(self, result: torch.Tensor) -> torch.Tensor:
        if self._handle not in (None, self.tiles[0].weights.handle):
            raise QuantdError("the checkpoint has changed since it was loaded", "DATA_LOSS")
        return result

    def multiply(self, x: torch.Tensor, backward: bool = False) -> torch.Tensor:
        if len(self.tiles) == 1:
            options = {"transpose": not backward, "output": OUTPUTS.get(x.dtype)}
            return self._checked(self.client.matmul(self.tiles[0].weights, x, **options))
        y = x.new_zeros((*x.shape[:-1], self.shape[backward]), dtype=torch.float32)
        for weights, rows, cols in self.tiles:
            read, written = (rows, cols) if backward else (cols, rows)
            y[..., written] += self.client.matmul(
                weights, x[..., read], transpose=not backward, output="f32"
            )
        return y.to(x.dtype)

    def values(self) -> torch.Tensor:
        parts = [self._checked(self.client.dequantize(tile.weights)) for tile in self.tiles]
        if len(parts) == 1:
            return parts[0]
        whole = parts[0].new_empty(self.shape)
        for tile, part in zip(self.tiles, parts, strict=True):
            whole[tile.rows, tile.cols] = part
        return whole


class Product(torch.autograd.Function):
    """Takes x, a Remote, and what computes x's product with it."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, remote: Remote, multiply: Any) -> Any:
        context.remote = remote
        # Not as a view, which autograd would let no later step change in place.
        return multiply(x).data

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        return context.remote.multiply(gradient, backward=True), None, None


class Blocks(Shared):
    """One block, or the shards of one."""

    def __init__(self, client: Servers, blocks: list[Block]) -> None:
        self.client, self.blocks = client, blocks

    def run(self, x: torch.Tensor, **choices: Any) -> Any:
        """None if the replica that was reached has no blocks, as in a rolling upgrade."""
        try:
            blocks = self.blocks if len(self.blocks) > 1 else self.blocks[0]
            return self.client.run_block(blocks, x, **choices)
        except QuantdError as error:
            if error.code != "UNIMPLEMENTED":
                raise
            return None

    def drop(self) -> None:
        for block in self.blocks:
            self.client.drop_weights(block)


def is_recorded(*tensors: torch.Tensor) -> bool:
    """Whether PyTorch has to see what becomes of them: for gradients, tangents or a trace."""
    for one in tensors:
        if (one.requires_grad and torch.is_grad_enabled()) or unpack_dual(one).tangent is not None:
            return True
    return bool(torch.jit.is_tracing())
