"""`python -m quantd calibrate`, on tiny models of many families, judged in the real loaders."""

import math
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
import tiny
import tokenizers
import torch
import transformers
from programs import BIN, ROOT, Process, eventually
from safetensors.torch import load_file, save_file

from quantd import __main__ as cli
from quantd import _loaders
from quantd._calibrate import blocks, text

TEXT = Path("/usr/share/common-licenses/Apache-2.0")
ASYMMETRIC = "int4:group=64,symmetric=false"
DENSE = """
    bloom cohere falcon gemma2 gemma3_text gpt_bigcode gpt_neox gptj granite llama mistral
    olmo2 opt phi phi3 qwen2 qwen3 stablelm starcoder2
""".split()  # noqa: SIM905
EXPERTS = ["deepseek_v3", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe"]


def make(folder, model_type, **settings):
    # mlx-lm needs this of GPT-2, whose real configs have it.
    settings |= {"n_ctx": 256} if model_type == "gpt2" else {}
    tiny.build(model_type, **settings).save_pretrained(folder)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained(folder)
    return folder


def arguments(server, model, out, *more):
    fixed = [f"--server={server.address}", f"--quantctl={BIN / 'quantctl'}", f"--text={TEXT}"]
    fixed.append("--device=cuda" if "--backend=cuda" in server.process.args else "--device=cpu")
    return ["calibrate", str(model), str(out), *fixed, "--samples=16", "--length=128", *more]


@pytest.fixture
def calibrate(server, monkeypatch, capfd):
    def run(model, out, *more, fails=False):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["quantd", *arguments(server, model, out, *more)])
        with pytest.raises(SystemExit) as end:
            cli.main()
        assert bool(end.value.code) == fails, end.value.code
        return "".join(capfd.readouterr()) + str(end.value.code)

    return run


def reported(said):
    return float(re.search(r"KL divergence is (\S+) nats", said)[1])


def divergence(original, converted):
    """On the tokens that were held out."""
    held = text.read(TEXT, transformers.AutoTokenizer.from_pretrained(original), 16, 128).held_out
    mlx = _loaders.is_mlx(converted)
    loaded = _loaders.in_mlx(converted) if mlx else _loaders.in_transformers(converted, "cpu")
    assert not loaded.missing | loaded.unexpected
    models = _loaders.in_transformers(original, "cpu"), loaded
    p, q = (
        torch.cat([model.run({"input_ids": torch.tensor([one])})[0][0, :-1] for one in held])
        .double()
        .log_softmax(-1)
        for model in models
    )
    return float((p.exp() * (p - q)).sum(-1).mean())


@pytest.mark.parametrize(
    ("model_type", "scheme"),
    [
        *((name, ASYMMETRIC) for name in DENSE),
        *((name, "int4:group=64") for name in EXPERTS),
        *((name, "affine:bits=3") for name in ("gpt2", "llama", "mixtral")),
        *(("llama", scheme) for scheme in ("nvfp4", "mxfp4", "nvfp4:recipe=mlx")),
        ("llama", "nf4:nested=true"),
        ("llama", "fp8:scale=channel"),
    ],
)
def test_the_reported_divergence_is_the_loaded_models(
    server, calibrate, tmp_path, model_type, scheme
):
    model, out, rounded = make(tmp_path / "in", model_type), tmp_path / "out", tmp_path / "rounded"
    said = calibrate(model, out, f"--scheme={scheme}")
    assert "not found" not in said
    assert "no input was seen" not in said or model_type in EXPERTS
    assert not (tmp_path / "out.calibration").exists()
    server.quantctl("quantize", model, rounded, "--scheme", scheme)
    assert reported(said) == pytest.approx(divergence(model, out), rel=0.1)
    assert reported(said) < (0.6 if scheme.startswith(("int4", "affine")) else 1) * divergence(
        model, rounded
    )


