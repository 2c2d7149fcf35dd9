"""The Python client among threads and asyncio's tasks."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from arrays import normal, same_parts
from programs import Server, python

import quantd


def test_threads_share_a_client_and_its_weights(client):
    weights, rows = client.put_weights(normal(64, 256), "affine"), normal(400, 1, 256, seed=1)
    with ThreadPoolExecutor(24) as pool:
        got = list(pool.map(lambda x: client.matmul(weights, x, output="f32"), rows))
    np.testing.assert_allclose(got, client.matmul(weights, rows, output="f32"), atol=1e-3)


def test_other_threads_run_during_a_call(form):
    with Server() as server, quantd.Client(server.address) as client:
        client.quantize(normal(64), "nf4")
        server.freeze()
        threading.Timer(0.3, server.thaw).start()
        assert client.quantize(normal(64), "nf4", timeout=20).nbytes == 36


def test_a_program_may_exit_while_a_daemon_thread_calls(server, form):
    program = f"""
import threading, time
client, ones = quantd.Client('{server.address}'), np.ones((2, 64), 'f')
weights = client.put_weights(ones, 'nf4')
def keep_calling():
    while True:
        client.matmul(weights, ones)
for _ in range(4):
    threading.Thread(target=keep_calling, daemon=True).start()
time.sleep(0.2)
"""
    with python(program) as job:
        assert job.process.wait(30) == 0, job.log()


def test_coroutines_give_what_calls_do(server, client):
    tensors = [normal(64, 128, seed=seed) for seed in range(40)]

    async def main():
        async with quantd.AsyncClient(server.address, in_flight=8) as remote:
            assert "nf4" in (await remote.info()).schemes
            quantized = await asyncio.gather(*(remote.quantize(one, "nf4") for one in tensors))
            weights = await remote.put_weights(quantized[0])
            y = await remote.matmul(weights, tensors[1])
            with pytest.raises(quantd.InvalidArgumentError, match="unknown scheme"):
                await remote.quantize(tensors[0], "q4")
            assert await remote.drop_weights(weights)
            return quantized, y, await remote.dequantize(quantized[0])

    quantized, y, restored = asyncio.run(main())
    assert all(map(same_parts, quantized, (client.quantize(one, "nf4") for one in tensors)))
    np.testing.assert_array_equal(y, client.matmul(quantized[0], tensors[1]))
    np.testing.assert_array_equal(restored, client.dequantize(quantized[0]))


def test_a_cancel_or_a_timeout_ends_a_task_and_its_call(form):
    async def main(server):
        async with quantd.AsyncClient(server.address, in_flight=2) as remote:
            quantized = await remote.quantize(normal(4096, 4096), "nf4")
            weights = await remote.put_weights(normal(8, 64), "nf4")
            out = np.zeros((4096, 4096), np.float16)
            server.freeze()
            calls = [
                remote.dequantize(quantized, out=out),
                remote.matmul(weights, normal(64)),
                remote.info(),
            ]
            tasks = [asyncio.create_task(call) for call in calls]
            with pytest.raises(quantd.QuantdError) as queued:
                await remote.info(timeout=0.3)
            assert queued.value.code == "DEADLINE_EXCEEDED"
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=20)
            assert all(task.cancelled() for task in tasks)
            with pytest.raises(quantd.QuantdError) as running:
                await remote.info(timeout=0.2)
            assert running.value.code == "DEADLINE_EXCEEDED"
            server.thaw()
            assert (await remote.matmul(weights, normal(64))).shape == (8,)
            time.sleep(0.3)
            assert not out.any()

    with Server() as server:
        asyncio.run(main(server))
