"""What quantctl writes for each kind of model, and says of it. tests/interop loads such output."""

import json
import re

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
from programs import ROOT

TYPES = json.loads((ROOT / "client/convert/architectures/types.json").read_text())["types"]
EXPERTS = [f"mlp.experts.{i}.{name}_proj" for i in range(2) for name in ("gate", "up", "down")]


@pytest.fixture
def export(server, tmp_path):
    """Converts these tensors to `out`, and returns the report."""

    def convert(tensors, model_type, scheme, *flags, code=0):
        model = write_model(tmp_path / "in", [tensors], model_type=model_type, dtype="float16")
        return server.quantctl(
            "quantize", model, tmp_path / "out", "--scheme", scheme, *flags, code=code
        )

    return convert


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def section(out):
    return config_of(out)["quantization_config"]


def ignores(out, module):
    """As compressed-tensors matches."""
    entries = section(out)["ignore"]
    return any(re.match(one[3:], module) if one[:3] == "re:" else one == module for one in entries)


def test_the_table_has_run_a_hundred_types_and_names_only_its_own_tensors():
    assert sum(entry.get("tried", False) for entry in TYPES.values()) >= 100
    for name, entry in TYPES.items():
        assert set(entry.get("mlx", {}).get("floats", [])) <= entry["tensors"].keys(), name


@pytest.mark.parametrize(
    ("model_type", "linear", "key", "reason"),
    [
        ("hunyuan_v1_moe", ATTENTION, "model.layers.0.mlp.gate.wg.weight", "a router"),
        ("phimoe", ATTENTION, "model.layers.0.block_sparse_moe.gate.weight", "a router"),
        ("modernbert", ["attn.Wo"], "decoder.weight", "an output head"),
        ("llama", ATTENTION, "model.embed_tokens.weight", "an embedding"),
    ],
)
def test_a_tensors_role_comes_from_its_model_type(export, out, model_type, linear, key, reason):
    report = export(layers(linear) | {key: normal(128, 128)}, model_type, "fp8:scale=channel")
    assert re.search(f"{key}.*{reason}", report)
    assert shapes_of(out)[key] == ("F16", 128, 128)
    assert "Loads in transformers" in report


def test_a_tied_head_that_no_file_has_is_ignored(export, out):
    export(layers(["attn.Wo"]), "modernbert", "fp8")
    assert ignores(out, "decoder")
    assert not ignores(out, "model.layers.0.attn.Wo")


def test_an_excluded_layer_is_ignored_under_the_loaders_name_too(export, out):
    tensors = layers(ATTENTION + MLP, prefix="language_model.model.layers")
    export(tensors, "llava", "fp8", "--exclude", "down_proj")
    assert ignores(out, "language_model.model.layers.0.mlp.down_proj")
    assert ignores(out, "model.language_model.layers.0.mlp.down_proj")
    assert not ignores(out, "model.language_model.layers.0.mlp.up_proj")


def test_every_module_that_a_layer_is_split_into_is_ignored(export, out):
    export(layers(["attn.Wqkv", "attn.out_proj"], prefix="encoder.layers"), "nomic_bert", "fp8")
    assert all(ignores(out, f"layers.0.self_attn.{name}_proj") for name in "qkv")
    assert not ignores(out, "layers.0.self_attn.o_proj")


def test_an_unknown_type_converts_with_a_warning(export, out):
    report = export(layers(ATTENTION), "novel", "nf4")
    assert re.search("Warning: .*novel.* is unknown", report)
    assert "Not tried in transformers" in report
    assert "model.layers.0.self_attn.q_proj.weight.absmax" in shapes_of(out)


def test_an_export_that_nothing_loads_is_refused_until_it_is_forced(server, export, out):
    report = export(
        layers(["attention.self.query"], prefix="bert.encoder.layer"), "bert", "affine", code=1
    )
    assert "mlx-lm: it has no bert" in report
    assert "--scheme int4" in report
    assert not out.exists()
    forced = server.quantctl("quantize", out.with_name("in"), out, "--scheme", "affine", "--force")
    assert "Does not load in mlx-lm" in forced


def test_the_dry_run_names_the_engines(export, out):
    report = export(layers(ATTENTION), "llama", "fp8:scale=block", "--dry-run")
    assert "Loads in transformers" in report
    assert re.search("Does not load in vLLM.*--activations dynamic", report)
    assert not out.exists()


def test_leaving_most_weights_is_a_warning_that_names_a_better_scheme(export):
    report = export(layers(ATTENTION, width=192) | layers(MLP), "llama", "int4")
    assert re.search("Warning: 75% of the weights are left.*--scheme int4:group=64", report)


@pytest.mark.parametrize(
    ("scheme", "kind", "strategy", "stored"),
    [
        ("int8", "int", "token", "I8"),
        ("fp8:scale=channel", "float", "token", "F8_E4M3"),
        ("fp8:scale=tensor", "float", "tensor", "F8_E4M3"),
        ("fp8:scale=block", "float", "group", "F8_E4M3"),
    ],
)
def test_dynamic_activations(export, out, scheme, kind, strategy, stored):
    export(layers(ATTENTION), "llama", scheme, "--activations", "dynamic")
    activations = section(out)["config_groups"]["group_0"]["input_activations"]
    expected = {"type": kind, "strategy": strategy, "num_bits": 8, "dynamic": True}
    assert expected.items() <= activations.items()
    assert shapes_of(out)["model.layers.0.self_attn.q_proj.weight"] == (stored, 128, 128)


