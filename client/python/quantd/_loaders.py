"""Loads a model's directory as its users would: in transformers, or in mlx-lm."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from quantd import _samples


@dataclasses.dataclass
class Loaded:
    loader: str
    model: Any
    # Whether its first output has a distribution over the vocabulary for each token.
    predicts_tokens: bool
    missing: set[str] = dataclasses.field(default_factory=set)
    unexpected: set[str] = dataclasses.field(default_factory=set)

    def run(self, inputs: _samples.Inputs) -> list[torch.Tensor]:
        if self.loader == "transformers":
            return _samples.run(self.model, inputs)
        import mlx.core as mx

        logits = self.model(mx.array(inputs["input_ids"].numpy()))
        return [torch.from_numpy(np.array(logits.astype(mx.float32)))]


def config_of(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / "config.json").read_bytes()))


def is_mlx(folder: Path) -> bool:
    section = config_of(folder).get("quantization")
    return isinstance(section, dict) and "bits" in section and "quant_method" not in section


def in_mlx(folder: Path) -> Loaded:
    """mlx-lm raises if a key is missing or unexpected."""
    from mlx_lm.utils import load_model

    return Loaded("mlx-lm", load_model(folder)[0], predicts_tokens=True)


def in_transformers(folder: Path, device: str) -> Loaded:
    names = config_of(folder).get("architectures") or ["AutoModel"]
    main = getattr(transformers, names[0], transformers.AutoModel)
    model, report = main.from_pretrained(
        folder, device_map=device, output_loading_info=True, trust_remote_code=False
    )
    head = getattr(model, "get_output_embeddings", lambda: None)()
    missing = {*report["missing_keys"], *(one[0] for one in report["mismatched_keys"])}
    unexpected = set(report["unexpected_keys"])
    return Loaded("transformers", model.eval(), head is not None, missing, unexpected)
