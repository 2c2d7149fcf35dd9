"""quantctl on model directories. tests/interop loads its output in the real libraries."""

import json
import os
import re
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from models import INDEX, contents, normal, read_model, relative_error, write_model
from programs import BIN, Process, Server, eventually, free_port, run
from safetensors import safe_open
from safetensors.numpy import load_file

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
LINEAR = ["model.layers.0.mlp.up_proj.weight", "model.layers.1.größe proj.weight"]
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.fixture
def model(tmp_path):
    first = {
        "model.embed_tokens.weight": normal(300, 128),
        LINEAR[0]: normal(256, 128),
        "model.layers.0.mlp.gate.weight": normal(4, 128),
        "model.layers.0.mlp.experts.gate_up_proj": normal(4, 128, 128),
        "model.layers.0.norm.weight": normal(128),
    }
    second = {
        LINEAR[1]: normal(128, 256),
        "lm_head.weight": normal(300, 128),
        "scalar": np.array(2.5, np.float32),
        "empty.weight": np.zeros((0, 3), np.int64),
        "ids.weight": np.arange(256, dtype=np.int32).reshape(2, 128),
        "mask": np.array([True, False]),
    }
    return write_model(tmp_path / "mon modèle", [first, second], vocab_size=300)


@pytest.fixture
def large(tmp_path):
    block = normal(2048, 2048)
    shards = [{f"layers.{i}.{j}.weight": block for j in range(2)} for i in range(8)]
    return write_model(tmp_path / "large", shards)


@pytest.mark.parametrize(
    ("spec", "section", "error"),
    [
        (
            "NF4:nested=true",
            {"quant_method": "bitsandbytes", "bnb_4bit_use_double_quant": True},
            0.1,
        ),
        ("fp4", {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}, 0.13),
        ("int8:threshold=3", {"load_in_8bit": True, "llm_int8_threshold": 3}, 0.01),
        ("affine: bits=4, group=64", {"bits": 4, "group_size": 64}, 0.1),
        (
            "int4:symmetric=false",
            {"quant_method": "compressed-tensors", "format": "pack-quantized"},
            0.11,
        ),
        ("fp8:scale=channel", {"format": "float-quantized"}, 0.03),
    ],
)
def test_a_model_goes_there_and_back(server, model, tmp_path, spec, section, error):
    out, back = tmp_path / "new/out", tmp_path / "back"
    (model / "pytorch_model.bin").write_text("another copy")
    report = server.quantctl("quantize", model, out, "--scheme", spec)
    original = read_model(model)
    assert all(name in report for name in original)
    for reason in (
        "an embedding",
        "an output head",
        "a router",
        "fused expert",
        "Not copied: pytorch_model.bin",
    ):
        assert reason in report
    assert (
        section.items()
        <= json.loads((out / "config.json").read_text())["quantization_config"].items()
    )
    keys = {}
    for name in SHARDS:
        with safe_open(out / name, "numpy") as shard:
            keys |= dict.fromkeys(shard.keys(), name)
            assert shard.metadata()["note"] == "kept"
    assert json.loads((out / INDEX).read_text())["weight_map"] == keys
    again = server.quantctl("quantize", out, tmp_path / "again", "--scheme", spec)
    assert "quantized already" in again

    server.quantctl("dequantize", out, back)
    restored = read_model(back)
    assert restored.keys() == original.keys()
    for name, tensor in original.items():
        assert (restored[name].dtype, restored[name].shape) == (tensor.dtype, tensor.shape)
        if name in LINEAR:
            assert 0 < relative_error(restored[name], tensor) < error
        else:
            assert restored[name].tobytes() == tensor.tobytes()
    for name in ("config.json", "tokenizer.json"):
        assert json.loads((back / name).read_text()) == json.loads((model / name).read_text())


@pytest.mark.parametrize(
    ("spec", "key", "shape"),
    [
        ("int8", "h.0.mlp.c_fc.weight", (256, 128)),
        ("affine", "model.h.0.mlp.c_fc.weight", (256, 16)),
    ],
)
def test_gpt2s_conv1d_is_transposed_and_restored(server, tmp_path, spec, key, shape):
    weights = {"h.0.mlp.c_fc.weight": normal(128, 256).astype(np.float32)}
    model = write_model(tmp_path / "gpt2", [weights], model_type="gpt2")
    server.quantctl("quantize", model, tmp_path / "out", "--scheme", spec)
    assert load_file(tmp_path / "out/model.safetensors")[key].shape == shape
    server.quantctl("dequantize", tmp_path / "out", tmp_path / "back")
    ((name, restored),) = read_model(tmp_path / "back").items()
    assert restored.dtype == np.float32
    assert relative_error(restored, weights[name]) < 0.1


