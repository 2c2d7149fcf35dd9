"""What transformers makes of each tensor of a model type."""

import contextlib
import copy
import inspect
import linecache
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import tiny
import torch
from names import numbers, template
from transformers import conversion_mapping, core_model_loading
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION
from transformers.quantizers.quantizers_utils import should_convert_module

from quantd._samples import run, sample

# Where two classes or settings disagree, the earlier role wins.
ROLES = ("other", "embedding", "reshaped", "head", "router", "tied", "experts", "expert", "conv1d")
_ROUTER = r"(^|\.)(\w*_)?(gate|router)(_[a-z]+)?(\.\w+)?$"
_HEAD = r"(^|\.)(\w*_head|head|classifier|score|qa_outputs|embed_out|proj_out)$"


@dataclass
class Tensor:
    role: str
    # The module that transformers loads it into.
    module: str
    flags: set[str] = field(default_factory=set)


@dataclass
class Facts:
    prefix: str
    tensors: dict[str, Tensor] = field(default_factory=dict)
    # How fused experts are cut for a quantized model, and whether they have to be.
    cuts: dict[str, dict[str, Any]] = field(default_factory=dict)
    must_cut: bool = False
    # Whether initialization reads weights, which a packed int4 layer does not have.
    init_reads_weights: bool = False

    def add(self, key: str, tensor: Tensor) -> None:
        known = self.tensors.setdefault(template(key, self.prefix), tensor)
        known.role = min(known.role, tensor.role, key=(*ROLES, "linear").index)
        known.flags |= tensor.flags


def _is_linear(module: Any) -> bool:
    return isinstance(module, torch.nn.Linear | Conv1D)


def _spellings(model: Any) -> dict[str, torch.Tensor]:
    """The keys that its files may have: as it saves them, as they were published, and its own."""
    state = model.state_dict()
    spellings: dict[str, torch.Tensor] = {}
    for conversions in (
        None,
        conversion_mapping.get_model_conversion_mapping(model, add_legacy=False),
    ):
        model._weight_conversions = conversions
        with contextlib.suppress(Exception):
            spellings |= core_model_loading.revert_weight_conversion(model, dict(state))
    return {**spellings, **state}


def _role(model: Any, name: str, module: Any, tied: set[str], routed: list[str]) -> str:
    if isinstance(module, torch.nn.Embedding):
        return "embedding"
    # A router lies beside its experts, and not among them.
    beside = [name[len(parent) :] for parent in routed if name.startswith(parent)]
    if any(re.search(_ROUTER, rest) and "_proj" not in rest for rest in beside):
        return "router"
    if not _is_linear(module):
        return "other"
    sizes = [getattr(model.config.get_text_config(), x, 0) for x in ("vocab_size", "num_labels")]
    last = not numbers(name) and (module.weight.shape[0] in sizes or re.search(_HEAD, name))
    if last or module is model.get_output_embeddings():
        return "head"
    if f"{name}.weight" in tied:
        return "tied"
    return "conv1d" if isinstance(module, Conv1D) else "linear"


def _flags(model: Any, name: str, module: Any) -> set[str]:
    kept = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
    # transformers looks for these among modules' names, and again among parameters'.
    in_f32 = not should_convert_module(name, kept) or any(one in f"{name}.weight" for one in kept)
    facts = {
        "bias": module.bias is not None,
        "subclass": type(module) not in (torch.nn.Linear, Conv1D),
        "f32": in_f32,
    }
    return {flag for flag, holds in facts.items() if holds}


def _cut(facts: Facts, fused: str, parts: list[str], transposed: bool) -> None:
    shares = ["first", "second"] if len(parts) == 2 else ["all"]
    for part, share in zip(parts, shares, strict=True):
        cut = {"from": template(fused, facts.prefix), "share": share, "transposed": transposed}
        facts.cuts.setdefault(template(part, facts.prefix), cut)


def _add_sequential_experts(facts: Facts, key: str, target: str) -> None:
    """Llama 4's are linear layers once it is quantized."""
    facts.must_cut = True
    leaves = ["gate_proj", "up_proj"] if key.endswith("gate_up_proj") else ["down_proj"]
    parts = [f"{key.rpartition('.')[0]}.0.{leaf}.weight" for leaf in leaves]
    _cut(facts, key, parts, transposed=True)
    for part, leaf in zip(parts, leaves, strict=True):
        module = template(f"{target.rpartition('.')[0]}.0.{leaf}", facts.prefix)
        facts.add(part, Tensor("linear", module))


