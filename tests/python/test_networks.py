"""Both clients against frozen replicas, slow links, proxies, names that come and go, and forks."""

import itertools
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from networks import NameServer, endpoint, http_proxy, slow_link
from programs import BIN, Process, Server, eventually, python, run, sharing_server
from safetensors.numpy import load_file, save_file

import quantd

ONES = np.ones((2, 64), np.float16)
QUANTIZED = 'quantd_operations_total{device="cpu",rpc="Quantize"'


@pytest.fixture(autouse=True)
def plain_beside_quantctl(monkeypatch):
    """Where a test asks for no `form`, quantctl stands for the C++ client."""
    monkeypatch.setenv("QUANTD_PLAIN", "1")


def random(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def quantize_file(address, folder, name, *flags):
    arguments = ["quantize", folder / "in.safetensors", folder / f"{name}.safetensors"]
    return [BIN / "quantctl", "--server", address, *arguments, "--scheme=nf4", *flags]


def test_a_frozen_replica_gets_no_new_calls_and_its_calls_move(tmp_path, form):
    large = random(4096, 4096)
    save_file({f"l{i}.weight": large[:2048] for i in range(24)}, tmp_path / "in.safetensors")
    with Server() as healthy, Server() as frozen, ThreadPoolExecutor() as threads:
        both = f"{healthy.address},{frozen.address}"
        with Process(*quantize_file(both, tmp_path, "moved")) as job:
            job.wait_for(lambda: frozen.total(QUANTIZED) > 0)
            job.freeze()
            # A call that went to the frozen one would have to be tried again, which `idle` may not.
            busy, idle = quantd.Client(both), quantd.Client(both, retry_timeout=0)
            expected, weights = busy.quantize(large, "nf4"), busy.put_weights(ONES, "nf4")
            for client in [busy, idle] * 8:
                client.matmul(weights, ONES, metadata={"x-request-id": "own stream"})
                client.matmul(weights, ONES)
                client.info()
            frozen.freeze()
            job.thaw()
            bulk = threads.submit(busy.quantize, large, "nf4", timeout=60)
            small = [threads.submit(busy.matmul, weights, ONES, timeout=60) for _ in range(3)]
            time.sleep(5)
            for _ in range(8):
                assert idle.quantize(ONES, "nf4", timeout=60).nbytes == 72
                assert idle.matmul(weights, ONES, timeout=60)[0, 0] == 64
            assert np.array_equal(bulk.result().parts["codes"], expected.parts["codes"])
            assert [one.result()[0, 0] for one in small] == [64] * 3
            assert job.process.wait(60) == 0, job.log()
        run(*quantize_file(healthy.address, tmp_path, "plain"))
        moved, plain = (load_file(tmp_path / f"{name}.safetensors") for name in ("moved", "plain"))
        assert all(np.array_equal(moved[name], plain[name]) for name in plain)

        frozen.thaw()
        before = frozen.total('quantd_calls_total{rpc="GetInfo"')
        eventually(
            lambda: idle.info() and frozen.total('quantd_calls_total{rpc="GetInfo"') > before
        )


def test_a_lone_server_that_pauses_keeps_its_calls(form):
    with Server() as server, quantd.Client(server.address, retry_timeout=0) as client:
        client.quantize(ONES, "nf4")
        server.freeze()
        threading.Timer(7, server.thaw).start()
        assert client.quantize(ONES, "nf4").nbytes == 72


def test_a_slow_link_is_served_both_ways(tmp_path):
    values = random(768, 1024)
    save_file({f"l{i}.weight": values[:512] for i in range(4)}, tmp_path / "in.safetensors")
    with Server("--stall_timeout=1s") as server:
        with slow_link(server.address, 2 << 20) as address:
            run(*quantize_file(address, tmp_path, "out", "--retry-timeout=0"))
        with slow_link(server.address, 700 << 10) as address, quantd.Client(server.address) as near:
            quantized = near.quantize(values, "nf4")
            with quantd.Client(address, retry_timeout=0) as far:
                assert np.array_equal(far.dequantize(quantized), near.dequantize(quantized))
        assert "stalled" not in server.log()


@pytest.mark.parametrize("language", ["c++", "python"])
def test_a_client_that_was_suspended_tries_again(tmp_path, language):
    save_file({"l.weight": random(1920, 2048)}, tmp_path / "in.safetensors")
    with Server("--stall_timeout=500ms") as server, slow_link(server.address, 12 << 20) as address:
        program = f"quantd.Client('{address}').quantize(np.ones((1920, 2048), 'f'), 'nf4')"
        command = quantize_file(address, tmp_path, "out")
        with python(program) if language == "python" else Process(*command) as job:
            job.wait_for(lambda: server.total('quantd_open_calls{rpc="Quantize"}') > 0)
            time.sleep(0.15)
            job.freeze()
            server.wait_for(lambda: "stalled" in server.log())
            job.thaw()
            assert job.process.wait(60) == 0, job.log()


@pytest.mark.parametrize("end", ["--stall_timeout=500ms", "--drain_timeout=500ms"])
def test_a_client_that_freezes_with_replies_in_its_socket_is_let_go(end):
    with (
        Server("--stall_timeout=1h", end) as server,
        slow_link(server.address, 30 << 20) as address,
    ):
        program = f"""
parts = {{'codes': np.zeros(1 << 24, 'B'), 'absmax': np.ones(1 << 19, 'f')}}
quantd.Client('{address}').dequantize(quantd.QuantizedTensor('nf4', 'f32', (1 << 25,), parts))"""
        with python(program) as job:
            job.wait_for(lambda: server.total("quantd_pool_used_bytes") > 8 << 20)
            job.freeze()
            if "stall" in end:
                server.wait_for(lambda: server.total("quantd_open_calls") == 0)
                server.wait_for(lambda: server.total("quantd_pool_used_bytes") == 0)
            server.process.terminate()
            assert server.process.wait(20) == 0, server.log()


@pytest.mark.parametrize(
    "call",
    [
        "quantize(np.ones((4096, 4096), 'f'), 'nf4'{})",
        "put_weights(np.ones((4096, 4096), 'f'), 'nf4'{})",
        "matmul(weights, np.ones((1, 64), 'f'){})",
        "matmul(weights, np.ones((1 << 18, 64), 'f'){})",
        "drop_weights(weights{})",
    ],
)
def test_a_deadline_and_ctrl_c_end_any_call_to_a_frozen_server(call, form):
    with Server() as server:
        program = f"""
import faulthandler
faulthandler.dump_traceback_later(20, exit=True)
with quantd.Client('{server.address}') as client:
    weights = client.put_weights(np.ones((2, 64), 'f'), 'nf4')
    client.quantize(np.ones((4096, 4096), 'f'), 'nf4')
    print('ready', flush=True), input()
    try:
        client.{call.format(", timeout=0.3")}
    except quantd.QuantdError as error:
        print(error.code, flush=True)
    client.{call.format("")}
"""
        with python(program, stdin=subprocess.PIPE) as job:
            job.wait_for(lambda: "ready" in job.log())
            server.freeze()
            job.process.stdin.write(b"\n")
            job.process.stdin.close()
            job.wait_for(lambda: "DEADLINE_EXCEEDED" in job.log())
            time.sleep(0.3)
            job.process.send_signal(signal.SIGINT)
            assert job.process.wait(30) == -signal.SIGINT, job.log()


@pytest.mark.parametrize("end", ["timeout", "ctrl-c"])
def test_quantctl_ends_with_input_in_a_frozen_servers_socket(tmp_path, end):
    save_file({"l.weight": np.ones((16384, 4096), np.float32)}, tmp_path / "in.safetensors")
    with Server() as server, slow_link(server.address, 100 << 20) as address:
        flags = ["--timeout=2"] if end == "timeout" else []
        with Process(*quantize_file(address, tmp_path, "out", *flags)) as job:
            job.wait_for(lambda: server.total('quantd_open_calls{rpc="Quantize"}') > 1)
            server.freeze()
            if end == "ctrl-c":
                time.sleep(0.5)
                job.process.send_signal(signal.SIGINT)
            assert job.process.wait(10) == (1 if flags else -signal.SIGINT), job.log()


def test_a_proxy_is_used_only_where_it_can_help(server, monkeypatch, form):
    asked, port = [], endpoint(server.address)[1]
    with http_proxy(server.address, asked) as proxy:
        for name in ("no_proxy", "no_grpc_proxy", "grpc_proxy", "https_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", f"http://{proxy}")
        near = ["127.0.0.1:{0}", "LocalHost:{0}", "ipv4:127.0.0.1:{0}", "dns:///localhost:{0}"]
        for form in [*near, "127.0.0.1:{0},127.0.0.1:{0}", "quantd.test:{0}"]:
            assert asked == [], form
            address = form.format(port)
            assert "nf4" in run(BIN / "quantctl", "--server", address, "info")
            by_quantctl = len(asked)
            with quantd.Client(address) as client:
                assert "nf4" in client.info().schemes
    assert 0 < by_quantctl < len(asked)
    assert set(asked) == {f"quantd.test:{port}"}


def test_a_name_that_does_not_exist_yet_is_looked_up_every_few_seconds(server):
    port = endpoint(server.address)[1]
    with NameServer() as one, NameServer() as other, ThreadPoolExecutor() as threads:
        flags = ["--server", one.target(port), "--retry-timeout=60"]
        calls = [
            threads.submit(run, BIN / "quantctl", *flags, "info"),
            threads.submit(quantd.Client(other.target(port), retry_timeout=60).info),
        ]
        # By then gRPC's own pause is over 4 s, and the next over 7.
        time.sleep(10.5)
        one.hosts = other.hosts = ["127.0.0.1"]
        for call in calls:
            call.result(5)
    for times in (one.times, other.times):
        assert max(b - a for a, b in itertools.pairwise(times)) < 4


@pytest.mark.parametrize("parent", ["idle", "busy"])
def test_forked_workers_may_inherit_a_client_or_make_their_own(server, parent, form):
    program = f"""
import multiprocessing, threading
ones = np.ones((2, 64), 'f')
client = quantd.Client('{server.address}')
weights = client.put_weights(ones, 'nf4')
def work(inherit):
    mine = client if inherit else quantd.Client('{server.address}')
    assert mine.matmul(weights, ones, timeout=20)[0, 0] == 64
def keep_busy():
    while busy:
        work(True)
busy = {parent == "busy"}
thread = threading.Thread(target=keep_busy)
thread.start()
codes = []
for turn in range(12):
    work(turn % 3 > 0)
    child = multiprocessing.get_context('fork').Process(target=work, args=[turn % 2], daemon=True)
    child.start()
    child.join(30)
    codes.append(child.exitcode)
alive, busy = thread.is_alive(), False
print(codes, alive)
"""
    with python(program) as job:
        assert job.process.wait(120) == 0, job.log()
        assert f"{[0] * 12} {parent == 'busy'}" in job.log()


def test_no_fork_comes_while_grpc_is_shutting_down(server):
    program = f"""
import os, pathlib
def threads():
    return {{(one / 'comm').read_text() for one in pathlib.Path('/proc/self/task').iterdir()}}
os.environ['QUANTD_PLAIN'] = '1'
alone = threads()
for turn in range(40):
    quantd.Client('{server.address}').info()
    if os.fork() == 0:
        os._exit(int(threads() != alone))
    assert os.wait()[1] == 0
"""
    with python(program) as job:
        assert job.process.wait(120) == 0, job.log()


@pytest.mark.parametrize("parent", ["idle", "busy"])
def test_so_may_those_of_a_cpp_program(parent):
    with sharing_server() as (server, socket):
        for address in (server.address, socket):
            said = run(BIN / "quantd_forking", address, parent, env={"GRPC_POLL_STRATEGY": "poll"})
            assert said.endswith("12 of 12\n")
        refused = run(BIN / "quantd_forking", server.address, parent, env={})
        assert refused.count("GRPC_POLL_STRATEGY=poll") == 6
        assert refused.endswith("\n0 of 12\n")
