"""Takes the samples through the original model and the quantized one, side by side."""

import contextlib
import copy
import math
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from quantd._calibrate.folder import Folder
from quantd._calibrate.inputs import Inputs, Moments, Recorder
from quantd._calibrate.matrices import Plan
from quantd._calibrate.passes import Pass, Weights, on_device, stop_at, stop_at_blocks
from quantd._calibrate.solver import Solver
from quantd._calibrate.text import Samples

# Only so many tokens also go through the original model, for layers to be fitted to its outputs.
_FITTED_TOKENS = 65536


class Quality(NamedTuple):
    """On the text that was held out. The divergence is the mean for a token, in nats."""

    tokens: int
    kl_divergence: float
    original_perplexity: float
    perplexity: float


class _Pair(NamedTuple):
    original: Pass
    quantized: Pass


class _Passes(NamedTuple):
    paired: list[_Pair]
    # The other samples that calibrate, in the quantized model.
    alone: list[Pass]
    held: list[_Pair]

    def calibrating(self) -> list[Pass]:
        return [pair.quantized for pair in self.paired] + self.alone


def _outside(model: Any, blocks: list[torch.nn.Module]) -> list[torch.Tensor]:
    inside = {id(one) for block in blocks for one in (*block.parameters(), *block.buffers())}
    return [one for one in (*model.parameters(), *model.buffers()) if id(one) not in inside]


def _home(
    model: Any, outside: list[torch.Tensor], samples: Samples, device: torch.device
) -> torch.device:
    """A GPU also keeps what lies between the blocks, if that takes a third of it at most."""
    if device.type != "cuda":
        return torch.device("cpu")
    config, lengths = model.config.get_text_config(), [len(one) for part in samples for one in part]
    states = 3 * (sum(lengths) + _FITTED_TOKENS) * config.hidden_size * model.dtype.itemsize
    logits = 16 * max(lengths) * config.vocab_size
    need = states + logits + sum(one.nbytes for one in outside)
    return device if 3 * need < torch.cuda.mem_get_info(device)[0] else torch.device("cpu")


def _judge(held: list[_Pair], heads: tuple[Any, Any]) -> Quality:
    tokens, sums = 0, torch.zeros(3, dtype=torch.float64)
    for pair in held:
        p, q = (
            one.logits(head)[:-1].log_softmax(-1) for one, head in zip(pair, heads, strict=True)
        )
        following = pair.original.tokens[0, 1:, None]
        divergence = (p.exp() * (p - q)).where(p > -math.inf, 0)
        sums += torch.stack(
            [one.sum() for one in (divergence, -p.gather(1, following), -q.gather(1, following))]
        ).cpu()
        tokens += len(following)
    means = sums / tokens
    return Quality(tokens, float(means[0]), *means[1:].exp().tolist())


class Walk:
    def __init__(
        self,
        model: Any,
        plan: Plan,
        solver: Solver,
        folder: Folder,
        samples: Samples,
        device: torch.device,
    ) -> None:
        self._model, self._plan, self._solver, self._folder = model, plan, solver, folder
        self._samples, self._device = samples, device
        self.blocks = stop_at_blocks(model)
        outside = _outside(model, self.blocks)
        self._home = _home(model, outside, samples, device)
        for one in outside:
            wide = (
                device.type == "cpu"
                and isinstance(one, torch.nn.Parameter)
                and one.is_floating_point()
            )
            one.data = one.data.to(self._home, torch.float32 if wide else None)
        # Only a GGUF file has it quantized.
        self._head = model.get_output_embeddings()
        weights = [] if self._head is None else self._head.parameters()
        self._head_matrices = plan.matrices_of((one.data, one.data) for one in weights)
        if self._head_matrices:
            self._original_head = copy.deepcopy(self._head)
            stop_at(self._head)

    def run(self, report: Callable[[int, str], None]) -> Quality:
        """`report` is told of each block that is finished."""
        with torch.no_grad(), contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as aside:

            def start(tokens: list[int]) -> Pass:
                one = Pass(self._model, tokens, self._home)
                return stack.enter_context(contextlib.closing(one))

            calibration, held = self._samples
            step = math.ceil(sum(map(len, calibration)) / _FITTED_TOKENS)
            passes = _Passes(
                [_Pair(start(one), start(one)) for one in calibration[::step]],
                [start(one) for i, one in enumerate(calibration) if i % step != 0],
                [_Pair(start(one), start(one)) for one in held],
            )
            for number, block in enumerate(self.blocks):
                with on_device(block, self._device) as weights:
                    report(number, self._do_block(number, weights, passes, aside))
            if not self._head_matrices:
                return _judge(passes.held, (None, None))
            self._do_head(passes.calibrating())
            return _judge(passes.held, (self._original_head, self._head))

    def _do_head(self, calibration: list[Pass]) -> None:
        """It may be the embedding too, and so is not moved toward the original's outputs."""
        matrices, number = self._head_matrices, len(self.blocks)
        if self._folder.has(number):
            parts = self._folder.load(number, {matrix.key for matrix in matrices})
        else:
            moments = Moments(matrices[0].view)
            for quantized in calibration:
                moments.add(quantized.reach(self._head).args[0], None)
            parts = self._solver.quantize(matrices, lambda _: moments)
            self._folder.save(number, parts)
        self._solver.apply(matrices, parts)

    def _watch(self, block: torch.nn.Module, passes: _Passes) -> Inputs:
        inputs = Inputs(block)
        for original, quantized in [*passes.paired, *((None, one) for one in passes.alone)]:
            with Recorder(inputs.storages) as expected:
                if original is not None:
                    original.run(block, self._device)
            with Recorder(inputs.storages, inputs.sites) as seen:
                quantized.run(block, self._device)
            inputs.add(seen, expected)
        return inputs

    def _do_block(self, number: int, weights: Weights, passes: _Passes, aside: Executor) -> str:
        """The weights are hashed, and the result is saved, while the samples run."""
        block, resumed = self.blocks[number], self._folder.has(number)
        found = aside.submit(self._plan.matrices_of, weights)
        for original, _ in passes.held + (passes.paired if resumed else []):
            original.run(block, self._device)
        if resumed:
            parts = self._folder.load(number, {matrix.key for matrix in found.result()})
        else:
            inputs = self._watch(block, passes)
            parts = self._solver.quantize(found.result(), inputs.of)
        saved = None if resumed else aside.submit(self._folder.save, number, parts)
        self._solver.apply(found.result(), parts)
        for quantized in passes.calibrating() + [pair.quantized for pair in passes.held]:
            quantized.run(block, self._device)
        if saved is not None:
            saved.result()
        return f"{len(found.result())} matrices" + (", from an earlier run" if resumed else "")
