"""Sums what the method gptq needs to know of the inputs that a block multiplies by its weights."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch

_PRODUCTS = (torch.matmul, torch.mm, torch.Tensor.matmul, torch.Tensor.__matmul__, torch.Tensor.mm)
_DAMPING = 0.05
_STRIP = 2048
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


class _Enough(BaseException):
    pass


class Recorder(torch.overrides.TorchFunctionMode):
    """Keeps each site's inputs. It sees products, not modules, and so also those of experts.

    Once it has `enough` sites, it ends its `with` block, without their last product.
    """

    def __init__(self, storages: Collection[int], enough: int | None = None) -> None:
        super().__init__()
        self._storages, self._enough = storages, enough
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
                if len(self.inputs) == self._enough:
                    raise _Enough
        return func(*args, **(kwargs or {}))

    def __exit__(self, kind: object, *rest: object) -> bool:
        super().__exit__(kind, *rest)
        return kind is _Enough


def _add_product(sums: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
    """A GPU's tensor cores multiply 16-bit floats exactly, and sum in f32."""
    if a.is_cuda and a.itemsize == 2:
        torch.addmm(sums, a.T, b, out_dtype=torch.float32, out=sums)
    else:
        sums.addmm_(a.T.float(), b.float())


@contextlib.contextmanager
def _roughly(device: torch.device) -> Iterator[None]:
    """Lets a GPU's tensor cores multiply f32, to 11 bits."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if device.type == "cuda" else before)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


class Moments:
    """Of one input X. The first tokens may come with X0, which the original model has instead."""

    def __init__(self, like: torch.Tensor) -> None:
        # Only its lower triangle is kept up to date.
        self._sums = like.new_zeros(like.shape[-1], like.shape[-1], dtype=torch.float32)
        self.tokens = 0
        # X^T (X0 - X), and X^T X with its count as of the last token that had an X0.
        self._drift: torch.Tensor | None = None
        self._paired: tuple[torch.Tensor, int] | None = None

    def add(self, x: torch.Tensor, original: torch.Tensor | None) -> None:
        x = x.reshape(-1, len(self._sums))
        if original is not None and self._paired is None:
            self._drift = torch.zeros_like(self._sums) if self._drift is None else self._drift
            _add_product(self._drift, x, original.reshape(x.shape) - x)
        elif self._drift is not None and self._paired is None:
            self._paired = self.hessian(), self.tokens
        for top in range(0, len(self._sums), _STRIP):
            end = top + _STRIP
            _add_product(self._sums[top:end, :end], x[:, top:end], x[:, :end])
        self.tokens += len(x)

    def hessian(self) -> torch.Tensor:
        return self._sums.tril().add_(self._sums.tril(-1).T)

    def powers(self) -> torch.Tensor:
        return self._sums.diagonal()

    def fitted(self, weights: list[torch.Tensor]) -> list[torch.Tensor]:
        """Moves the weights toward those that give, from X, what these gave from X0."""
        if self._drift is None or not self._drift.any():
            return weights
        sums, tokens = self._paired or (self.hessian(), self.tokens)
        damped, powers = sums.clone(), sums.diagonal()
        damped.diagonal().add_(powers * len(sums) / tokens + _DAMPING * powers.mean())
        factor, failed = torch.linalg.cholesky_ex(damped)
        if failed:
            return weights

        def solve(right: torch.Tensor) -> torch.Tensor:
            halfway = torch.linalg.solve_triangular(factor, right, upper=False)
            return torch.linalg.solve_triangular(factor.T, halfway, upper=True)

        with _roughly(sums.device):
            if sum(map(len, weights)) > len(sums):
                drift = solve(self._drift)
                changes = (w.float() @ drift.T for w in weights)
            else:
                changes = (solve(self._drift @ w.float().T).T for w in weights)
            return [w.add(one, alpha=_GAIN) for w, one in zip(weights, changes, strict=True)]


class Inputs:
    """The moments of each site. Sites that are given the same tensor share theirs."""

    def __init__(self, block: torch.nn.Module) -> None:
        ranks = {one.untyped_storage().data_ptr(): one.ndim for one in block.parameters()}
        self.storages = ranks.keys()
        self._stacked = {storage for storage, rank in ranks.items() if rank > 2}
        self._sizes = sum(one.numel() for one in block.parameters() if one.ndim > 1)
        self._moments: dict[Site, Moments] = {}
        # The count of sites, once a sample has shown that they cover the weights, each just once.
        self.sites: int | None = None

    def add(self, seen: Recorder, original: Recorder) -> None:
        """The two must have run on the same tokens, unless the original has not run."""
        if not self._moments and all(len(inputs) == 1 for inputs in seen.inputs.values()):
            covered = sum(site.size for site in seen.inputs) == self._sizes
            self.sites = len(seen.inputs) if covered else None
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
