"""Which GPUs a build compiles for, beside a stand-in for nvidia-smi."""

import json
import os
import re

import pytest
from programs import ROOT, run

pytestmark = pytest.mark.skipif(
    "CUDAToolkit_BIN_DIR:" not in (ROOT / "build/CMakeCache.txt").read_text(),
    reason="there is no CUDA toolkit",
)


@pytest.fixture(scope="module")
def configure(tmp_path_factory):
    """Gives CMake's output, and the GPUs whose machine code the build would hold."""
    folder = tmp_path_factory.mktemp("gpus")
    env = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}

    def configured(present, *options, code=0):
        (folder / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{present}'; [ '{present}' ]\n")
        (folder / "nvidia-smi").chmod(0o755)
        fixed = ["-B", folder, "-DQUANTD_TESTS=OFF", "-UQUANTD_CUDA_ARCHITECTURES"]
        said = run("cmake", "--preset=default", *fixed, *options, cwd=ROOT, env=env, code=code)
        commands = json.loads((folder / "compile_commands.json").read_text())
        return said, {gpu for one in commands for gpu in re.findall(r"sm_(\w+)", one["command"])}

    return configured


@pytest.mark.parametrize(
    ("present", "options", "gpus"),
    [
        (r"9.0\n", [], {"90a"}),
        (r"8.9\n8.6\n8.9\n7.5\n", [], {"86", "89"}),
        (r"99.0\n", [], {"80"}),
        ("", [], {"80", "90a"}),
        (r"9.0\n", ["-DQUANTD_CUDA_ARCHITECTURES=all"], {"80", "89", "90a", "100", "120"}),
        (r"12.0\n", ["-DQUANTD_CUDA_NEEDS_GPU=ON"], {"120"}),
    ],
)
def test_a_build_is_for_the_gpus_present(configure, present, options, gpus):
    assert configure(present, *options)[1] == gpus


@pytest.mark.parametrize("present", ["", r"7.5\n"])
def test_the_quickstart_compiles_no_cuda_without_a_gpu(configure, present):
    option = re.search(r"scripts/build (-D\S+)", (ROOT / "scripts/quickstart").read_text())[1]
    said, gpus = configure(present, option)
    assert not gpus
    assert "has no GPU" in said
    assert configure(present)[1] == {"80", "90a"}


def test_an_unknown_gpu_is_named(configure):
    configure("")
    assert "has 'hopper'" in configure("", "-DQUANTD_CUDA_ARCHITECTURES=hopper", code=1)[0]
