"""quantctl on GGUF files, read back by the gguf package. tests/llama has llama-quantize's bytes."""

import json
import struct

import gguf
import numpy as np
import pytest
from ggufs import (
    finish,
    metadata_of,
    model_tensors,
    types_of,
    values_of,
    weights,
    write_gguf,
    write_imatrix,
)
from models import layers, relative_error, write_model
from safetensors.numpy import load_file

QUERY = "blk.0.attn_q.weight"


@pytest.fixture
def source(tmp_path):
    return write_gguf(tmp_path / "in.gguf", model_tensors(experts=3))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


@pytest.fixture
def refusal(server, out):
    """What quantize says as it fails. An earlier output must be left as it is."""

    def run(path, *flags, scheme="Q4_K_M", code=1):
        out.write_text("earlier")
        before = set(out.parent.iterdir())
        said = server.quantctl("quantize", path, out, "--scheme", scheme, *flags, code=code)
        assert (out.read_text(), set(out.parent.iterdir())) == ("earlier", before)
        return said

    return run


@pytest.mark.parametrize("mix", ["Q2_K", "Q3_K_L", "Q5_K_M", "Q4_1", "Q5_0", "IQ4_XS", "MXFP4_MOE"])
def test_dequantize_gives_the_values_that_gguf_reads(server, source, out, tmp_path, mix):
    server.quantctl("quantize", source, out, "--scheme", mix)
    server.quantctl("dequantize", out, tmp_path / "plain.gguf")
    server.quantctl("dequantize", out, tmp_path / "plain.safetensors", "--dtype=f16")
    expected = values_of(out)
    plain, half = values_of(tmp_path / "plain.gguf"), load_file(tmp_path / "plain.safetensors")
    assert expected.keys() == plain.keys() == half.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(plain[name], values)
        np.testing.assert_array_equal(half[name], values.astype(half[name].dtype))
    assert (types_of(tmp_path / "plain.gguf")[QUERY], half[QUERY].dtype) == ("F32", np.float16)


@pytest.mark.parametrize("alignment", [None, 8, 4096])
def test_metadata_and_alignment_are_kept(server, tmp_path, out, alignment):
    source = write_gguf(tmp_path / "in é.bin", model_tensors(), alignment=alignment)
    server.quantctl("quantize", source, out, "--scheme=q8_0")
    before, after = metadata_of(source), metadata_of(out)
    changed = {key for key in before | after if before.get(key) != after.get(key)}
    assert changed == {"GGUF.kv_count", "general.file_type", "general.quantization_version"}
    for name, values in values_of(out).items():
        assert relative_error(values, values_of(source)[name]) < 0.02


def test_compare_reports_the_error_of_the_file_that_quantize_writes(server, source, out, tmp_path):
    flags = ["--imatrix", write_imatrix(tmp_path / "imatrix", model_tensors(experts=3))]
    mixes = ["Q4_K_M", "Q2_K"]
    said = server.quantctl("compare", source, *(f"--scheme={m}" for m in mixes), *flags, "--json")
    for mix, trial in zip(mixes, json.JSONDecoder().raw_decode(said)[0]["schemes"], strict=True):
        server.quantctl("quantize", source, out, "--scheme", mix, *flags)
        got, exact = values_of(out), values_of(source)
        assert trial["scheme"] == mix
        assert len(trial["layers"]) == sum("Q" in one for one in types_of(out).values())
        for layer in trial["layers"]:
            error = relative_error(got[layer["name"]], exact[layer["name"]])
            assert layer["relative_error"] == pytest.approx(error, rel=0.01)


def test_search_errs_less_than_the_rule_of_ggml(server, source, out):
    def error(method):
        server.quantctl("quantize", source, out, "--scheme=Q4_0", "--method", method)
        return relative_error(values_of(out)[QUERY], values_of(source)[QUERY])

    assert error("search") < error("nearest")


def test_filters_leave_tensors_and_a_dry_run_writes_nothing(server, source, out):
    command = ["quantize", source, out, "--scheme=Q4_K_S", "--exclude=attn_q"]
    assert "matches --exclude" in server.quantctl(*command, "--dry-run")
    assert not out.exists()
    server.quantctl(*command)
    assert (types_of(out)[QUERY], types_of(out)["blk.0.attn_k.weight"]) == ("F16", "Q4_K")


