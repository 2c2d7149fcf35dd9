"""What mlx-lm makes of a model type's tensors, found by loading a tiny model both ways."""

import contextlib
import json
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from from_transformers import Facts
from mlx_lm import utils
from names import template

_SHARES: dict[str, Callable[[Any], Any]] = {
    "all": lambda x: x,
    "first": lambda x: x[:, : x.shape[1] // 2],
    "second": lambda x: x[:, x.shape[1] // 2 :],
    "even": lambda x: x[:, ::2],
    "odd": lambda x: x[:, 1::2],
}


def save_as_published(model: Any, folder: Path) -> None:
    """mlx-lm knows some settings only by their older names, and GPT-2 only without its head."""
    (model.base_model if model.config.model_type == "gpt2" else model).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    for section in (config, config.get("text_config") or {}):
        rope = section.get("rope_parameters") or {}
        rope = rope.get("full_attention") or rope
        experts = section.get("num_local_experts") or section.get("num_experts")
        scaled = rope.get("rope_type", "default") != "default"
        width, heads = section.get("hidden_size", 0), section.get("num_attention_heads") or 1
        older = {
            "rope_theta": rope.get("rope_theta"),
            "rotary_emb_base": rope.get("rope_theta"),
            "partial_rotary_factor": rope.get("partial_rotary_factor"),
            "rotary_pct": rope.get("partial_rotary_factor"),
            "num_experts": experts,
            "n_ctx": section.get("n_positions"),
            "head_dim": width // heads or None,
            "intermediate_size": section.get("expand", 0) * width or None,
        }
        section |= {k: v for k, v in older.items() if v is not None and section.get(k) is None}
        section.setdefault("rope_scaling", rope if scaled else None)
    if "text_config" in config:
        config.setdefault("vocab_size", config["text_config"].get("vocab_size"))
    (folder / "config.json").write_text(json.dumps(config))


def _logits(model: Any) -> Any:
    return np.array(model(mx.arange(3, 11)[None]).astype(mx.float32))


def _sanitize(model: Any, weights: dict[str, Any]) -> dict[str, Any]:
    return dict(model.sanitize(dict(weights))) if hasattr(model, "sanitize") else weights


def _trace(model: Any, weights: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Numbers every element, to see where loading puts it: the tensors before, and after."""
    before, count = {}, 0
    for key, tensor in weights.items():
        before[key] = np.arange(count, count := count + tensor.size, dtype=np.int32)
        before[key] = before[key].reshape(tensor.shape)
    after = _sanitize(model, {key: mx.array(ids) for key, ids in before.items()})
    return before, {key: np.array(ids) for key, ids in after.items() if ids.dtype == mx.int32}


def _source(before: dict[str, Any], ids: Any) -> str:
    return next(key for key, x in before.items() if x.flat[0] <= ids.flat[0] <= x.flat[-1])


def _stacking(before: dict[str, Any], ids: Any) -> dict[str, Any] | None:
    """How a tensor with a row for each expert was made."""
    key = _source(before, ids)
    if before[key].ndim < ids.ndim:
        whole = np.array_equal(before[key], ids[0])
        return {"from": key, "share": "all", "transposed": False} if whole else None
    for transposed in (False, True)[: ids.ndim - 1]:
        for share, take in _SHARES.items():
            if np.array_equal(take(before[key].swapaxes(1, 2) if transposed else before[key]), ids):
                return {"from": key, "share": share, "transposed": transposed}
    return None


def _works(folder: Path, weights: dict[str, Any], chosen: set[str], expected: Any) -> bool:
    """Whether it loads, and gives the same output, with the chosen tensors in 8 bits."""
    weights = dict(weights)
    for key in chosen:
        if weights[key].shape[-1] % 32 == 0:
            parts = (key.removesuffix("weight") + leaf for leaf in ("weight", "scales", "biases"))
            weights |= zip(parts, mx.quantize(weights[key], 32, 8), strict=True)
    config = json.loads((folder / "config.json").read_text())
    with tempfile.TemporaryDirectory() as trial, contextlib.suppress(Exception):
        section = {"group_size": 32, "bits": 8}
        Path(trial, "config.json").write_text(json.dumps(config | {"quantization": section}))
        mx.save_safetensors(f"{trial}/model.safetensors", weights)
        difference = _logits(utils.load_model(Path(trial))[0]) - expected
        return bool(np.linalg.norm(difference) < 0.1 * np.linalg.norm(expected))
    return False


def _probe(folder: Path, facts: Facts) -> dict[str, Any]:
    model = utils.load_model(folder)[0]
    expected = _logits(model)
    weights = mx.load(str(folder / "model.safetensors"))
    layers = {
        f"{name}.weight" for name, one in model.named_modules() if hasattr(one, "to_quantized")
    }
    before, after = _trace(model, weights)
    known = {key: facts.tensors.get(template(key, facts.prefix)) for key in weights}
    roles = {key: tensor.role for key, tensor in known.items() if tensor is not None}

    # A layer counts if it arrives unchanged, or as the transpose of a Conv1D.
    kept = set()
    for key in layers & after.keys():
        source = _source(before, after[key])
        ids = before[source].T if roles.get(source) == "conv1d" else before[source]
        if np.array_equal(ids, after[key]):
            kept.add(source)
    stacks = {}
    for key, ids in after.items():
        stacked = f"{key.rpartition('.')[0]}.weight"
        if stacked in layers and stacked in after and after[stacked].ndim == 3:
            if roles.get(_source(before, after[stacked])) == "linear" and "experts" not in _source(
                before, ids
            ):
                continue
            stacks[key] = _stacking(before, ids)
    sources = {template(rule["from"], facts.prefix) for rule in stacks.values() if rule}
    experts = {key for key in weights if template(key, facts.prefix) in sources}
    dense = {key for key in kept if roles.get(key) == "linear"}
    result: dict[str, Any] = {"tried": True}
    loaded = _sanitize(model, weights)
    rest = weights.keys() - experts - {"lm_head.weight"}
    if all(key in loaded and np.array_equal(loaded[key], weights[key]) for key in rest):
        result["keeps_the_rest"] = True
    floats = {key for key, role in roles.items() if role in ("linear", "conv1d")} - kept - experts
    if floats:
        result["floats"] = sorted({template(key, facts.prefix) for key in floats})
    if stacks and all(stacks.values()):
        result["stacks"] = {
            template(key, facts.prefix): rule | {"from": template(rule["from"], facts.prefix)}
            for key, rule in stacks.items()
            if rule
        }
        separate = all(roles.get(key) in ("expert", "linear") for key in experts)
        if separate and _works(folder, weights, dense | experts, expected):
            return result | {"experts": "separate"}
        stacked_weights = {key: x for key, x in weights.items() if key not in experts}
        stacked_weights |= {key: loaded[key] for key in stacks}
        if _works(folder, stacked_weights, dense | (layers & stacks.keys()), expected):
            return result | {"experts": "stacked"}
    if _works(folder, weights, dense, expected):
        return result
    return {"fails": "it does not load this type's quantized layers under their published names"}


def _probe_interleaved(folder: Path, facts: Facts, small: Any) -> dict[str, Any]:
    """For gpt-oss's layout, whose plain experts mlx-lm does not load. transformers is the judge."""
    weights = mx.load(str(folder / "model.safetensors"))
    stacks, stacked = {}, {}
    for key, tensor in weights.items():
        if found := re.fullmatch(r"(.*\.experts\.)(gate_up|down)_proj(_bias)?", key):
            shares = {"down": "all"} if found[2] == "down" else {"gate": "even", "up": "odd"}
            for leaf, share in shares.items():
                name = f"{found[1]}{leaf}_proj.{'bias' if found[3] else 'weight'}"
                stacked[name] = _SHARES[share](tensor if found[3] else tensor.swapaxes(1, 2))
                rule = {"from": template(key, facts.prefix), "share": share}
                stacks[template(name, facts.prefix)] = rule | {"transposed": not found[3]}
        else:
            stacked[key] = tensor
    chosen = {key for key in stacked if key.endswith("_proj.weight")}
    expected = small(torch.arange(3, 11)[None]).logits.detach().numpy()
    if stacks and _works(folder, stacked, chosen, expected):
        return {"tried": True, "keeps_the_rest": True, "experts": "stacked", "stacks": stacks}
    return {"tried": False}


def facts_of(model_type: str, facts: Facts, small: Any | None) -> dict[str, Any] | None:
    """None if mlx-lm has no such model."""
    try:
        utils._get_classes({"model_type": model_type})
    except (ValueError, AttributeError, SystemExit):
        return None
    if small is not None:
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(Exception):
            save_as_published(small, Path(folder))
            with contextlib.suppress(Exception):
                return _probe(Path(folder), facts)
            return _probe_interleaved(Path(folder), facts, small)
    return {"tried": False}
