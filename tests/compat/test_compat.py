"""The last release's clients against this server, and these clients against its server."""

import sys

import numpy as np
import pytest
from models import ATTENTION, MLP, config_of, layers, read_model, write_model
from programs import BIN, ROOT, Server, run, sharing_server
from safetensors import deserialize, safe_open
from safetensors.numpy import save_file

import quantd

RELEASE = "b1529d8"
PROGRAMS = ROOT / "tests/released"
OLD = ROOT / "build/releases" / RELEASE
CHECKOUTS = {"old": OLD, "new": ROOT}
PAIRS = [("old", "old"), ("old", "new"), ("new", "old")]


@pytest.fixture(scope="module", autouse=True)
def release():
    """Builds it without CUDA, and tests/released/program.cc against its client."""
    if not OLD.exists():
        unpacked = OLD.with_suffix(".part")
        unpacked.mkdir(parents=True, exist_ok=True)
        run("git", "archive", "-o", unpacked / "source.tar", RELEASE, cwd=ROOT)
        run("tar", "-xf", "source.tar", cwd=unpacked)
        with (unpacked / "CMakeLists.txt").open("a") as rules:
            rules.write("add_executable(quantd_released_program ${PROGRAM})\n")
            rules.write("target_link_libraries(quantd_released_program quantd::client)\n")
        unpacked.rename(OLD)
    options = ["-DQUANTD_CUDA=OFF", "-DQUANTD_TESTS=OFF", "-DCMAKE_CXX_FLAGS_RELEASE=-O0 -DNDEBUG"]
    run("cmake", "--preset=default", *options, f"-DPROGRAM={PROGRAMS / 'program.cc'}", cwd=OLD)
    run("cmake", "--build", "--preset=default", cwd=OLD)


def program(age, name):
    return CHECKOUTS[age] / BIN.relative_to(ROOT) / name


@pytest.mark.parametrize(("client", "server"), PAIRS)
def test_cpp(client, server):
    with sharing_server(program=program(server, "quantd")) as (_, socket):
        output = run(program(client, "quantd_released_program"), socket)
    assert output == (PROGRAMS / "program.txt").read_text()


@pytest.mark.parametrize(("client", "server"), PAIRS)
def test_python(client, server):
    path = {"PYTHONPATH": str(CHECKOUTS[client] / "client/python")}
    with sharing_server(program=program(server, "quantd")) as (running, _):
        assert run(sys.executable, PROGRAMS / "program.py", running.address, env=path) == "ok\n"


@pytest.mark.parametrize("method", ["search", "gptq"])
def test_a_method_is_never_taken_for_rounding(form, method):
    values = np.ones((8, 64), np.float32)
    options = {"method": method, "activations": values if method == "gptq" else None}
    with Server(program=program("old", "quantd")) as old, quantd.Client(old.address) as client:
        assert client.info().methods == ["nearest"]
        for call in (client.quantize, client.put_weights):
            with pytest.raises(quantd.QuantdError, match=r"too old for the method|'activations'"):
                call(values, "affine", **options)


def test_activations_in_fp8_are_never_left_as_they_are(form):
    values = np.ones((8, 64), np.float32)
    with Server(program=program("old", "quantd")) as old, quantd.Client(old.address) as client:
        resident = client.put_weights(values, "fp8")
        for weights in (resident, resident.tensor):
            with pytest.raises(quantd.QuantdError, match="too old"):
                client.matmul(weights, values, activations="fp8")


def test_layers_are_sent_to_a_server_that_has_no_blocks(server, form):
    values = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    with (
        Server(program=program("old", "quantd")) as running,
        quantd.Client(running.address) as old,
        quantd.Client(server.address) as new,
    ):
        weights = old.put_weights(values, "nf4", bias=values[0])
        block = new.put_block([weights.tensor], biases=[values[0]])
        assert old.info().blocks == []
        for refused in (
            lambda: old.put_block([weights.tensor]),
            lambda: old.run_block(block, values),
        ):
            with pytest.raises(quantd.QuantdError, match="too old for blocks"):
                refused()
        for layer in (weights, block.layer(0)):
            np.testing.assert_array_equal(old.dequantize(layer), new.dequantize(layer))
            for transpose in (True, False):
                got = old.matmul(layer, values, transpose=transpose, out=np.empty_like(values))
                expected = new.matmul(layer, values, transpose=transpose)
                np.testing.assert_allclose(got, expected, atol=1e-4)


def contents(path):
    with safe_open(path, "np") as file:
        return file.metadata(), sorted(deserialize(path.read_bytes()))


@pytest.mark.parametrize("scheme", ["affine", "nf4:nested=true", "int8:threshold=3", "fp8", "int4"])
def test_quantctl_writes_the_same_files_and_errors_in_every_pairing(scheme, tmp_path):
    values = np.random.default_rng(1).standard_normal((64, 256)).astype(np.float16)
    plain, small, back = (tmp_path / f"{name}.safetensors" for name in ("plain", "small", "back"))
    save_file({"layer.weight": values}, plain)
    results = []
    for client, server in PAIRS:
        with sharing_server(program=program(server, "quantd")) as (_, socket):
            quantctl = [program(client, "quantctl"), "--server", socket]
            report = run(*quantctl, "quantize", plain, small, "--scheme", scheme)
            run(*quantctl, "dequantize", small, back)
        (total,) = (line for line in report.splitlines() if line.startswith("total "))
        results.append((contents(small), contents(back), total.split()[:-2]))
    assert results[1:] == results[:1] * 2


@pytest.mark.parametrize("scheme", ["nf4", "int4", "affine"])
def test_a_directory_that_the_release_began_is_finished(server, scheme, tmp_path):
    model = write_model(tmp_path / "in", [layers(ATTENTION), layers(MLP)])
    out, fresh = tmp_path / "out", tmp_path / "fresh"
    released = program("old", "quantctl")
    run(released, "--server", server.address, "quantize", model, out, "--scheme", scheme)
    kept, lost = sorted(out.glob("*.safetensors"))
    for path in (lost, *out.glob("*.json")):
        path.unlink()
    inode = kept.stat().st_ino
    assert "finished 1 of them" in server.quantctl("quantize", model, out, "--scheme", scheme)
    assert kept.stat().st_ino == inode
    server.quantctl("quantize", model, fresh, "--scheme", scheme)
    np.testing.assert_equal(read_model(out), read_model(fresh))
    assert config_of(out) == config_of(fresh)
