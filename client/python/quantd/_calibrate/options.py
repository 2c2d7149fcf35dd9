"""The command's arguments. To read them needs no PyTorch."""

import argparse
import os
from pathlib import Path

from quantd import Client, Tls

_TLS = ("tls_ca", "tls_cert", "tls_key", "tls_server_name")
_REPEATED = {
    "rule": ("REGEX=SPEC", "another scheme for these tensors"),
    "include": ("REGEX", "quantize these tensors only"),
    "exclude": ("REGEX", "leave these tensors as they are"),
}


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def define(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model's directory, or its id on the Hugging Face hub")
    add("out", metavar="OUT", type=Path, help="the directory to write, or with --like the file")
    add("--scheme", metavar="SPEC", required=True, help="such as int4:group=64,symmetric=false")
    about = "the model's unquantized GGUF file. OUT is then that file, in a mix such as Q4_K_M"
    add("--like", metavar="F16.gguf", type=Path, help=about)
    about = 'UTF-8: plain text, or JSON lines that each have "messages" or "text"'
    add("--text", metavar="FILE", type=Path, required=True, help=about)
    add("--samples", type=_positive, default=128, help="the most to take (default: %(default)s)")
    add("--length", type=_positive, default=2048, help="tokens in each (default: %(default)s)")
    for name, (metavar, about) in _REPEATED.items():
        add(f"--{name}", metavar=metavar, action="append", default=[], help=about)
    about = "whether symmetric int4 may have negative scales"
    add("--signed-scales", action=argparse.BooleanOptionalAction, default=True, help=about)
    add("--force", action="store_true", help="write a model that no engine is known to load")
    add("--device", default="cpu", help="for the model's blocks (default: %(default)s)")
    add("--quantctl", metavar="PATH", default="quantctl", help="(default: found on the PATH)")
    add("--server", metavar="ADDR", default="127.0.0.1:50051", help="(default: %(default)s)")
    add("--tls", action="store_true", help="use TLS; every --tls-* option implies it")
    for name in _TLS:
        add(_flag(name), help="as in quantctl")
    add("--token-file", help="a file with a bearer token; or set QUANTD_TOKEN")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _flags(arguments: argparse.Namespace, *names: str) -> list[str]:
    """Each value is joined to its flag, so that none is taken for a flag itself."""
    flags = []
    for name in names:
        value = getattr(arguments, name)
        for one in filter(None, value if isinstance(value, list) else [value]):
            flags.append(_flag(name) if one is True else f"{_flag(name)}={one}")
    return flags


def recipe_flags(arguments: argparse.Namespace) -> list[str]:
    """Those for quantctl on which the output depends."""
    signs = "--signed-scales" if arguments.signed_scales else "--no-signed-scales"
    return [*_flags(arguments, "scheme", *_REPEATED), signs]


def other_flags(arguments: argparse.Namespace) -> list[str]:
    return _flags(arguments, "force", "server", "tls", *_TLS, "token_file")


def connect(arguments: argparse.Namespace) -> Client:
    files = [getattr(arguments, name) for name in _TLS]
    token = None if arguments.token_file else os.environ.get("QUANTD_TOKEN", "").strip() or None
    tls = Tls(*files) if arguments.tls or any(files) else None
    return Client(arguments.server, tls=tls, token=token, token_file=arguments.token_file)
