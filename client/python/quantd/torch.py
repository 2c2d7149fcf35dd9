"""Runs a PyTorch model's linear layers on a server."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from quantd._client import Client
from quantd._errors import InvalidArgumentError
from quantd._values import Weights

_OUTPUTS = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, layer: "RemoteLinear") -> Any:
        context.layer = layer
        return layer.client.matmul(layer.weights, x, output=_OUTPUTS.get(x.dtype))

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        layer = context.layer
        output = _OUTPUTS.get(gradient.dtype)
        return layer.client.matmul(
            layer.weights.tensor, gradient, transpose=False, output=output
        ), None


class RemoteLinear(torch.nn.Module):
    """A frozen linear layer whose quantized weights are on a server. Gradients reach its input."""

    def __init__(
        self, client: Client, scheme: str, weight: torch.Tensor, bias: torch.Tensor | None = None
    ) -> None:
        """`weight` is [out_features, in_features]."""
        super().__init__()
        self.client = client
        self.weights: Weights = client.put_weights(weight, scheme, bias=bias)
        self.out_features, self.in_features = weight.shape
        self.bias = None if bias is None else bias.detach()

    @property
    def weight(self) -> Any:
        """The dequantized weights, fetched each time, for code that reads them directly."""
        return self.client.dequantize(self.weights.tensor)

    def forward(self, x: torch.Tensor) -> Any:
        return _Matmul.apply(x, self)

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, {self.weights.tensor.scheme}"


def _matrix(module: Any) -> Any:
    """A linear layer's weights as [out, in]. Subclasses may compute anything, so they give None."""
    kind = type(module)
    if kind is torch.nn.Linear:
        return module.weight
    if kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers."):
        return module.weight.T
    return None


def offload(model: Any, client: Client, scheme: str, *, exclude: Iterable[str] = ()) -> Any:
    """Replaces the model's Linear and Conv1D layers with RemoteLinear, in place, and returns it.

    It leaves layers whose weights another module shares, such as a tied head, and those whose
    names match a regular expression in `exclude`. One that does not fit the scheme stays too, with
    a warning. After an error the model is as it was.
    """
    if (matrix := _matrix(model)) is not None:
        return RemoteLinear(client, scheme, matrix, model.bias)
    patterns = [re.compile(one) for one in ([exclude] if isinstance(exclude, str) else exclude)]
    owners = Counter(id(one) for module in model.modules() for one in module.parameters(False))
    remote, misfits = {}, []
    for name, module in model.named_modules():
        matrix = _matrix(module)
        if matrix is None or owners[id(module.weight)] > 1 or any(p.search(name) for p in patterns):
            continue
        try:
            remote[module] = RemoteLinear(client, scheme, matrix, module.bias)
        except InvalidArgumentError as error:
            misfits.append(f"{name}: {error}")
    if not remote:
        raise InvalidArgumentError(misfits[0] if misfits else "the model has no layer to offload")
    if misfits:
        warnings.warn("these layers stay local:\n" + "\n".join(misfits), stacklevel=2)
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in remote:
            parent, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(parent), leaf, remote[module])
    return model
