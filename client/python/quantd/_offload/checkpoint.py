"""Builds a transformers model around a checkpoint's quantized layers, which stay as they are."""

import itertools
import re
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import accelerate
import torch
import transformers
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from quantd._errors import InvalidArgumentError
from quantd._offload.activations import as_slice
from quantd._offload.experts import Stacks, stacks_of
from quantd._offload.linear import is_conv1d, is_linear
from quantd._offload.listing import Listing, Stored
from quantd._offload.placer import Matrix, Placer
from quantd._offload.surgery import Surgery

# All that transformers does to stack a checkpoint's experts.
_STACKING = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])


def _empty_model(listing: Listing, dtype: torch.dtype | None) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(listing.config, "utf-8")
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = listing.folder
    with accelerate.init_empty_weights(include_buffers=False):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype or config.dtype)
    if (listing.folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(listing.folder)
    return model.eval()


def _check_shape(name: str, shape: Any, wanted: Any) -> None:
    if list(shape) != list(wanted):
        raise InvalidArgumentError(
            f"{name} is {list(shape)}, but the config makes it {list(wanted)}"
        )


class _Checkpoint:
    """A Source. It gives the model all that is to stay local at once."""

    def __init__(self, model: Any, listing: Listing, placer: Placer) -> None:
        self._model, self._placer = model, placer
        self._linear: dict[Any, Stored] = {}
        # By module and parameter: a whole stack, or its pieces by place in a row and by expert.
        self._stacked: dict[Any, dict[str, Any]] = defaultdict(dict)
        self.widened: list[str] = []
        self.filled: set[str] = set()
        wanted, transforms = model.state_dict(), get_model_conversion_mapping(model)
        renamings = [one for one in transforms if isinstance(one, loading.WeightRenaming)]
        converters = [one for one in transforms if isinstance(one, loading.WeightConverter)]
        ignored, unused = model._keys_to_ignore_on_load_unexpected or [], []
        for key, tensor in listing.tensors.items():
            prefix = model.base_model_prefix
            name, pattern = loading.rename_source_key(key, renamings, converters, prefix, wanted)
            if name not in wanted and key in wanted:
                name, pattern = key, None
            if name not in wanted:
                unused += [] if any(re.search(one, key) for one in ignored) else [key]
            elif pattern is None:
                self._take(name, tensor)
            else:
                converter = next(one for one in converters if pattern in one.source_patterns)
                self._stack(key, name, converter, pattern, tensor)
        for module in list(self._stacked):
            self._settle(module)
        if unused:
            warnings.warn(f"the model has no use for {', '.join(unused)}", stacklevel=4)

    def _owner(self, name: str) -> tuple[Any, str]:
        self.filled.add(name)
        parent, _, leaf = name.rpartition(".")
        return self._model.get_submodule(parent), leaf

    def _floats(self, tensor: Any, module: Any) -> Any:
        if not isinstance(tensor, Stored):
            return tensor
        if not isinstance(module, torch.nn.Embedding):
            self.widened.append(type(module).__name__)
        values = self._placer.client.dequantize(tensor.tensor)
        return values.mT.contiguous() if tensor.transposed else values

    def _fill(self, module: Any, leaf: str, values: Any, name: str) -> None:
        old = getattr(module, leaf)
        _check_shape(name, values.shape, old.shape)
        wide = any(one in name for one in self._model._keep_in_fp32_modules_strict or [])
        values = values.to(torch.float32 if wide else old.dtype, copy=True)
        is_parameter = isinstance(old, torch.nn.Parameter)
        setattr(module, leaf, torch.nn.Parameter(values, False) if is_parameter else values)

    def _take(self, name: str, tensor: Any) -> None:
        module, leaf = self._owner(name)
        if isinstance(tensor, Stored) and leaf == "weight" and is_linear(module):
            shape = module.weight.shape[:: -1 if is_conv1d(module) else 1]
            if tensor.transposed != is_conv1d(module):
                raise InvalidArgumentError(
                    f"{name} is stored as [in, out]; export the model again, in another scheme"
                )
            _check_shape(name, tensor.tensor.shape, shape)
            self._linear[module] = tensor
        elif isinstance(tensor, Stored) and stacks_of(module):
            _check_shape(name, tensor.plain_shape, getattr(module, leaf).shape)
            self._stacked[module][leaf] = tensor
        else:
            self._fill(module, leaf, self._floats(tensor, module), name)

    def _stack(self, key: str, name: str, converter: Any, pattern: str, tensor: Any) -> None:
        module, leaf = self._owner(name)
        steps = [type(step).__name__ for step in converter.operations]
        expert = re.search(r"\.(\d+)\.[^.]+\.weight$", key)
        if expert is None or steps not in _STACKING:
            raise InvalidArgumentError(f"transformers rearranges {key} in a way that quantd cannot")
        place = converter.source_patterns.index(pattern), int(expert[1])
        self._stacked[module].setdefault(leaf, {})[place] = tensor

    def _settle(self, module: Any) -> None:
        """Checks that no expert is missing. Those that cannot go to a server become floats."""
        for leaf, found in self._stacked[module].items():
            if isinstance(found, Stored):
                continue
            sides, total = 1 + max(side for side, _ in found), len(getattr(module, leaf))
            if set(found) != set(itertools.product(range(sides), range(total))):
                raise InvalidArgumentError(f"the checkpoint lacks some experts' {leaf}")
        if (stacks := stacks_of(module)) and self.experts(module, stacks) is not None:
            return
        for leaf, found in self._stacked.pop(module).items():
            if isinstance(found, Stored):
                self._fill(module, leaf, self._floats(found, module), leaf)
                continue
            rows = defaultdict(list)
            for place in sorted(found):
                rows[place[1]].append(self._floats(found[place], module))
            self._fill(module, leaf, torch.stack([torch.cat(one) for one in rows.values()]), leaf)

    def linear(self, module: Any) -> Matrix | None:
        stored = self._linear.get(module)
        return None if stored is None else Matrix(stored.tensor, module.bias)

    def _piece(self, module: Any, stacks: Stacks, leaf: str, rows: range, expert: int) -> Any:
        found = self._stacked.get(module, {}).get(leaf, {})
        if isinstance(found, Stored):
            return found.rows_of(expert, rows) if found.transposed == stacks.transposed else None
        stored = found.get((rows.start // len(rows), expert))
        if (
            not isinstance(stored, Stored)
            or stored.transposed
            or stacks.transposed
            or rows.step > 1
        ):
            return None
        _check_shape(leaf, stored.tensor.shape, (len(rows), getattr(module, leaf).shape[2]))
        return stored.tensor

    def experts(self, module: Any, stacks: Stacks) -> list[list[Matrix]] | None:
        experts: list[list[Matrix]] = [[] for _ in range(stacks.total)]
        for expert, (leaf, rows) in itertools.product(range(stacks.total), stacks.layers):
            if (piece := self._piece(module, stacks, leaf, rows, expert)) is None:
                return None
            bias = getattr(module, f"{leaf}_bias", None)
            experts[expert].append(
                Matrix(piece, None if bias is None else bias[expert, as_slice(rows)])
            )
        return experts


def build(listing: Listing, placer: Placer, dtype: torch.dtype | None) -> Any:
    model = _empty_model(listing, dtype)
    with torch.no_grad():
        source = _Checkpoint(model, listing, placer)
    missing = set(model.state_dict()) - source.filled
    # A head that is tied takes the embedding's weights, unless the checkpoint has some for it.
    for name, origin in model.all_tied_weights_keys.items():
        if name in missing and origin in source.filled:
            parent, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(parent), leaf, model.get_parameter(origin))
            missing.remove(name)
    if missing:
        raise InvalidArgumentError(f"the checkpoint lacks {', '.join(sorted(missing)[:8])}")
    if kinds := ", ".join(dict.fromkeys(source.widened)):
        warnings.warn(f"these modules stay local, dequantized: {kinds}", stacklevel=3)
    surgery = Surgery(model, source, placer)
    if surgery.misfits:
        raise InvalidArgumentError(surgery.misfits[0])
    surgery.finish()
    if empty := [name for name, one in model.named_parameters() if one.is_meta]:
        raise InvalidArgumentError(f"{empty[0]} is tied to a quantized layer")
    return model
