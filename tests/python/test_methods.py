"""The methods `search` and `gptq`, held to references in NumPy."""

import warnings

import numpy as np
import pytest
from arrays import normal, same_parts
from programs import Server

import quantd

pytestmark = pytest.mark.filterwarnings("error::quantd.QuantdWarning")
K = 320
W = normal(140, K, dtype=np.float32) / 50
ASYMMETRIC = "int4:group=64,symmetric=false"


def inputs(tokens, seed):
    """Correlated, and of very different sizes, as a layer's are."""
    common = normal(tokens, 24, dtype=np.float32, seed=seed) @ normal(24, K, dtype=np.float32)
    own = normal(tokens, K, dtype=np.float32, seed=seed + 10)
    return (common / 2 + own) * np.exp(normal(K, dtype=np.float32, seed=1) / 2)


X, UNSEEN = inputs(5000, 2), inputs(2000, 3)
H = X.T @ X


def restored(client, scheme, w=W, **options):
    return client.dequantize(client.quantize(w, scheme, **options))


def output_error(got, x=UNSEEN):
    return np.linalg.norm(x @ (got - W).T) / np.linalg.norm(x @ W.T)


def least_error(w, weights, lowests, signs):
    """By brute force, for int4 in groups of 64."""
    groups = w.reshape(len(w), -1, 64)
    best = np.inf
    for factor in np.outer(signs, np.linspace(0.05, 0.2, 150)).flat:
        scale = np.abs(groups).max(-1, keepdims=True) * np.float32(factor)
        for lowest in lowests:
            miss = groups - np.clip(np.rint(groups / scale), lowest, lowest + 15) * scale
            best = np.minimum(best, (miss**2 * weights.reshape(-1, 64)).sum(-1))
    return best.sum()


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("scheme", "signed", "lowests"),
    [
        ("int4:group=64", False, [-8]),
        ("int4:group=64", True, [-8]),
        (ASYMMETRIC, False, range(-11, -3)),
    ],
)
def test_search_is_within_two_percent_of_brute_force(client, scheme, signed, lowests, weighted):
    w, weights = W[:24], H.diagonal() if weighted else np.ones(K)
    options = {"importance": weights if weighted else None, "signed_scales": signed}
    quantized = client.quantize(w, scheme, method="search", **options)
    error = ((client.dequantize(quantized) - w) ** 2 * weights).sum()
    assert error < 1.02 * least_error(w, weights, lowests, [1, -1] if signed else [1])
    assert (quantized.parts["scales"] < 0).any() == signed


@pytest.mark.parametrize("scheme", ["affine:bits=3", "nf4:block=256", "fp8:scale=channel"])
def test_importance_is_by_column_in_a_tensor_that_would_be_cut(client, scheme):
    w = normal(27000, K)
    assert w.nbytes > 16 << 20
    importance = np.where(np.arange(K) % 10 == 3, 1000, 1).astype(np.float32)
    plain, weighted = (
        (restored(client, scheme, w, method="search", importance=one) - w)[-2000:, 3::10]
        for one in (None, importance)
    )
    assert np.linalg.norm(weighted.astype("f")) < 0.92 * np.linalg.norm(plain.astype("f"))


