"""Takes a tiny model through quantctl and the real loader, in each exportable scheme."""

import dataclasses
import math
import re
import subprocess
import tempfile
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import from_mlx
import tiny

from quantd import _verify

# With the bits of each.
SCHEMES = {
    "nf4": 4,
    "fp4:nested=true": 4,
    "int4": 4,
    "int4:group=64,symmetric=false": 4,
    "affine": 4,
    "int8": 8,
    "fp8:scale=tensor": 8,
    "fp8:scale=channel": 8,
    "fp8:scale=block": 8,
    "w8": 8,
    "affine:bits=8": 8,
}
MICROSCALED = {
    f"{name}{recipe}": bits
    for recipe in ("", ":recipe=mlx")
    for name, bits in (("nvfp4", 4), ("mxfp4", 4), ("mxfp8", 8))
}
SCHEMES |= MICROSCALED
# The output error that rounding explains. Beyond it, a model has to agree with its own plain copy,
# as it does when rounding has only changed a choice of experts.
_ROUNDING = {4: 0.4, 8: 0.1}
FAR = "it loads, but its output is too far off to vouch for"
NO_ORIGINAL = "the original does not run"


@dataclasses.dataclass
class Trial:
    scheme: str
    # What quantctl said of the loader: "Loads", "Not tried", "Does not load", or "Refused" if it
    # wrote nothing even with --force.
    said: str
    # Why the model is not right, or empty.
    fault: str = ""
    # How much of the linear layers' weights was quantized.
    share: float = 0

    def good(self) -> bool:
        return not self.fault and self.said != "Does not load" and self.share > 0.5


def _for_mlx(scheme: str) -> bool:
    return scheme.startswith("affine") or scheme.endswith("mlx")


def _fault(expected: _verify.Reference, folder: Path, bits: int, quantctl: Sequence[Any]) -> str:
    try:
        report = _verify.compare(expected, folder)
    except (Exception, SystemExit) as error:
        return f"it raises {type(error).__name__}: {textwrap.shorten(str(error), 100)}"
    if keys := report.missing_keys or report.unexpected_keys:
        return f"{'it misses' if report.missing_keys else 'it does not expect'} {keys[0]}"
    if report.output_error <= _ROUNDING[bits]:
        return ""
    plain = folder.with_name(f"{folder.name}.plain")
    subprocess.run([*quantctl, "dequantize", folder, plain], check=True, capture_output=True)
    restored = _verify.reference(plain, report.loader == "mlx-lm")
    sound = not restored.missing - expected.missing and report.output_error < 1.5
    close = sound and _verify.compare(restored, folder).output_error <= _ROUNDING[8]
    return "" if close else FAR


def _linear_weights(model: Any) -> int:
    """The head and the embeddings are left by design."""
    tables = {
        id(module.weight)
        for module in model.modules()
        if "Embedding" in type(module).__name__ and hasattr(module, "weight")
    }
    return sum(
        x.numel()
        for name, x in model.named_parameters()
        if id(x) not in tables
        and tiny.VOCABULARY not in x.shape
        and ((x.ndim == 2 and name.endswith(".weight")) or (x.ndim == 3 and "experts" in name))
    )


def trials(
    model_type: str, quantctl: Sequence[Any], schemes: dict[str, int] = SCHEMES
) -> Iterator[Trial]:
    """`quantctl` is the command, with its server."""
    model = tiny.build(model_type)
    with tempfile.TemporaryDirectory() as name:
        originals = {False: Path(name, "transformers"), True: Path(name, "mlx")}
        model.save_pretrained(originals[False])
        try:
            from_mlx.save_as_published(model, originals[True])
        except (TypeError, AttributeError):
            # Its settings are like none of mlx-lm's models.
            originals[True] = originals[False]
        references: dict[bool, _verify.Reference] = {}
        for number, (scheme, bits) in enumerate(schemes.items()):
            mlx, out = _for_mlx(scheme), Path(name, str(number))
            command = [*quantctl, "quantize", originals[mlx], out, "--scheme", scheme, "--force"]
            done = subprocess.run([*command, "--skip-error"], capture_output=True, text=True)
            if done.returncode != 0:
                yield Trial(scheme, "Refused", done.stderr.strip())
                continue
            loader = "mlx-lm" if mlx else "transformers"
            (said,) = re.findall(
                rf"^(Loads|Not tried|Does not load) in {loader}", done.stdout, re.M
            )
            table = re.split(r"^tensor +shape", done.stdout, flags=re.M)[1]
            rows = re.findall(r"^\S+ +\w+ \[([\d, ]+)\] ", table, re.M)
            count = sum(math.prod(map(int, row.split(","))) for row in rows)
            try:
                if mlx not in references:
                    references[mlx] = _verify.reference(originals[mlx], mlx)
            except (Exception, SystemExit) as error:
                yield Trial(scheme, said, f"{NO_ORIGINAL}: {type(error).__name__}")
                continue
            fault = _fault(references[mlx], out, bits, quantctl)
            yield Trial(scheme, said, fault, count / max(_linear_weights(model), 1))


def summary(results: list[list[Trial]]) -> str:
    """Counts the types by scheme and outcome, as a Markdown table."""
    lines = [
        "| Scheme | Loads, mostly quantized | Loads, mostly not | Flagged | Refused | Silent |"
    ]
    lines.append("| --- " * 6 + "|")
    for scheme in SCHEMES:
        counts = [0] * 5
        for one in (one for found in results for one in found if one.scheme == scheme):
            if one.said in ("Refused", "Does not load"):
                counts[3] += 1
            elif one.fault:
                counts[4 if one.said == "Loads" else 2] += 1
            else:
                counts[0 if one.good() else 1] += 1
        lines.append(f"| `{scheme}` | {' | '.join(map(str, counts))} |")
    return "\n".join(lines)


def record(results: list[Trial], entry: dict[str, Any]) -> None:
    """Brings a type's entry in the table up to date. One whose original does not run is untried."""
    own = [one for one in results if not _for_mlx(one.scheme)]
    entry.pop("tried", None)
    entry.pop("tried_microscaled", None)
    if not own or any(one.fault.startswith(NO_ORIGINAL) for one in own):
        return
    entry["tried"] = entry["tried_microscaled"] = True
    for one in own:
        name = one.scheme.partition(":")[0]
        key = one.scheme if name == "fp8" else name
        if one.fault and one.said in ("Loads", "Not tried"):
            # A random model can be so touchy that rounding alone does that.
            kind = "doubts" if one.fault == FAR else "fails"
            entry.setdefault(kind, {})[key] = f"with a small model of this type, {one.fault}"
