"""The server as an operator sees it: signals, probes and logs."""

import contextlib
import json
import os
import signal
import threading
import time

import grpc
import numpy as np
import pytest
from programs import Server, eventually, get
from streams import open_stream

import quantd
from quantd._channels import OPTIONS
from quantd._frames import encode
from quantd._schema import message_class, quantized_info

TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
ONES = np.ones((2, 64), np.float16)


def test_sigterm_goes_unready_serves_on_finishes_open_work_and_exits_with_0():
    header = {"info": quantized_info("nf4", "f16", ONES.shape)}
    with (
        Server("--shutdown_delay=2s", "--drain_timeout=1h") as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        (send, busy), (_, idle) = open_stream(channel), open_stream(channel)
        send(header=header)
        assert next(busy).header.device == "cpu"
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: get(f"{server.http}/readyz")[0] == 503)
        assert get(f"{server.http}/livez")[0] == 200
        assert quantd.Client(server.address).quantize(ONES, "nf4").nbytes == 72
        assert idle.code() == grpc.StatusCode.UNAVAILABLE
        send(chunks=[{"part": "values", "data": ONES.tobytes()}])
        assert next(busy).HasField("summary")
        assert server.process.wait(60) == 0


def test_json_logs_carry_ids_escape_text_and_hold_no_secret(certificates, monkeypatch, form):
    monkeypatch.chdir(certificates)
    (certificates / "tokens").write_text("sesame-right\n")
    flags = "--tls_cert=server.crt --tls_key=server.key --tls_client_ca=ca.crt --token_file=tokens"
    tls = quantd.Tls("ca.crt", "client.crt", "client.key", "localhost")
    with Server(*flags.split(), "--log_format=json", "--log_level=debug") as server:
        assert [get(f"{server.http}/{page}")[0] for page in ("livez", "readyz", "x")] == [
            200,
            200,
            404,
        ]
        hostile = '"},{"level":"error\\'
        client = quantd.Client(server.address, tls=tls, token="sesame-right")
        client.quantize(ONES, "nf4", metadata={"traceparent": TRACE, "x-request-id": hostile})
        with pytest.raises(quantd.QuantdError):
            quantd.Client(server.address, tls=tls, token="sesame-wrong").info()
        identity = (
            "--tls-ca ca.crt --tls-cert client.crt --tls-key client.key --tls-server-name localhost"
        )
        server.quantctl(*identity.split(), "--token-file", "tokens", "info")
        server.quantctl(
            *identity.split(), "info", env=os.environ | {"QUANTD_TOKEN": "sesame-right"}
        )
        assert "needs a bearer token" in server.quantctl(*identity.split(), "info", code=1)
        assert server.address in server.quantctl("--retry-timeout=0", "info", code=1)
        eventually(lambda: TRACE in server.log())
        log = server.log()
    events = [json.loads(line) for line in log.splitlines()]
    calls = [event for event in events if event["message"] == "call ended"]
    traced = {(one["rpc"], one["request_id"]) for one in calls if one.get("traceparent") == TRACE}
    # The native client knows the layouts itself.
    rpcs = ["Quantize"] if form == "native" else ["Describe", "Quantize"]
    assert traced == {(rpc, hostile) for rpc in rpcs}
    assert len({one["request_id"] for one in calls}) == len(calls) - len(rpcs) + 1 == 5
    assert [one["status"] for one in calls].count("UNAUTHENTICATED") == 2
    assert "sesame" not in log
    assert (certificates / "server.key").read_text().splitlines()[1] not in log


@pytest.mark.parametrize("form", ["text", "json"])
def test_a_callers_text_cannot_start_a_line(form):
    with Server(f"--log_format={form}") as server, grpc.insecure_channel(server.address) as channel:
        send, replies = open_stream(channel)
        chunk = {"part": "\nforged\x1b[2J"}
        send(header={"info": quantized_info("nf4", "f16", (1,))}, chunks=[chunk])
        assert replies.code() == grpc.StatusCode.INVALID_ARGUMENT
        log = eventually(lambda: "forged" in server.log() and server.log())
    assert dict(replies.trailing_metadata())["x-request-id"] in log
    assert "\nforged" not in log
    assert "\x1b" not in log


def test_a_flood_past_the_buffer_limit_is_shed_and_the_server_lives():
    request = message_class("QuantizeRequest")(
        header={"info": quantized_info("nf4", "f16", (1 << 28,))}
    )
    messages = list(
        encode(request.SerializeToString(), {}, {"values": np.zeros(12 << 20, np.uint8)})
    )
    over = threading.Event()

    def stall():
        yield from messages
        over.wait()

    with (
        Server("--buffer_mib=128", "--slot_kib=32768", "--stall_timeout=1h") as server,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(over.set)
        calls = []
        # None sends a whole piece, so their input piles up.
        for _ in range(60):
            channel = stack.enter_context(grpc.insecure_channel(server.address, OPTIONS))
            calls.append(channel.stream_stream("/quantd.v1.Quantizer/Quantize")(stall()))
            time.sleep(0.03)
        server.wait_for(lambda: sum(call.done() for call in calls) >= 30)
        # Which of the two depends on the release of gRPC.
        shed = {grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.UNAVAILABLE}
        assert {call.code() for call in calls if call.done()} <= shed
        stack.close()
        server.wait_for(lambda: server.total("quantd_open_calls") == 0)
        assert quantd.Client(server.address, retry_timeout=60).quantize(ONES, "nf4").nbytes == 72


def test_health_needs_no_token(tmp_path):
    (tmp_path / "tokens").write_text("secret")
    with (
        Server(f"--token_file={tmp_path}/tokens") as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        # HealthCheckResponse{status: SERVING}.
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"


def test_old_connections_are_replaced_and_no_call_fails():
    with Server("--max_connection_age=200ms", "--log_format=json") as server:
        client = quantd.Client(server.address)

        def peers():
            client.quantize(ONES, "nf4")
            return {json.loads(line).get("peer") for line in server.log().split("\n")[:-1]} - {None}

        assert eventually(lambda: len(peers()) >= 3)