@pytest.mark.parametrize(
    ("settings", "zero"),
    [
        ({"quant_method": "gptq"}, 4),
        ({"checkpoint_format": "gptq_v2"}, 3),
        ({"quant_method": "awq"}, 3),
    ],
)
def test_gptq_and_awq_whose_parts_lie_in_different_shards(server, tmp_path, settings, zero):
    codes = (128, 2) if settings.get("quant_method") == "awq" else (16, 16)
    first = {"a.qweight": np.full(codes, 0x77777777, np.int32), "norm.weight": normal(4)}
    second = {
        "a.qzeros": np.full((2, 2), 0x33333333, np.int32),
        "a.scales": np.full((2, 16), 0.5, np.float16),
    }
    settings |= {"bits": 4, "group_size": 64}
    model = write_model(tmp_path / "in", [first, second], quantization_config=settings)
    (model / "quantize_config.json").write_text(json.dumps(settings))
    server.quantctl("dequantize", model, tmp_path / "out")
    plain = read_model(tmp_path / "out")
    assert plain.keys() == {"a.weight", "norm.weight"}
    np.testing.assert_array_equal(plain["a.weight"], np.full((16, 128), (7 - zero) / 2))
    assert "quantize_config.json" not in contents(tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text()) == {"model_type": "llama"}


def test_a_format_that_cannot_be_read_is_not_passed_off_as_plain(server, tmp_path):
    readable = {"a.weight": np.ones((2, 8), np.int8), "a.SCB": np.ones(2, np.float32)}
    other = {"b.weight": np.ones((2, 8), np.uint8), "b.weight_scale": normal(2, 1)}
    model = write_model(tmp_path / "in", [readable | other])
    assert "'b.weight_scale'" in server.quantctl("dequantize", model, tmp_path / "out", code=1)


def test_links_into_a_cache_a_bom_and_crlf_change_nothing(server, model, tmp_path):
    server.quantctl("quantize", model, tmp_path / "plain", "--scheme", "nf4")
    for name in ("config.json", INDEX):
        (model / name).write_bytes(
            b"\xef\xbb\xbf" + (model / name).read_bytes().replace(b"\n", b"\r\n")
        )
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for path in model.iterdir():
        (snapshot / path.name).symlink_to(f"../{model.name}/{path.name}")
    server.quantctl("quantize", f"{snapshot}/", tmp_path / "linked", "--scheme", "nf4")
    assert not any(path.is_symlink() for path in (tmp_path / "linked").iterdir())
    stamp = {".quantctl": b""}
    assert contents(tmp_path / "linked") | stamp == contents(tmp_path / "plain") | stamp


def only(name, content):
    def damage(model):
        for path in model.glob("model*"):
            path.unlink()
        (model / name).write_bytes(content)

    return damage


def index_of(weight_map):
    return lambda model: (model / INDEX).write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda model: (model / SHARDS[1]).write_text(LFS), "Git LFS pointer"),
        (lambda model: (model / "tokenizer.json").write_text(LFS), "Git LFS pointer"),
        (lambda model: os.truncate(model / SHARDS[0], 9000), "truncated"),
        (lambda model: (model / SHARDS[1]).unlink(), f"{SHARDS[1]}' is missing"),
        (lambda model: (model / INDEX).unlink(), f"no {INDEX}"),
        (lambda model: (model / "config.json").unlink(), "no config.json"),
        (lambda model: (model / "config.json").write_text("{,}"), "not valid JSON"),
        (lambda model: (model / "config.json").write_text("{}", "utf-16"), "UTF-16"),
        (lambda model: (model / "vocab.txt").symlink_to("gone"), "broken link"),
        (only("pytorch_model.bin", b"PK\x03\x04"), "pickle"),
        (only("model.gguf", b"GGUF"), "GGUF"),
        (index_of({"mask": "../other.safetensors"}), "leaves the model's directory"),
        (index_of({"mask": "/other.safetensors"}), "leaves the model's directory"),
        (index_of({"mask": SHARDS[0]}), "lacks 'mask'"),
        (index_of({}), "no weight_map"),
    ],
)
def test_damage_is_named_before_anything_is_written(server, model, tmp_path, damage, cause):
    damage(model)
    assert cause in server.quantctl("quantize", model, tmp_path / "out", "--scheme", "nf4", code=1)
    assert not (tmp_path / "out").exists()


