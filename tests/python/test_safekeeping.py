"""quantctl mixes, loses and exposes nothing."""

import json
import os
import re
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from models import ATTENTION, MLP, contents, layers, normal, write_model
from programs import BIN, Process, Server, eventually, get, run, sharing_server
from safetensors.numpy import load_file, save_file


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "in", [layers(ATTENTION), layers(MLP)])


def write_raw(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def test_another_model_with_the_same_sizes_and_times_is_not_resumed(server, model, tmp_path):
    arguments = ["quantize", model, tmp_path / "out", "--scheme", "nf4"]
    server.quantctl(*arguments)
    before, shard = contents(tmp_path / "out"), min(model.glob("*.safetensors"))
    status = shard.stat()
    shard.write_bytes(shard.read_bytes()[:-2] + b"\0\0")
    os.utime(shard, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "other input" in server.quantctl(*arguments, code=1)
    assert contents(tmp_path / "out") == before


def test_a_rerun_keeps_edits(server, model, tmp_path):
    arguments = ["quantize", model, tmp_path / "out", "--scheme", "nf4"]
    server.quantctl(*arguments)
    for name in ("config.json", "tokenizer.json"):
        (tmp_path / "out" / name).write_text('{"edited": true}')
    before = contents(tmp_path / "out")
    server.quantctl(*arguments)
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("size", [None, 1000])
def test_an_input_that_changes_during_the_run_is_blamed(tmp_path, size):
    model = write_model(tmp_path / "in", [layers(MLP, width=1024)])
    (shard,) = model.glob("*.safetensors")
    out = tmp_path / "out"
    with Server() as frozen:
        frozen.freeze()
        with Process(*frozen.command("quantize", model, out, "--scheme", "nf4")) as child:
            eventually((out / ".quantctl").exists)
            with shard.open("r+b") as file:
                file.truncate(size) if size else os.pwrite(file.fileno(), b"\0\0", 5000)
            frozen.thaw()
            assert child.process.wait(60) == 1
            assert re.search("input.* was (changed|truncated)", child.log())
    assert not [*out.glob("*.safetensors"), *out.glob("*.json")]


def test_private_input_gives_private_output(server, model, tmp_path):
    for path in (*model.iterdir(), model):
        path.chmod(0o700 if path.is_dir() else 0o600)
    shard, out = min(model.glob("*.safetensors")), tmp_path / "out"
    server.quantctl("quantize", model, out, "--scheme", "nf4", umask=0)
    server.quantctl("quantize", shard, shard, "--scheme", "nf4", umask=0)
    assert not any(path.stat().st_mode & 0o077 for path in (shard, out, *out.iterdir()))


def test_a_report_that_cannot_be_written_is_a_failure(server, model):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        command = server.command("compare", model, "--scheme", "nf4", "--json")
        assert subprocess.run(command, stdout=full).returncode == 1


def test_control_characters_do_not_reach_the_terminal(server, tmp_path):
    save_file({"a\x1b[2J\n\x9b.weight": normal(2, 64), "b\x07": normal(2)}, tmp_path / "in")
    report = server.quantctl("quantize", tmp_path / "in", tmp_path / "out", "--scheme", "nf4")
    assert all(line.isprintable() and not line.startswith(".weight") for line in report.split("\n"))


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({key: {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]} for key in "ab"}, "overlap"),
        (b'{"a":' + b"[" * 200_000 + b"]" * 200_000 + b"}", "deep"),
    ],
    ids=["overlap", "depth"],
)
def test_a_malformed_header_is_named(server, tmp_path, header, cause):
    path = write_raw(tmp_path / "in", header, bytes(8))
    assert cause in server.quantctl("quantize", path, tmp_path / "out", "--scheme", "nf4", code=1)


def test_a_weight_too_large_for_int8_is_not_called_nan(server, tmp_path):
    model = write_model(tmp_path / "in", [{"a.weight": np.full((2, 64), 1e5, np.float32)}])
    report = server.quantctl("quantize", model, tmp_path / "out", "--scheme", "int8", code=1)
    assert "f16" in report
    assert "NaN" not in report


@pytest.mark.parametrize("name", ["a" * length for length in range(1, 9)])
def test_outlier_columns_fit_behind_a_header_of_any_length(server, tmp_path, name):
    values = normal(3, 67)
    values[1, 5] = 9
    save_file({name: values}, tmp_path / "in")
    server.quantctl("quantize", tmp_path / "in", tmp_path / "out", "--scheme", "int8:threshold=6")
    assert list(load_file(tmp_path / "out")[f"{name}.outlier_cols"]) == [5]


def test_two_hundred_thousand_tensors_are_planned(tmp_path):
    """Quadratic work would take hours, and so meet the limit on processor time."""
    names = (f"model.layers.{i // 2000}.mlp.experts.{i % 2000}.up_proj" for i in range(200_000))
    entry = {"dtype": "F16", "shape": [1, 32]}
    header = {
        f"{name}.weight": entry | {"data_offsets": [64 * i, 64 * i + 64]}
        for i, name in enumerate(names)
    }
    write_raw(tmp_path / "model.safetensors", header, bytes(64 * len(header)))
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_moe"}')
    arguments = ["quantize", tmp_path, tmp_path / "out", "--scheme", "int4:group=32", "--dry-run"]
    assert "200000 quantized" in run("prlimit", "--cpu=300", BIN / "quantctl", *arguments)


@pytest.mark.parametrize("scheme", ["nf4", "int4", "int8", "fp8:scale=tensor"])
def test_a_local_socket_gives_the_same_output_and_needs_no_second_trip(server, tmp_path, scheme):
    model = write_model(
        tmp_path / "in", [{"a.weight": normal(3000, 4096), "b.weight": normal(8, 128)}]
    )
    flags = ["--scheme", scheme]
    with sharing_server() as (local, socket):
        run(BIN / "quantctl", "--server", socket, "quantize", model, tmp_path / "local", *flags)
        metrics = get(f"{local.http}/metrics")[1]
    assert not re.search("^quantd_calls_total.*Dequantize.* [1-9]", metrics, re.M)
    server.quantctl("quantize", model, tmp_path / "tcp", *flags)
    assert contents(tmp_path / "local") == contents(tmp_path / "tcp")


@pytest.mark.parametrize("scheme", ["nf4", "int8:threshold=4"])
def test_a_file_system_in_memory_gets_the_same_bytes(server, tmp_path, scheme):
    save_file({"a": normal(1001, 1027), "b": normal(300_001), "c": normal(3, 5)}, tmp_path / "in")
    server.quantctl("quantize", tmp_path / "in", tmp_path / "out", "--scheme", scheme)
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as out:
        server.quantctl("quantize", tmp_path / "in", out.name, "--scheme", scheme)
        assert Path(out.name).read_bytes() == (tmp_path / "out").read_bytes()
