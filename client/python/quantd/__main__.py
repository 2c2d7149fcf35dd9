"""`python -m quantd verify` and `python -m quantd calibrate`."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

from quantd import QuantdError
from quantd._calibrate import options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m quantd")
    commands = parser.add_subparsers(required=True, dest="command")
    about = "Quantize a model for the least error on a text"
    calibrate = commands.add_parser("calibrate", help=about, description=about)
    calibrate.set_defaults(run=_calibrate)
    options.define(calibrate)
    about = "Load a model and its conversion in the real loader, and compare them"
    verify = commands.add_parser("verify", help=about, description=about)
    verify.set_defaults(run=_verify)
    verify.add_argument("original", metavar="ORIGINAL", help="a directory, or a cached model's id")
    verify.add_argument("converted", metavar="CONVERTED", help="the same")
    verify.add_argument(
        "--text", type=Path, metavar="FILE", help="UTF-8; 512 tokens of it are read"
    )
    verify.add_argument("--device", default="cpu", help="for transformers (default: %(default)s)")
    verify.add_argument("--max-error", type=float, default=0.6, help="(default: %(default)s)")
    verify.add_argument("--max-kl", type=float, default=1.0, help="in nats (default: %(default)s)")
    verify.add_argument("--json", action="store_true", help="print the report as JSON")
    return parser


def _calibrate(arguments: argparse.Namespace) -> list[str]:
    from quantd._calibrate import command

    command.run(arguments)
    return []


def _folder(name: str) -> Path:
    import huggingface_hub

    if (Path(name) / "config.json").is_file():
        return Path(name)
    try:
        return Path(
            huggingface_hub.hf_hub_download(name, "config.json", local_files_only=True)
        ).parent
    except (ValueError, OSError):
        raise ValueError(
            f"{name!r} is no directory with a config.json, and no cached model"
        ) from None


def _verify(arguments: argparse.Namespace) -> list[str]:
    """Prints the report, and returns the faults."""
    from quantd import _loaders, _verify

    original, converted = _folder(arguments.original), _folder(arguments.converted)
    text = arguments.text and arguments.text.read_text("utf-8-sig")
    try:
        expected = _verify.reference(original, _loaders.is_mlx(converted), text, arguments.device)
    except Exception as error:
        return [f"the original does not run: {error!r}"]
    try:
        report = _verify.compare(expected, converted, arguments.device)
    except Exception as error:
        return [f"the converted model does not run: {error!r}"]
    fields = dataclasses.asdict(report)
    if arguments.json:
        print(json.dumps(fields))
    for name, value in fields.items():
        if not arguments.json and value is not None:
            shown = f"{value:.4g}" if isinstance(value, float) else value or "none"
            print(f"{name.replace('_', ' ').replace('kl', 'KL'):16} {shown}")
    return report.faults(arguments.max_error, arguments.max_kl)


def main() -> None:
    arguments = _parser().parse_args()
    try:
        faults = arguments.run(arguments)
    except ImportError as error:
        faults = [f"{error}; install quantd[{arguments.command}]"]
    except (ValueError, OSError, QuantdError) as error:
        faults = [str(error)]
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(f"quantd {arguments.command}: {'; '.join(faults)}" if faults else 0)


if __name__ == "__main__":
    main()
