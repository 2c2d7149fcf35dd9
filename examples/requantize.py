"""Quantizes a trainer's weights on their GPU after each step, as for a rollout engine.

Start the server on the same GPU: quantd --unix_socket=/tmp/quantd.sock --share_device_memory
"""

import argparse
import asyncio
import time

import torch

import quantd

# One of Llama-8B's layers.
SHAPES = {
    "q_proj": (4096, 4096),
    "k_proj": (1024, 4096),
    "v_proj": (1024, 4096),
    "o_proj": (4096, 4096),
    "gate_proj": (14336, 4096),
    "up_proj": (14336, 4096),
    "down_proj": (4096, 14336),
}

State = dict[str, torch.Tensor]
Quantized = dict[str, quantd.QuantizedTensor]


async def requantize(
    client: quantd.AsyncClient, state: State, scheme: str, last: Quantized
) -> Quantized:
    """Fills the last step's tensors again, so their addresses stay and nothing is allocated."""
    calls = [client.quantize(tensor, scheme, out=last.get(name)) for name, tensor in state.items()]
    return dict(zip(state, await asyncio.gather(*calls), strict=True))


async def train(address: str, scheme: str, layers: int) -> None:
    state = {
        f"layers.{layer}.{name}.weight": torch.randn(shape, dtype=torch.bfloat16, device="cuda")
        for layer in range(layers)
        for name, shape in SHAPES.items()
    }
    first = next(iter(state))
    gigabytes = sum(tensor.nbytes for tensor in state.values()) / 1e9
    quantized: Quantized = {}
    async with quantd.AsyncClient(address, in_flight=4) as client:
        # Raises if the calls would have to copy the tensors through the host.
        await client.share(state[first])
        for step in range(5):
            # In place of an optimizer's step.
            for tensor in state.values():
                tensor.add_(torch.randn_like(tensor), alpha=0.1)
            # Only so that the time below is the quantization's alone.
            torch.cuda.synchronize()
            start = time.perf_counter()
            quantized = await requantize(client, state, scheme, quantized)
            took = time.perf_counter() - start
            print(f"step {step}: {len(state)} tensors, {gigabytes:.1f} GB, {took * 1e3:.1f} ms")
        error = (await client.dequantize(quantized[first]) - state[first]).float().norm()
    print(f"relative error of {first}: {error / state[first].float().norm():.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address", nargs="?", default="unix:/tmp/quantd.sock")
    parser.add_argument("--scheme", default="fp8:scale=block", help="or int4, for example")
    parser.add_argument("--layers", type=int, default=32)
    asyncio.run(train(**vars(parser.parse_args())))
