"""Each export, in its real loader, against that library's own quantization of the same model."""

import json
import shutil

import mlx.core as mx
import mlx.nn
import mlx_lm
import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

TEXT = "The capital of France is Paris, and the capital of Italy is"
# Of the logits' norm. Where the weights are the library's bit for bit, so are the logits.
EXACT = 0
# Where some weights differ in their last bit, or kernels do: in bf16, any such change grows to a
# few percent of SmolLM2's logits.
ROUNDING = 0.1

BITSANDBYTES = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "nf4:nested=true": {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
    },
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
    "int8": {"load_in_8bit": True},
}
COMPRESSED = {
    "int4:group=64": {"num_bits": 4, "strategy": "group", "group_size": 64},
    "int4:group=64,symmetric=false": {
        "num_bits": 4,
        "strategy": "group",
        "group_size": 64,
        "symmetric": False,
    },
    "w8": {"num_bits": 8, "strategy": "channel"},
    "fp8:scale=tensor": {"num_bits": 8, "type": "float", "strategy": "tensor"},
    "fp8:scale=channel": {"num_bits": 8, "type": "float", "strategy": "channel"},
    "fp8:scale=block": {
        "num_bits": 8,
        "type": "float",
        "strategy": "block",
        "block_structure": [128, 128],
    },
}


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def load(path, **options):
    loaded, report = AutoModelForCausalLM.from_pretrained(
        path, device_map="cpu", output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return loaded


def logits(loaded, tokenizer_path):
    tokens = AutoTokenizer.from_pretrained(tokenizer_path)(TEXT, return_tensors="pt").input_ids
    if isinstance(loaded, mlx.nn.Module):
        return np.array(loaded(mx.array(tokens.numpy())).astype(mx.float32))
    with torch.no_grad():
        return loaded(tokens).logits.float().numpy()


def assert_close(got, expected, tolerance):
    difference = np.linalg.norm(got - expected) / np.linalg.norm(expected)
    print(f"the logits differ by {difference:.2g}")
    assert difference <= tolerance


def export(server, model, folder, spec):
    server.quantctl(
        "quantize", model, folder / "out", "--scheme", spec, "--skip-error", "--shard-mib=100"
    )
    return folder / "out"


def restore(server, quantized, folder):
    server.quantctl("dequantize", quantized, folder / "plain")
    return load(folder / "plain", dtype=torch.float32)


@pytest.mark.parametrize("spec", BITSANDBYTES)
def test_bitsandbytes(server, model, folder, spec):
    config = BitsAndBytesConfig(bnb_4bit_compute_dtype=load(model).dtype, **BITSANDBYTES[spec])
    theirs = load(model, quantization_config=config)
    theirs.save_pretrained(folder / "theirs")
    out = export(server, model, folder, spec)
    ours = load(out)
    mine = ours.state_dict()
    for key, tensor in theirs.state_dict().items():
        if "nested" not in spec or key.endswith(".weight"):
            assert torch.equal(mine[key], tensor), key
        elif key.endswith(".absmax"):
            # The library's native CPU kernel for these is not its PyTorch backend, which we follow.
            table = mine[key.replace(".absmax", ".nested_quant_map")]
            gap = (table[mine[key].long()] - table[tensor.long()]).abs().max()
            assert gap <= table.diff().max(), key
    assert_close(logits(ours, out), logits(theirs, model), ROUNDING if "nested" in spec else EXACT)
    expected = logits(load(folder / "theirs").dequantize().float(), model)
    assert_close(logits(restore(server, folder / "theirs", folder), model), expected, ROUNDING)


@pytest.mark.parametrize(("bits", "group"), [(4, 64), (8, 32)])
def test_mlx(server, model, folder, bits, group):
    theirs, _ = mlx_lm.load(str(model))
    mlx.nn.quantize(
        theirs, group, bits, class_predicate=lambda _, layer: isinstance(layer, mlx.nn.Linear)
    )
    out = export(server, model, folder, f"affine:bits={bits},group={group}")
    # mlx-lm refuses missing and unexpected keys by itself.
    ours = logits(mlx_lm.load(str(out))[0], out)
    assert_close(ours, logits(theirs, model), EXACT)
    assert_close(logits(restore(server, out, folder), model), ours, ROUNDING)


@pytest.mark.parametrize("mode", ["mxfp4", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("writer", ["quantd", "mlx"])
def test_mlx_decodes_microscaled_weights_as_we_do(server, model, folder, mode, writer):
    """Its scales are not compared, since MLX 0.32 has another rule for them than 0.31."""
    out = folder / "out"
    if writer == "mlx":
        mlx_lm.convert(str(model), str(out), quantize=True, q_mode=mode)
    else:
        export(server, model, folder, f"{mode}:recipe=mlx")
    server.quantctl("dequantize", out, folder / "plain")
    loaded, plain = (mlx_lm.load(str(one))[0] for one in (out, folder / "plain"))
    floats = dict(plain.named_modules())
    layers = [(name, one) for name, one in loaded.named_modules() if "scales" in one]
    assert len(layers) >= 48
    for name, layer in layers:
        values = mx.dequantize(layer.weight, layer.scales, mode=mode)
        assert mx.array_equal(values, floats[name].weight), name
    assert_close(logits(loaded, model), logits(plain, model), ROUNDING)


def test_a_model_from_mlx_with_its_embedding_quantized_is_restored(server, model, folder):
    mlx_lm.convert(str(model), str(folder / "theirs"), quantize=True, q_bits=8)
    expected = logits(mlx_lm.load(str(folder / "theirs"))[0], model)
    assert_close(logits(restore(server, folder / "theirs", folder), model), expected, ROUNDING)


def round_as_compressed_tensors(weight, arguments):
    """With its min-max rule, which is what llm-compressor applies where there is no calibration."""
    rows, cols = weight.shape
    if arguments.strategy == "block":
        padded = torch.nn.functional.pad(weight, (0, -cols % 128, 0, -rows % 128))
        groups = padded.unflatten(0, (-1, 128)).unflatten(2, (-1, 128)).transpose(1, 2).flatten(2)
    elif arguments.strategy == "tensor":
        groups = weight.reshape(1, -1)
    else:
        groups = weight.unflatten(1, (-1, arguments.group_size or cols))
    scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments)
    return fake_quantize(weight, scale, zero, arguments)


@pytest.mark.parametrize("spec", COMPRESSED)
def test_compressed_tensors(server, model, folder, spec):
    theirs = load(model)
    for name, layer in theirs.named_modules():
        if isinstance(layer, torch.nn.Linear | Conv1D) and name != "lm_head":
            layer.weight.data = round_as_compressed_tensors(
                layer.weight.data, QuantizationArgs(**COMPRESSED[spec])
            )
    out = export(server, model, folder, spec)
    assert_close(logits(load(out), out), logits(theirs, model), EXACT)
    assert_close(logits(restore(server, out, folder), model), logits(theirs.float(), model), EXACT)


@pytest.mark.parametrize("spec", ["mxfp4", "mxfp8", "nvfp4"])
def test_microscaled_weights_load_as_they_dequantize(server, model, folder, spec):
    out = export(server, model, folder, spec)
    loaded = load(out)
    got = logits(loaded, out)
    # compressed-tensors decodes to bf16, whatever the model's type.
    server.quantctl("dequantize", out, folder / "plain", "--dtype=bf16")
    assert_close(got, logits(load(folder / "plain", dtype=loaded.dtype), model), EXACT)


@pytest.mark.parametrize("spec", ["nf4", "int8", "affine", "int4", "fp8:scale=channel"])
@pytest.mark.parametrize("family", ["Mixtral", "Qwen2Moe", "Phi3", "GPTNeoX"])
def test_other_architectures_load_with_random_weights(server, folder, family, spec):
    """With experts, routers, fused projections, an untied head, and a layer that is excluded."""
    torch.manual_seed(0)
    sizes = dict.fromkeys(
        [
            "hidden_size",
            "moe_intermediate_size",
            "shared_expert_intermediate_size",
        ],
        128,
    )
    sizes["intermediate_size"] = 4 * sizes["hidden_size"]
    counts = dict.fromkeys(
        ["num_hidden_layers", "num_attention_heads", "num_key_value_heads", "num_experts_per_tok"],
        2,
    )
    config = getattr(transformers, f"{family}Config")(
        vocab_size=320,
        num_experts=4,
        pad_token_id=0,
        eos_token_id=1,
        rope_theta=1e4,
        **sizes,
        **counts,
    )
    plain = AutoModelForCausalLM.from_config(config).eval()
    plain.save_pretrained(folder / "in")
    if family == "GPTNeoX":
        # mlx-lm knows these settings only by the names that published models have.
        settings = json.loads((folder / "in/config.json").read_text())
        settings |= {"rotary_emb_base": 10000, "rotary_pct": 0.25}
        (folder / "in/config.json").write_text(json.dumps(settings))
    exclude = r"--exclude=layers\.1\..*(o_proj|dense)\."
    server.quantctl("quantize", folder / "in", folder / "out", "--scheme", spec, exclude)
    tokens = torch.arange(8)[None]
    with torch.no_grad():
        if spec == "affine":
            got = np.array(mlx_lm.utils.load_model(folder / "out")[0](mx.array(tokens.numpy())))
        else:
            got = load(folder / "out")(tokens).logits.float().numpy()
        assert_close(got, plain(tokens).logits.numpy(), 0.25)
