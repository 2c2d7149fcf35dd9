"""Tells a feed-forward network by what it computes, and runs one as a block."""

import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from quantd._offload.activations import activation_of, as_slice, gate_and_up, probe
from quantd._offload.remote import Blocks, is_recorded


class Network(NamedTuple):
    """`layers` are up and down, or gate, up and down. Each is some rows of the child so named."""

    activation: str
    layers: list[tuple[str, range]]


class _Stub(torch.nn.Module):
    """Stands for a linear layer. It keeps its inputs, and gives a probe."""

    def __init__(self, outputs: int, seed: int) -> None:
        super().__init__()
        self.output = probe(outputs, seed)[None]
        # Some networks read its type.
        self.weight = self.output[0, :0]
        self.inputs: list[torch.Tensor] = []

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self.inputs.append(x.clone())
        return self.output.clone()


@contextlib.contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    modes = [(one, one.training) for one in module.modules()]
    try:
        with torch.no_grad():
            module.eval()
            yield
    finally:
        for one, training in modes:
            one.training = training


def run_with(module: Any, children: dict[str, Any], x: torch.Tensor) -> Any:
    """What the module's own code gives if these stand for its children."""
    twin = copy.copy(module)
    twin._modules = module._modules | children
    with _evaluating(twin):
        return type(module).forward(twin, x)


def network_of(module: Any, shapes: dict[str, tuple[int, int]]) -> Network | None:
    """`shapes` are those of its linear children, as [out, in]. No weights are read."""
    others = (key for key in module.state_dict() if key.partition(".")[0] not in shapes)
    if len(shapes) not in (2, 3) or "forward" in vars(module) or any(others):
        return None
    for width in dict.fromkeys(shape[1] for shape in shapes.values()):
        stubs = {name: _Stub(shape[0], i) for i, (name, shape) in enumerate(shapes.items(), 1)}
        x = probe(width, 0)[None]
        try:
            result = run_with(module, stubs, x.clone())
        except Exception:
            continue
        if isinstance(result, torch.Tensor) and (found := _match(stubs, x, result)):
            return found
    return None


def _match(stubs: dict[str, _Stub], x: torch.Tensor, result: torch.Tensor) -> Network | None:
    if any(len(stub.inputs) != 1 for stub in stubs.values()):
        return None
    rows = {name: range(stub.output.shape[-1]) for name, stub in stubs.items()}
    fed = [name for name, stub in stubs.items() if torch.equal(stub.inputs[0], x)]
    down = next((name for name in stubs if name not in fed), None)
    if down is None or len(fed) != len(stubs) - 1 or not torch.equal(result, stubs[down].output):
        return None
    ways = [[(name, rows[name]) for name in order] for order in itertools.permutations(fed)]
    if len(fed) == 1:
        ways += [[(fed[0], half) for half in pair] for pair in gate_and_up(len(rows[fed[0]]))]
    for way in ways:
        inputs = (stubs[name].output[..., as_slice(span)] for name, span in way)
        if activation := activation_of(stubs[down].inputs[0], *inputs):
            return Network(activation, [*way, (down, rows[down])])
    return None


class Fused:
    """Stands for a network's `forward`, and makes one call wherever nothing would miss the layers.

    Training, gradients, hooks and wrapped layers get the module's own code, and a call for each.
    """

    def __init__(self, module: Any, blocks: Blocks) -> None:
        self._module, self._blocks = module, blocks
        self._children = list(module._modules.values())

    def _undisturbed(self) -> bool:
        children = list(self._module._modules.values())
        return children == self._children and not any(
            one is not None and (one._forward_hooks or one._forward_pre_hooks) for one in children
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, result = self._module, None
        plain = len(args) == 1 and not kwargs and not module.training
        if plain and not is_recorded(args[0]) and self._undisturbed():
            result = self._blocks.run(args[0])
        return type(module).forward(module, *args, **kwargs) if result is None else result
