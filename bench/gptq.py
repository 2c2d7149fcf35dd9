#!/usr/bin/env python3
"""Times the method gptq and `calibrate` on a GPU, beside llm-compressor if that is installed.

quantd's figures are of whole calls from Python, to a server that shares the GPU's memory.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import peers
import tokenizers
import torch
import transformers
from serving import serving
from timing import Record

import quantd

SHAPES = ((4096, 4096), (14336, 4096), (4096, 14336))
BATCH, BATCHES = 2048, 32
# The second block is the first that is fitted, and so loads libraries.
SAMPLES, BLOCKS = 128, 3


def milliseconds(call: Callable[[], object], repeats: int = 7) -> float:
    spans = []
    for _ in range(repeats + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        spans.append(time.perf_counter() - start)
    return statistics.median(spans[1:]) * 1e3


def inputs(k: int, tokens: int) -> torch.Tensor:
    """Correlated, and of different sizes."""
    with torch.device("cuda"):
        x = torch.randn(tokens, k).addmm_(torch.randn(tokens, 64), torch.randn(64, k), alpha=0.125)
        return x.mul_(torch.randn(k).div(2).exp()).bfloat16()


def _peer_solver(w: torch.Tensor, hessian: torch.Tensor) -> Callable[[], torch.Tensor]:
    """With its default options. Its scales are chosen beforehand, and so are not timed."""
    from compressed_tensors.quantization import QuantizationArgs
    from llmcompressor.modifiers.gptq.gptq_quantize import quantize_weight
    from llmcompressor.observers import Observer

    grid = QuantizationArgs(num_bits=4, strategy="group", group_size=128, actorder="static")
    observer = Observer.load_from_registry("memoryless_minmax", base_name="weight", args=grid)
    found = observer(w).get_qparams()
    levels = found["scale"][None], found["zero_point"][None], None
    return lambda: quantize_weight(w[None].float(), hessian[None].clone(), *levels, grid)[0][0]


def _error(w: torch.Tensor, x: torch.Tensor, got: torch.Tensor) -> float:
    return float(100 * (x @ (got.float() - w).T).norm() / (x @ w.float().T).norm())


def solves(client: quantd.Client) -> Iterator[Record]:
    """The error is that of the outputs on unseen tokens, in percent."""
    for n, k in SHAPES:
        w = (torch.randn(n, k, device="cuda") * 0.02).bfloat16()
        x, unseen = inputs(k, (BATCHES + 1) * BATCH).split(BATCHES * BATCH)
        hessian = torch.mm(x.T, x, out_dtype=torch.float32)

        error = functools.partial(_error, w, unseen.float())
        solve = functools.partial(
            client.quantize, w, "int4", method="gptq", hessian=hessian, tokens=len(x)
        )
        record: Record = {"work": "solve", "n": n, "k": k, "ms": milliseconds(solve)}
        record["error"] = error(client.dequantize(solve()))
        if peers.installed("llmcompressor"):
            peer = _peer_solver(w, hessian)
            record |= {"peer_ms": milliseconds(peer, 3), "peer_error": error(peer())}
        yield record


def hessians(client: quantd.Client) -> Iterator[Record]:
    """What each further batch of tokens adds to a call."""
    for k in sorted({k for _, k in SHAPES}):
        w, x = inputs(k, 64), inputs(k, BATCHES * BATCH).repeat(3, 1)
        short, long = (
            milliseconds(
                functools.partial(client.quantize, w, "int4", method="gptq", activations=one)
            )
            for one in (x[: BATCHES * BATCH], x)
        )
        record: Record = {"work": "hessian", "k": k, "ms": (long - short) / (2 * BATCHES)}
        if helpers := peers.installed("llmcompressor.modifiers.gptq.helpers"):
            layer, sums = torch.nn.Linear(k, 1), x.new_zeros(k, k, dtype=torch.float32)
            add = functools.partial(
                helpers.accumulate_hessian, x[None, :BATCH], layer, sums, sums.new_zeros(())
            )
            record["peer_ms"] = milliseconds(add)
        yield record


def _write_model(folder: Path) -> None:
    """Random blocks of Llama-8B's shapes, and a tokenizer with a token for each byte."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(num_hidden_layers=BLOCKS, vocab_size=256, **sizes)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained(folder)


def _block_ends(folder: Path, options: list[str]) -> list[float]:
    (text := folder / "text.txt").write_text(os.urandom((SAMPLES + 16) * BATCH // 2).hex())
    command = [
        sys.executable,
        "-m",
        "quantd",
        "calibrate",
        str(folder / "model"),
        str(folder / "out"),
    ]
    command += ["--scheme=int4", f"--text={text}", "--device=cuda", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        lines = [(line, time.perf_counter()) for line in process.stderr or []]
    if process.returncode != 0:
        sys.exit("".join(line for line, _ in lines))
    return [when for line, when in lines if line.startswith("Block ")]


def _peer_block_ends(folder: Path) -> list[float]:
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    ends, solve = [], GPTQModifier.on_sequential_epoch_end

    def noted(*args: Any, **kwargs: Any) -> None:
        solve(*args, **kwargs)
        torch.cuda.synchronize()
        ends.append(time.perf_counter())

    GPTQModifier.on_sequential_epoch_end = noted
    rows = [
        {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        for ids in torch.randint(256, (SAMPLES, BATCH))
    ]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", dtype="auto").cuda()
    recipe = GPTQModifier(targets="Linear", scheme="W4A16", ignore=["lm_head"])
    oneshot(
        model=model, dataset=torch.utils.data.DataLoader(rows), recipe=recipe, pipeline="sequential"
    )
    # The first stretch of its pipeline is the embedding.
    return ends[1 : BLOCKS + 1]


def block(folder: Path, options: list[str]) -> Record:
    """From the end of one block to the end of the next."""
    _write_model(folder / "model")
    torch.cuda.empty_cache()
    *_, before, after = _block_ends(folder, options)
    record: Record = {"work": "block", "ms": (after - before) * 1e3}
    if peers.installed("llmcompressor"):
        *_, before, after = _peer_block_ends(folder)
        record["peer_ms"] = (after - before) * 1e3
    return record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, default="build/bin")
    parser.add_argument("--skip-block", action="store_true", help="leave out the longest figure")
    parser.add_argument("--json", type=Path, help="write the results here")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    records = []

    def note(record: Record) -> None:
        print(record, flush=True)
        records.append(record)

    with tempfile.TemporaryDirectory() as folder:
        server = [str(arguments.programs / "quantd"), "--backend=cuda", "--share_device_memory"]
        server += ["--listen=127.0.0.1:0", "--metrics_listen=127.0.0.1:0", "--shared_memory_mib=64"]
        address = f"unix:{folder}/socket"
        with serving([*server, f"--unix_socket={folder}/socket"], r"listening on 127.0.0.1:(\d+)"):
            with quantd.Client(address) as client:
                for suite in (solves, hessians):
                    for record in suite(client):
                        note(record)
            if not arguments.skip_block:
                quantctl = f"--quantctl={arguments.programs / 'quantctl'}"
                note(block(Path(folder), [f"--server={address}", quantctl]))
    if arguments.json:
        arguments.json.write_text(json.dumps({"gptq": records}, indent=1) + "\n")


if __name__ == "__main__":
    main()