def test_a_rule_takes_the_layers_that_vllm_fuses_along(server, export, out):
    tensors = layers(ATTENTION + MLP, depth=2)
    export(tensors, "llama", "int4", "--rule", r"\.1\..*k_proj=fp8:scale=channel")
    eight = {key for key, shape in shapes_of(out).items() if shape[0] == "F8_E4M3"}
    assert eight == {f"model.layers.1.self_attn.{name}_proj.weight" for name in "qkv"}
    assert section(out)["format"] == "mixed-precision"
    server.quantctl("dequantize", out, out.with_name("back"))
    for key, tensor in read_model(out.with_name("back")).items():
        assert (relative_error(tensor, tensors[key]) < 0.05) == (key in eight)


def test_excluding_one_fused_layer_leaves_the_others(export, out):
    assert "vLLM fuses it with" in export(layers(ATTENTION), "llama", "int4", "--exclude", "v_proj")
    assert [key for key in shapes_of(out) if "packed" in key] == [
        "model.layers.0.self_attn.o_proj.weight_packed"
    ]


def test_mlx_gets_a_setting_for_each_layer_of_a_rule(export, out):
    export(layers(MLP), "llama", "affine", "--rule", "down_proj=affine:bits=8,group=32")
    own = config_of(out)["quantization"]["model.layers.0.mlp.down_proj"]
    assert (own["bits"], own["group_size"]) == (8, 32)


@pytest.mark.parametrize(
    ("flags", "code", "cause"),
    [
        (["--rule", "q_proj=nf4"], 1, "both int4 and nf4"),
        (["--rule", "q_porj=fp8"], 1, "matches no tensor"),
        (["--rule", "(=fp8"], 1, "not a regular expression"),
        (["--rule", "q_proj"], 2, "REGEX=SPEC"),
        (["--activations", "dynamic"], 1, "needs fp8"),
        (["--exclude", "q_porj"], 0, "Warning: --exclude 'q_porj' matches no tensor"),
    ],
)
def test_a_mistaken_flag_is_named(export, flags, code, cause):
    assert cause in export(layers(ATTENTION), "llama", "int4", *flags, code=code)


@pytest.mark.parametrize(
    ("model_type", "scheme", "stem", "tensors"),
    [
        (
            "qwen3_moe",
            "int4",
            "model.layers.0.",
            {f"{name}.weight": (128, 128) for name in EXPERTS},
        ),
        (
            "qwen3_moe",
            "affine",
            "model.layers.0.",
            {f"{name}.weight": (128, 128) for name in EXPERTS},
        ),
        (
            "llama4_text",
            "int4",
            "model.layers.0.feed_forward.experts.",
            {"gate_up_proj": (2, 128, 512), "down_proj": (2, 256, 128)},
        ),
        (
            "gpt_oss",
            "affine",
            "model.layers.0.mlp.experts.",
            {
                "gate_up_proj": (2, 128, 512),
                "down_proj": (2, 256, 128),
                "gate_up_proj_bias": (2, 512),
                "down_proj_bias": (2, 128),
            },
        ),
        (
            "granitemoe",
            "affine",
            "model.layers.0.block_sparse_moe.",
            {"input_linear.weight": (2, 512, 128), "output_linear.weight": (2, 128, 256)},
        ),
    ],
)
def test_experts_are_quantized_and_come_back_in_place(
    server, export, out, model_type, scheme, stem, tensors
):
    random = np.random.default_rng(0)
    tensors = {
        stem + key: random.standard_normal(shape).astype(np.float16)
        for key, shape in tensors.items()
    }
    export(tensors, model_type, scheme)
    size = sum(path.stat().st_size for path in out.glob("*.safetensors"))
    assert size < 0.35 * sum(x.nbytes for x in tensors.values())
    server.quantctl("dequantize", out, out.with_name("back"))
    back = read_model(out.with_name("back"))
    assert back.keys() == tensors.keys()
    assert all(relative_error(back[key], tensor) < 0.13 for key, tensor in tensors.items())


def test_the_files_of_sentence_transformers_and_chat_templates_are_copied(server, tmp_path, out):
    model = write_model(tmp_path / "in", [layers(ATTENTION)])
    (model / "modules.json").write_text(
        '[{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}]'
    )
    needed = [
        "1_Pooling/config.json",
        "2_Dense/model.safetensors",
        "additional_chat_templates/a.jinja",
    ]
    for name in [*needed, "onnx/model.onnx"]:
        (model / name).parent.mkdir()
        (model / name).write_text(name)
    assert "Not copied: onnx" in server.quantctl("quantize", model, out, "--scheme", "nf4")
    assert [(out / name).read_text() for name in needed] == needed


@pytest.mark.parametrize(("scheme", "reason"), [("nvfp4", "global scales"), ("mxfp8", "in MXFP8")])
def test_experts_that_transformers_would_spoil_are_said_to_fail(export, scheme, reason):
    report = export(layers(ATTENTION + EXPERTS), "qwen3_moe", scheme, "--force")
    assert re.search(f"Does not load in transformers.*{reason}", report)
