"""transformers' layers of experts, which keep all their weights in two stacks."""

import copy
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from quantd._offload.activations import activate, activation_of, agree, as_slice, gate_and_up, probe
from quantd._offload.frozen import FrozenModule
from quantd._offload.remote import Blocks, Product, Remote, is_recorded


class Stacks(NamedTuple):
    """How a module keeps its experts. `layers` are as in a Network, but name its parameters."""

    activation: str
    layers: list[tuple[str, range]]
    total: int
    # Whether each matrix is [in, out].
    transposed: bool


def stacks_of(module: Any) -> Stacks | None:
    """No weights are read."""
    own = dict(module.named_parameters(recurse=False))
    first = "gate_up_proj" if "gate_up_proj" in own else "up_proj"
    names = {first, "down_proj"}
    if not hasattr(module, "is_transposed") or not names <= set(own):
        return None
    if set(module.state_dict()) - names - {f"{name}_bias" for name in names}:
        return None
    side = 2 if module.is_transposed else 1
    rows, outputs = own[first].shape[side], own["down_proj"].shape[side]
    values = probe(rows, 0)
    try:
        result = (module.act_fn if first == "up_proj" else module._apply_gate)(values.clone())
    except Exception:
        return None
    for way in [(range(rows),)] if first == "up_proj" else gate_and_up(rows):
        if activation := activation_of(result, *(values[:, as_slice(span)] for span in way)):
            layers = [*((first, span) for span in way), ("down_proj", range(outputs))]
            return Stacks(activation, layers, len(own[first]), module.is_transposed)
    return None


class RemoteExperts(FrozenModule):
    """Frozen experts on servers. Gradients reach the input and the routing weights."""

    def __init__(
        self, module: Any, stacks: Stacks, remotes: list[list[Remote]], blocks: Blocks | None
    ) -> None:
        """`remotes` has each expert's layers."""
        super().__init__()
        # Its parent may read its sizes.
        self.__dict__.update({k: v for k, v in vars(module).items() if isinstance(v, int | float)})
        self._stacks, self._remotes, self._blocks = stacks, remotes, blocks
        own = module.named_parameters(recurse=False)
        self._biases = {name: one.detach().clone() for name, one in own if name.endswith("_bias")}

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> Any:
        x, result = hidden_states, None
        if self._blocks is not None and not is_recorded(x, top_k_weights):
            result = self._blocks.run(x, experts=top_k_index, expert_weights=top_k_weights)
        return self._one_by_one(x, top_k_index, top_k_weights) if result is None else result

    def _one_by_one(self, x: torch.Tensor, numbers: torch.Tensor, shares: torch.Tensor) -> Any:
        total = x.new_zeros((len(x), self._remotes[0][-1].shape[0]), dtype=torch.float32)
        for expert in numbers.unique().tolist():
            if not 0 <= expert < self._stacks.total:
                raise ValueError(f"there is no expert {expert} among {self._stacks.total}")
            rows, places = torch.where(numbers == expert)
            *first, down = self._remotes[expert]
            inputs = (Product.apply(x[rows], one, one.multiply) for one in first)
            y = Product.apply(activate(self._stacks.activation, *inputs), down, down.multiply)
            total.index_add_(0, rows, y.float() * shares[rows, places, None].float())
        return total.to(x.dtype)

    def _weights_of(self, experts: list[int]) -> Iterator[tuple[str, torch.Tensor]]:
        layers = self._stacks.layers
        for name in dict(layers):
            spans = {i: span for i, (own, span) in enumerate(layers) if own == name}
            stack = None
            for place, expert in enumerate(experts):
                for i, span in spans.items():
                    values = self._remotes[expert][i].values()
                    if stack is None:
                        rows = sum(map(len, spans.values()))
                        stack = values.new_empty((len(experts), rows, values.shape[1]))
                    stack[place, as_slice(span)] = values
            assert stack is not None
            yield name, stack.mT if self._stacks.transposed else stack
        for name, bias in self._biases.items():
            yield name, bias[experts]

    def _stored(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self._weights_of(list(range(self._stacks.total)))

    def agrees_with(self, module: Any) -> bool:
        """With the module's own code on the same weights, for the first and the last expert."""
        ends = [0, self._stacks.total - 1]
        twin = copy.copy(module)
        twin._parameters = {name: one.float().cpu() for name, one in self._weights_of(ends)}
        twin.num_experts, twin.training = 2, False
        x, shares = probe(self._remotes[0][0].shape[1], 0) / 20, probe(2, 1).sigmoid()
        numbers = torch.tensor([[0, 1], [1, 0]] * 2)
        try:
            expected = inspect.unwrap(type(module).forward)(twin, x.clone(), numbers, shares)
        except Exception:
            return False
        return agree(self(x, numbers * ends[1], shares), expected)

    def extra_repr(self) -> str:
        scheme = self._remotes[0][0].tiles[0].weights.tensor.scheme
        return f"{self._stacks.total} experts, {self._stacks.activation}, {scheme}"
