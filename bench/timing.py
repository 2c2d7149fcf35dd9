"""How every figure is taken."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence

import torch

Call = Callable[[], object]
Record = dict[str, object]

# Rotating over this much data keeps it out of an H100's 50 MB of L2.
ROTATION_BYTES = 300_000_000
PAUSE_SECONDS = 0.1


def copies_for(size: int) -> int:
    """How many copies of `size` bytes of weights a rotation needs."""
    return max(2, -(-ROTATION_BYTES // size))


def eager_microseconds(call: Call, repeats: int = 15, pause: float = PAUSE_SECONDS) -> float:
    """The median time of a call that is long enough to hide its own launch."""
    call()
    torch.cuda.synchronize()
    # A busy H100 runs into its power limit. The pause keeps one kernel from slowing the next.
    time.sleep(pause)
    call()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for mark in marks:
        call()
        mark.record()
    torch.cuda.synchronize()
    spans = [start.elapsed_time(end) for start, end in itertools.pairwise(marks)]
    return float(statistics.median(spans)) * 1000


def gpu_microseconds(
    calls: Sequence[Call], replays: int = 7, pause: float = PAUSE_SECONDS
) -> float:
    """The median time of one call, over replays of a CUDA graph that makes each call in turn."""
    rounds = -(-6 // len(calls))
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        calls[0]()
        graph.capture_begin()
        for call in [*calls] * rounds:
            call()
        graph.capture_end()
    torch.cuda.synchronize()
    return eager_microseconds(graph.replay, replays, pause) / (rounds * len(calls))


def cpu_microseconds(calls: Sequence[Call], repeats: int = 7) -> float:
    """The median time of one call, making each in turn."""
    spans = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        for call in calls:
            call()
        spans.append(time.perf_counter() - start)
    return statistics.median(spans[1:]) * 1e6 / len(calls)


def copy_bandwidth() -> float:
    """GB/s, read plus written, of a large device-to-device copy."""
    source = torch.randint(0, 256, (1 << 30,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    return 2 * int(source.numel()) / eager_microseconds(lambda: target.copy_(source)) / 1e3
