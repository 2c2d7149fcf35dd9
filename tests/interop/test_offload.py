"""transformers' models with their layers and blocks on servers."""

import contextlib
import copy
import io
import os
import pickle
import re
import sys
from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers
from programs import BIN, ROOT, Server, eventually, free_port, run
from safetensors.torch import save_file
from torch.autograd import forward_ad
from transformers import AutoModelForCausalLM, AutoTokenizer

import quantd
from quantd.torch import RemoteExperts, RemoteLinear, load, offload

IDS = torch.arange(3, 15)[None]
FINE = "affine:bits=8,group=32"
# The kinds of block that each has.
DENSE, SPARSE = {"projections", "feed_forward"}, {"projections", "experts"}
TYPES = {
    **dict.fromkeys(["llama", "gemma2", "nemotron", "starcoder2"], DENSE),
    **dict.fromkeys(["gpt2", "falcon", "phi3", "gpt_neox"], frozenset(["feed_forward"])),
    **dict.fromkeys(["mixtral", "qwen3_moe", "gpt_oss"], SPARSE),
    "qwen2_moe": DENSE | SPARSE,
    "opt": {"projections"},
    "bloom": set(),
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def client(server):
    with quantd.Client(server.address) as connected:
        yield connected


def build(model_type, **settings):
    """With logits that each layer has a say in."""
    model = tiny.build(model_type, **settings)
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.normal_(0, 0.08)
    return model


def error(got, expected):
    return float((got.float() - expected.float()).norm() / expected.float().norm())


def runs(server):
    kinds = ("projections", "feed_forward", "experts")
    return {kind: server.total(f'quantd_block_runs_total{{kind="{kind}"}}') for kind in kinds}


def logits_and_gradient(model):
    with torch.enable_grad():
        x = model.get_input_embeddings()(IDS).detach().requires_grad_()
        logits = model(inputs_embeds=x).logits
        return logits, torch.autograd.grad(logits.square().sum(), x)[0]


@pytest.mark.parametrize("model_type", TYPES)
def test_blocks_compute_what_the_saved_model_does(server, client, model_type, tmp_path):
    model = build(model_type)
    original, keys = model(IDS).logits, set(model.state_dict())
    offload(model, client, FINE)
    assert set(model.state_dict()) == keys
    assert not [key for key, one in model.named_parameters() if one.ndim > 2]
    before, logits = runs(server), model(IDS).logits
    eventually(lambda: {k for k, n in runs(server).items() if n > before[k]} == TYPES[model_type])
    assert error(logits, original) < 0.1
    model.save_pretrained(tmp_path)
    saved, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"]
    assert error(logits, saved(IDS).logits) < 1e-4
    for got, expected in zip(*map(logits_and_gradient, (model, saved)), strict=True):
        assert error(got, expected) < 1e-4


@pytest.mark.parametrize("model_type", ["llama", "phi3", "gpt2", "gpt_oss"])
def test_shards_give_what_whole_blocks_do(client, model_type):
    model = build(model_type, intermediate_size=768, n_inner=768)
    whole, cut = (offload(copy.deepcopy(model), client, FINE, shards=n) for n in (1, 3))
    (blocks,) = {
        len(remote._blocks.blocks)
        for module in cut.modules()
        for remote in (module, vars(module).get("forward"))
        if hasattr(remote, "_blocks")
    }
    assert blocks == 3
    assert error(cut(IDS).logits, whole(IDS).logits) < 1e-4
    assert error(logits_and_gradient(cut)[1], logits_and_gradient(whole)[1]) < 1e-4
    torch.testing.assert_close(cut.state_dict(), whole.state_dict(), atol=0, rtol=0)


class Network(torch.nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.a, self.b, self.c = (torch.nn.Linear(64, 64) for _ in range(3))
        self.formula = formula

    def forward(self, x):
        return self.formula(self.a, self.b, self.c, x)


SILU = torch.nn.functional.silu
FORMULAS = [
    (True, lambda a, b, c, x: a(b(x) * SILU(c(x)))),
    (False, lambda a, b, c, x: c(SILU(a(x)) * b(x)) + x),
    (False, lambda a, b, c, x: c(SILU(a(x)) * b(x)) * 1.001),
    (False, lambda a, b, c, x: c(SILU(a(x).clamp(max=50)) * b(x))),
    (False, lambda a, b, c, x: c(SILU(a(x * 2)) * b(x))),
    (False, lambda a, b, c, x: c(torch.tanh(a(x)) * b(x))),
    (False, lambda a, b, c, x: c(SILU(b(SILU(a(x)))))),
]


@pytest.mark.parametrize(("is_block", "formula"), FORMULAS)
def test_a_module_is_a_block_only_if_it_computes_one(client, is_block, formula):
    local, x = Network(formula).eval(), torch.randn(3, 64)
    state = torch.get_rng_state()
    remote = offload(copy.deepcopy(local), client, FINE)
    assert torch.equal(torch.get_rng_state(), state)
    assert ("forward" in vars(remote)) == is_block
    assert all(isinstance(child, RemoteLinear) for child in remote.children())
    assert error(remote(x), local(x)) < 0.02


def test_hooks_and_wrappers_on_a_blocks_layers_still_count(client):
    remote, x = offload(Network(FORMULAS[0][1]).eval(), client, FINE), torch.randn(3, 64)
    y = remote(x)
    with remote.a.register_forward_hook(lambda _, __, output: output * 2):
        torch.testing.assert_close(remote(x), y * 2)
    remote.a = torch.nn.Sequential(remote.a, torch.nn.Tanh())
    torch.testing.assert_close(remote(x), y.tanh())


@pytest.mark.filterwarnings("ignore")
def test_tracing_and_tangents_never_take_a_result_for_a_constant(client):
    remote = offload(Network(FORMULAS[0][1]).eval(), client, FINE)
    x, other = torch.randn(2, 3, 64)
    for module in (remote, remote.b):
        torch.testing.assert_close(torch.jit.trace(module, x)(other), module(other))
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
            module(forward_ad.make_dual(x, other))


def test_projections_share_a_call_only_for_the_same_values(client):
    local = torch.nn.ModuleDict({name: torch.nn.Linear(64, 8) for name in "qkv"})
    remote, x = offload(copy.deepcopy(local), client, FINE), torch.randn(2, 64)
    for name in "qkvqqkvkvqvk":
        assert error(remote[name](x), local[name](x)) < 0.02
        x += name == "k"


def test_experts_that_compute_something_else_stay(client):
    model = build("mixtral")
    kind = type(model.model.layers[0].mlp.experts)
    doubling = type("Doubling", (kind,), {"forward": lambda *args: 2 * kind.forward(*args)})
    model.model.layers[0].mlp.experts.__class__ = doubling
    with pytest.warns(UserWarning, match=r"layers\.0\.mlp\.experts: .* something other"):
        offload(model, client, FINE)
    assert [type(layer.mlp.experts) for layer in model.model.layers] == [doubling, RemoteExperts]


def test_no_write_to_remote_weights_vanishes(client):
    layer = RemoteLinear(client, FINE, torch.randn(8, 64), torch.randn(8))
    for write in [
        "layer.weight += 1",
        "layer.weight.data += 1",
        "layer.weight.data = torch.zeros(8, 64)",
        "layer.weight[0] = 0",
        "layer.weight.T[0].zero_()",
        "layer.weight.detach().chunk(2)[1].mul_(2)",
        "layer.weight = torch.nn.Parameter(torch.zeros(8, 64))",
        "layer.bias.data.copy_(torch.zeros(8))",
        "torch.nn.init.normal_(layer.weight)",
        "torch.add(layer.weight, 1, out=layer.weight)",
        "layer.load_state_dict({'weight': torch.zeros(8, 64)}, strict=False)",
    ]:
        with pytest.raises((RuntimeError, KeyError), match=r"cannot be changed|already exists"):
            exec(write, {"layer": layer, "torch": torch})
    assert type(layer.weight.clone().add_(1)) is type(layer.weight @ torch.ones(64)) is torch.Tensor
    assert layer.weight.numpy().shape == (8, 64)
    torch.testing.assert_close(pickle.loads(pickle.dumps(layer.weight)), layer.weight)
    layer.load_state_dict(layer.state_dict())


@pytest.mark.parametrize("safe", [False, True])
def test_an_adapter_trains_and_saves_but_is_not_merged(client, safe, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    local = peft.get_peft_model(build("llama"), config).eval()
    model = offload(copy.deepcopy(local), client, FINE, exclude="lora_")
    tuned = model(IDS).logits
    assert error(tuned, local(IDS).logits) < 0.05
    with torch.enable_grad():
        for one in (model, local):
            one(IDS, labels=IDS).loss.backward()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            assert error(parameter.grad, local.get_parameter(name).grad) < 0.1
    model.save_pretrained(tmp_path)
    assert (tmp_path / "adapter_model.safetensors").exists()
    with pytest.raises(RuntimeError, match="merge adapters"):
        model.merge_and_unload(safe_merge=safe)
    assert torch.equal(model(IDS).logits, tuned)


def test_a_copy_shares_the_servers_weights_and_a_pickle_is_refused(client):
    model = offload(build("qwen2_moe"), client, FINE)
    twin, logits = copy.deepcopy(model), model(IDS).logits
    with pytest.raises(TypeError, match="state_dict"):
        torch.save(model, io.BytesIO())
    model.model.layers[0].mlp.shared_expert.down_proj = torch.nn.Identity()
    del model
    assert torch.equal(twin(IDS).logits, logits)


def export(server, model, folder, scheme):
    model.save_pretrained(folder / "in")
    server.quantctl("quantize", folder / "in", folder / "out", "--scheme", scheme, "--force")
    return folder / "out"


@pytest.mark.parametrize("scheme", ["int4:group=32", "nf4:nested=true", "affine:group=32", "nvfp4"])
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "phi3", "mixtral", "qwen2_moe"])
def test_a_checkpoint_is_loaded_as_it_is_stored(server, client, model_type, scheme, tmp_path):
    checkpoint = export(server, build(model_type), tmp_path, scheme)
    if model_type == "gpt2" and scheme.startswith(("int4", "nvfp4")):
        with pytest.raises(quantd.InvalidArgumentError, match=r"as \[in, out\]"):
            load(checkpoint, client, quantctl=BIN / "quantctl")
        return
    model = load(checkpoint, client, dtype=torch.float32, quantctl=BIN / "quantctl")
    server.quantctl("dequantize", checkpoint, tmp_path / "plain")
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "plain", dtype=torch.float32)
    assert error(model(IDS).logits, plain(IDS).logits) < 1e-4
    assert sum(isinstance(module, RemoteLinear) for module in model.modules()) >= 8
    if scheme.startswith("int4"):
        assert not [key for key, one in model.named_parameters() if one.ndim > 2]


