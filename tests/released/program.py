"""Uses every public Python name of release b1529d8, as a program written then would.

Never edit it: it must run on every later release, with any server.
Usage: program.py ADDRESS [--torch]
"""

import sys

import numpy as np

import quantd
from quantd import Client, InvalidArgumentError, QuantdError, QuantizedTensor, ServerInfo, Tls

VALUES = ((np.arange(16 * 256) * 37 % 101 - 50) / 16).astype(np.float16).reshape(16, 256)
CALL = {"timeout": 60.0, "metadata": {"x-request-id": "released"}}
HANDLES = {
    "affine": "5c5decd759ea8be9082ba704a9614af7c2c93ca2293d078d52946f80d5182ba0",
    "nf4": "42909a456d70a2fe304e2bdfe81a3b98fbb3c269ca64f043115f682f5a369320",
    "int8": "4211046ef494ab21b4c594584fb99583be8601398444883df65e8d64becbd3b2",
}


def use_codecs(client):
    tensor = client.quantize(tensor=VALUES, scheme="affine:bits=8", **CALL)
    assert (tensor.scheme, tensor.dtype, tensor.shape) == ("affine:bits=8", "f16", (16, 256))
    assert list(tensor.parts) == ["codes", "scales", "biases"]
    assert tensor.nbytes == 4352
    copy = QuantizedTensor(scheme="affine:bits=8", dtype="f16", shape=(16, 256), parts=tensor.parts)
    assert np.abs(client.dequantize(tensor=copy, **CALL) - VALUES).max() < 0.03


def use_weights(client):
    eye = np.eye(256, dtype=np.float16)
    for scheme, handle in HANDLES.items():
        weights = client.put_weights(
            weights=VALUES, scheme=scheme, bias=None, transpose=True, **CALL
        )
        assert isinstance(weights, quantd.Weights)
        assert (weights.handle, weights.transpose) == (handle, True)
        assert client.put_weights(weights.tensor).handle == handle
        assert client.drop_weights(weights=weights, timeout=60.0)
        y = client.matmul(weights=weights, x=eye, reproducible=True, output="f32", **CALL)
        assert np.allclose(y.T, client.dequantize(weights.tensor), rtol=2e-3)
    bias = np.ones(256, np.float16)
    y = client.matmul(weights.tensor, eye[:16, :16], transpose=False, bias=bias)
    assert np.allclose(y - 1, VALUES, atol=0.03)
    x = client.quantize(eye[:1], "int8").parts
    sums = client.matmul(weights, x["codes"], x_stats=x["stats"], output="i32")
    assert sums.tolist() == [[127 * int(code) for code in weights.tensor.parts["codes"][:, 0]]]


def refusal(call):
    try:
        call()
    except QuantdError as error:
        return error
    raise AssertionError("nothing was refused")


def use_errors(client):
    error = refusal(lambda: client.quantize(VALUES, "affine:bits=7"))
    assert isinstance(error, InvalidArgumentError)
    assert isinstance(error, ValueError)
    assert (error.code, error.retryable) == ("INVALID_ARGUMENT", False)
    tls = Tls(ca_file="/nowhere", cert_file=None, key_file=None, server_name="localhost")
    assert "/nowhere" in str(refusal(lambda: Client(tls=tls)))


def use_torch(client):
    import torch

    from quantd.torch import RemoteLinear, offload

    weight = torch.from_numpy(VALUES).float()
    layer = RemoteLinear(client=client, scheme="affine:bits=8", weight=weight, bias=None)
    assert (layer.in_features, layer.out_features, layer.bias) == (256, 16, None)
    assert (layer.client, layer.weights.tensor.shape) == (client, (16, 256))
    assert torch.allclose(layer(torch.eye(256)).T, layer.weight)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
    offload(model=model, client=client, scheme="nf4", exclude=["1"])
    assert [type(one) for one in model] == [RemoteLinear, torch.nn.Linear]


def main(address, *options):
    with Client(
        address=address, tls=None, token=None, token_file=None, connections=2, retry_timeout=1.0
    ) as client:
        info = client.info(timeout=60.0)
        assert isinstance(info, ServerInfo)
        assert info.version and info.devices[0]["id"]
        assert (info.schemes[0], info.limits["max_rank"]) == ("affine", 16)
        use_codecs(client)
        use_weights(client)
        use_errors(client)
        if "--torch" in options:
            use_torch(client)
    Client(address).close()
    print("ok")


if __name__ == "__main__":
    main(*sys.argv[1:])
