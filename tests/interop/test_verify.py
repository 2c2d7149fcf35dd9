"""`python -m quantd verify`, on a real model and on damaged conversions."""

import json
import os
import subprocess
import sys

import pytest
import tiny
from programs import ROOT
from safetensors.torch import load_file, save_file


def verify(*arguments):
    command = [sys.executable, "-m", "quantd", "verify", *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "client/python")}
    return subprocess.run(command, capture_output=True, text=True, env=environment)


@pytest.mark.parametrize(("scheme", "loader"), [("nf4", "transformers"), ("affine", "mlx-lm")])
def test_a_good_conversion_passes(server, model, tmp_path, scheme, loader):
    server.quantctl("quantize", model, tmp_path / "out", "--scheme", scheme)
    done = verify(model, tmp_path / "out", "--json")
    assert done.returncode == 0, done.stderr
    print(report := json.loads(done.stdout))
    assert (report["loader"], report["missing_keys"], report["unexpected_keys"]) == (loader, [], [])
    assert 0.01 < report["kl_divergence"] < 0.5


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (
            lambda tensors: tensors.update(stray=tensors.pop("model.norm.weight")),
            "missing; keys are unexpected",
        ),
        (lambda tensors: tensors["model.norm.weight"].neg_(), "output error"),
        (lambda tensors: tensors["model.norm.weight"].fill_(float("nan")), "KL divergence"),
    ],
)
def test_damage_fails(server, tmp_path, damage, cause):
    tiny.build("llama").save_pretrained(tmp_path / "in")
    server.quantctl("quantize", tmp_path / "in", tmp_path / "out", "--scheme", "fp8")
    damage(tensors := load_file(tmp_path / "out/model.safetensors"))
    save_file({key: x.clone() for key, x in tensors.items()}, tmp_path / "out/model.safetensors")
    done = verify(tmp_path / "in", tmp_path / "out")
    assert done.returncode == 1
    assert cause in done.stderr


def test_a_missing_model_is_named(tmp_path):
    assert "no directory with a config.json" in verify(tmp_path, tmp_path).stderr
