"""Which model types vLLM has, and which layers it fuses. Read from its wheel, which needs a GPU."""

import ast
import functools
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tiny
from from_transformers import Facts

# The types whose exports tests/vllm runs.
TRIED = ("gemma2", "granite", "llama", "mistral", "phi3", "qwen2", "qwen3", "starcoder2")
_MODELS = "vllm/model_executor/models"


def _strings(node: ast.AST) -> list[str]:
    items = node.elts if isinstance(node, ast.Tuple | ast.List) else [node]
    texts = [one.value for one in items if isinstance(one, ast.Constant)]
    return [text.strip(".") for text in texts if isinstance(text, str)]


def _fusions(tree: ast.AST) -> Iterator[tuple[str, str]]:
    """Pairs of a fused layer and one of its members, in the three ways that models state them."""
    for node in ast.walk(tree):
        if isinstance(node, ast.keyword):
            name, value = node.arg, node.value
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            name, value = ast.unparse(target).rpartition(".")[2], node.value
            if entry := re.fullmatch(r"packed_modules_mapping\['(\w+)'\]", name):
                yield from ((entry[1], member) for member in _strings(value))
        else:
            continue
        pairs = zip(value.keys, value.values, strict=True) if isinstance(value, ast.Dict) else ()
        for key, members in ((_strings(k), _strings(v)) for k, v in pairs if k is not None):
            if name == "packed_modules_mapping" and key:
                yield from ((key[0], member) for member in members)
            elif name == "orig_to_new_stacked" and key and members:
                yield members[0], key[0]
        if str(name).endswith("_params_mapping") and isinstance(value, ast.List):
            yield from ((row[0], row[1]) for row in map(_strings, value.elts) if len(row) >= 2)


class Wheel:
    def __init__(self, path: Path) -> None:
        archive = zipfile.ZipFile(path)
        models = [
            name for name in archive.namelist() if "/models/" in name and name.endswith(".py")
        ]
        self._sources = {name: archive.read(name).decode() for name in models}
        entry = r'"(\w+)":\s*\(\s*"([\w.]+)",\s*"\w+",?\s*\)'
        self._registry = dict(re.findall(entry, self._sources[f"{_MODELS}/registry.py"].lower()))

    def _source(self, module: str) -> str:
        path = module.replace(".", "/") if "." in module else f"{_MODELS}/{module}"
        own = (text for name, text in self._sources.items() if re.match(rf"{path}(\.py|/)", name))
        return "\n".join(own)

    @functools.cache  # noqa: B019
    def _groups(self, module: str) -> list[set[str]]:
        groups: dict[str, set[str]] = {}
        for fused, member in _fusions(ast.parse(self._source(module))):
            groups.setdefault(fused.rpartition(".")[2], set()).add(member.rpartition(".")[2])
        return list(groups.values())

    def facts_of(self, model_type: str, facts: Facts) -> dict[str, Any] | None:
        """None if vLLM has no model of its own for the type."""
        names = [one.__name__.lower() for one in tiny.classes_of(model_type)]
        modules = {self._registry[name] for name in names if name in self._registry}
        if not modules:
            return None
        # With those that it builds on. A multimodal model may hold any language model.
        imported = r"from (?:vllm\.model_executor\.models)?\.(\w+) import"
        modules |= {name for one in modules for name in re.findall(imported, self._source(one))}
        modules.add("llama")
        siblings: dict[str, set[str]] = {}
        for key in facts.tensors:
            parent, _, leaf = key.removesuffix(".weight").rpartition(".")
            siblings.setdefault(parent, set()).add(leaf)
        groups = {
            tuple(sorted(group & leaves))
            for module in modules
            for group in self._groups(module)
            for leaves in siblings.values()
        }
        fuses = [" ".join(group) for group in sorted(groups) if len(group) > 1]
        return {"fuses": fuses} | ({"tried": True} if model_type in TRIED else {})