def _add_structure(facts: Facts, model: Any) -> None:
    state, modules = model.state_dict(), dict(model.named_modules(remove_duplicate=False))
    tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    routed = list({re.sub(r"\w+$", "", name) for name in modules if name.endswith("experts")})
    conversions = conversion_mapping.get_model_conversion_mapping(model)
    converters = [one for one in conversions if isinstance(one, core_model_loading.WeightConverter)]
    renamings = [one for one in conversions if isinstance(one, core_model_loading.WeightRenaming)]
    merged: dict[str, dict[int, str]] = {}
    seen = set()
    for key, tensor in _spellings(model).items():
        if tensor.ndim not in (2, 3) or (tensor.ndim == 2 and not key.endswith(".weight")):
            continue
        if template(key, "") in seen and len(numbers(key)) > 1:
            continue
        seen.add(template(key, ""))
        target, pattern = core_model_loading.rename_source_key(
            key, renamings, converters, model.base_model_prefix, state
        )
        if target not in state:
            continue
        name = target.rpartition(".")[0]
        module, own = modules[name], template(name, facts.prefix)
        if tensor.ndim == 3:
            if "experts" not in target or "bias" in target:
                continue
            facts.add(key, Tensor("experts", own))
            patch = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__, {})
            if "compressed-tensors" in patch.get("quantization_methods", ()):
                _add_sequential_experts(facts, key, target)
        elif pattern is not None:
            converter = next(one for one in converters if pattern in one.source_patterns)
            steps = {type(step).__name__ for step in converter.operations}
            stacks = "MergeModulelist" in steps and steps <= {"MergeModulelist", "Concatenate"}
            facts.add(key, Tensor("expert" if stacks else "reshaped", own))
            if stacks:
                merged.setdefault(target, {}).setdefault(
                    converter.source_patterns.index(pattern), key
                )
        else:
            role = _role(model, name, module, tied, routed)
            flags = _flags(model, name, module) if _is_linear(module) else set()
            # A renaming that needs the key's end would miss its scales.
            scale, _ = core_model_loading.rename_source_key(f"{key}.absmax", renamings, converters)
            same_way = template(scale, facts.prefix) == f"{own}.weight.absmax"
            if role in ("linear", "conv1d") and not (same_way and numbers(key) == numbers(name)):
                role = "reshaped"
            facts.add(key, Tensor(role, own, flags))
    for target, parts in merged.items():
        # Its own name for the whole, with the path that the parts have.
        keys = [parts[i] for i in sorted(parts)]
        if template(keys[0], facts.prefix).startswith(
            template(target, facts.prefix).rpartition(".")[0]
        ):
            _cut(facts, target, keys, transposed=False)


def _variants(config: Any) -> Iterator[Any]:
    """With each switch turned the other way, since some bring layers of their own."""
    for tower in ("", *config.sub_configs):
        settings = vars(getattr(config, tower, None) or config)
        for name in [name for name, value in settings.items() if isinstance(value, bool)]:
            if not re.match(r"_|output_|return_|use_cache|tie_|.*bias", name):
                changed = copy.deepcopy(config)
                setattr(getattr(changed, tower, None) or changed, name, not settings[name])
                yield changed


def _reads_in_init(model: Any) -> bool:
    for module in model.modules():
        if isinstance(module, torch.nn.Linear) and module is not model.get_output_embeddings():
            del module.weight
    try:
        model.initialize_weights()
    except (AttributeError, TypeError):
        return True
    return False


def _watch(model: Any) -> tuple[set[str], set[str]]:
    """The linear layers that run, and those whose weights other code reads."""
    ran, read = set(), set()
    layers = {module: name for name, module in model.named_modules() if _is_linear(module)}
    inputs, _ = sample(model)
    look_up = torch.nn.Module.__getattr__

    def watched(module: Any, name: str) -> Any:
        if name == "weight" and module in layers:
            frame = sys._getframe(1)
            line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
            if frame.f_locals.get("self") is module:
                ran.add(layers[module])
            elif re.search(r"weight(?!\.device)", line):
                read.add(layers[module])
        return look_up(module, name)

    torch.nn.Module.__getattr__ = watched
    try:
        run(model, inputs)
    finally:
        torch.nn.Module.__getattr__ = look_up
    return ran, read


def _deep(model: Any) -> set[str]:
    """The linear layers whose input has more than three dimensions."""
    found = set()
    layers = {module: name for name, module in model.named_modules() if _is_linear(module)}

    def note(module: Any, inputs: tuple[Any, ...]) -> None:
        if module in layers and inputs and inputs[0].ndim > 3:
            found.add(layers[module])

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        sample(model)
    return found


def _mentioned(model: Any) -> set[str]:
    """The linear layers whose weights their parent's code names, outside its set-up."""
    found = set()
    sources: dict[type, str] = {}
    for name, parent in model.named_modules():
        leaves = [leaf for leaf, child in parent.named_children() if _is_linear(child)]
        if leaves and type(parent) not in sources:
            methods = inspect.getmembers(type(parent), inspect.isfunction)
            own = [
                f
                for key, f in methods
                if "init" not in key and f.__module__.startswith("transformers.models")
            ]
            sources[type(parent)] = "".join(map(inspect.getsource, own))
        for leaf in leaves:
            if re.search(rf"self\.{leaf}\.weight(?!\.device)", sources[type(parent)]):
                found.add(f"{name}.{leaf}".lstrip("."))
    return found


def facts_of(model_type: str, small: Any | None) -> Facts | None:
    """`small` is a tiny model that runs, if there is one. None if nothing can be built."""
    classes = tiny.classes_of(model_type)
    try:
        config = tiny.default_config(model_type)
    except Exception:
        return None
    if not classes:
        return None
    facts = Facts(classes[0].base_model_prefix)
    base = config if small is None else small.config
    builds = [(classes[0], config), *((one, base) for one in classes)]
    builds += [(classes[0], one) for one in ([] if small is None else _variants(base))]
    seen = (*_watch(small), _deep(small)) if small is not None else (set(), set(), set())
    ran, read, deep = ({template(name, facts.prefix) for name in names} for names in seen)
    structures = set()
    for kind, settings in builds:
        with contextlib.suppress(Exception), torch.device("meta"):
            model = kind(copy.deepcopy(settings))
            if (structure := (kind, *model.state_dict())) in structures:
                continue
            structures.add(structure)
            _add_structure(facts, model)
            read |= {template(name, facts.prefix) for name in _mentioned(model)} - ran
            facts.init_reads_weights |= settings is base and _reads_in_init(model)
    for tensor in facts.tensors.values():
        for flag, modules in (("read", read), ("deep", deep)):
            if tensor.module in modules and tensor.role in ("linear", "conv1d"):
                tensor.flags.add(flag)
    return facts if facts.tensors else None