def textbook_gptq(scales, zeros):
    """In f64, by the inverse's factor, in activation order."""
    order = np.argsort(-H.diagonal())
    damped = (H + 0.05 * H.diagonal().mean() * np.eye(K))[order][:, order]
    upper = np.linalg.cholesky(np.linalg.inv(damped)).T
    w = W[:, order].astype(np.float64)
    for k, group in enumerate(order // 64):
        scale, zero = scales[:, group], zeros[:, group]
        rounded = (np.clip(np.rint(w[:, k] / scale) + zero, 0, 15) - zero) * scale
        w[:, k:] -= np.outer((w[:, k] - rounded) / upper[k, k], upper[k, k:])
    return w[:, np.argsort(order)], damped[np.argsort(order)][:, np.argsort(order)]


def test_gptq_beats_the_textbook_on_its_own_scales_and_no_single_code_does_much_better(client):
    quantized = client.quantize(W, "int4:group=64", method="gptq", hessian=H)
    scales, got = quantized.parts["scales"], client.dequantize(quantized)
    expected, damped = textbook_gptq(scales, np.full(scales.shape, 8))
    ours, theirs = (np.sum((W - one) @ damped * (W - one)) for one in (got, expected))
    assert 0.85 * theirs < ours < 0.995 * theirs
    steps = np.repeat(scales, 64, 1)
    best = np.clip(np.rint((got + (W - got) @ damped / damped.diagonal()) / steps), -8, 7)
    assert np.mean(best != np.rint(got / steps)) < 0.002


@pytest.mark.parametrize(
    "scheme", ["int4:group=32", ASYMMETRIC, *(f"affine:bits={n}" for n in "234568")]
)
def test_each_method_beats_the_one_before_on_unseen_tokens(client, scheme):
    methods = [
        {},
        {"method": "search", "importance": H.diagonal()},
        {"method": "gptq", "activations": X},
    ]
    nearest, searched, solved = (output_error(restored(client, scheme, **one)) for one in methods)
    assert searched < 0.95 * nearest
    assert solved < 0.8 * searched


def test_activations_are_their_hessian_at_any_scale(client):
    expected = restored(client, ASYMMETRIC, method="gptq", activations=X.reshape(5, -1, K))
    for gain in (1, 1e-20, 1e20):
        got = restored(client, ASYMMETRIC, method="gptq", hessian=H * np.float32(gain), tokens=5000)
        assert np.isclose(got, expected, rtol=1e-3).mean() > 0.9
        assert output_error(got) == pytest.approx(output_error(expected), rel=0.01)


def test_layers_share_one_call(client, server):
    layers = [W[:16], W[16:48], W[48:61], W[61:]]
    calls = server.total("quantd_operations_total{")
    joint = client.quantize_layers(layers, ASYMMETRIC, activations=X)
    assert server.total("quantd_operations_total{") <= calls + 2
    for layer, got in zip(layers, joint, strict=True):
        alone = client.quantize(layer, ASYMMETRIC, method="gptq", activations=X)
        assert got.shape == layer.shape
        assert np.array_equal(got.parts["scales"], alone.parts["scales"])
        assert np.array_equal(got.parts["zeros"], alone.parts["zeros"])
        assert np.mean(client.dequantize(got) == client.dequantize(alone)) > 0.97
    with pytest.raises(quantd.InvalidArgumentError, match="layer 1 is float16"):
        client.quantize_layers([W, W.astype(np.float16)], ASYMMETRIC, activations=X)


def test_resident_weights_take_a_method(client):
    bias = normal(140, dtype=np.float32)
    weights = client.put_weights(W, "affine", bias=bias, method="gptq", activations=X)
    assert same_parts(weights.tensor, client.quantize(W, "affine", method="gptq", activations=X))
    assert client.drop_weights(weights)
    expected = UNSEEN[:3] @ client.dequantize(weights.tensor).T + bias
    np.testing.assert_allclose(client.matmul(weights, UNSEEN[:3]), expected, atol=1e-4)
    with pytest.raises(quantd.InvalidArgumentError, match="activations needs transpose=true"):
        client.put_weights(W, "affine", transpose=False, method="gptq", activations=X)
    with pytest.raises(quantd.InvalidArgumentError, match="quantized already"):
        client.put_weights(weights.tensor, method="search")


def test_bytes_do_not_depend_on_threads(client, pytestconfig):
    with (
        Server(
            f"--backend={pytestconfig.getoption('backend')}", "--cpu_threads=5", "--slot_kib=64"
        ) as other,
        quantd.Client(other.address) as second,
    ):
        assert same_parts(
            *(one.quantize(W, "affine", method="gptq", activations=X) for one in (client, second))
        )


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


TWINS = changed(X, np.s_[:, :40], X[:, 40:80])


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"activations": changed(X, np.s_[:, 5:75], 0)}, "70 of the 320 columns are dead"),
        ({"activations": X * 0}, "320 of the 320 columns are dead"),
        ({"activations": X[:40]}, "40 tokens are too few for 320 columns"),
        ({"activations": X[0]}, "1 tokens are too few"),
        ({"activations": TWINS}, "singular"),
        ({"hessian": TWINS.T @ TWINS}, "singular"),
        ({"hessian": X[:100].T @ X[:100]}, "singular"),
        ({"hessian": np.ones((K, K), np.float32)}, "singular"),
        ({"hessian": 3 * H - 2 * np.diag(H.diagonal())}, "not positive semidefinite"),
    ],
)
def test_poor_calibration_gives_a_sound_result_and_a_warning(client, options, warning):
    with pytest.warns(quantd.QuantdWarning, match=warning) as caught:
        got = restored(client, ASYMMETRIC, method="gptq", **options)
    assert caught[0].filename == __file__
    assert output_error(got) < 1.5 * output_error(restored(client, ASYMMETRIC))


