"""Inputs for any transformers model, and its outputs as one vector."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch

Inputs = dict[str, torch.Tensor]

_TOKENS = 16


def _setting(config: Any, names: tuple[str, ...], default: Any) -> Any:
    """From the config, or else from that of one of its towers."""
    towers = [getattr(config, name, None) for name in getattr(config, "sub_configs", {})]
    for owner in (config, *towers):
        for name in names:
            if value := getattr(owner, name, None):
                return value
    return default


def _pictures(config: Any) -> torch.Tensor:
    config = getattr(config, "vision_config", None) or config
    size = _setting(config, ("image_size",), 64)
    height, width = (size, size) if isinstance(size, int) else tuple(size)[-2:]
    return torch.randn(1, _setting(config, ("num_channels",), 3), height, width)


def _candidates(model: Any, ids: torch.Tensor) -> Iterator[Inputs]:
    config = model.config
    takes = inspect.signature(model.forward).parameters
    extra = {"decoder_input_ids": ids[:, :4]} if "decoder_input_ids" in takes else {}
    media: list[Inputs] = []
    if "pixel_values" in takes:
        pictures = _pictures(config)
        frames = _setting(config, ("num_frames",), 2)
        media.append({"pixel_values": pictures})
        media.append({"pixel_values": pictures[:, None].repeat(1, frames, 1, 1, 1)})
    if "input_features" in takes:
        bins = _setting(config, ("num_mel_bins", "feature_projection_input_dim"), 80)
        length = 2 * _setting(config, ("max_source_positions",), 32)
        media += [{"input_features": torch.randn(1, *x)} for x in ((bins, length), (64, bins))]
    if "input_values" in takes:
        spectrum = (_setting(config, ("max_length",), 64), _setting(config, ("num_mel_bins",), 80))
        media += [{"input_values": torch.randn(1, *x)} for x in ((4000,), (1, 4000), spectrum)]
    if "input_ids" in takes:
        for one in media:
            yield {"input_ids": ids} | one | extra
    for one in media:
        yield one | extra
    if "input_ids" in takes:
        yield {"input_ids": ids} | extra


def _floats(output: Any) -> list[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        return [output] if output.is_floating_point() else []
    if isinstance(output, dict):
        for name in ("logits", "last_hidden_state"):
            if isinstance(output.get(name), torch.Tensor) and output[name].numel() >= 64:
                return [output[name]]
        output = list(output.values())
    return [x for one in output for x in _floats(one)] if isinstance(output, tuple | list) else []


def run(model: Any, inputs: Inputs) -> list[torch.Tensor]:
    """The model's outputs. The first is its logits, if it has any."""
    torch.manual_seed(0)
    placed = {
        name: x.to(model.device, model.dtype if x.is_floating_point() else None)
        for name, x in inputs.items()
    }
    with torch.no_grad():
        outputs = _floats(model(**placed))
        if "pixel_values" not in inputs and hasattr(model, "get_image_features"):
            # Its text alone would leave the vision tower untried. Some towers need more inputs.
            with contextlib.suppress(Exception):
                pictures = _pictures(model.config).to(model.device, model.dtype)
                outputs += _floats(model.get_image_features(pixel_values=pictures))
    # A few numbers, such as a similarity, can be near zero, and then have no meaningful error.
    return [x.float().cpu() for x in [x for x in outputs if x.numel() >= 16] or outputs]


def sample(model: Any, ids: torch.Tensor | None = None) -> tuple[Inputs, list[torch.Tensor]]:
    """Inputs that the model takes, random apart from `ids`, and what it gives for them."""
    torch.manual_seed(0)
    if ids is None:
        vocabulary = _setting(model.config, ("vocab_size",), 64)
        ids = torch.randint(min(3, vocabulary - 1), min(vocabulary, 256), (1, _TOKENS))
    failure: Exception | None = None
    for inputs in _candidates(model, ids):
        try:
            if outputs := run(model, inputs):
                return inputs, outputs
        except Exception as error:
            failure = error
    raise ValueError(f"found no inputs that {type(model).__name__} takes: {failure}") from failure


def relative_error(got: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """The worst over the outputs. Masks leave infinities, which count only if they move."""
    if [x.shape for x in got] != [x.shape for x in expected]:
        return float("inf")
    errors = []
    for a, b in zip(got, expected, strict=True):
        kept = ~((a == b) & (b.abs() > 1e30))
        errors.append((a[kept] - b[kept]).norm() / b[kept].norm().clamp_min(1e-20))
    return float(torch.stack(errors).max())
