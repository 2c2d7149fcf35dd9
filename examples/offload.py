"""Spreads a model's layers over quantd servers, and has it answer a question."""

import argparse
import time

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import quantd
import quantd.torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("servers", help="HOST:PORT of a headless Service, or a list with commas")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--scheme", default="affine:bits=8,group=64")
parser.add_argument("--prompt", default="What is the capital of France?")
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModelForCausalLM.from_pretrained(arguments.model)
question = [{"role": "user", "content": arguments.prompt}]
inputs = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")

with quantd.Fleet(arguments.servers) as fleet:
    quantd.torch.offload(model, fleet, arguments.scheme)
    for address in fleet.servers:
        with quantd.Client(address) as client:
            used = sum(device["weights_used_bytes"] for device in client.info().devices)
        print(f"{address} holds {used >> 20} MiB")
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    start = time.perf_counter()
    tokens = model.generate(**inputs, max_new_tokens=64, do_sample=False, streamer=streamer)
    count = tokens.shape[1] - inputs["input_ids"].shape[1]
    print(f"{count / (time.perf_counter() - start):.1f} tokens a second")