def test_gpt_oss_is_loaded_from_its_own_stacks(server, client, tmp_path):
    model = build("gpt_oss").bfloat16()
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.config.save_pretrained(tmp_path / "in")
    tensors = model.state_dict()
    for key in [key for key, one in tensors.items() if one.ndim == 3]:
        parts = client.quantize(tensors.pop(key).mT, "mxfp4").parts
        tensors[f"{key}_blocks"] = parts["codes"].unflatten(-1, (-1, 16))
        tensors[f"{key}_scales"] = parts["scales"]
    save_file(tensors, tmp_path / "in/model.safetensors")
    loaded = load(tmp_path / "in", client, dtype=torch.float32, quantctl=BIN / "quantctl")
    assert isinstance(loaded.model.layers[0].mlp.experts, RemoteExperts)
    server.quantctl("dequantize", tmp_path / "in", tmp_path / "plain")
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "plain", dtype=torch.float32)
    assert error(loaded(IDS).logits, plain(IDS).logits) < 1e-4


def anonymous_bytes():
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def test_a_loaded_checkpoint_stays_in_its_files(server, client, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 8192, "num_hidden_layers": 8}
    config = transformers.LlamaConfig(vocab_size=64, num_attention_heads=8, **sizes)
    checkpoint = export(server, transformers.LlamaForCausalLM(config), tmp_path, "w8")
    (file,) = checkpoint.glob("*.safetensors")
    before = anonymous_bytes()
    model = load(checkpoint, client, quantctl=BIN / "quantctl")
    logits = model(IDS).logits
    assert anonymous_bytes() - before < file.stat().st_size / 3

    def drop():
        for module in model.modules():
            if isinstance(module, RemoteLinear):
                client.drop_weights(module.weights)

    drop()
    assert torch.equal(model(IDS).logits, logits)
    drop()
    with file.open("r+b") as handle:
        os.pwrite(handle.fileno(), bytes(1 << 20), file.stat().st_size // 2)
    with pytest.raises(quantd.QuantdError, match="changed"):
        model(IDS)


def test_what_cannot_be_loaded_is_named(server, client, tmp_path):
    checkpoint = export(server, build("llama"), tmp_path, "int4:group=32")
    config = (checkpoint / "config.json").read_text()
    for change, reason in [("num_hidden_layers", "lacks"), ("intermediate_size", "config makes")]:
        (checkpoint / "config.json").write_text(config.replace(f'"{change}": ', f'"{change}": 1'))
        with pytest.raises(quantd.InvalidArgumentError, match=reason):
            load(checkpoint, client, quantctl=BIN / "quantctl")
    with pytest.raises(quantd.InvalidArgumentError, match="no quantized tensor"):
        load(tmp_path / "in", client, quantctl=BIN / "quantctl")
    with pytest.raises(quantd.InvalidArgumentError, match="cannot find"):
        load(checkpoint, client, quantctl="no-quantctl")


def decode_while_one_server_is_killed_and_another_joins(network, prompt, *flags):
    """The flags must leave room for the network on two servers, but not on one."""
    late = f"127.0.0.1:{free_port()}"
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(Server(*flags)) for _ in range(3)]
        addresses = [*(server.address for server in servers), late]
        fleet = stack.enter_context(quantd.Fleet(",".join(addresses)))
        offload(network, fleet, "affine:bits=8,group=64", shards=6)
        held = [server.total("quantd_weights_used_bytes") for server in servers]
        assert sum(held) > servers[0].total("quantd_weights_limit_bytes")
        options = {"min_new_tokens": 12, "max_new_tokens": 12, "do_sample": False}
        expected = network.generate(prompt, **options)

        def disturb(tokens, scores):
            done = tokens.shape[1] - prompt.shape[1]
            if done == 3:
                servers.pop(0).kill()
            if done == 7:
                servers.append(stack.enter_context(Server(*flags, f"--listen={late}")))
                eventually(lambda: late in fleet.servers)
            return scores

        assert torch.equal(
            network.generate(prompt, **options, logits_processor=[disturb]), expected
        )
        assert servers[-1].total("quantd_blocks_resident") > 0
        assert [server.total("quantd_weights_evictions_total") for server in servers] == [0] * 3
    return expected[0]


