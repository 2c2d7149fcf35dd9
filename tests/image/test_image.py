"""The Dockerfile to its last stage, with a minimal Debian in place of each image that it pulls."""

import json
import os
import re
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from models import ATTENTION, config_of, layers, read_model, relative_error, write_model
from programs import ROOT, Process, get, run


@pytest.fixture(scope="module")
def folder():
    """Open to the image's user, as pytest's own folders are not."""
    assert os.geteuid() == 0, "debootstrap and buildah's chroot need root"
    with tempfile.TemporaryDirectory() as path:
        Path(path).chmod(0o755)
        yield Path(path)


@pytest.fixture(scope="module")
def buildah(folder):
    storage = [f"--root={folder}/images", f"--runroot={folder}/run", "--storage-driver=vfs"]
    return ["buildah", *storage]


@pytest.fixture(scope="module")
def stand_ins(buildah, folder):
    run("debootstrap", "--variant=minbase", "trixie", folder / "debian")
    run(*buildah, "from", "--name=work", "scratch")
    run(*buildah, "add", "work", folder / "debian", "/")
    run(*buildah, "commit", "work", "localhost/base")
    roots = "/etc/ssl/certs/ca-certificates.crt"
    run(*buildah, "copy", "work", roots, roots)
    run(*buildah, "copy", "work", shutil.which("micromamba"), "/usr/bin/micromamba")
    run(*buildah, "config", "--env=MAMBA_ROOT_PREFIX=/opt/conda", "--user=57439", "work")
    run(*buildah, "commit", "work", "localhost/tools")
    return [
        "--build-context=ubuntu:24.04=container-image://localhost/base",
        "--build-context=mambaorg/micromamba:2=container-image://localhost/tools",
    ]


@pytest.mark.parametrize("variant", ["cpu", "cuda"])
def test_the_image_converts_a_model(buildah, stand_ins, folder, variant):
    build = ["bud", "--isolation=chroot", "--pull-never", f"--build-arg=VARIANT={variant}"]
    run(*buildah, *build, *stand_ins, f"--tag=localhost/{variant}", ROOT)
    config = json.loads(run(*buildah, "inspect", "--type=image", variant))["OCIv1"]["config"]
    assert config["User"] == "65532:65532"
    run(*buildah, "from", "--pull-never", f"--name={variant}", f"localhost/{variant}")
    files = Path(run(*buildah, "mount", variant).strip()) / "opt/quantd"
    assert re.search(r"libgrpc +1\.83\.", (files / "built-with.txt").read_text())
    if kept := os.environ.get("QUANTD_KEEP_IMAGE_FILES"):
        shutil.copytree(files, Path(kept) / variant, dirs_exist_ok=True)
    if variant == "cuda":
        tools = folder / "tools"
        run("micromamba", "create", "-y", "-p", tools, "-c", "conda-forge", "cuda-cuobjdump=12.8")
        listed = run(tools / "bin/cuobjdump", "--list-elf", "--list-ptx", files / "bin/quantd")
        gpus = {"80", "89", "90a", "100", "120"}
        assert set(re.findall(r"sm_(\w+)\.cubin", listed)) == gpus
        assert "sm_80.ptx" in listed
        needed = run("ldd", files / "lib/libcublas.so.12")
        assert f"libcublasLt.so.12 => {files}" in needed
        assert "not found" not in needed

    work = folder / variant
    work.mkdir()
    shutil.chown(work, 65532)
    model = write_model(work / "model", [layers(ATTENTION, depth=2)])
    for file in model.iterdir():
        shutil.chown(file, 65532)
    inside = [*buildah, "run", "--isolation=chroot", f"--volume={work}:/work", variant, "--"]
    flags = ["--listen=127.0.0.1:0", "--metrics_listen=127.0.0.1:0", "--pool_mib=64"]
    with Process(*inside, *config["Entrypoint"], *flags) as server, ExitStack() as stack:
        # Killed outright, buildah would leave the server running.
        stack.callback(server.process.wait, 60)
        stack.callback(server.process.terminate)
        address = server.wait_for(lambda: re.search(r"listening on (\S+)", server.log()))[1]
        http = re.search(r"metrics on (http://[^/]+)", server.log())[1]
        assert get(f"{http}/readyz")[0] == 200
        quantctl = [*inside, "quantctl", "--server", address]
        run(*quantctl, "quantize", "/work/model", "/work/nf4", "--scheme=nf4")
        run(*quantctl, "dequantize", "/work/nf4", "/work/back")
        example = [sys.executable, ROOT / "examples/matmul.py", address]
        assert "y[0] = 256.0" in run(*example, env={"PYTHONPATH": ROOT / "client/python"})

    assert config_of(work / "nf4")["quantization_config"]["bnb_4bit_quant_type"] == "nf4"
    original, restored = read_model(model), read_model(work / "back")
    assert restored.keys() == original.keys()
    assert all(0.05 < relative_error(restored[key], original[key]) < 0.1 for key in original)
