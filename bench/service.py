#!/usr/bin/env python3
"""Times the service from client memory to client memory, beside its ceilings, in one run."""

import argparse
import contextlib
import importlib
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from serving import figures_of, serving

import quantd

Figures = dict[str, float]

COLS = 4096
# 512 MiB, for the plain client, which is slower.
PLAIN_ROWS = 65536


def _seconds(work: Callable[[], object], repeats: int) -> float:
    """The median, after one call that is not timed."""
    seconds = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def _rate(size: int, work: Callable[[], object]) -> float:
    return size / _seconds(work, 5) / 1e9


def _bulk(name: str, client: quantd.Client, source: Any, empty: Callable[..., Any]) -> Figures:
    """Into buffers that are used again, as quantd_wire's are."""
    values, restored = empty(source.shape, source.dtype), empty(source.shape, source.dtype)
    values[:] = source
    parts = {key: empty(*part) for key, part in client.parts_of(values, "affine").items()}
    out = client.quantize(values, "affine", out=parts)
    figures = {
        f"{name}_quantize_gbps": _rate(
            values.nbytes, lambda: client.quantize(values, "affine", out=out)
        ),
        f"{name}_dequantize_gbps": _rate(
            values.nbytes, lambda: client.dequantize(out, out=restored)
        ),
    }
    expected = client.dequantize(client.quantize(np.array(source[-COLS:]), "affine"))
    if not np.array_equal(restored[-COLS:], expected):
        raise RuntimeError(f"{name}: the result is wrong")
    return figures


def _small(name: str, client: quantd.Client, values: Any) -> Figures:
    weights, x = client.put_weights(values[:COLS], "affine"), values[:1]
    return {f"{name}_matmul_p50_us": _seconds(lambda: client.matmul(weights, x), 4000) * 1e6}


def _python_client(address: str, local: str, values: Any, connections: int) -> Figures:
    with quantd.Client(address, connections=connections) as client:
        if not client.native:
            raise RuntimeError("the native client is not on PYTHONPATH")
        figures = _small("python", client, values) | _bulk("python_tcp", client, values, np.empty)
    with quantd.Client(local, connections=connections) as client:
        figures |= _bulk("python_staged", client, values, np.empty)
        figures |= _bulk("python_shared", client, values, client.empty)
    with mock.patch.dict(os.environ, QUANTD_PLAIN="1"):
        plain = quantd.Client(address, connections=connections)
    with plain:
        figures |= _bulk("plain", plain, values[:PLAIN_ROWS], np.empty)
        return figures | _small("plain", plain, values)


def _on_gpu(address: str, local: str) -> Figures:
    """NF4 of a tensor that is on the server's GPU, until the result is ready there."""
    torch = importlib.import_module("torch")
    bnb = importlib.import_module("bitsandbytes.functional")
    values = torch.randn(14336, COLS, dtype=torch.float16, device="cuda")
    codes, state = bnb.quantize_4bit(values, quant_type="nf4")

    def microseconds(work: Callable[[], object], repeats: int = 200) -> float:
        return _seconds(lambda: (work(), torch.cuda.synchronize()), repeats) * 1e6

    with quantd.Client(local) as near, quantd.Client(address) as far:
        near.share(values)
        ours = near.quantize(values, "nf4")
        theirs = {"codes": codes.flatten(), "absmax": state.absmax}
        if not all(torch.equal(ours.parts[name].flatten(), theirs[name]) for name in theirs):
            raise RuntimeError("the bytes are not those of bitsandbytes")
        weights, x = near.put_weights(values[:COLS], "affine"), values[:1]
        return {
            "gpu_quantize_us": microseconds(lambda: near.quantize(values, "nf4")),
            "gpu_dequantize_us": microseconds(lambda: near.dequantize(ours)),
            "gpu_tcp_quantize_us": microseconds(lambda: far.quantize(values, "nf4"), 5),
            "gpu_tcp_dequantize_us": microseconds(lambda: far.dequantize(ours), 5),
            "gpu_peer_quantize_us": microseconds(
                lambda: bnb.quantize_4bit(values, quant_type="nf4")
            ),
            "gpu_peer_dequantize_us": microseconds(lambda: bnb.dequantize_4bit(codes, state)),
            "gpu_matmul_p50_us": microseconds(lambda: near.matmul(weights, x), 2000),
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
        command += [f"--shared_memory_mib={3 * mib + 512}", "--share_device_memory"]
        address = stack.enter_context(serving(command, r"listening on 127.0.0.1:(\d+)\n"))
        bare = stack.enter_context(serving([str(wire)], r"^(\d+)\n"))
        figures: Figures = {"cores": cores, "mib": mib, "connections": connections}
        figures |= figures_of(
            [str(wire), bare, address, f"unix:{socket}", str(mib), str(connections)]
        )
        sample = np.random.default_rng(0).normal(0, 0.02, (COLS, COLS)).astype(np.float16)
        values = np.tile(sample, (mib // 32, 1))
        figures |= _python_client(address, f"unix:{socket}", values, connections)
        if arguments.backend == "cuda":
            figures |= _on_gpu(address, f"unix:{socket}") | _local_gpu(values)
    text = json.dumps({"service": {name: round(x, 2) for name, x in figures.items()}}, indent=1)
    print(text)
    if arguments.json:
        arguments.json.write_text(text + "\n")


if __name__ == "__main__":
    main()