def test_a_real_model_decodes_while_servers_come_and_go(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    prompt = tokenizer("One, two, three, four,", return_tensors="pt").input_ids
    # In 8 bits, GPT-2's layers take 92 MiB, and SmolLM2's 114.
    room = f"--weights_mib={80 if network.config.model_type == 'gpt2' else 96}"
    tokens = decode_while_one_server_is_killed_and_another_joins(network, prompt, room)
    assert "five, six" in tokenizer.decode(tokens)


def test_a_made_up_model_decodes_while_servers_come_and_go(pytestconfig):
    # In 8 bits, its layers take 27 MiB.
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8}
    config = transformers.LlamaConfig(vocab_size=256, num_attention_heads=4, **sizes)
    network = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    flags = ["--weights_mib=24", f"--backend={pytestconfig.getoption('backend')}"]
    tokens = decode_while_one_server_is_killed_and_another_joins(network, IDS, *flags)
    assert len(tokens) == IDS.shape[1] + 12


def test_the_example_answers_from_two_servers():
    with Server() as one, Server() as other:
        example = [sys.executable, ROOT / "examples/offload.py", f"{one.address},{other.address}"]
        said = run(*example, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})
    assert "Paris" in said
    assert len(re.findall(r"holds [1-9]\d+ MiB", said)) == 2
