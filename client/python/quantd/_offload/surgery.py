"""Finds what can be offloaded in a model, and replaces it."""

import contextlib
import re
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any, Protocol

import torch

from quantd._errors import InvalidArgumentError
from quantd._offload.activations import agree, probe
from quantd._offload.experts import RemoteExperts, Stacks, stacks_of
from quantd._offload.linear import Projections, RemoteLinear, is_conv1d, is_linear
from quantd._offload.networks import Fused, network_of, run_with
from quantd._offload.placer import Matrix, Placer
from quantd._offload.remote import Blocks, Remote

# Children that usually get one input. Nothing goes wrong where they do not.
_PROJECTIONS = [
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q", "k", "v"),
    ("wq", "wk", "wv"),
    ("q_proj", "q_a_proj", "kv_a_proj_with_mqa"),
]


class Source(Protocol):
    """Where modules' weights come from. Both give None for one that is to stay local."""

    def linear(self, module: Any) -> Matrix | None: ...

    def experts(self, module: Any, stacks: Stacks) -> list[list[Matrix]] | None: ...


class Floats:
    """The model's own parameters, but for those that it shares or that are excluded."""

    def __init__(self, model: Any, exclude: Iterable[str]) -> None:
        patterns = [re.compile(one) for one in ([exclude] if isinstance(exclude, str) else exclude)]
        self._owners = Counter(id(p) for one in model.modules() for p in one.parameters(False))
        self._excluded = {
            module
            for name, module in model.named_modules()
            if any(p.search(name) for p in patterns)
        }

    def _stays(self, module: Any, weights: torch.Tensor) -> bool:
        return module in self._excluded or self._owners[id(weights)] > 1

    def linear(self, module: Any) -> Matrix | None:
        if self._stays(module, module.weight):
            return None
        return Matrix(module.weight.T if is_conv1d(module) else module.weight, module.bias)

    def experts(self, module: Any, stacks: Stacks) -> list[list[Matrix]] | None:
        if self._stays(module, module.down_proj):
            return None

        def matrix(name: str, expert: int) -> Matrix:
            values, bias = getattr(module, name)[expert], getattr(module, f"{name}_bias", None)
            values = values.T if stacks.transposed else values
            return Matrix(values, None if bias is None else bias[expert])

        return [
            [matrix(name, expert).cut(rows) for name, rows in stacks.layers]
            for expert in range(stacks.total)
        ]


def _linear_for(module: Any, remote: Remote) -> RemoteLinear:
    return RemoteLinear._of(remote, module.bias, is_conv1d(module))


class Surgery:
    """Nothing in the model changes before `finish`."""

    def __init__(self, model: Any, source: Source, placer: Placer) -> None:
        self._model, self._source, self._placer = model, source, placer
        self._uses = Counter(module for _, module in model.named_modules(remove_duplicate=False))
        self._left = {
            module: matrix
            for module in model.modules()
            if is_linear(module) and (matrix := source.linear(module)) is not None
        }
        self.replacements: dict[Any, torch.nn.Module] = {}
        self._fused: list[tuple[Any, Blocks]] = []
        self.misfits: list[str] = []
        with torch.no_grad():
            for name, module in model.named_modules():
                self._visit(name, module)

    def _visit(self, name: str, module: Any) -> None:
        """A parent comes before its children, and so has the first choice of them."""
        try:
            if module in self._left:
                remote = self._placer.alone(self._left[module])
                self.replacements[module] = _linear_for(module, remote)
            elif stacks := stacks_of(module):
                self._place_experts(module, stacks)
        except InvalidArgumentError as error:
            self.misfits.append(f"{name}: {error}")
        children = {
            leaf: child
            for leaf, child in module.named_children()
            if child in self._left and self._uses[child] == 1
        }
        # Layers that make no block are then tried one by one.
        with contextlib.suppress(InvalidArgumentError):
            if len(children) > 1 and not self._place_network(module, children):
                self._place_projections(children)

    def _take(self, child: Any, layer: RemoteLinear) -> None:
        del self._left[child]
        self.replacements[child] = layer

    def _place_network(self, module: Any, children: dict[str, Any]) -> bool:
        matrices = {leaf: self._left[child] for leaf, child in children.items()}
        shapes = {leaf: tuple(one.values.shape) for leaf, one in matrices.items()}
        if "feed_forward" not in self._placer.kinds or not (network := network_of(module, shapes)):
            return False
        blocks, remotes = self._placer.network(*network, matrices)
        layers = {leaf: _linear_for(children[leaf], remote) for leaf, remote in remotes.items()}
        x = probe(shapes[network.layers[0][0]][1], 0)[None] / 20
        result = blocks.run(x)
        if result is None or not agree(result, run_with(module, layers, x)):
            blocks.drop()
            return False
        for leaf, layer in layers.items():
            self._take(children[leaf], layer)
        self._fused.append((module, blocks))
        return True

    def _place_projections(self, children: dict[str, Any]) -> None:
        groups = ([children[leaf] for leaf in names if leaf in children] for names in _PROJECTIONS)
        group = max(groups, key=len)
        if "projections" not in self._placer.kinds or len(group) < 2:
            return
        blocks, remotes = self._placer.projections([self._left[child] for child in group])
        projections = Projections(blocks)
        for number, (child, remote) in enumerate(zip(group, remotes, strict=True)):
            layer = _linear_for(child, remote)
            layer._among = projections, number
            self._take(child, layer)

    def _place_experts(self, module: Any, stacks: Stacks) -> None:
        if (experts := self._source.experts(module, stacks)) is None:
            return
        blocks = remotes = None
        # Floats can stay where they are, which is faster than a call for each matrix.
        must_go = experts[0][0].quantized
        if "experts" in self._placer.kinds:
            with contextlib.suppress(*[InvalidArgumentError] if must_go else []):
                blocks, remotes = self._placer.experts(stacks.activation, experts)
        if remotes is None and must_go:
            remotes = [list(map(self._placer.alone, one)) for one in experts]
        if remotes is None:
            return
        replacement = RemoteExperts(module, stacks, remotes, blocks)
        if not replacement.agrees_with(module):
            if blocks is not None:
                blocks.drop()
            raise InvalidArgumentError("its experts compute something other than a block does")
        self.replacements[module] = replacement

    def finish(self) -> None:
        if not self.replacements:
            raise InvalidArgumentError([*self.misfits, "the model has no layer to offload"][0])
        if self.misfits:
            warnings.warn("these layers stay local:\n" + "\n".join(self.misfits), stacklevel=3)
        for name, module in list(self._model.named_modules(remove_duplicate=False)):
            parent, _, leaf = name.rpartition(".")
            if module in self.replacements:
                replacement = self.replacements[module].train(module.training)
                setattr(self._model.get_submodule(parent), leaf, replacement)
        for module, blocks in self._fused:
            module.forward = Fused(module, blocks)
