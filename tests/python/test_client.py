"""The Python client, with NumPy."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from arrays import normal, same_parts
from programs import ROOT, Server, eventually, free_port, issue, run
from safetensors.numpy import load_file, save_file

import quantd

SPECS = [
    "affine: bits=3, group=32",
    "rowwise:bits=8,layout=trailer_f32",
    "blockwise8:block=256,nested=true",
    "NF4",
    "int8",
    "int8:threshold=4",
    "fp8:scale=block",
    "fp8:scale=tensor",
    "int4:symmetric=false",
]


def test_the_schema_is_the_servers(tmp_path):
    arguments = [
        "-Iproto",
        "--include_imports",
        "-o",
        tmp_path / "new",
        "quantd/v1/quantizer.proto",
    ]
    run("protoc", *arguments, cwd=ROOT)
    assert (tmp_path / "new").read_bytes() == (
        ROOT / "client/python/quantd/schema.binpb"
    ).read_bytes()


@pytest.mark.parametrize("spec", SPECS)
def test_stripes_give_the_bytes_of_quantctl(server, client, tmp_path, spec):
    values = normal(3849, 1152, dtype=np.float32)
    save_file({"w": values}, tmp_path / "in")
    server.quantctl("quantize", "in", "q", "--scheme", spec, "--skip-error", cwd=tmp_path)
    server.quantctl("dequantize", "q", "out", cwd=tmp_path)
    quantized = client.quantize(values, spec)
    stored = (tmp_path / "q").read_bytes()
    assert all(part.tobytes() in stored for part in quantized.parts.values())
    np.testing.assert_array_equal(client.dequantize(quantized), load_file(tmp_path / "out")["w"])


def test_a_large_tensor_is_cut_and_an_error_names_its_place(server, client):
    device = client.info().devices[0]["id"]
    quantized = f'quantd_operations_total{{device="{device}",rpc="Quantize"'
    before = server.total(quantized)
    values = np.ones((2, 4000, 1024), np.float32)
    client.quantize(values, "nf4")
    eventually(lambda: server.total(quantized) > before + 1)
    values[1, [1000, 3999], 3] = np.nan
    with pytest.raises(ValueError, match=r"values\[1, 1000, 3\]"):
        client.quantize(values, "nf4")


def test_arrays_of_every_layout(client):
    base = normal(128, 128)
    expected = client.quantize(base, "affine")
    frozen = base.copy()
    frozen.flags.writeable = False
    wide = np.repeat(base, 2, axis=1)
    for array in (np.asfortranarray(base), wide[:, ::2], base.astype(">f2"), frozen):
        assert same_parts(client.quantize(array, "affine"), expected)
    brain = client.dequantize(client.quantize(base.astype(ml_dtypes.bfloat16), "affine:bits=8"))
    assert brain.dtype == ml_dtypes.bfloat16
    np.testing.assert_allclose(brain.astype(np.float32), base, atol=0.06)
    assert client.dequantize(client.quantize(base[:0], "nf4")).shape == (0, 128)
    assert client.dequantize(client.quantize(np.float32(3), "nf4")) == 3
    packed = client.quantize(np.uint8([1, 2, 3, 4]), "uint4")
    assert packed.parts["codes"].tolist() == [0x12, 0x34]


@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize("rows", [(), (2, 3), (3000,)])
def test_matmul_with_weights_in_the_call_and_resident(client, transpose, rows):
    w, x, bias = normal(256, 256), normal(*rows, 256, seed=1), normal(256, seed=2)
    quantized = client.quantize(w, "affine")
    dense = client.dequantize(quantized).astype(np.float64)
    y = client.matmul(quantized, x, bias=bias, transpose=transpose, output="f32")
    np.testing.assert_allclose(y, x @ (dense.T if transpose else dense) + bias, atol=1e-3)
    weights = client.put_weights(w, "affine", bias=bias, transpose=transpose)
    assert weights.handle == client.put_weights(quantized, bias=bias, transpose=transpose).handle
    for _ in range(2):
        np.testing.assert_array_equal(client.matmul(weights, x, output="f32"), y)
        assert client.drop_weights(weights)


@pytest.mark.parametrize("scheme", ["fp8", "mxfp8", "nvfp4"])
def test_numpy_parts_in_fp8_go_back_as_they_came(client, scheme):
    values = normal(8, 64)
    quantized = client.quantize(values, scheme)
    for held in (quantized, client.put_weights(quantized)):
        assert np.linalg.norm(client.dequantize(held) - values) < 0.12 * np.linalg.norm(values)


def test_activations_in_fp8_have_a_scale_for_each_row(client):
    quantized = client.quantize(448 * np.eye(128, dtype=np.float16), "fp8:scale=channel")
    x, expected = np.zeros((2, 2, 128), np.float16)
    x[:, :2], expected[:, :2] = [[448, 17], [3.5, -19 / 128]], [[448, 16], [3.5, -20 / 128]]
    for weights in (
        quantized,
        client.put_weights(quantized),
        client.put_block([quantized]).layer(0),
    ):
        y = client.matmul(weights, x, activations="fp8", output="f32")
        np.testing.assert_array_equal(y / 448, expected)
        np.testing.assert_array_equal(client.matmul(weights, x, output="f32") / 448, x)
    with pytest.raises(quantd.InvalidArgumentError, match="must be 'fp8' or None"):
        client.matmul(quantized, x, activations="int8")


def test_activations_that_are_already_int8(client):
    weights, x = client.put_weights(normal(8, 64), "int8"), normal(3, 64, seed=1)
    codes = client.quantize(x, "int8").parts
    y = client.matmul(weights, codes["codes"], x_stats=codes["stats"])
    np.testing.assert_array_equal(y, client.matmul(weights, x))


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("q9_z", "unknown scheme 'q9_z'"),
        ("affine:bit=4", "no parameter 'bit'"),
        ("affine:bits=7", "bits"),
        ("affine:bits=four", "affine: bits: "),
        ("affine:bits=99999999999", "affine: bits: "),
        ("affine:bits=4,bits=4", "twice"),
        ("affine:4", "name=value"),
        ("fp8:scale=row", "not one of tensor, channel, block"),
        ("awq", "can be read but not written"),
    ],
)
def test_a_bad_spec_is_named(client, spec, cause):
    with pytest.raises(quantd.InvalidArgumentError, match=cause):
        client.quantize(normal(128, 128), spec)


def test_bad_tensors_are_named_and_the_client_goes_on(client, pytestconfig):
    with pytest.raises(ValueError, match="dtype float64"):
        client.quantize(np.ones((2, 64)), "nf4")
    good = client.quantize(normal(2, 64), "affine")
    parts = good.parts | {"scales": good.parts["scales"].view(ml_dtypes.bfloat16)}
    with pytest.raises(ValueError, match="'scales' is bf16"):
        client.dequantize(quantd.QuantizedTensor("affine", "f16", (2, 64), parts))
    with pytest.raises(ValueError, match="no part 'codes'"):
        client.dequantize(quantd.QuantizedTensor("affine", "f16", (2, 64), {}))
    weights = client.put_weights(good)
    with pytest.raises(ValueError, match="must be 64"):
        client.matmul(weights, normal(1, 63))
    with pytest.raises(ValueError, match="header name 'Bad Name'"):
        client.matmul(weights, normal(1, 64), metadata={"Bad Name": "a"})
    assert client.matmul(weights, normal(1, 64), timeout=60).shape == (1, 2)
    first = {"cpu": "cpu", "cuda": "cuda:0"}[pytestconfig.getoption("backend")]
    assert client.info().devices[0]["id"] == first


def test_a_dead_server_and_a_timeout_are_named(form):
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(quantd.QuantdError, match=address) as failure:
        quantd.Client(address, retry_timeout=0.1).info()
    assert failure.value.code == "UNAVAILABLE"
    with pytest.raises(ValueError, match="is not HOST:PORT"):
        quantd.Client("http://localhost:1")
    with Server() as server, quantd.Client(server.address) as client:
        weights = client.put_weights(normal(8, 64), "nf4")
        client.matmul(weights, normal(1, 64))
        server.freeze()
        for call in (
            client.info,
            lambda timeout: client.matmul(weights, normal(64), timeout=timeout),
        ):
            with pytest.raises(quantd.QuantdError) as failure:
                call(timeout=0.2)
            assert failure.value.code == "DEADLINE_EXCEEDED"


def test_no_call_fails_as_replicas_come_and_go(form):
    values, x = normal(4096, 4096), normal(1, 64)
    late = f"127.0.0.1:{free_port()}"
    with contextlib.ExitStack() as stack:
        early = [stack.enter_context(Server()) for _ in range(2)]
        client = stack.enter_context(quantd.Client(f"{early[0].address},{early[1].address},{late}"))
        expected = client.quantize(values, "nf4")
        weights = client.put_weights(normal(8, 64), "nf4")
        y = client.matmul(weights, x)
        stop = threading.Event()

        def keep_calling():
            while not stop.is_set():
                assert same_parts(client.quantize(values, "nf4"), expected)
                assert (client.matmul(weights, x) == y).all()

        with ThreadPoolExecutor(2) as pool:
            callers = [pool.submit(keep_calling) for _ in range(2)]
            try:
                eventually(lambda: early[0].total("quantd_pool_used_bytes"))
                early[0].kill()
                newest = stack.enter_context(Server(f"--listen={late}"))
                eventually(lambda: newest.total("quantd_operations_total"))
                early[1].kill()
                eventually(lambda: newest.total("quantd_weights_resident"))
            finally:
                stop.set()
        for caller in callers:
            caller.result()


def test_mutual_tls_and_tokens_with_rotation(certificates, monkeypatch, form):
    monkeypatch.chdir(certificates)
    (certificates / "tokens").write_text("right\n")
    flags = "--tls_cert=server.crt --tls_key=server.key --tls_client_ca=ca.crt --token_file=tokens"

    def code_of(client):
        try:
            client.quantize(normal(64), "nf4")
        except quantd.QuantdError as error:
            return error.code
        return "OK"

    with Server(*flags.split()) as server:

        def connect(name, **options):
            tls = quantd.Tls("ca.crt", f"{name}.crt", f"{name}.key", "localhost")
            return quantd.Client(server.address, tls=tls, retry_timeout=0, **options)

        assert code_of(connect("client", token="right")) == "OK"
        assert code_of(connect("client", token="wrong")) == "UNAUTHENTICATED"
        assert code_of(quantd.Client(server.address, retry_timeout=0)) == "UNAVAILABLE"
        issue(certificates, "visitor", "stranger")
        visitor = connect("visitor", token_file="tokens")
        assert code_of(visitor) == "UNAVAILABLE"
        issue(certificates, "visitor", "ca")
        eventually(lambda: code_of(visitor) == "OK")
    with pytest.raises(ValueError, match="not a certificate and its key"):
        quantd.Client(tls=quantd.Tls("ca.crt", "client.crt", "server.key"))


def test_weights_take_the_handle_that_a_server_gives_back(client):
    weights = client.put_weights(normal(8, 64), "nf4")
    handle, expected = weights.handle, client.matmul(weights, normal(1, 64))
    weights.handle = "another release's"
    assert np.array_equal(client.matmul(weights, normal(1, 64)), expected)
    assert weights.handle == handle
