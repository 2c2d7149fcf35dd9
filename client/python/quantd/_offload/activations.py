"""The server's activations in PyTorch, and the way to tell which one a module computes."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}
_CLAMPED = "clamped_swiglu"


def activate(name: str, *inputs: Tensor) -> Tensor:
    """Of up, or of gate and up."""
    if name == _CLAMPED:
        return _FUNCTIONS["quick_gelu"](inputs[0].clamp(max=7)) * (inputs[1].clamp(-7, 7) + 1)
    activated = _FUNCTIONS[name](inputs[0])
    return activated * inputs[1] if len(inputs) == 2 else activated


def probe(width: int, seed: int) -> Tensor:
    """[4, width], from small values to those at which a clamp would show."""
    values = torch.randn(4, width, generator=torch.Generator().manual_seed(seed), device="cpu")
    return values * torch.tensor([[1], [3], [20], [200]], device="cpu")


def activation_of(result: Tensor, *inputs: Tensor) -> str | None:
    """The one that gives `result`, if any. It tells GELU from its approximations."""
    slack = 2e-5 * (1 + inputs[-1].abs())
    for name in [*_FUNCTIONS, _CLAMPED] if len(inputs) == 2 else _FUNCTIONS:
        if all(one.shape == result.shape for one in inputs):
            expected = activate(name, *inputs)
            if ((result - expected).abs() <= slack + 1e-5 * expected.abs()).all():
                return name
    return None


def gate_and_up(rows: int) -> Iterator[tuple[range, range]]:
    """The ways in which one matrix may hold both."""
    for one, other in [
        (range(rows // 2), range(rows // 2, rows)),
        (range(0, rows, 2), range(1, rows, 2)),
    ]:
        yield from [(one, other), (other, one)]


def as_slice(span: range) -> slice:
    return slice(span.start, span.stop, span.step)


def agree(got: Tensor, expected: Tensor) -> bool:
    """Two results from the same weights."""
    return got.shape == expected.shape and bool((got - expected).norm() <= 0.01 * expected.norm())
