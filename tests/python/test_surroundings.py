"""The server among files that change, a log that nobody reads, and too many connections."""

import contextlib
import resource
import shutil
import socket
import struct
import subprocess
import time
from pathlib import Path

import grpc
import numpy as np
import pytest
from networks import endpoint
from programs import BIN, Process, Server, eventually, free_port, get, issue, run
from streams import open_stream, own_channel

import quantd

ONES = np.ones((2, 64), np.float16)
TLS_SOUND = 'quantd_reload_ok{files="tls"}'


def works(address, **options):
    with quantd.Client(address, retry_timeout=0, **options) as client:
        try:
            return client.quantize(ONES, "nf4", timeout=20).nbytes == 72
        except quantd.QuantdError:
            return False


def silent_connections(stack, address, count):
    return [stack.enter_context(socket.create_connection(endpoint(address))) for _ in range(count)]


def test_bad_certificates_leave_the_last_good_ones_in_force(certificates, monkeypatch):
    monkeypatch.chdir(certificates)
    shutil.copy("ca.crt", "clients.crt")
    issue(certificates, "stale", "ca", expired=True)
    good = {name: Path(name).read_text() for name in ("server.crt", "server.key", "clients.crt")}
    authority, stale = good["clients.crt"], Path("stale.crt").read_text()
    spoilt = [
        ({"server.crt": ""}, "'server.crt' holds no certificate"),
        ({"server.key": ""}, "holds no unencrypted private key"),
        ({"server.crt": good["server.crt"] + authority[:300]}, "certificate 2 of 'server.crt'"),
        ({"server.key": Path("client.key").read_text()}, "is not the key"),
        ({"server.crt": stale, "server.key": Path("stale.key").read_text()}, "expired at"),
        ({"clients.crt": authority[:300]}, "'clients.crt' holds no certificate"),
    ]
    flags = "--tls_cert=server.crt --tls_key=server.key --tls_client_ca=clients.crt"
    tls = quantd.Tls("ca.crt", "client.crt", "client.key", "localhost")
    with Server(*flags.split(), "--reload_interval=20ms") as server:
        expiry = server.total("quantd_certificate_expiry_timestamp_seconds")
        assert 29 < (expiry - time.time()) / 86400 < 31
        for files, reason in spoilt:
            for name, text in files.items():
                Path(name).write_text(text)
            server.wait_for(lambda reason=reason: reason in server.log())
            assert server.total(TLS_SOUND) == 0
            # gRPC looks for new certificates each second.
            time.sleep(1.1)
            assert works(server.address, tls=tls), reason
            assert not works(server.address, tls=quantd.Tls("ca.crt", server_name="localhost"))
            for name in files:
                Path(name).write_text(good[name])
            server.wait_for(lambda: server.total(TLS_SOUND) == 1)
        assert get(f"{server.http}/readyz")[0] == 200


def test_an_expired_certificate_is_not_ready_until_it_is_renewed(certificates, monkeypatch):
    monkeypatch.chdir(certificates)
    issue(certificates, "server", "ca", expired=True)
    with Server("--tls_cert=server.crt", "--tls_key=server.key") as server:
        status, text = get(f"{server.http}/readyz")
        assert (status, "expired" in text) == (503, True)
        issue(certificates, "server", "ca")
        server.wait_for(lambda: get(f"{server.http}/readyz")[0] == 200)
        eventually(lambda: works(server.address, tls=quantd.Tls("ca.crt", server_name="localhost")))


@pytest.mark.parametrize("reader", ["stops", "goes"])
def test_a_log_that_nobody_reads_holds_up_neither_calls_nor_a_drain(reader):
    address, http = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    flags = [f"--listen={address}", f"--metrics_listen={http}", "--backend=cpu", "--pool_mib=8"]
    with Process(BIN / "quantd", *flags, "--log_format=json", stderr=subprocess.PIPE) as server:
        server.wait_for(lambda: get(f"http://{http}/readyz")[0] == 200)
        if reader == "goes":
            server.process.stderr.close()
        with grpc.insecure_channel(address) as channel:
            info = channel.unary_unary("/quantd.v1.Quantizer/GetInfo")
            for _ in range(5000 if reader == "stops" else 10):
                info(b"", timeout=20)
        none_lost = "\nquantd_log_lines_dropped_total 0\n" in get(f"http://{http}/metrics")[1]
        assert none_lost == (reader == "goes")
        server.process.terminate()
        assert server.process.wait(20) == 0
        server.process.stderr.close()


def limit_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))


def test_silent_connections_neither_use_up_descriptors_nor_keep_others_out():
    with Server(preexec_fn=limit_descriptors) as server, contextlib.ExitStack() as stack:
        assert server.total("quantd_connections_limit") == 32
        silent_connections(stack, server.address, 200)
        silent_connections(stack, server.http, 200)
        assert get(f"{server.http}/livez")[0] == 200
        server.wait_for(lambda: server.total("quantd_connections_turned_away_total") >= 168)
        assert len(list(Path(f"/proc/{server.process.pid}/fd").iterdir())) < 64
        assert "nf4" in server.quantctl("info")


