"""Models in NVFP4, MXFP4 and MXFP8, written and read. tests/interop has the real loaders."""

import json

import numpy as np
import pytest
from models import (
    ATTENTION,
    MLP,
    config_of,
    layers,
    normal,
    read_model,
    relative_error,
    shapes_of,
    write_model,
)
from safetensors import deserialize

E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
UP = "model.layers.0.mlp.up_proj"


def unpacked(codes):
    return E2M1[np.stack([codes & 15, codes >> 4], -1)].reshape(*codes.shape[:-1], -1)


def random_bytes(low, high, *shape):
    return np.random.default_rng(shape).integers(low, high, shape, np.uint8)


@pytest.mark.parametrize("recipe", ["compressed_tensors", "mlx"])
@pytest.mark.parametrize(("name", "error"), [("nvfp4", 0.11), ("mxfp4", 0.13), ("mxfp8", 0.09)])
def test_an_export_comes_back_without_its_record(server, tmp_path, name, error, recipe):
    tensors = layers(ATTENTION + MLP)
    model = write_model(tmp_path / "in", [tensors], dtype="float16")
    out, plain = tmp_path / "out", tmp_path / "plain"
    server.quantctl("quantize", model, out, f"--scheme={name}:recipe={recipe}")
    section = config_of(out)["quantization" if recipe == "mlx" else "quantization_config"]
    assert section["mode" if recipe == "mlx" else "format"].startswith(name)
    assert config_of(out)["dtype"] == ("float16" if recipe == "mlx" else "bfloat16")
    for shard in out.glob("*.safetensors"):
        shard.write_bytes(shard.read_bytes().replace(b'"quantd"', b'"absent"', 1))
    server.quantctl("dequantize", out, plain, "--dtype=f16")
    assert shapes_of(plain) == shapes_of(model)
    for key, values in read_model(plain).items():
        assert 0.02 < relative_error(values, tensors[key]) < error


@pytest.mark.parametrize("method", ["nearest", "search"])
def test_layers_that_an_engine_fuses_have_one_global_scale(server, tmp_path, method):
    names = ATTENTION + MLP
    tensors = {
        f"model.layers.0.{name}.weight": np.float32(normal(128, 128)) * (i + 1)
        for i, name in enumerate(names)
    }
    shards = [dict(list(tensors.items())[i::2]) for i in (0, 1)]
    model, out = write_model(tmp_path / "in", shards), tmp_path / "out"
    server.quantctl("quantize", model, out, "--scheme=nvfp4", "--method", method)
    files = [deserialize(shard.read_bytes()) for shard in out.glob("*.safetensors")]
    stored = {key: one["data"] for file in files for key, one in file}
    keys = [f"model.layers.0.{name}.weight_global_scale" for name in names]
    scales = np.frombuffer(b"".join(stored[key] for key in keys), np.float32)
    greatest = float(abs(normal(128, 128)).max()) * np.array([3, 3, 3, 4, 6, 6, 7])
    np.testing.assert_allclose(scales, 448 * 6 / greatest, rtol=1e-6)


def test_the_experts_of_gpt_oss_are_read(server, tmp_path):
    name = "model.layers.0.mlp.experts.down_proj"
    codes, scales = random_bytes(0, 256, 3, 40, 2, 16), random_bytes(118, 130, 3, 40, 2)
    tensors = {f"{name}_blocks": codes, f"{name}_scales": scales, f"{name}_bias": normal(3, 40)}
    settings = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
    model, plain = write_model(tmp_path / "in", [tensors], **settings), tmp_path / "plain"
    server.quantctl("dequantize", model, plain, "--dtype=f32")
    expected = (unpacked(codes) * np.exp2(scales[..., None] - 127.0)).reshape(3, 40, 64)
    assert read_model(plain).keys() == {name, f"{name}_bias"}
    np.testing.assert_array_equal(read_model(plain)[name], expected.swapaxes(1, 2))
    assert "quantization_config" not in config_of(plain)


def test_nvfp4_from_modelopt_is_read(server, tmp_path):
    codes, scales = random_bytes(0, 256, 40, 32), random_bytes(8, 127, 40, 4)
    tensors = {
        f"{UP}.weight": codes,
        f"{UP}.weight_scale": scales,
        f"{UP}.weight_scale_2": np.array(0.003, np.float32),
        f"{UP}.input_scale": np.array(1, np.float32),
    }
    section = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    model = write_model(tmp_path / "in", [tensors], quantization_config=section)
    # NumPy has no such type.
    shard = next(model.glob("*.safetensors"))
    content = shard.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    header[f"{UP}.weight_scale"]["dtype"] = "F8_E4M3"
    text = json.dumps(header).encode()
    shard.write_bytes(len(text).to_bytes(8, "little") + text + content[end:])

    server.quantctl("dequantize", model, tmp_path / "plain", "--dtype=f32")
    steps = np.float32((1 + (scales & 7) / 8) * np.exp2((scales >> 3) - 7.0)) * np.float32(0.003)
    plain = read_model(tmp_path / "plain")
    assert plain.keys() == {f"{UP}.weight"}
    np.testing.assert_array_equal(plain[f"{UP}.weight"], unpacked(codes) * steps.repeat(16, -1))
