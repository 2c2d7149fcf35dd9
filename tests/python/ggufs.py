"""Writes and reads GGUF files, with llama.cpp's own Python package."""

import struct

import gguf
import numpy as np
from programs import ROOT, run

MIXES = """
    Q2_K Q2_K_S Q3_K_S Q3_K_M Q3_K_L Q4_K_S Q4_K_M Q5_K_S Q5_K_M Q6_K Q4_0 Q4_1 Q5_0 Q5_1 Q8_0
    IQ4_NL IQ4_XS MXFP4_MOE BF16 F32
""".split()  # noqa: SIM905


def llama(program, *arguments, **options):
    return run(ROOT / f"build/tools/llama/bin/llama-{program}", *arguments, **options)


def finish(writer, tensors):
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
        else:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def weights(*shape, seed=0):
    """With heavy tails, a block of zeros and one that is all positive."""
    values = np.random.default_rng([seed, *shape]).standard_t(4, shape) * 0.02
    values.reshape(-1)[:32] = 0
    values.reshape(-1)[32:64] = np.abs(values.reshape(-1)[32:64])
    return values.astype(np.float16)


def model_tensors(depth=2, width=256, inner=512, experts=0, fused=False, tied=False):
    """Only the lengths of their rows are a model's."""
    shapes = {"token_embd": (8, width)} | ({} if tied else {"output": (8, width)})
    for layer in range(depth):
        attention = ["attn_qkv"] if fused else ["attn_q", "attn_k", "attn_v"]
        own = dict.fromkeys([*attention, "attn_output"], (4, width))
        for suffix, stack in {"_exps": (experts,), "_shexp": ()}.items() if experts else [("", ())]:
            own |= {f"ffn_{name}{suffix}": (*stack, 4, width) for name in ("gate", "up")}
            own[f"ffn_down{suffix}"] = (*stack, 4, inner)
        own |= {"ffn_gate_inp": (experts, width)} if experts else {}
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in own.items()}
    tensors = {
        f"{name}.weight": weights(*shape, seed=i) for i, (name, shape) in enumerate(shapes.items())
    }
    return tensors | {"output_norm.weight": np.ones(width, np.float32)}


def write_gguf(path, tensors, family="llama", key_heads=8, alignment=None, **options):
    writer = gguf.GGUFWriter(path, family, **options)
    layers = {name.split(".")[1] for name in tensors if name.startswith("blk.")}
    writer.add_block_count(len(layers))
    writer.add_context_length(64)
    writer.add_embedding_length(256)
    writer.add_feed_forward_length(512)
    writer.add_head_count(8)
    writer.add_head_count_kv(key_heads)
    writer.add_layer_norm_eps(1e-5)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_file_type(1)
    writer.add_token_list(["a", "é", "\n"])
    if (router := tensors.get("blk.0.ffn_gate_inp.weight")) is not None:
        writer.add_expert_count(len(router))
        writer.add_expert_used_count(2)
    if alignment:
        writer.add_custom_alignment(alignment)
    finish(writer, tensors)
    return path


def write_imatrix(path, tensors):
    """In the older form if it ends in .dat. No token has reached each layer's first expert."""
    entries = {}
    for i, (name, tensor) in enumerate(tensors.items()):
        if name.startswith("blk."):
            stack = len(tensor) if tensor.ndim == 3 else 1
            sums = np.random.default_rng(i).lognormal(3, 2, (stack, tensor.shape[-1]))
            entries[name] = np.float32(sums), np.float32(np.arange(stack) * 7 + (stack == 1) * 3)
    if path.suffix == ".dat":
        with path.open("wb") as file:
            file.write(struct.pack("<i", len(entries)))
            for name, (sums, _) in entries.items():
                file.write(struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 3, sums.size))
                file.write(sums.tobytes())
            file.write(struct.pack("<ii4s", 3, 4, b"text"))
        return path
    writer = gguf.GGUFWriter(path, "")
    writer.add_array("imatrix.datasets", ["text"])
    writer.add_uint32("imatrix.chunk_count", 3)
    writer.add_uint32("imatrix.chunk_size", 512)
    stored = {f"{name}.in_sum2": sums for name, (sums, _) in entries.items()}
    finish(
        writer,
        stored | {f"{name}.counts": counts[:, None] for name, (_, counts) in entries.items()},
    )
    return path


def types_of(path):
    return {one.name: one.tensor_type.name for one in gguf.GGUFReader(path).tensors}


def values_of(path):
    return {
        one.name: gguf.dequantize(one.data, one.tensor_type)
        for one in gguf.GGUFReader(path).tensors
    }


def metadata_of(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def assert_same_files(ours, theirs):
    if ours.read_bytes() != theirs.read_bytes():
        assert types_of(ours) == types_of(theirs)
        assert metadata_of(ours) == metadata_of(theirs)
        for a, b in zip(*(gguf.GGUFReader(one).tensors for one in (ours, theirs)), strict=True):
            assert (a.name, a.data.tobytes() == b.data.tobytes()) == (b.name, True)
        raise AssertionError("the files differ in their order or padding")
