"""Keeps a remote layer's weights from being lost to a write, a save or a load."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

_FROZEN = (
    "the weights of an offloaded layer are on a quantd server, and cannot be changed;"
    " merge adapters and load weights before offloading"
)
_OPERATORS = ["add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "matmul"]
_WRITERS = {"__set__", "__setitem__", *(f"__i{name}__" for name in _OPERATORS)}


class ReadOnly(torch.nn.Parameter):
    """A copy of what a server holds. A write to it or to its views would vanish, and so raises."""

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        writes = name in _WRITERS or (name.endswith("_") and not name.endswith("__"))
        targets = [kwargs.get("out")]
        if (writes or kwargs.get("inplace")) and name not in ("requires_grad_", "detach_"):
            targets.append(args[0] if args else kwargs.get("tensor"))
        if any(isinstance(one, cls) for one in tree_leaves(targets)):
            raise RuntimeError(_FROZEN)
        with torch._C.DisableTorchFunctionSubclass():
            own = [one for one in tree_leaves((args, kwargs)) if isinstance(one, cls)]

            def guard(result: Any) -> Any:
                is_view = type(result) is torch.Tensor and any(
                    torch._C._is_alias_of(result, one) for one in own
                )
                return result.as_subclass(cls) if is_view else result

            result = function(*args, **kwargs)
            return tree_map(guard, result) if type(result) in (tuple, list) else guard(result)

    def __deepcopy__(self, _memo: object) -> Any:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(self.clone())


class FrozenModule(torch.nn.Module):
    """Its `state_dict` has its weights dequantized, as the module that it replaced had them."""

    def _stored(self) -> Iterator[tuple[str, torch.Tensor]]:
        raise NotImplementedError

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, tensor in self._stored():
            destination[prefix + name] = tensor.contiguous()

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        """It takes its own weights or none. Others fail the load, strict or not."""
        *_, unexpected, errors = rest
        given = {key: value for key, value in state.items() if key.startswith(prefix)}
        for name, own in self._stored() if given else ():
            value = given.pop(prefix + name, own)
            if not torch.equal(value.to(own), own):
                errors.append(f"{prefix}{name}: {_FROZEN}")
        unexpected += given
