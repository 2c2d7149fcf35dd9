"""From a file of text to the samples of tokens that calibrate a model, and those that test it."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

_LEAST_TOKENS = 64
# One part in so many is held out, up to so many samples.
_HELD_SHARE, _MOST_HELD = 16, 4
# Plain text is read in pieces of about so many characters, so that a large file costs no more.
_PIECE = 1 << 20


class Samples(NamedTuple):
    calibration: list[list[int]]
    held_out: list[list[int]]


def _is_record(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except ValueError:
        return False


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict) or "role" not in value:
        return False
    return value.get("content") is not None or "tool_calls" in value


def _record_text(line: str, tokenizer: Any) -> str:
    record = json.loads(line)
    if not isinstance(record, dict):
        record = {"messages": record}
    if isinstance(messages := record.get("messages"), list):
        if not all(map(_is_message, messages)):
            raise ValueError('each message must be an object with "role" and "content"')
        if not tokenizer.chat_template:
            raise ValueError("it has messages, but the model has no chat template")
        tools = record.get("tools") or None
        return str(tokenizer.apply_chat_template(messages, tools=tools, tokenize=False))
    if isinstance(text := record.get("text"), str):
        return text + (tokenizer.eos_token or "\n\n")
    raise ValueError('it has neither a list "messages" nor a string "text"')


def _texts(file: TextIO, path: Path, tokenizer: Any) -> Iterator[str]:
    head = [file.readline(_PIECE * 64)]
    while head[-1].isspace():
        head.append(file.readline(_PIECE * 64))
    if path.suffix.lower() not in (".json", ".jsonl", ".ndjson") and not _is_record(head[-1]):
        text = "".join(head) + file.read(_PIECE)
        yield from (text[at : at + _PIECE] for at in range(0, len(text), _PIECE))
        yield from iter(lambda: file.read(_PIECE), "")
        return
    for number, line in enumerate(itertools.chain(head, file), 1):
        try:
            if line.strip():
                yield _record_text(line, tokenizer)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path}, line {number}: not one JSON value, as each line must be: {error.msg}"
            ) from None
        # A chat template is a program, and can raise anything.
        except Exception as error:
            raise ValueError(f"{path}, line {number}: {error}") from None


def _tokens(path: Path, tokenizer: Any, most: int) -> list[int]:
    tokens: list[int] = []
    try:
        with path.open(encoding="utf-8-sig") as file:
            for text in _texts(file, path, tokenizer):
                tokens += tokenizer(text, add_special_tokens=False, verbose=False).input_ids
                if len(tokens) >= most:
                    break
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 ({error.reason}); save it as that") from None
    return tokens[:most]


def read(path: Path, tokenizer: Any, count: int, length: int) -> Samples:
    """Takes the start of the file. What is held out follows what calibrates."""
    # Some models fail without the token that their tokenizer starts each text with.
    begins = tokenizer("a").input_ids[0] == tokenizer.bos_token_id
    start = [tokenizer.bos_token_id] if begins else []
    if (step := length - len(start)) < 2:
        raise ValueError(f"samples of {length} tokens are too short")
    tokens = _tokens(path, tokenizer, (count + _MOST_HELD) * step)
    if len(tokens) < _LEAST_TOKENS:
        raise ValueError(f"{path} gives {len(tokens)} tokens; at least {_LEAST_TOKENS} are needed")
    end = min(count * step, len(tokens) - min(len(tokens) // _HELD_SHARE, _MOST_HELD * step))

    def cut(run: list[int]) -> list[list[int]]:
        pieces = [run[at : at + step] for at in range(0, len(run) - 1, step)]
        return [piece if piece[:1] == start else start + piece for piece in pieces]

    return Samples(cut(tokens[:end]), cut(tokens[end:]))