def test_nothing_is_overwritten(server, model, tmp_path):
    out = tmp_path / "out"
    server.quantctl("quantize", model, out, "--scheme", "nf4")
    before = contents(model), contents(out)
    assert "is not empty" in server.quantctl("quantize", model, model, "--scheme", "nf4", code=1)
    assert "other options" in server.quantctl("quantize", model, out, "--scheme", "fp4", code=1)
    assert "no library loads" in server.quantctl(
        "quantize", model, out, "--scheme", "rowwise", code=1
    )
    assert "finished 2 of them" in server.quantctl("quantize", model, out, "--scheme", "nf4")
    os.utime(model / SHARDS[0], (0, 0))
    assert "other input" in server.quantctl("quantize", model, out, "--scheme", "nf4", code=1)
    assert (contents(model), contents(out)) == before


def test_a_dry_run_needs_no_server_and_foretells_the_size(server, large, tmp_path):
    arguments = ["quantize", large, tmp_path / "out", "--scheme", "affine", "--shard-mib", "3"]
    plan = run(BIN / "quantctl", "--server", f"127.0.0.1:{free_port()}", *arguments, "--dry-run")
    assert "would have 36.0 MiB in 16 shards" in plan
    assert not (tmp_path / "out").exists()
    assert "has 36.0 MiB in 16 shards" in server.quantctl(*arguments, "--skip-error")
    assert json.loads((tmp_path / "out" / INDEX).read_text())["metadata"]["total_size"] == 36 << 20


@pytest.mark.parametrize("victim", ["quantctl", "server"])
def test_an_interrupted_run_resumes(server, large, tmp_path, victim):
    before, out = contents(large), tmp_path / "out"
    arguments = ["quantize", large, out, "--scheme", "nf4"]
    server.quantctl(*arguments)
    expected = contents(out)
    shutil.rmtree(out)
    with Server() as doomed, Process(*doomed.command("--retry-timeout=0.2", *arguments)) as first:
        finished = eventually(lambda: next(out.glob("*.safetensors"), None))
        first.freeze()
        assert "another quantctl" in server.quantctl(*arguments, code=1)
        (first if victim == "quantctl" else doomed).kill()
        first.thaw()
        assert first.process.wait(60) != 0
    assert not (out / "config.json").exists()
    inode = finished.stat().st_ino
    assert "Resumed" in server.quantctl(*arguments)
    assert finished.stat().st_ino == inode
    assert (contents(out), contents(large)) == (expected, before)


def test_a_full_disk_spares_finished_shards(server, tmp_path):
    model = write_model(
        tmp_path / "in", [{"a.weight": normal(8, 64)}, {"b.weight": normal(1024, 1024)}]
    )
    arguments = ["quantize", model, tmp_path / "out", "--scheme", "nf4"]
    assert "cannot write" in run("prlimit", "--fsize=100000", *server.command(*arguments), code=1)
    assert contents(tmp_path / "out").keys() == {".quantctl", SHARDS[0]}
    assert "finished 1 of them" in server.quantctl(*arguments)


def test_replicas_share_a_model_and_memory_stays_bounded(server, tmp_path):
    block = normal(2048, 2048)
    model = write_model(tmp_path / "in", [{f"layers.{i}.weight": block for i in range(48)}])
    with Server() as second:
        command = [BIN / "quantctl", "--server", f"{server.address},{second.address}", "quantize"]
        with Process(*command, model, tmp_path / "out", "--scheme", "nf4", "--skip-error") as child:
            peak = 0
            while child.process.poll() is None:
                status = Path(f"/proc/{child.process.pid}/status").read_text()
                peak = max([peak, *map(int, re.findall(r"VmHWM:\s+(\d+)", status))])
                time.sleep(0.01)
        assert child.process.returncode == 0
        assert 0 < second.total("quantd_operations_total") < 48
    assert 0 < peak < 192 << 10, "KiB, for a model of 384 MiB"


def test_compare_agrees_with_numpy(server, client, model):
    schemes = ["--scheme", "affine:bits=2", "--scheme", "NF4"]
    coarse, fine = json.loads(server.quantctl("compare", model, *schemes, "--json"))["schemes"]
    assert (coarse["bits_per_weight"], fine["bits_per_weight"]) == (2.5, 4.5)
    assert fine["left"]["lm_head.weight"] == "an output head"
    original = read_model(model)
    errors = {
        name: relative_error(
            client.dequantize(client.quantize(original[name], "nf4")), original[name]
        )
        for name in LINEAR
    }
    assert [layer["name"] for layer in fine["layers"]] == sorted(
        errors, key=errors.get, reverse=True
    )
    assert fine["layers"][0]["relative_error"] == pytest.approx(max(errors.values()), 1e-4)
    table = server.quantctl("compare", model / SHARDS[0], *schemes, "--worst", "1")
    assert "worst layers" in table
    assert table.count("nf4:block=64") == 2
