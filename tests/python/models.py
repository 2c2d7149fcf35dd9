"""Writes and reads small models' directories."""

import json

import numpy as np
from safetensors import deserialize
from safetensors.numpy import load_file, save_file

INDEX = "model.safetensors.index.json"
ATTENTION = [f"self_attn.{name}_proj" for name in "qkvo"]
MLP = [f"mlp.{name}_proj" for name in ("gate", "up", "down")]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(np.float16)


def write_model(folder, shards, **config):
    folder.mkdir()
    weight_map = {}
    for i, tensors in enumerate(shards):
        name = f"model-{i + 1:05}-of-{len(shards):05}.safetensors"
        save_file(tensors, folder / name, {"format": "pt", "note": "kept"})
        weight_map |= dict.fromkeys(tensors, name)
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | config, indent=1))
    (folder / "tokenizer.json").write_text('{"é": 1}')
    return folder


def read_model(folder):
    return {
        key: value
        for shard in folder.glob("*.safetensors")
        for key, value in load_file(shard).items()
    }


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def relative_error(got, expected):
    return np.linalg.norm(got.astype(np.float32) - expected) / np.linalg.norm(
        expected.astype(np.float32)
    )


def layers(names, depth=1, width=128, prefix="model.layers"):
    return {
        f"{prefix}.{i}.{name}.weight": normal(width, width) for i in range(depth) for name in names
    }


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def shapes_of(folder):
    """For every type that a file can hold."""
    files = (deserialize(shard.read_bytes()) for shard in folder.glob("*.safetensors"))
    return {key: (one["dtype"], *one["shape"]) for file in files for key, one in file}
