"""A model's forward passes, each of which stops before every block and asks for its output.

The model's own code so does all that lies between the blocks, whatever its family.
"""

import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

# Each of a block's weights on the device, and as it was loaded.
Weights = list[tuple[torch.Tensor, torch.Tensor]]
_THREAD = threading.local()
_DISORDER = "the model does not run each of its blocks once, in order"


class _Stop(NamedTuple):
    block: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _copied(value: Any, device: torch.device) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_copied(one, device) for one in value)
    return value.to(device, copy=True) if isinstance(value, torch.Tensor) else value


class _Abandoned(BaseException):
    pass


class Pass:
    """It has a thread, which runs only while its owner waits. Between blocks it lies at `home`."""

    def __init__(self, model: torch.nn.Module, tokens: list[int], home: torch.device) -> None:
        self.tokens = torch.tensor([tokens], device=home)
        self._stops: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._outputs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._forward, args=[model], daemon=True)
        self._thread.start()
        self._stop = self._next()
        self._output: Any = None

    def run(self, block: torch.nn.Module, device: torch.device) -> None:
        """Runs its next block, or the same one again. The last output counts."""
        stop = self.reach(block)
        kwargs = {name: _copied(value, device) for name, value in stop.kwargs.items()}
        output = block.forward(*_copied(stop.args, device), **kwargs)
        self._output = _copied(output, self.tokens.device)

    def reach(self, block: torch.nn.Module) -> _Stop:
        if self._output is not None and self._stop.block is not block:
            self._stop = self._go_on()
        if not isinstance(self._stop, _Stop) or self._stop.block is not block:
            raise ValueError(_DISORDER)
        return self._stop

    def logits(self, head: Callable[..., Any] | None) -> torch.Tensor:
        """After the last block. If passes stop at the output head, `head` takes its place."""
        end = self._go_on() if self._output is not None else self._stop
        if head is not None and isinstance(end, _Stop):
            self._output = head(*end.args, **end.kwargs)
            end = self._go_on()
        if isinstance(end, _Stop):
            raise ValueError(_DISORDER)
        return end.float()

    def _go_on(self) -> Any:
        self._outputs.put(self._output)
        self._output = None
        return self._next()

    def close(self) -> None:
        self._outputs.put(_Abandoned)
        self._thread.join()

    def _next(self) -> Any:
        if isinstance(stop := self._stops.get(), Exception):
            raise stop
        return stop

    def _forward(self, model: torch.nn.Module) -> None:
        _THREAD.ask = self._ask
        try:
            with torch.no_grad(), contextlib.suppress(_Abandoned):
                self._stops.put(model(input_ids=self.tokens, use_cache=False).logits[0])
        except Exception as error:
            self._stops.put(error)

    def _ask(self, stop: _Stop) -> Any:
        self._stops.put(stop)
        if (output := self._outputs.get()) is _Abandoned:
            raise _Abandoned
        return output


def _stopping(
    block: torch.nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    ask = getattr(_THREAD, "ask", None)
    return forward(*args, **kwargs) if ask is None else ask(_Stop(block, args, kwargs))


def stop_at(module: torch.nn.Module) -> None:
    module.forward = functools.partial(_stopping, module, module.forward)


def stop_at_blocks(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The blocks are the members of the model's largest list of modules."""
    lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
    if not lists:
        raise ValueError(f"{type(model).__name__} has no list of blocks")
    blocks = list(max(lists, key=lambda one: sum(map(torch.numel, one.parameters()))))
    for block in blocks:
        stop_at(block)
    return blocks


@contextlib.contextmanager
def on_device(block: torch.nn.Module, device: torch.device) -> Iterator[Weights]:
    """Gives the block weights of its own there, and frees them afterwards."""
    loaded = [parameter.data for parameter in block.parameters()]
    for parameter in block.parameters():
        # Most CPUs multiply 16-bit floats slowly.
        wide = device.type == "cpu" and parameter.is_floating_point()
        parameter.data = parameter.data.to(device, torch.float32 if wide else None, copy=True)
    block.to(device)
    weights = [(one.data, old) for one, old in zip(block.parameters(), loaded, strict=True)]
    yield weights
    weights.clear()
    for parameter in block.parameters():
        parameter.data = parameter.new_zeros(()).expand(parameter.shape)
