"""A layer of experts beside Humming's: sorting, products, activation and sum, but no router."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import peers
import torch
import vllm_kernels
from bridge import Experts, Parts, dequantize, quantize
from humming_kernels import Humming, compile_all
from matmul_suite import product, random
from timing import Call, Record, gpu_microseconds

COUNT, TOP_K, HIDDEN, INNER = 128, 8, 2048, 768
TOKENS = (1, 32, 256, 2048)
DTYPE = torch.float16


def _routings(tokens: int) -> list[Parts]:
    """Several uniform choices. Those of one token reach all the experts between them."""
    x = random((tokens, HIDDEN), DTYPE)
    shares = torch.rand(tokens, TOP_K, device="cuda").softmax(1)
    order = torch.rand(3, tokens, COUNT, device="cuda").argsort().int()
    choices = order[0].view(-1, 1, TOP_K) if tokens == 1 else order[..., :TOP_K].contiguous()
    return [{"x": x, "experts": one.clone(), "expert_weights": shares} for one in choices]


def _checked(
    calls: Sequence[Call], inputs: Parts, first: torch.Tensor, down: torch.Tensor
) -> float:
    """`first` has each expert's gate and then its up layer. `inputs` are the first call's."""
    exact = torch.zeros(inputs["x"].shape, device="cuda")
    for number in inputs["experts"].unique().tolist():
        rows, places = (inputs["experts"] == number).nonzero(as_tuple=True)
        gate, up = product(inputs["x"][rows], first[number]).chunk(2, 1)
        y = product((torch.nn.functional.silu(gate) * up).to(DTYPE), down[number])
        exact.index_add_(0, rows, y * inputs["expert_weights"][rows, places, None])
    got: Any = calls[0]()
    if not (got - exact).norm() < 0.003 * exact.norm():
        raise AssertionError(f"a layer of experts is wrong for {len(exact)} tokens")
    return gpu_microseconds(calls)


def _weighted_sum(y: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    return (y.view(-1, TOP_K, HIDDEN) * shares[..., None]).sum(1).to(y.dtype)


def _humming_calls(layers: Sequence[Humming], routings: Sequence[Parts]) -> list[Call]:
    """With vLLM's sorting and activation, and a sum that `torch.compile` fuses."""
    choices = routings[0]["experts"].numel()
    tiles = [layer.tuning(choices)["block_shape"][0] for layer in layers]
    weighted_sum = torch.compile(_weighted_sum, dynamic=False)

    def sort(numbers: torch.Tensor, tile: int) -> Parts:
        rows = min(choices * tile, choices + COUNT * (tile - 1))
        sizes = {"sorted_ids": rows, "expert_ids": -(-rows // tile), "num_tokens_padded": 1}
        order = {name: numbers.new_empty(size) for name, size in sizes.items()}
        torch.ops._moe_C.moe_align_block_size(numbers, COUNT, tile, *order.values(), None, None)
        return order

    def run(first: Callable[..., Any], down: Callable[..., Any], inputs: Parts) -> Any:
        x = inputs["x"]
        orders = {tile: sort(inputs["experts"], tile) for tile in set(tiles)}
        both, inner, y = (x.new_empty(choices, width) for width in (2 * INNER, INNER, HIDDEN))
        first(x, outputs=both, top_k=TOP_K, valid_shape_m=choices, **orders[tiles[0]])
        vllm_kernels.operators().silu_and_mul(inner, both)
        down(inner, outputs=y, top_k=1, valid_shape_m=choices, **orders[tiles[1]])
        return weighted_sum(y, inputs["expert_weights"])

    copies = zip(*(layer.products(choices) for layer in layers), strict=False)
    return [
        functools.partial(run, first, down, inputs) for first, down in copies for inputs in routings
    ]


def _ours(layers: Sequence[Parts], routings: Sequence[Parts], portable: bool) -> list[Call]:
    make = functools.partial(Experts, "int4", COUNT, INNER, portable=portable)
    holders = [make(routings[0]).put(layers) for _ in range(2)]
    programs = [make(inputs).share(holder) for holder in holders for inputs in routings]
    return [functools.partial(lambda one: one()["y"], program) for program in programs]


def run() -> Iterator[Record]:
    shapes = ((INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)) * COUNT
    layers = [quantize("int4", random(shape, DTYPE, 0.02)) for shape in shapes]
    dense = [dequantize("int4", DTYPE, *one) for one in zip(shapes, layers, strict=True)]
    gate, up, down = (torch.stack(dense[i::3]) for i in range(3))
    weights = (torch.cat((gate, up), 1), down)
    hummings = []
    if peers.installed("humming") and vllm_kernels.installed():
        hummings = [Humming("int4", one) for one in weights]
    compile_all(hummings, [tokens * TOP_K for tokens in TOKENS])
    for tokens in TOKENS:
        routings = _routings(tokens)
        record: Record = {"tokens": tokens}
        for name, portable in (("us", False), ("portable_us", True)):
            record[name] = _checked(_ours(layers, routings, portable), routings[0], *weights)
        if hummings:
            calls = _humming_calls(hummings, routings)
            record["humming_us"] = _checked(calls, routings[0], *(one.dense for one in hummings))
        yield record
