"""Each way to install, used from outside the checkout for a real call by one of the examples."""

import json
import re
import shutil
import sys

import pytest
from programs import ROOT, Server, run


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git URL for the working tree as it is."""
    folder = tmp_path_factory.mktemp("repository")
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), names.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    author = [
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
        "-c",
        "commit.gpgsign=false",
    ]
    for command in (["init", "-b", "main"], ["add", "."], [*author, "commit", "-m", "Snapshot"]):
        run("git", *command, cwd=folder)
    return folder


def build_example(folder, option):
    shutil.copytree(ROOT / "examples/cpp", folder / "source")
    log = run("cmake", "-GNinja", "-S", folder / "source", "-B", folder / "build", option)
    assert "CUDA" not in log
    run("cmake", "--build", folder / "build")
    return folder / "build/example"


def test_cmake_install_and_find_package(tmp_path):
    run("cmake", "--install", ROOT / "build", "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "moved")
    assert not any(str(ROOT) in path.read_text() for path in prefix.rglob("*.cmake"))
    example = build_example(tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    with Server(program=prefix / "bin/quantd") as server:
        assert run(example, server.address) == "y[0] = 256, on cpu\n"
        assert "nf4" in run(prefix / "bin/quantctl", "--server", server.address, "info")


def test_fetch_content(server, repository, tmp_path):
    example = build_example(tmp_path, f"-DQUANTD_GIT={repository.as_uri()}")
    assert run(example, server.address) == "y[0] = 256, on cpu\n"


def test_the_deb(tmp_path):
    run("cpack", "--config", ROOT / "build/CPackConfig.cmake", "-B", tmp_path, cwd=tmp_path)
    (package,) = tmp_path.glob("quantd_*.deb")
    needs = run("dpkg-deb", "--field", package, "Depends")
    assert "libgrpc++" in needs
    assert "cuda" not in needs
    run("dpkg-deb", "--extract", package, tmp_path / "root")
    assert (tmp_path / "root/usr/include/quantd/client.h").exists()
    with Server(program=tmp_path / "root/usr/bin/quantd") as server:
        bench = ["bench", "--mib=1", "--seconds=0"]
        assert "dequantize" in run(
            tmp_path / "root/usr/bin/quantctl", "--server", server.address, *bench
        )


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip(server, repository, tmp_path, source):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    requirement = f"git+{repository.as_uri()}#subdirectory=client/python"
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, repository / "client/python")
        (requirement,) = tmp_path.glob("quantd-*-py3-none-any.whl")
    # The wheel gets the oldest releases that it claims to work with.
    oldest = ["grpcio==1.59.*", "numpy==1.26.*", "protobuf==4.22.*"] if source == "wheel" else []
    run(python, "-m", "pip", "install", "--only-binary=grpcio,numpy,protobuf", requirement, *oldest)
    assert any((tmp_path / "venv").glob("lib/*/site-packages/quantd/py.typed"))
    output = run(
        python,
        "-I",
        shutil.copy(ROOT / "examples/matmul.py", tmp_path),
        server.address,
        cwd=tmp_path,
    )
    assert output == "262144 bytes became 73728\nlargest error: 0.0\ny[0] = 256.0\n"


def test_the_wheel_carries_its_libraries_and_lives_beside_grpcio(server, tmp_path):
    wheel = run(ROOT / "scripts/wheel").split()[-1]
    assert "manylinux" in wheel
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    run(python, "-m", "pip", "install", wheel)
    program = f"""
import os, numpy as np, quantd
native = quantd.Client('{server.address}')
os.environ['QUANTD_PLAIN'] = '1'
for client in (native, quantd.Client('{server.address}'), native):
    print(client.native, client.quantize(np.ones(64, 'f'), 'nf4').nbytes)
print(*{{line.split()[-1] for line in open('/proc/self/maps')}})
"""
    *calls, files = run(python, "-I", "-c", program, cwd=tmp_path).splitlines()
    assert calls == ["True 36", "False 36", "True 36"]
    libraries = [name for name in files.split() if re.search("lib(grpc|absl|protobuf)", name)]
    assert libraries
    assert all(name.startswith(str(tmp_path)) for name in libraries)


def test_grpcurl(server):
    reply = json.loads(run(ROOT / "examples/grpcurl.sh", server.address))
    assert reply["chunks"] == [{"part": "codes", "data": "EjQ="}]