def test_a_block_that_is_a_copy_and_negative_scales_are_as_reported(calibrate, tmp_path):
    model, out = make(tmp_path / "in", "llama"), tmp_path / "out"
    tensors = load_file(model / "model.safetensors")
    copied = {key: tensors[key.replace("layers.1.", "layers.0.")].clone() for key in tensors}
    save_file(copied, model / "model.safetensors", {"format": "pt"})
    said = calibrate(model, out, "--scheme=int4")
    assert reported(said) == pytest.approx(divergence(model, out), rel=0.01)
    assert load_file(out / "model.safetensors")["model.layers.1.mlp.up_proj.weight_scale"].min() < 0


def test_only_some_samples_of_many_are_fitted(calibrate, tmp_path, monkeypatch):
    model = make(tmp_path / "in", "llama")
    whole = reported(calibrate(model, tmp_path / "whole", "--scheme=int4"))
    monkeypatch.setattr(blocks, "_FITTED_TOKENS", 1024)
    said = calibrate(model, tmp_path / "out", "--scheme=int4")
    assert reported(said) == pytest.approx(divergence(model, tmp_path / "out"), rel=0.1)
    assert whole != reported(said) < 1.15 * whole


def test_experts_that_few_tokens_reach(calibrate, tmp_path):
    model = make(tmp_path / "in", "qwen3_moe", num_local_experts=64, num_experts_per_tok=1)
    said = calibrate(model, tmp_path / "out", "--scheme=int4", "--samples=1", "--length=64")
    assert "no input was seen" in said
    assert "tokens are too few" in said
    assert "not found" not in said
    assert math.isfinite(divergence(model, tmp_path / "out"))


def test_an_interrupted_run_goes_on_to_the_same_bytes(server, calibrate, tmp_path):
    model = make(tmp_path / "in", "llama", num_hidden_layers=8)
    out, work, whole = tmp_path / "out", tmp_path / "out.calibration", tmp_path / "whole"
    scheme = f"--scheme={ASYMMETRIC}"
    command = [sys.executable, "-m", "quantd", *arguments(server, model, out, scheme)]
    with Process(*command, cwd=ROOT / "client/python") as first:
        eventually((work / "block-0001.safetensors").exists, 300)
        first.freeze()
        assert "another calibration" in calibrate(model, out, scheme, fails=True)
        first.thaw()
        first.process.send_signal(signal.SIGINT)
        assert (first.process.wait(60), out.exists()) == (130, False)
    assert "other text or options" in calibrate(model, out, "--scheme=int4", fails=True)
    other = make(tmp_path / "other", "llama", num_hidden_layers=8, initializer_range=0.03)
    assert "another model" in calibrate(other, out, scheme, fails=True)
    assert "Block 2 of 8: 7 matrices, from an earlier run" in calibrate(model, out, scheme)
    calibrate(model, whole, scheme)
    assert (out / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
    assert "is this calibration already" in calibrate(model, out, scheme)
    assert "with other options" in calibrate(model, out, scheme, "--samples=2", fails=True)


def test_what_cannot_work_is_named_before_any_work(server, calibrate, tmp_path):
    model, out = make(tmp_path / "in", "llama"), tmp_path / "out"
    server.quantctl("quantize", model, tmp_path / "nf4", "--scheme", "nf4")
    shutil.copytree(model, tmp_path / "mute", ignore=shutil.ignore_patterns("tokenizer*"))
    for folder, option, cause in [
        (model, "--scheme=int5", "unknown scheme"),
        (model, "--scheme=int8", "not int8"),
        (model, "--quantctl=nowhere", "cannot find 'nowhere'"),
        (model, "--device=toaster", "--device 'toaster'"),
        (model, f"--text={tmp_path / 'none'}", "No such file"),
        (tmp_path / "nf4", "--force", "is quantized already"),
        (tmp_path / "mute", "--force", "has no tokenizer"),
        (tmp_path, "--force", "has no config.json"),
    ]:
        said = calibrate(folder, out, "--scheme=int4", option, fails=True)
        assert cause in said
        assert "Calibrating" not in said
        assert not list(tmp_path.glob("out*"))