def test_a_file_that_is_cut_anywhere_is_refused(source, refusal):
    whole = source.read_bytes()
    for size in [*range(4, 3000, 131), len(whole) // 2, len(whole) - 1]:
        source.write_bytes(whole[:size])
        assert "truncated" in refusal(source), size


def record(shape=(4, 256), kind=1):
    """The start of QUERY's entry in a file."""
    return QUERY.encode() + struct.pack(f"<I{len(shape)}qI", len(shape), *shape[::-1], kind)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"GGUF\3\0\0\0", b"GGUF\1\0\0\0", "version is 1"),
        (b"GGUF\3\0\0\0", b"GGUF\0\0\0\3", "big-endian"),
        (b"GGUF", b"ggjt", "not a GGUF file"),
        (record(), record(kind=16), f"'{QUERY}': its type is IQ2_XXS"),
        (record(), record(kind=200), "its type is number 200"),
        (record(), record((8, 256)), "overlaps"),
        (record(), record((2, 256)), "starts 1024 bytes after"),
        (record(), record((4, 250), 12), "do not fill the blocks of Q4_K"),
        (record(), record((-4, 256)), QUERY),
        (record(), record((2**62, 256)), QUERY),
        (b"blk.0.attn_k.weight", QUERY.encode(), "comes twice"),
        (b"general.architecture", b"general.architectur_", "no general.architecture"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_inconsistent_file_is_refused(source, refusal, old, new, cause):
    source.write_bytes(source.read_bytes().replace(old, new, 1))
    assert cause in refusal(source)


def test_a_weight_that_is_not_finite_is_named(tmp_path, refusal):
    tensors = model_tensors()
    tensors[QUERY][2, 7] = np.inf
    said = refusal(write_gguf(tmp_path / "in.gguf", tensors))
    assert QUERY in said
    assert "[2, 7]" in said


def test_a_split_model_needs_its_first_file_and_all_others(tmp_path, refusal):
    write_gguf(tmp_path / "in.gguf", model_tensors(), split_max_tensors=9)
    first, second = sorted(tmp_path.glob("in-*"))
    assert "name the first" in refusal(second)
    second.unlink()
    assert second.name in refusal(first)


def test_importance_that_does_not_fit_is_refused(source, tmp_path, refusal):
    wider = write_imatrix(tmp_path / "wider.dat", model_tensors(width=512))
    assert "is that of another model?" in refusal(source, "--imatrix", wider)
    other = write_imatrix(tmp_path / "other", {"blk.9.odd.weight": weights(4, 256)})
    assert "importance of no tensor" in refusal(source, "--imatrix", other)
    assert "not one from llama-imatrix" in refusal(source, "--imatrix", source)
    assert "holds importance, not a model" in refusal(other)
    assert "--imatrix" in refusal(source, scheme="Q2_K_S")
    wider.write_bytes(wider.read_bytes()[:1000])
    assert "truncated" in refusal(source, "--imatrix", wider)
    writer = gguf.GGUFWriter(other, "")
    writer.add_uint32("imatrix.chunk_count", 1)
    sums = np.full(256, np.nan, np.float32)
    finish(writer, {f"{QUERY}.in_sum2": sums, f"{QUERY}.counts": np.ones(1, np.float32)})
    assert f"'{QUERY}' is nan" in refusal(source, "--imatrix", other)


def test_options_for_the_other_kind_of_input_are_refused(source, tmp_path, refusal):
    folder = write_model(tmp_path / "model", [layers(["mlp.up_proj"], width=256)])
    assert "convert_hf_to_gguf.py" in refusal(folder, code=2)
    assert "only for a GGUF file" in refusal(folder, "--pure", scheme="nf4", code=2)
    assert "Q4_K_M" in refusal(source, scheme="nf4", code=2)
    assert "Q4_K" in refusal(source, "--rule=attn=nf4", code=2)
    assert "nowhere" in refusal(source, "--rule=nowhere=q8_0")
