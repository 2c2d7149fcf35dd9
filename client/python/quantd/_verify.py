"""Compares a converted model with its original, in the real loader."""

import contextlib
import dataclasses
from pathlib import Path

import torch
import transformers

from quantd import _loaders, _samples

_TEXT = (
    "A river begins as rain on high ground. Small streams join one another on their way down, and"
    " the water carries sand and stones to the plain, where it slows and lets them fall. People"
    " built their first towns beside rivers, because the soil there was rich and a boat could move"
    " more grain in a day than a cart could in a week. Today most large cities still stand on one."
)
_MOST_TOKENS = 512


@dataclasses.dataclass
class Reference:
    """What the original gave. The two models are never in memory at once."""

    inputs: _samples.Inputs
    outputs: list[torch.Tensor]
    predicts_tokens: bool
    # Its own, which are no fault of a conversion.
    missing: set[str]
    unexpected: set[str]


@dataclasses.dataclass
class Report:
    loader: str
    missing_keys: list[str]
    unexpected_keys: list[str]
    # The norm of the outputs' difference over that of the original's.
    output_error: float
    # Of the converted model's tokens from the original's: the mean, in nats.
    kl_divergence: float | None

    def faults(self, max_error: float, max_kl: float) -> list[str]:
        # Written so that NaN fails.
        checks = {
            "keys are missing": not self.missing_keys,
            "keys are unexpected": not self.unexpected_keys,
            f"the output error is not within {max_error:g}": self.output_error <= max_error,
            f"the KL divergence is not within {max_kl:g}": (self.kl_divergence or 0) <= max_kl,
        }
        return [fault for fault, passed in checks.items() if not passed]


def _tokens(folder: Path, text: str | None) -> torch.Tensor | None:
    """None for a model that has no tokenizer."""
    if not any(folder.glob("tokenizer*")) and not any(folder.glob("vocab*")):
        if text is not None:
            raise ValueError(f"--text needs a tokenizer, and {folder} has none")
        return None
    if text is not None and not text.strip():
        raise ValueError("the text is empty")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    most = min(_MOST_TOKENS, tokenizer.model_max_length)
    return torch.tensor([tokenizer(text or _TEXT, truncation=True, max_length=most).input_ids])


def reference(
    original: Path, for_mlx: bool, text: str | None = None, device: str = "cpu"
) -> Reference:
    ids = _tokens(original, text)
    loaded = _loaders.in_mlx(original) if _loaders.is_mlx(original) else None
    if for_mlx and loaded is None:
        # mlx-lm has some types only in a layout of its own.
        with contextlib.suppress(ValueError):
            loaded = _loaders.in_mlx(original)
    loaded = loaded or _loaders.in_transformers(original, device)
    if for_mlx or loaded.loader == "mlx-lm":
        inputs = {"input_ids": torch.arange(3, 19)[None] if ids is None else ids}
        outputs = loaded.run(inputs)[:1]
    else:
        inputs, outputs = _samples.sample(loaded.model, ids)
    return Reference(inputs, outputs, loaded.predicts_tokens, loaded.missing, loaded.unexpected)


def _centered(outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """An offset of all of a token's logits means nothing, and a large one would hide any error."""
    logits = outputs[0]
    offset = logits.where(logits.abs() < 1e30, torch.nan).nanmean(-1, keepdim=True)
    return [logits - offset, *outputs[1:]]


def compare(expected: Reference, converted: Path, device: str = "cpu") -> Report:
    mlx = _loaders.is_mlx(converted)
    loaded = _loaders.in_mlx(converted) if mlx else _loaders.in_transformers(converted, device)
    want = expected.outputs
    got = loaded.run(expected.inputs)[: len(want)]
    divergence = None
    if expected.predicts_tokens and got[0].shape == want[0].shape:
        p, q = want[0].double().log_softmax(-1), got[0].double().log_softmax(-1)
        divergence = float((p.exp() * (p - q)).where(p.exp() > 0, 0).sum(-1).mean())
        got, want = _centered(got), _centered(want)
    return Report(
        loaded.loader,
        sorted(loaded.missing - expected.missing),
        sorted(loaded.unexpected - expected.unexpected),
        _samples.relative_error(got, want),
        divergence,
    )
