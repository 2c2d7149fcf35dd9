"""The last release's clients against this server, and these clients against its server."""

import sys

import numpy as np
import pytest
from programs import BIN, ROOT, run, sharing_server
from safetensors.numpy import save_file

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
        results.append((small.read_bytes(), back.read_bytes(), total.split()[:-2]))
    assert results[1:] == results[:1] * 2
