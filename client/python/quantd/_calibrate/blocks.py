"""Takes the samples through the original model and the quantized one, side by side."""

import contextlib
import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from quantd._calibrate.folder import Folder
from quantd._calibrate.inputs import Inputs, Moments, Recorder
from quantd._calibrate.matrices import Plan
from quantd._calibrate.passes import Pass, on_device, stop_at, stop_at_blocks
from quantd._calibrate.solver import Solver
from quantd._calibrate.text import Samples


class Quality(NamedTuple):
    """On the text that was held out. The divergence is the mean for a token, in nats."""

    tokens: int
    kl_divergence: float
    original_perplexity: float
    perplexity: float


class _Pair(NamedTuple):
    original: Pass
    quantized: Pass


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
        )
        tokens += len(following)
    means = sums / tokens
    return Quality(tokens, float(means[0]), *means[1:].exp().tolist())


class Walk:
    def __init__(
        self, model: Any, plan: Plan, solver: Solver, folder: Folder, device: torch.device
    ) -> None:
        self._model, self._plan, self._solver, self._folder = model, plan, solver, folder
        self._device = device
        self.blocks = stop_at_blocks(model)
        if device.type == "cpu":
            inside = {id(one) for block in self.blocks for one in block.parameters()}
            for parameter in model.parameters():
                if id(parameter) not in inside and parameter.is_floating_point():
                    parameter.data = parameter.data.float()
        # Only a GGUF file has it quantized.
        self._head = model.get_output_embeddings()
        self._head_matrices = [] if self._head is None else plan.matrices_of(self._head)
        if self._head_matrices:
            self._original_head = copy.deepcopy(self._head)
            stop_at(self._head)

    def run(self, samples: Samples, report: Callable[[int, str], None]) -> Quality:
        """`report` is told of each block that is finished."""
        with torch.no_grad(), contextlib.ExitStack() as stack:

            def start(tokens: list[int]) -> Pass:
                return stack.enter_context(contextlib.closing(Pass(self._model, tokens)))

            calibration, held = (
                [_Pair(start(one), start(one)) for one in part] for part in samples
            )
            for number, block in enumerate(self.blocks):
                with on_device(block, self._device):
                    report(number, self._do_block(number, calibration, held))
            if not self._head_matrices:
                return _judge(held, (None, None))
            self._do_head(calibration)
            return _judge(held, (self._original_head, self._head))

    def _do_head(self, calibration: list[_Pair]) -> None:
        """It may be the embedding too, and so is not moved toward the original's outputs."""
        matrices, number = self._head_matrices, len(self.blocks)
        parts = self._folder.load(number, {matrix.key for matrix in matrices})
        if parts is None:
            moments = Moments(matrices[0].view)
            for _, quantized in calibration:
                moments.add(quantized.reach(self._head).args[0], None)
            parts = self._solver.quantize(matrices, lambda _: moments)
            self._folder.save(number, parts)
        self._solver.apply(matrices, parts)

    def _do_block(self, number: int, calibration: list[_Pair], held: list[_Pair]) -> str:
        block, device = self.blocks[number], self._device
        matrices = self._plan.matrices_of(block)
        parts = self._folder.load(number, {matrix.key for matrix in matrices})
        resumed, inputs = parts is not None, Inputs(block)
        for original, quantized in calibration:
            with Recorder(inputs.storages) as expected:
                original.run(block, device)
            if not resumed:
                with Recorder(inputs.storages) as seen:
                    quantized.run(block, device)
                inputs.add(seen, expected)
        for original, _ in held:
            original.run(block, device)
        if parts is None:
            parts = self._solver.quantize(matrices, inputs.of)
            self._folder.save(number, parts)
        self._solver.apply(matrices, parts)
        for _, quantized in calibration + held:
            quantized.run(block, device)
        return f"{len(matrices)} matrices" + (", from an earlier run" if resumed else "")
