"""Real models in GGUF: equal to llama-quantize's, run by llama.cpp, and better if calibrated."""

import json
import os
import re
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import transformers
from ggufs import MIXES, assert_same_files, finish, llama
from programs import BIN, ROOT, run
from safetensors.torch import load_file

LICENCES = Path("/usr/share/common-licenses")
CALIBRATION = ["Apache-2.0", "MPL-2.0", "GFDL-1.3", "Artistic"]
SAMPLES, LENGTH = 16, 512


def text_file(path, names):
    path.write_text(
        " ".join(word for name in names for word in (LICENCES / name).read_text().split())
    )
    return path


def write_vocabulary(writer, model, kind):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokens = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    special = tokenizer.get_added_vocab()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(kind)
    writer.add_token_list(tokens)
    kinds = gguf.TokenType
    writer.add_token_types([kinds.CONTROL if one in special else kinds.NORMAL for one in tokens])
    gguf.SpecialVocab(model, load_merges=True).add_to_gguf(writer)


@pytest.fixture(scope="module")
def source(model, tmp_path_factory):
    """The model in f16. conda-forge's llama.cpp comes without the script that converts."""
    config = transformers.AutoConfig.from_pretrained(model)
    gpt2, depth = config.model_type == "gpt2", config.num_hidden_layers
    path = tmp_path_factory.mktemp("gguf") / "f16.gguf"
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_block_count(depth)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    if gpt2:
        writer.add_feed_forward_length(4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    else:
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(json.loads((model / "config.json").read_text())["rope_theta"])
    write_vocabulary(writer, model, "gpt-2" if gpt2 else "smollm")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], depth)
    tensors = {}
    for key, tensor in load_file(model / "model.safetensors").items():
        if key.endswith(".attn.bias"):
            continue
        name = names.get_name("transformer." * gpt2 + key, (".weight", ".bias"))
        values = tensor.float().numpy()
        if gpt2 and name.startswith("blk."):
            values = values.T
        if re.search(r"attn_[qk]\.", name):
            heads = values.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            values = heads.swapaxes(1, 2).reshape(values.shape)
        half = values.ndim == 2 and not name.startswith("position")
        tensors[name] = np.ascontiguousarray(values, np.float16 if half else np.float32)
    finish(writer, tensors)
    return path


@pytest.fixture(scope="module")
def imatrix(source):
    path, text = source.with_name("imatrix.gguf"), text_file(source.with_name("text"), CALIBRATION)
    llama(
        "imatrix",
        "-m",
        source,
        "-f",
        text,
        "-o",
        path,
        "-c",
        LENGTH,
        "--chunks",
        SAMPLES,
        "--no-ppl",
    )
    return path


@pytest.fixture(scope="module")
def divergence(source):
    """A file's mean KL divergence from the source, by llama-perplexity on another licence."""
    flags = ["-c", LENGTH, "--chunks", 4, "--kl-divergence-base", source.with_name("logits")]
    said = llama(
        "perplexity", "-m", source, "-f", text_file(source.with_name("unseen"), ["GPL-3"]), *flags
    )
    assert float(re.search(r"Final estimate: PPL = (\S+)", said)[1]) < 60

    def measure(path):
        said = llama("perplexity", "-m", path, *flags, "--kl-divergence")
        return float(re.search(r"Mean +KLD: +(\S+)", said)[1])

    return measure


@pytest.mark.parametrize("weighted", [False, True])
def test_each_mix_is_the_file_of_llama_quantize(server, source, imatrix, tmp_path, weighted):
    ours, theirs = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    flags = ["--imatrix", imatrix] if weighted else []
    for mix in MIXES:
        if weighted or mix != "Q2_K_S":
            server.quantctl("quantize", source, ours, "--scheme", mix, "--skip-error", *flags)
            llama("quantize", *flags, source, theirs, mix)
            assert_same_files(ours, theirs)


@pytest.mark.parametrize("mix", ["Q4_K_M", "Q2_K"])
def test_calibration_beats_importance(server, model, source, imatrix, divergence, tmp_path, mix):
    ours, theirs = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    command = [sys.executable, "-m", "quantd", "calibrate", model, ours, "--like", source]
    command += [f"--scheme={mix}", f"--server={server.address}", f"--quantctl={BIN / 'quantctl'}"]
    command += ["--text", source.with_name("text"), f"--samples={SAMPLES}", f"--length={LENGTH}"]
    said = run(*command, env=os.environ | {"PYTHONPATH": str(ROOT / "client/python")})
    assert "not found" not in said
    llama("quantize", "--imatrix", imatrix, source, theirs, mix)
    own, peer = divergence(ours), divergence(theirs)
    print(f"{mix}: KL divergence {own} calibrated, {peer} by llama-quantize with importance")
    assert own < peer
    assert ours.stat().st_size <= theirs.stat().st_size