def test_a_server_whose_connections_are_all_in_use_is_not_ready():
    with Server("--max_connections=2") as server:
        with contextlib.ExitStack() as stack:
            channels = [stack.enter_context(own_channel(server.address)) for _ in range(2)]
            streams = [open_stream(channel) for channel in channels]
            server.wait_for(lambda: server.total("quantd_open_calls") == len(streams))
            status, text = get(f"{server.http}/readyz")
            assert (status, "--max_connections" in text) == (503, True)
            assert get(f"{server.http}/livez")[0] == 200
            assert not works(server.address)
            assert server.total("quantd_open_calls") == 2
        server.wait_for(lambda: get(f"{server.http}/readyz")[0] == 200)
        assert works(server.address)


def test_the_server_accepts_again_after_descriptors_have_run_out():
    with Server() as server, contextlib.ExitStack() as stack:
        pid, kind = server.process.pid, resource.RLIMIT_NOFILE
        limits = resource.prlimit(pid, kind)
        resource.prlimit(pid, kind, (8, limits[1]))
        silent_connections(stack, server.address, 5)
        time.sleep(0.2)
        resource.prlimit(pid, kind, limits)
        assert works(server.address)


def test_connections_that_are_reset_at_once_leave_nothing():
    with Server() as server:
        for _ in range(3000):
            with socket.create_connection(endpoint(server.address)) as peer:
                peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        server.wait_for(lambda: server.total("quantd_connections ") == 0)
        assert works(server.address)


def test_idle_streams_do_not_wake_the_server():
    def wakings():
        lines = []
        for task in Path(f"/proc/{server.process.pid}/task").iterdir():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                lines += (task / "status").read_text().splitlines()
        return sum(int(line.split()[1]) for line in lines if line.startswith("voluntary_ctxt"))

    def quiet_for_a_second():
        before = wakings()
        time.sleep(1)
        return 0 <= wakings() - before < 100

    with Server() as server, own_channel(server.address) as channel:
        streams = [open_stream(channel) for _ in range(200)]
        server.wait_for(lambda: server.total("quantd_open_calls") == len(streams))
        assert eventually(quiet_for_a_second, 20)


@pytest.mark.parametrize(
    ("listen", "hosts"),
    [
        ("[::1]", ["[::1]"]),
        ("[::]", ["[::1]", "127.0.0.1"]),
        ("localhost", ["localhost", "127.0.0.1"]),
    ],
)
def test_ipv6_and_names(listen, hosts):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    with Server(f"--listen={listen}:0", f"--metrics_listen={listen}:0") as server:
        addresses = [f"{host}:{endpoint(server.address)[1]}" for host in hosts]
        for address in (*addresses, ",".join(addresses)):
            assert works(address)
            assert "nf4" in run(BIN / "quantctl", "--server", address, "info")
        for host in hosts:
            assert get(f"http://{host}:{endpoint(server.http)[1]}/readyz")[0] == 200


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "  \r\n\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_flag_files_as_people_save_them(tmp_path, ending, encoding):
    def save(name, *lines):
        (tmp_path / name).write_bytes(ending.join(lines).encode(encoding))

    save("inner", "--max_queue=7", "")
    save("flags", "--log_format=text", "# Limits", f"--flagfile={tmp_path}/inner", "--max_calls=9")
    with (
        Server("--flagfile", tmp_path / "flags") as server,
        quantd.Client(server.address) as client,
    ):
        limits = client.info().limits
    assert (limits["max_queue"], limits["max_calls"]) == (7, 9)


def test_flag_files_that_cannot_work_are_named(tmp_path):
    (tmp_path / "loop").write_text("--flagfile=loop")
    (tmp_path / "wide").write_text("--backend=cpu", "utf-16")
    (tmp_path / "bare").write_text("backend=cpu")
    reasons = {"loop": "each other", "wide": "UTF-16", "bare": "no flag", "none": "cannot open"}
    for name, reason in reasons.items():
        assert reason in run(BIN / "quantd", f"--flagfile={name}", code=1, cwd=tmp_path)


def test_an_old_driver_is_an_error_that_names_the_one_needed(tmp_path):
    if "without CUDA" in run(
        BIN / "quantd", "--backend=cuda", code=1, env={"CUDA_VISIBLE_DEVICES": ""}
    ):
        pytest.skip("this quantd was built without CUDA")
    source = """
        int cuDriverGetVersion(int* version) { *version = 11080; return 0; }
        int cuInit(unsigned flags) { return getenv("CUDA_VISIBLE_DEVICES") ? 100 : 0; }
    """
    library = ["-shared", "-fPIC", "-include", "stdlib.h", "-o", tmp_path / "libcuda.so.1"]
    run("cc", *library, "-xc", "-", input=source)
    old = {"LD_LIBRARY_PATH": str(tmp_path)}
    assert "needs NVIDIA's driver R5" in run(BIN / "quantd", code=1, env=old)
    with Server("--backend=auto", env=old | {"CUDA_VISIBLE_DEVICES": ""}) as server:
        assert "chose cpu" in server.log()
