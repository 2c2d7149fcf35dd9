"""The source's layers: what each may include, and that the build holds it to that."""

import graphlib
import json
import re
import shlex
import subprocess

import pytest
from programs import ROOT

FOLDERS = ("bench", "client", "common", "kernels", "proto", "server")
SOURCES = [
    path
    for folder in FOLDERS
    for path in (ROOT / folder).rglob("*")
    if path.suffix in (".h", ".cc", ".cu", ".cuh")
]


def includes(path):
    return re.findall(r'^#include "(.*)"', path.read_text(), re.MULTILINE)


def test_no_files_and_no_modules_include_each_other():
    public = {str(path).split("/include/")[-1]: path for path in SOURCES}
    files, modules = {}, {}
    for path in SOURCES:
        assert not any(".." in name for name in includes(path)), path
        found = [public.get(name, ROOT / name) for name in includes(path)]
        files[path] = found
        if "include" not in path.parts:
            own = path.with_suffix("")
            modules.setdefault(own, set()).update({one.with_suffix("") for one in found} - {own})
    # A header and its source are one module.
    for graph in (files, modules):
        assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(graph) > 100


def preprocess(target, header):
    """As a source of that target would be."""
    entries = json.loads((ROOT / "build/compile_commands.json").read_text())
    command = next(one["command"] for one in entries if f"/{target}.dir/" in one["command"])
    words = shlex.split(command)
    words = [*words[: words.index("-o")], "-E", "-xc++", "-"]
    text = f'#include "{header}"'
    return subprocess.run(words, input=text, capture_output=True, text=True, cwd=ROOT / "build")


@pytest.mark.parametrize(
    ("target", "allowed", "forbidden"),
    [
        ("quantd_format", "kernels/format/visit.h", "kernels/method/inputs.h"),
        ("quantd_ops", "kernels/format/storage.h", "common/status.h"),
        ("quantd_runtime", "kernels/ops/operands.h", "server/backend/slot_pool.h"),
        ("quantd_engine", "server/runtime/program.h", "kernels/format/schemes/fp8.h"),
        ("quantd_engine", "server/backend/driver.h", "proto/convert.h"),
        ("quantd_client", "proto/convert.h", "server/runtime/program.h"),
        ("quantd_containers", "quantd/client.h", "client/convert/conventions/record.h"),
        ("quantd_conventions", "client/convert/containers/json.h", "client/convert/model.h"),
        ("quantd_convert", "client/convert/conventions/record.h", "client/cli/report.h"),
        ("quantctl", "client/convert/model.h", "client/connection.h"),
    ],
)
def test_a_wrong_dependency_does_not_compile(target, allowed, forbidden):
    assert (ROOT / forbidden).exists()
    assert preprocess(target, allowed).returncode == 0
    assert forbidden in preprocess(target, forbidden).stderr


def test_the_public_headers_hold_no_encoder_or_decoder():
    text = preprocess("quantctl", "quantd/client.h").stdout
    assert "struct Affine" in text
    assert not re.search(r"struct \w+(En|De)coder", text)


def test_the_engine_names_no_part_and_no_scheme():
    names = r'"(values|codes|scales|g_idx|bias|x|x_stats|y)"|\b(Affine|Int8|Int4|Fp8|Nf4|Gptq)\b'
    for path in (ROOT / "server/engine").iterdir():
        assert not re.search(names, path.read_text()), path
