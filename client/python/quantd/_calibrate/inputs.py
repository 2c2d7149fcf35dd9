"""Sums what the method gptq needs to know of the inputs that a block multiplies by its weights."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

_PRODUCTS = (torch.matmul, torch.mm, torch.Tensor.matmul, torch.Tensor.__matmul__, torch.Tensor.mm)
_DAMPING = 0.05
# A block's layers are fitted at once, so each makes up for the same drift. If each did so in full,
# the error would grow from block to block.
_GAIN = 1 / 3


class Site(NamedTuple):
    """Weights that are multiplied at once, as [outputs, inputs]."""

    storage: int
    offset: int
    size: int
    cols: int
    col_step: int

    @staticmethod
    def of(weights: torch.Tensor) -> "Site":
        storage = weights.untyped_storage().data_ptr()
        offset = int(weights.storage_offset())
        return Site(storage, offset, weights.numel(), weights.shape[1], weights.stride(1))

    def holds(self, other: "Site") -> bool:
        alike = (self.storage, *self[3:]) == (other.storage, *other[3:])
        return alike and 0 <= other.offset - self.offset < self.size


class Recorder(torch.overrides.TorchFunctionMode):
    """Keeps each site's inputs. It sees products, not modules, and so also those of experts."""

    def __init__(self, storages: Collection[int]) -> None:
        super().__init__()
        self._storages = storages
        self.inputs: dict[Site, list[torch.Tensor]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        linear = func is torch.nn.functional.linear
        pair: Any = args[:2] if linear or func in _PRODUCTS else []
        pair = args[1:3] if func is torch.addmm else pair
        if len(pair) == 2 and pair[1].ndim == 2:
            site = Site.of(pair[1] if linear else pair[1].T)
            if site.storage in self._storages:
                self.inputs.setdefault(site, []).append(pair[0])
        return func(*args, **(kwargs or {}))


class Moments:
    """Of one input X. Where the original model has X0 in its place, `drift` is X^T (X0 - X)."""

    def __init__(self, like: torch.Tensor) -> None:
        self.hessian = like.new_zeros(like.shape[-1], like.shape[-1], dtype=torch.float32)
        self.drift: torch.Tensor | None = None
        self.tokens = 0

    def add(self, x: torch.Tensor, original: torch.Tensor | None) -> None:
        x = x.reshape(-1, len(self.hessian)).float()
        self.hessian.addmm_(x.T, x)
        self.tokens += len(x)
        if original is not None:
            self.drift = torch.zeros_like(self.hessian) if self.drift is None else self.drift
            self.drift.addmm_(x.T, original.reshape(x.shape) - x)

    def fitted(self, weights: list[torch.Tensor]) -> list[torch.Tensor]:
        """Moves the weights toward those that give, from X, what these gave from X0."""
        if self.drift is None or not self.drift.any():
            return weights
        cols, powers = len(self.hessian), self.hessian.diagonal()
        damped = self.hessian.clone()
        damped.diagonal().add_(powers * cols / self.tokens + _DAMPING * powers.mean())
        factor, failed = torch.linalg.cholesky_ex(damped)
        if failed:
            return weights
        changes = (torch.cholesky_solve(self.drift @ w.float().T, factor).T for w in weights)
        return [w + _GAIN * change for w, change in zip(weights, changes, strict=True)]


class Inputs:
    """The moments of each site. Sites that are given the same tensor share theirs."""

    def __init__(self, block: torch.nn.Module) -> None:
        ranks = {one.untyped_storage().data_ptr(): one.ndim for one in block.parameters()}
        self.storages = ranks.keys()
        self._stacked = {storage for storage, rank in ranks.items() if rank > 2}
        self._moments: dict[Site, Moments] = {}

    def add(self, seen: Recorder, original: Recorder) -> None:
        """The two must have run on the same tokens."""
        added: dict[int, Moments] = {}
        for site, inputs in seen.inputs.items():
            for x in inputs:
                if site not in self._moments:
                    self._moments[site] = added.get(id(x)) or Moments(x)
                if added.get(id(x)) is not (moments := self._moments[site]):
                    added[id(x)] = moments
                    moments.add(x, self._twin(site, inputs, original))

    def _twin(
        self, site: Site, inputs: list[torch.Tensor], original: Recorder
    ) -> torch.Tensor | None:
        twins = original.inputs.get(site, [])
        # The two models send an expert different tokens.
        whole = len(inputs) == len(twins) == 1 and inputs[0].shape == twins[0].shape
        return twins[0] if whole and site.storage not in self._stacked else None

    def of(self, view: torch.Tensor) -> Moments | None:
        """None if no token has reached these weights."""
        inner = Site.of(view)
        found = [one for site, one in self._moments.items() if site.holds(inner) and one.tokens]
        return found[0] if found else None
