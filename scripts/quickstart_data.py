"""The quickstart's small tensor chores, with nothing but the standard library."""

import json
import math
import random
import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

Rows = Sequence[Sequence[float]]

WIDTHS = {"F32": 4, "F16": 2, "BF16": 2}
# The rows of the weights over which the error is measured, since this arithmetic is slow.
CHECKED_OUTPUTS = 256


def _header(path: str) -> tuple[dict[str, Any], int]:
    with Path(path).open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        return json.loads(file.read(length)), 8 + length


def _encode(dtype: str, value: float) -> bytes:
    return struct.pack("<e" if dtype == "F16" else "<f", value)[-WIDTHS[dtype] :]


def _decode(dtype: str, data: bytes) -> float:
    return float(
        struct.unpack("<e", data)[0]
        if dtype == "F16"
        else struct.unpack("<f", data.rjust(4, b"\0"))[0]
    )


def _read(path: str, name: str) -> Rows:
    header, start = _header(path)
    dtype, (rows, cols) = header[name]["dtype"], header[name]["shape"]
    with Path(path).open("rb") as file:
        file.seek(start + header[name]["data_offsets"][0])
        return [
            [_decode(dtype, file.read(WIDTHS[dtype])) for _ in range(cols)]
            for _ in range(min(rows, CHECKED_OUTPUTS))
        ]


def _write_random(path: str, dtype: str, shapes: Mapping[str, Sequence[int]], size: float) -> None:
    generator = random.Random(0)
    header, data = {}, bytearray()
    for name, shape in shapes.items():
        start = len(data)
        for _ in range(math.prod(shape)):
            data += _encode(dtype, generator.gauss(0, size))
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    Path(path).write_bytes(struct.pack("<Q", len(text)) + text + data)


def generate(out: str) -> None:
    """Writes a stand-in for a model."""
    shapes = {"up.weight": (1024, 512), "up.bias": (1024,), "down.weight": (512, 1024)}
    _write_random(out, "F16", shapes, 0.02)


def activations(model: str, quantized: str, out: str) -> None:
    """Writes an input for the model's last quantized matrix, and prints that matrix's name."""
    record = json.loads(_header(quantized)[0]["__metadata__"]["quantd"])["tensors"]
    header = _header(model)[0]
    name = max(name for name in record if name in header and header[name]["dtype"] in WIDTHS)
    _write_random(out, header[name]["dtype"], {"x": (4, header[name]["shape"][1])}, 1)
    print(name)


def product_error(weights: str, name: str, x: str, y: str) -> None:
    """Prints how far y is from the product of x and the named weights."""
    outputs = _read(weights, name)
    exact, got = list[float](), list[float]()
    for x_row, y_row in zip(_read(x, "x"), _read(y, "y"), strict=True):
        exact += (math.fsum(a * b for a, b in zip(x_row, w, strict=True)) for w in outputs)
        got += y_row[: len(outputs)]
    print(f"{math.dist(got, exact) / (math.hypot(*exact) or 1):.2g}")


COMMANDS: dict[str, Callable[..., None]] = {
    "generate": generate,
    "activations": activations,
    "product_error": product_error,
}

if __name__ == "__main__":
    COMMANDS[sys.argv[1]](*sys.argv[2:])
