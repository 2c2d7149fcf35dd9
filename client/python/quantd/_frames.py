"""The streaming messages, with one copy of their payload each way.

The protobuf classes would make three. Every such message keeps its chunks in field 15, so this
handles that field and leaves the others to them.
"""

from collections.abc import Iterator

from quantd._arrays import Bytes

_MESSAGE_BYTES = 1 << 20
_CHUNKS = _DATA = 15
_PART, _OFFSET = 1, 2


def _varint(value: int) -> bytes:
    out = bytearray()
    while value >= 0x80:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    out.append(value)
    return bytes(out)


def _delimited(field: int, length: int) -> bytes:
    return _varint(field << 3 | 2) + _varint(length)


def _chunk_head(part: str, offset: int, size: int) -> bytes:
    name = part.encode()
    head = _delimited(_PART, len(name)) + name + _varint(_OFFSET << 3) + _varint(offset)
    head += _delimited(_DATA, size)
    return _delimited(_CHUNKS, len(head) + size) + head


def encode(header: bytes, *groups: dict[str, Bytes]) -> Iterator[bytes]:
    """An operation's messages: one group after another, and each one's parts side by side."""
    pieces: list[bytes | memoryview] = [header]
    held = 0
    for parts in groups:
        steps = -(-sum(data.size for data in parts.values()) // _MESSAGE_BYTES)
        for step in range(steps):
            if held >= _MESSAGE_BYTES // 2:
                yield b"".join(pieces)
                pieces, held = [], 0
            for name, data in parts.items():
                begin, end = data.size * step // steps, data.size * (step + 1) // steps
                pieces += [_chunk_head(name, begin, end - begin), data.data[begin:end]]
                held += end - begin
    yield b"".join(pieces)


def _read_varint(view: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        value |= (view[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if view[at - 1] < 0x80:
            return value, at


def _fields(view: memoryview) -> Iterator[tuple[int, int, memoryview, memoryview]]:
    """Each field's number, its value as an integer and as bytes, and all of its bytes."""
    at = 0
    while at < len(view):
        start = at
        tag, at = _read_varint(view, at)
        if tag & 7 in (0, 2):
            number, at = _read_varint(view, at)
            size = number if tag & 7 == 2 else 0
        else:
            number, size = 0, 8 if tag & 7 == 1 else 4
        at += size
        yield tag >> 3, number, view[at - size : at], view[start:at]


def decode(message: bytes) -> tuple[bytes, list[tuple[str, int, memoryview]]]:
    """The fields other than chunks, and each chunk's part, offset and data."""
    rest, chunks = [], []
    for field, _, value, whole in _fields(memoryview(message)):
        if field != _CHUNKS:
            rest.append(whole)
            continue
        part, offset, data = "", 0, value[:0]
        for inner, number, content, _ in _fields(value):
            if inner == _PART:
                part = str(content, "utf-8")
            elif inner == _OFFSET:
                offset = number
            elif inner == _DATA:
                data = content
        chunks.append((part, offset, data))
    return b"".join(rest), chunks
