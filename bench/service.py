#!/usr/bin/env python3
"""Times the service from client memory to client memory, beside its ceilings, in one run."""

import argparse
import contextlib
import importlib
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
import numpy as np
from serving import serving

import quantd
from quantd._channels import OPTIONS

Figures = dict[str, float]

COLS = 4096
MIB = 1 << 20
# 512 MiB, since Python is slower.
PYTHON_ROWS = 65536


def _rate(size: int, work: Callable[[], object]) -> float:
    """The median of five in GB/s, after one call that is not timed."""
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return size / statistics.median(seconds[1:]) / 1e9


def _python_client(bare: str, address: str, values: Any, connections: int) -> Figures:
    flat = memoryview(values).cast("B")
    channels = [grpc.insecure_channel(bare, OPTIONS) for _ in range(connections)]

    def send(number: int, streams: int) -> None:
        share = range(0, len(flat), MIB)[number::streams]
        sink: Any = channels[number].stream_stream("/bare/Sink")
        list(sink(bytes(flat[at : at + MIB]) for at in share))

    def send_all(streams: int) -> None:
        with ThreadPoolExecutor(streams) as pool:
            list(pool.map(send, range(streams), [streams] * streams))

    with quantd.Client(address, connections=connections) as client:
        quantized = client.quantize(values, "affine")
        weights = client.put_weights(values[:COLS], "affine")
        calls = []
        for _ in range(2000):
            start = time.perf_counter()
            client.matmul(weights, values[:1])
            calls.append(time.perf_counter() - start)
        return {
            "python_bare_stream_gbps": _rate(len(flat), lambda: send_all(1)),
            "python_bare_streams_gbps": _rate(len(flat), lambda: send_all(connections)),
            "python_quantize_gbps": _rate(len(flat), lambda: client.quantize(values, "affine")),
            "python_dequantize_gbps": _rate(len(flat), lambda: client.dequantize(quantized)),
            "python_matmul_p50_us": statistics.median(calls) * 1e6,
        }


def _local_gpu(values: Any) -> Figures:
    """The bus itself, and what a process with a GPU of its own would do."""
    torch = importlib.import_module("torch")
    bnb = importlib.import_module("bitsandbytes.functional")
    host = torch.from_numpy(values)
    pinned, device = host.pin_memory(), host.cuda()
    codes, state = bnb.quantize_4bit(device, quant_type="nf4")
    stored = codes.cpu(), state.absmax.cpu()

    def quantize() -> object:
        codes, state = bnb.quantize_4bit(host.cuda(), quant_type="nf4")
        return codes.cpu(), state.absmax.cpu()

    def dequantize() -> object:
        state.absmax = stored[1].cuda()
        return bnb.dequantize_4bit(stored[0].cuda(), state).cpu()

    return {
        "pinned_upload_gbps": _rate(values.nbytes, lambda: device.copy_(pinned)),
        "pinned_download_gbps": _rate(values.nbytes, lambda: pinned.copy_(device)),
        "local_quantize_gbps": _rate(values.nbytes, quantize),
        "local_dequantize_gbps": _rate(values.nbytes, dequantize),
    }


def main() -> None:
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path(__file__).parents[1] / "build/bin")
    parser.add_argument("--backend", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--mib", type=int, default=2048, help="of f16; a multiple of 32")
    parser.add_argument("--connections", type=int, default=min(max(cores // 4, 2), 4))
    parser.add_argument("--json", type=Path, help="write the results here")
    arguments = parser.parse_args()
    mib, connections, wire = arguments.mib, arguments.connections, arguments.bin / "quantd_wire"

    with contextlib.ExitStack() as stack:
        socket = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "quantd.sock"
        command = [str(arguments.bin / "quantd"), f"--backend={arguments.backend}"]
        command += ["--listen=127.0.0.1:0", "--metrics_listen=", f"--unix_socket={socket}"]
        command += [f"--shared_memory_mib={3 * mib}"]
        address = stack.enter_context(serving(command, r"listening on 127.0.0.1:(\d+)\n"))
        bare = stack.enter_context(serving([str(wire)], r"^(\d+)\n"))
        lines = subprocess.check_output(
            [wire, bare, address, f"unix:{socket}", str(mib), str(connections)], text=True
        ).splitlines()
        figures: Figures = {"cores": cores, "mib": mib, "connections": connections}
        figures |= {name: float(value) for name, value in map(str.split, lines)}
        sample = np.random.default_rng(0).normal(0, 0.02, (COLS, COLS)).astype(np.float16)
        values = np.tile(sample, (mib // 32, 1))
        figures |= _python_client(bare, address, values[:PYTHON_ROWS], connections)
    if arguments.backend == "cuda":
        figures |= _local_gpu(values)
    text = json.dumps({"service": {name: round(x, 2) for name, x in figures.items()}}, indent=1)
    print(text)
    if arguments.json:
        arguments.json.write_text(text + "\n")


if __name__ == "__main__":
    main()
