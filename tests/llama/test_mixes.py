"""quantctl's files against llama-quantize's, byte for byte."""

import gguf
import numpy as np
import pytest
from ggufs import MIXES, assert_same_files, llama, model_tensors, weights, write_gguf, write_imatrix

# Each has its own rules: tensors, and settings.
MODELS = {
    "plain": ({"depth": 17}, {}),
    "grouped and tied": ({"depth": 9, "tied": True}, {"key_heads": 2}),
    "narrow": ({"depth": 8, "width": 576, "inner": 1536, "tied": True}, {}),
    "falcon": ({"depth": 32, "fused": True}, {"family": "falcon", "key_heads": 1}),
    "eight experts": ({"depth": 8, "experts": 8}, {"key_heads": 2}),
    "five experts": ({"depth": 8, "experts": 5, "inner": 96}, {}),
    "seventy billion": ({"depth": 80}, {"key_heads": 1}),
    "qwen's seventy": ({"depth": 80}, {"family": "qwen2"}),
}


@pytest.fixture
def compare(server, tmp_path):
    def run(source, mix, ours=(), theirs=None):
        server.quantctl("quantize", source, tmp_path / "ours.gguf", "--scheme", mix, *ours)
        llama(
            "quantize",
            *(ours if theirs is None else theirs),
            source,
            tmp_path / "theirs.gguf",
            mix,
            1,
        )
        assert_same_files(tmp_path / "ours.gguf", tmp_path / "theirs.gguf")

    return run


@pytest.mark.parametrize("imatrix", [None, "imatrix.gguf"])
@pytest.mark.parametrize("model", MODELS)
def test_each_mix(compare, tmp_path, model, imatrix):
    tensors = model_tensors(**MODELS[model][0])
    source = write_gguf(tmp_path / "in.gguf", tensors, **MODELS[model][1])
    flags = ["--imatrix", write_imatrix(tmp_path / imatrix, tensors)] if imatrix else []
    for mix in MIXES:
        if imatrix or mix != "Q2_K_S":
            compare(source, mix, flags)


def test_the_older_form_of_importance(compare, tmp_path):
    tensors = model_tensors(experts=4)
    flags = ["--imatrix", write_imatrix(tmp_path / "imatrix.dat", tensors)]
    compare(write_gguf(tmp_path / "in.gguf", tensors), "q4_k", flags)


@pytest.mark.parametrize(
    "mix", [one for one in MIXES if one[-2:] not in ("_S", "_L") and "F" not in one]
)
def test_hard_values_in_each_type(compare, tmp_path, mix):
    """Rows of each magnitude, some with ties, with one sign, or with zeros of both."""
    rng = np.random.default_rng(1)
    rows = rng.standard_t(3, (720, 1024)).clip(-60, 60)
    rows[::3] = np.round(rows[::3] * 2) / 2
    rows[1::5] = np.abs(rows[1::5])
    rows[2::7] *= rng.random((len(rows[2::7]), 1024)) < 0.05
    rows[3::11] = rows[3::11, :1]
    rows *= np.exp2(rng.integers(-50, 8, (720, 1)) * (rng.random((720, 1)) < 0.5))
    tensors = {"blk.0.attn_q.weight": np.float32(rows)}
    source = write_gguf(tmp_path / "in.gguf", tensors)
    compare(source, mix, ["--pure"])
    compare(source, mix, ["--pure", "--imatrix", write_imatrix(tmp_path / "imatrix.gguf", tensors)])


def test_types_by_tensor(compare, tmp_path):
    source = write_gguf(tmp_path / "in.gguf", model_tensors(depth=16, inner=96))
    rules = [
        r"blk\.[12]\.attn_v=q8_0",
        "attn_k=mxfp4",
        "ffn_down=q3_k",
        "attn_q=bf16",
        "^output=q5_1",
    ]
    theirs = [word for rule in rules for word in ("--tensor-type", rule)]
    compare(source, "Q4_K_M", [f"--rule={rule}" for rule in rules], theirs)


def test_tensors_that_are_left(compare, tmp_path):
    names = """
        position_embd token_types blk.0.attn_q_norm blk.0.ssm_conv1d blk.0.shortconv.conv altup_proj
        blk.0.laurel_l per_layer_model_proj per_layer_token_embd blk.0.time_mix_w1
        blk.0.time_mix_first blk.0.time_mix_decay_w2 blk.0.time_mix_lerp_fused enc.blk.0.attn_rel_b
        v.position_embd v.patch_embd blk.0.attn_kv_b blk.0.ssm_out blk.0.time_mix_key
    """.split()  # noqa: SIM905
    tensors = model_tensors() | {f"{name}.weight": weights(4, 256) for name in names}
    tensors |= {
        "blk.0.attn_q.bias": weights(4, 256),
        "blk.1.odd.weight": np.float32(weights(4, 40)),
    }
    compare(write_gguf(tmp_path / "in.gguf", tensors, "bert"), "Q4_K_M")


def test_sources_of_other_types(compare, server, tmp_path):
    kinds = gguf.GGMLQuantizationType
    for kind in (kinds.BF16, kinds.Q8_0):
        tensors = {
            name: (gguf.quantize(np.float32(x), kind), kind) if x.ndim > 1 else x
            for name, x in model_tensors(experts=0).items()
        }
        compare(write_gguf(tmp_path / "in.gguf", tensors), "Q5_K_M", [], ["--allow-requantize"])


def test_a_split_model_is_joined_or_stays_split(compare, server, tmp_path):
    whole = write_gguf(tmp_path / "whole.gguf", model_tensors(depth=3))
    llama("quantize", whole, tmp_path / "sorted.gguf", "F32")
    llama("gguf-split", "--split-max-tensors", 9, tmp_path / "sorted.gguf", tmp_path / "in")
    first = tmp_path / "in-00001-of-00003.gguf"
    compare(first, "Q4_K_M")
    server.quantctl("quantize", first, tmp_path / "a.gguf", "--scheme=Q4_K_M", "--keep-split")
    llama("quantize", "--keep-split", first, tmp_path / "b.gguf", "Q4_K_M")
    for number in (1, 2, 3):
        assert_same_files(*(tmp_path / f"{side}-0000{number}-of-00003.gguf" for side in "ab"))
