"""Models as people hold them: quantized by other tools, or in the hub's cache."""

import json
import os

import ml_dtypes
import numpy as np
import pytest
from models import ATTENTION, config_of, layers, normal, read_model, shapes_of, write_model

LAYER = "model.layers.0.mlp.down_proj"
SCALES = np.full((2, 16), 0.5, np.float16)
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}
COMPRESSED = {"quant_method": "compressed-tensors"}


def packed(codes_shape, zeros_width, code, zero):
    return {
        f"{LAYER}.qweight": np.full(codes_shape, code, np.int32),
        f"{LAYER}.qzeros": np.full((2, zeros_width), zero, np.int32),
        f"{LAYER}.scales": SCALES,
    }


def gptq():
    return packed((16, 16), 2, 0x77777777, 0x33333333)


@pytest.fixture
def restore(server, tmp_path):
    """The plain model's tensors, or the error."""

    def dequantize(tensors, section, *flags, code=0, **config):
        model = write_model(tmp_path / "in", [tensors], quantization_config=section, **config)
        report = server.quantctl("dequantize", model, tmp_path / "out", *flags, code=code)
        assert (tmp_path / "out").exists() == (code == 0)
        return report if code else read_model(tmp_path / "out")

    return dequantize


@pytest.mark.parametrize(("first", "second"), [("int8", "int4"), ("fp8", "nf4"), ("affine", "w8")])
def test_requantizing_equals_the_two_steps(server, tmp_path, first, second):
    model = write_model(tmp_path / "in", [layers(ATTENTION)], dtype="float16")
    held, plain, one, two = (tmp_path / name for name in ("held", "plain", "one", "two"))
    server.quantctl("quantize", model, held, "--scheme", first)
    server.quantctl("quantize", held, one, "--scheme", second)
    server.quantctl("dequantize", held, plain)
    server.quantctl("quantize", plain, two, "--scheme", second)
    np.testing.assert_equal(read_model(one), read_model(two))
    assert config_of(one) == config_of(two)


@pytest.mark.parametrize(
    ("section", "zero"),
    [
        (GPTQ | {"format": "gptq_v2"}, 3),
        ({"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}, 4),
        ({"quant_method": "auto-round", "packing_format": "auto_round:gptqmodel"}, 3),
    ],
)
def test_each_way_to_state_gptqs_zero_points(restore, section, zero):
    assert (restore(gptq(), section)[f"{LAYER}.weight"] == (7 - zero) / 2).all()


def test_eight_bit_gptq(restore):
    plain = restore(packed((32, 16), 4, 0x70707070, 0x7F7F7F7F), GPTQ | {"bits": 8})
    np.testing.assert_array_equal(plain[f"{LAYER}.weight"], np.full((16, 128), (0x70 - 0x80) / 2))


@pytest.mark.parametrize(("bias", "kept"), [(0, False), (1, True)])
def test_autogptqs_zero_biases_are_dropped(restore, bias, kept):
    plain = restore(gptq() | {f"{LAYER}.bias": np.full(16, bias, np.float16)}, GPTQ)
    assert (f"{LAYER}.bias" in plain) == kept


def test_awqs_activation_scales_go_into_the_next_layer(restore):
    tensors = packed((128, 2), 2, 0x77777777, 0x33333333)
    tensors["model.layers.0.mlp.act.scales"] = np.repeat(np.float16([2, 4]), 64)
    plain = restore(tensors, GPTQ | {"quant_method": "awq"})
    np.testing.assert_equal(plain, {f"{LAYER}.weight": np.tile(np.repeat([1, 0.5], 64), (16, 1))})


@pytest.mark.parametrize("scales", [np.float32([[0.5], [2]]), np.float32([0.25])])
def test_int8_w8a8(restore, scales):
    codes = np.arange(-8, 8, dtype=np.int8).reshape(2, 8)
    tensors = {f"{LAYER}.weight": codes, f"{LAYER}.weight_scale": scales}
    plain = restore(tensors | {f"{LAYER}.input_scale": np.ones(1, np.float32)}, COMPRESSED)
    np.testing.assert_equal(plain, {f"{LAYER}.weight": codes * scales})


@pytest.mark.parametrize(
    ("flags", "dtype"), [([], "BF16"), (["--dtype=f16"], "F16"), (["--dtype=f32"], "F32")]
)
def test_fp8_becomes_any_float_type(restore, tmp_path, flags, dtype):
    codes = normal(4, 8).astype(ml_dtypes.float8_e4m3fn)
    tensors = {f"{LAYER}.weight": codes, f"{LAYER}.weight_scale_inv": np.float32([[0.5]])}
    plain = restore(tensors, {"quant_method": "fp8"}, *flags, dtype="bfloat16")
    assert shapes_of(tmp_path / "out") == {f"{LAYER}.weight": (dtype, 4, 8)}
    assert (plain[f"{LAYER}.weight"].astype(np.float32) == codes.astype(np.float32) / 2).all()


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"checkpoint_format": "gptq", "format": "gptq_v2"}, "disagree"),
        ({"quant_method": "hqq"}, "hqq"),
        (COMPRESSED | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
    ],
)
def test_a_config_that_is_not_understood_is_refused(restore, section, cause):
    assert cause in restore(gptq(), section, code=1)


def test_a_plain_model_says_nowhere_that_it_is_quantized(restore, tmp_path):
    restore(gptq(), GPTQ, text_config={"quantization_config": GPTQ, "kept": 1})
    assert config_of(tmp_path / "out") == {"model_type": "llama", "text_config": {"kept": 1}}


@pytest.mark.parametrize("value", [False, None, {}])
def test_an_empty_quantization_setting_and_infinity_are_ordinary(server, tmp_path, value):
    limit = [0.0, float("inf")]
    model = write_model(tmp_path / "in", [layers(ATTENTION)], quantization=value, limit=limit)
    report = server.quantctl("quantize", model, tmp_path / "out", "--scheme", "nf4")
    assert "quantized already" not in report
    assert config_of(tmp_path / "out")["limit"] == limit


def test_a_hub_id_is_found_in_the_cache_or_is_told_how_to_get_there(server, tmp_path):
    cached = tmp_path / "home/hub/models--some--model"
    options = {
        "env": {"HF_HOME": str(tmp_path / "home"), "PATH": os.environ["PATH"]},
        "cwd": tmp_path,
    }
    arguments = ["quantize", "some/model", "out", "--scheme", "nf4"]
    assert "hf download some/model" in server.quantctl(*arguments, code=1, **options)
    for name in ("refs", "snapshots"):
        (cached / name).mkdir(parents=True)
    (cached / "refs/main").write_text("abc")
    write_model(cached / "snapshots/abc", [layers(ATTENTION)])
    server.quantctl(*arguments, **options)
    assert json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