def test_few_tokens_are_still_better_than_none(client):
    with warnings.catch_warnings(action="ignore"):
        got = restored(client, ASYMMETRIC, method="gptq", activations=X[:100])
    assert output_error(got) < output_error(restored(client, ASYMMETRIC, method="search"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "awq"}, "unknown method 'awq'; the methods are nearest, search, gptq"),
        ({"activations": X}, "activations is for the method gptq, not nearest"),
        ({"method": "gptq", "importance": X[0]}, "importance is for the method .*search"),
        ({"method": "gptq"}, "either activations or their hessian"),
        ({"method": "gptq", "activations": X, "hessian": H}, "either activations or"),
        ({"method": "gptq", "activations": X, "tokens": 3}, "tokens goes with a hessian"),
        ({"method": "gptq", "hessian": H, "tokens": 0}, "tokens=0 must be positive"),
        ({"method": "gptq", "hessian": H, "tokens": "many"}, "tokens is 'many'"),
        ({"method": "gptq", "activations": X.T}, r"activations: shape \[320, 5000\] must be"),
        ({"method": "gptq", "activations": X.astype("i")}, "activations: dtype is i32"),
        ({"method": "gptq", "activations": np.float32(1)}, r"activations: .*\[\]"),
        ({"method": "gptq", "hessian": H[1:]}, r"hessian: shape \[319, 320\] must be \[320, 320\]"),
        (
            {"method": "gptq", "activations": changed(X, (4100, 7), np.nan)},
            r"activations\[4100, 7\]",
        ),
        (
            {"method": "gptq", "activations": changed(X, (1, 2), 1e30)},
            r"activations\[1, 2\].*beyond",
        ),
        (
            {"method": "gptq", "hessian": changed(H, (3, 200), np.inf)},
            r"hessian\[3, 200\].* is NaN",
        ),
        ({"method": "gptq", "hessian": changed(H, (9, 9), np.nan)}, r"hessian\[9, 9\].* is NaN"),
        (
            {"method": "gptq", "hessian": changed(H, (9, 9), -H[9, 9])},
            r"hessian\[9, 9\].* negative",
        ),
        ({"method": "gptq", "hessian": np.triu(H)}, "give both triangles"),
        ({"method": "gptq", "hessian": H, "w": changed(W, (139, 1), np.nan)}, r"values\[139, 1\]"),
        ({"method": "gptq", "hessian": H, "w": W[:0]}, "are empty"),
        ({"method": "gptq", "hessian": H, "scheme": "nf4"}, "gptq is for int4, affine, .*not nf4"),
        (
            {
                "method": "gptq",
                "activations": np.ones((1, 1 << 17), "f"),
                "w": np.ones((1, 1 << 17), "f"),
            },
            "limit is 65536",
        ),
        ({"method": "search", "scheme": "int8"}, "search is for .*, not int8"),
        ({"method": "search", "w": changed(W, (5, 6), -np.inf)}, r"values\[5, 6\]"),
        ({"method": "search", "importance": np.ones(K + 1, "f")}, r"importance: shape \[321\]"),
        (
            {"method": "search", "importance": changed(np.ones(K, "e"), 300, -1)},
            r"importance\[300\] is -1",
        ),
        (
            {"method": "search", "importance": changed(np.ones(K, "f"), 0, np.nan)},
            r"importance\[0\] is nan",
        ),
    ],
)
def test_bad_input_is_named(client, options, cause):
    with pytest.raises(quantd.InvalidArgumentError, match=cause):
        restored(client, **{"scheme": ASYMMETRIC} | options)


def test_no_importance_at_all_is_equal_importance(client):
    assert same_parts(
        *(
            client.quantize(W, "nf4", method="search", importance=v)
            for v in (None, np.zeros(K, "f"))
        )
    )
    assert client.info().methods == ["nearest", "search", "gptq"]
