"""`quantctl layers`, by which a program loads a quantized model as it is stored."""

import base64
import json

import numpy as np
import pytest
from models import MLP, layers, normal, read_model, write_model
from programs import BIN, run

import quantd
from quantd._arrays import Buffer, size_of


def part_of(folder, listed):
    dtype, shape = listed["dtype"], tuple(listed["shape"])
    if "base64" in listed:
        data = np.frombuffer(base64.b64decode(listed["base64"]), np.uint8)
    else:
        data = np.fromfile(
            folder / listed["file"], "B", size_of(dtype, shape), "", listed["offset"]
        )
    return Buffer(dtype, shape, data).to_array(None)


@pytest.mark.parametrize("scheme", ["int4", "nf4:nested=true", "affine", "fp8:scale=channel"])
def test_the_listed_parts_are_those_of_the_plain_model(server, tmp_path, scheme):
    model = write_model(tmp_path / "in", [layers(MLP), {"model.norm.weight": normal(128)}])
    small, plain = tmp_path / "small 'é'", tmp_path / "plain"
    server.quantctl("quantize", model, small, "--scheme", scheme)
    server.quantctl("dequantize", small, plain)
    listed, expected = json.loads(run(BIN / "quantctl", "layers", small)), read_model(plain)
    assert (listed["folder"], listed["config"]) == (str(small), (plain / "config.json").read_text())
    assert listed["tensors"].keys() == expected.keys()
    norm = listed["tensors"].pop("model.norm.weight")
    assert norm == {"file": "model-00002-of-00002.safetensors", "key": "model.norm.weight"}
    with quantd.Client(server.address) as client:
        for name, one in listed["tensors"].items():
            parts = {part: part_of(small, where) for part, where in one["parts"].items()}
            tensor = quantd.QuantizedTensor(one["scheme"], one["dtype"], one["shape"], parts)
            assert not one["transposed"]
            np.testing.assert_array_equal(client.dequantize(tensor), expected[name])


def test_what_is_no_quantized_model_is_named(tmp_path):
    model = write_model(tmp_path / "in", [layers(MLP)])
    assert "no quantized tensor" in run(BIN / "quantctl", "layers", model, code=1)
    file = next(model.glob("*.safetensors"))
    assert "not a model's directory" in run(BIN / "quantctl", "layers", file, code=1)
