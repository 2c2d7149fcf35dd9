"""What `calibrate` does without PyTorch: reading its text, and its dealings with the converter."""

import hashlib
import json
from types import SimpleNamespace

import numpy as np
import pytest
from models import ATTENTION, contents, read_model, write_model
from safetensors.numpy import save_file

import quantd
from quantd._calibrate import text

SCHEME = "int4:group=64,symmetric=false"
NAMES = [f"model.layers.0.{name}.weight" for name in ATTENTION]


class Tokenizer:
    """A token for each character."""

    bos_token_id, eos_token, chat_template = 1, "$", "some"

    def __call__(self, string, add_special_tokens=True, **_):
        return SimpleNamespace(input_ids=[1] * add_special_tokens + list(map(ord, string)))

    def apply_chat_template(self, messages, **_):
        return "".join(f"<{one['role']}>{one['content']}" for one in messages)


def read(path, count=1000, length=33):
    samples = text.read(path, Tokenizer(), count, length)
    assert all(one[0] == 1 and len(one) <= length for part in samples for one in part)
    return ["".join(chr(token) for one in part for token in one[1:]) for part in samples]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_plain_text_and_json_lines(tmp_path, encoding, newline):
    prose = "\n{Grüße}, 世界\u2028!\n" * 20
    (tmp_path / "a.txt").write_text(prose, encoding, newline=newline)
    held = len(prose) // 16
    assert read(tmp_path / "a.txt") == [prose[:-held], prose[-held:]]

    messages = [{"role": "user", "content": "é\u2028?"}, {"role": "assistant", "content": "Yes"}]
    records = [{"messages": messages}, {"text": "More", "id": 1}, messages] * 4
    lines = "\n" + "\n\n".join(json.dumps(one, ensure_ascii=False) for one in records)
    chat = "<user>é\u2028?<assistant>Yes"
    for name in ("b.jsonl", "no suffix"):
        (tmp_path / name).write_text(lines, encoding, newline=newline)
        assert "".join(read(tmp_path / name)) == f"{chat}More${chat}" * 4


def test_what_is_held_out_follows_the_samples_and_the_rest_is_not_read(tmp_path):
    start = "".join(map(chr, range(0x100, 0x100 + 32 * 104)))
    (tmp_path / "a").write_bytes(start.encode() + b"x\n" * (2 << 20) + b"\xff")
    assert read(tmp_path / "a", 100) == [start[:3200], start[3200:]]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"", "gives 0 tokens; at least 64"),
        ("a.txt", "text".encode("utf-16") * 50, "is not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": ', "line 3: not one JSON value"),
        ("a.json", b'[\n{"text": "a"}\n]', "line 1: not one JSON value"),
        ("a.txt", b'{"prompt": "a"}', 'line 1: it has neither a list "messages"'),
        ("a.jsonl", b'[{"role": "user", "content": null}]', 'with "role" and "content"'),
        ("a.jsonl", b'{"messages": ["a"]}', "line 1: each message must be an object"),
    ],
)
def test_a_bad_text_is_named(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        read(tmp_path / name)


@pytest.fixture
def model(tmp_path):
    values = np.random.default_rng(0).standard_normal((4, 128, 128), np.float32).astype("e")
    return write_model(tmp_path / "in", [dict(zip(NAMES, values, strict=True))])


def test_quantctl_searches_and_compares(server, model, tmp_path):
    command = ["quantize", model, tmp_path / "out", "--scheme", "int4"]
    server.quantctl(*command, "--method", "Search")
    with quantd.Client(server.address) as client:
        w = read_model(model)[NAMES[0]]
        expected = client.quantize(w, "int4", method="search", signed_scales=True)
    assert np.array_equal(
        read_model(tmp_path / "out")[NAMES[0] + "_scale"], expected.parts["scales"]
    )
    for other in ([], ["--method=search", "--no-signed-scales"]):
        assert "with other options" in server.quantctl(*command, *other, code=1)
    for flag, signed in (("--signed-scales", True), ("--no-signed-scales", False)):
        server.quantctl(
            "quantize", model, tmp_path / flag, "--scheme=int4", "--method=search", flag
        )
        assert (read_model(tmp_path / flag)[NAMES[0] + "_scale"].min() < 0) == signed
    assert "quantd calibrate" in server.quantctl(*command, "--method=gptq", code=2)
    assert "needs --method search" in server.quantctl(*command, "--signed-scales", code=2)
    assert "not int8" in server.quantctl(*command[:-1], "int8", "--method=search", code=1)

    command = ["compare", model, "--scheme=nf4", "--method", "nearest", "--method", "search"]
    nearest, searched = json.loads(server.quantctl(*command, "--json"))["schemes"]
    assert (nearest["method"], searched["method"]) == ("nearest", "search")
    assert searched["relative_error"] < 0.98 * nearest["relative_error"]
    assert " by search" in server.quantctl(*command)


def test_the_converter_stores_parts_only_for_the_values_that_they_are_of(server, model, tmp_path):
    folder, out, original = tmp_path / "work", tmp_path / "out", read_model(model)
    folder.mkdir()
    (folder / "recipe").write_text("one")
    options = ["--scheme", SCHEME, "--method=search"]
    command = ["quantize", model, out, *options, "--calibration", folder]

    def plan():
        server.quantctl(*command, "--dry-run")
        return json.loads((folder / "plan.json").read_text())

    assert not plan()["finished"]
    matrices = {one["name"]: one["matrices"][0] for one in plan()["tensors"]}
    assert matrices[NAMES[1]]["sha256"] == hashlib.sha256(original[NAMES[1]]).hexdigest()
    with quantd.Client(server.address) as client:
        parts = client.quantize(original[NAMES[1]], SCHEME).parts
    named = {f"{matrices[NAMES[1]]['key']}/{name}": part for name, part in parts.items()}
    save_file({key: part[1:] for key, part in named.items()}, folder / "a.safetensors")
    assert "lacks its part 'codes', or has it in another form" in server.quantctl(*command, code=1)
    save_file(named, folder / "a.safetensors")
    assert server.quantctl(*command).count("calibrated\n") == 1

    server.quantctl("quantize", model, tmp_path / "searched", *options)
    keys = [NAMES[1] + suffix for suffix in ("_packed", "_scale", "_zero_point")]
    expected = read_model(tmp_path / "searched") | dict(zip(keys, parts.values(), strict=True))
    np.testing.assert_equal(read_model(out), expected)
    assert plan()["finished"]
    before = contents(out)
    (folder / "recipe").write_text("another")
    assert "with other options" in server.quantctl(*command, code=1)
    assert contents(out) == before
