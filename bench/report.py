#!/usr/bin/env python3
"""Draws the tables and the chart in docs/ from the benchmarks' results."""

import argparse
import json
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

Results = dict[str, Any]

DOCS = Path(__file__).parents[1] / "docs"
AFFINE = "affine:bits=4,group=128"
VARIANTS = ((AFFINE, "f16"), (AFFINE, "bf16"), ("int4", "f16"), ("int4", "bf16"))
# For each byte of f16 in the bulk calls: 4 bits a value, and two f16 for each 64.
BOTH_DIRECTIONS = 1 + (4 + 32 / 64) / 16
PEERS = ("tinygemm", "gemlite", "bitsandbytes")


def _text(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:,.0f}" if cell >= 100 else f"{cell:.1f}"
    return "" if cell is None else str(cell)


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(map(_text, line)) + " |" for line in lines)


def _times(ratio: float) -> str:
    return f"{ratio:.2f}×"


def _shape(record: Results) -> str:
    return f"{record['n']} × {record['k']}"


def _cells(results: Results) -> list[Results]:
    """One entry for each shape and M, with our variants' times."""
    cells: dict[tuple[int, int], Results] = {}
    for record in results["four_bit"]:
        cell = cells.setdefault((record["n"], record["m"]), record | {"ours": {}})
        cell["ours"][record["scheme"], record["dtype"]] = record["us"]
    return list(cells.values())


def codecs(results: Results, suite: str = "codecs") -> str:
    def cell(scheme: str, op: str) -> list[str]:
        for record in results[suite]:
            if (record["scheme"], record["op"]) == (scheme, op):
                peer = f"{record['peer_gbps']:,.0f} ({record['peer']})" if "peer" in record else ""
                return [
                    f"{record['gbps']:,.0f} ({record['gbps'] / results['copy_gbps']:.0%})",
                    peer,
                ]
        return ["", ""]

    schemes = dict.fromkeys(record["scheme"] for record in results[suite])
    rows = ([f"`{s}`", *cell(s, "quantize"), *cell(s, "dequantize")] for s in schemes)
    if suite != "codecs":
        return _table(["Scheme", "Quantize", "Dequantize"], ([r[0], r[1], r[3]] for r in rows))
    table = _table(["Scheme", "Quantize", "Peer", "Dequantize", "Peer"], rows)
    return f"{table}\n\nA device-to-device copy moves {results['copy_gbps']:,.0f} GB/s."


def four_bit(results: Results) -> str:
    cells = _cells(results)
    head = ["N × K", "M", "affine f16", "affine bf16", "int4 f16", "int4 bf16", "dense f16"]
    rows = (
        [_shape(cell), cell["m"], *(cell["ours"][variant] for variant in VARIANTS)]
        + [cell.get(f"{name}_us") for name in ("dense", *PEERS)]
        for cell in cells
    )
    return _table([*head, "tinygemm", "GemLite", "bitsandbytes NF4"], rows)


def _against(records: Iterable[Results], key: str, name: str) -> str:
    rows = ([_shape(r), r["m"], r["us"], r[key], _times(r[key] / r["us"])] for r in records)
    return _table(["N × K", "M", "quantd", name, "Speed-up"], rows)


def other_formats(results: Results) -> str:
    def row(r: Results) -> list[object]:
        share = r["weight_bytes"] / r["us"] / 1e3 / results["copy_gbps"]
        return [f"`{r['scheme']}`", r["m"], r["us"], f"{share:.0%}"]

    return _table(["Scheme", "M", "µs", "Of copy bandwidth"], map(row, results["other_formats"]))


def cpu(results: Results) -> str:
    def row(r: Results) -> list[object]:
        ours = r.get("allocating_us", r["us"])
        times = (r["us"], r.get("allocating_us"), r["peer_us"])
        cells = (time and f"{time / 1e3:.1f}" for time in times)
        return [
            r["op"],
            f"`{r['scheme']}`",
            r["dtype"],
            *cells,
            r["peer"],
            _times(r["peer_us"] / ours),
        ]

    head = ["Operation", "Scheme", "Type", "quantd", "Allocating", "Peer", "", "Speed-up"]
    table = _table(head, map(row, results["cpu"]))
    return f"{table}\n\nOn {results['cores']} cores of an {results['processor']}."


def bulk(figures: Results) -> str:
    def row(label: str, *names: str) -> list[object]:
        return [label, *(figures[f"{name}_gbps"] for name in names), *[None] * (2 - len(names))]

    def both(label: str, name: str) -> list[object]:
        return row(label, f"{name}_quantize", f"{name}_dequantize")

    rows = [
        row("Bare gRPC sink", "bare_sink"),
        both("C++, TCP", "tcp"),
        both("C++, Unix socket", "unix"),
        both("Python, TCP", "python_tcp"),
        both("Python, TCP, plain client (512 MiB)", "plain"),
        row("Pinned copy, up and down", "pinned_upload", "pinned_download"),
        both("C++, shared memory", "shared"),
        both("Python, shared memory", "python_shared"),
        both("Python, Unix socket, ordinary arrays", "python_staged"),
        both("Local `.cuda()`, bitsandbytes NF4, `.cpu()`", "local"),
    ]
    up, down = (
        figures[f"tcp_{op}_gbps"] * BOTH_DIRECTIONS / figures["bare_sink_gbps"]
        for op in ("quantize", "dequantize")
    )
    return (
        f"{_table(['GB/s of f16', 'Quantize', 'Dequantize'], rows)}\n\n"
        f"Counting the quantized bytes too, C++ over TCP moves {up:.0%} and {down:.0%} of the "
        "sink's bytes."
    )


def on_gpu(figures: Results) -> str:
    labels = {"gpu": "Shared device memory", "gpu_peer": "bitsandbytes", "gpu_tcp": "Over TCP"}
    rows = (
        [label, figures[f"{name}_quantize_us"], figures[f"{name}_dequantize_us"]]
        for name, label in labels.items()
    )
    return _table(["", "Quantize", "Dequantize"], rows)


def small_calls(figures: Results) -> str:
    labels = {
        "bare_echo_1": "Bare echo of 8 KiB",
        "matmul_1": "Matmul",
        "matmul_beside_bulk": "Matmul, beside a bulk Quantize",
        "bare_echo_64": "Bare echo, 64 callers",
        "matmul_64": "Matmul, 64 callers of one `Weights`",
        "matmul_64_apart": "Matmul, 64 callers with a `Weights` each for the same handle",
    }
    rows = [
        [label, *(figures[f"{name}_{unit}"] for unit in ("p50_us", "p99_us", "per_second"))]
        for name, label in labels.items()
    ]
    from_python = {"python": "", "plain": ", plain client", "gpu": ", `x` and `y` on the GPU"}
    for name, how in from_python.items():
        rows.append([f"Matmul from Python{how}", figures[f"{name}_matmul_p50_us"], None, None])
    return _table(["", "p50", "p99", "Calls a second"], rows)


def convert(results: Results) -> str:
    names = {
        "bitsandbytes": "bitsandbytes script",
        "tcp": "quantctl, TCP",
        "local": "quantctl, local socket",
    }
    times = {
        name: statistics.median(results["convert"]["seconds"][way]) for way, name in names.items()
    }
    peer = times[names["bitsandbytes"]]
    return _table(
        ["", "Seconds", "Speed-up"],
        ([name, f"{x:.2f}", f"{peer / x:.1f}×"] for name, x in times.items()),
    )


def perplexity(records: list[dict[str, Any]]) -> str:
    figures = {(r["scheme"], r["method"]): f"{r['perplexity']:.2f}" for r in records}
    return _table(
        ["Scheme", "MiB", "Rounded", "Calibrated"],
        (
            [
                f"`{r['scheme']}`",
                r["mib"],
                *(figures.get((r["scheme"], one), "") for one in ("nearest", "gptq")),
            ]
            for r in records
            if r["method"] == "nearest"
        ),
    )


def layer_errors(records: list[dict[str, Any]]) -> str:
    ways = {
        "nearest": "`nearest`",
        "search": "`search`",
        "importance": "with importance",
        "few": "`gptq`, 256 tokens",
        "gptq": "16,384 tokens",
    }
    return _table(
        ["Model", "Scheme", *ways.values()],
        (
            [
                r["model"].partition("/")[2].partition("-")[0],
                f"`{r['scheme']}`" + ("" if r["signed"] else ", no signed scales"),
                *(f"{r[way]:.2f}" if way in r else "" for way in ways),
            ]
            for r in records
        ),
    )


def llama_quantize(records: list[dict[str, Any]]) -> str:
    def row(r: Results) -> list[object]:
        own, peer = r["quantctl_s"], r["llama_quantize_s"]
        return [
            r["mix"],
            "yes" if r["imatrix"] else "",
            f"{own:.2f}",
            f"{peer:.2f}",
            f"{peer / own:.1f}×",
        ]

    return _table(
        ["Mix", "Importance", "`quantctl`", "`llama-quantize`", "Speed-up"], map(row, records)
    )


def gptq(records: list[dict[str, Any]]) -> str:
    def row(r: Results) -> list[object]:
        work = {"solve": "Solve, {n} × {k}", "hessian": "Hessian, K = {k}", "block": "A block"}
        times = [f"{one:,.0f}" if one > 99 else f"{one:.3g}" for one in (r["ms"], r["peer_ms"])]
        errors = f"{r['error']:.2f} / {r['peer_error']:.2f}" if "error" in r else ""
        return [work[r["work"]].format(**r), *times, f"{r['peer_ms'] / r['ms']:.1f}×", errors]

    head = ["Work", "quantd, ms", "llm-compressor, ms", "Speed-up", "Their errors, %"]
    return _table(head, map(row, records))


def ggml_matmuls(records: list[dict[str, Any]]) -> str:
    def cell(r: Results) -> str:
        affine = r["affine_us"] / r["affine_weight_bytes"]
        return f"{r['us']:.1f} ({_times(r['us'] / r['weight_bytes'] / affine)})"

    rows: dict[tuple[str, int], dict[str, str]] = {}
    for r in records:
        rows.setdefault((_shape(r), r["m"]), {})[f"`{r['scheme']}`"] = cell(r)
    head = ["N × K", "M", *next(iter(rows.values()))]
    return _table(head, ([*key, *cells.values()] for key, cells in rows.items()))


def fp4_matmuls(records: list[dict[str, Any]]) -> str:
    def cell(r: Results) -> str:
        return " / ".join(_text(r[key]) for key in ("us", "humming_us", "marlin_us"))

    rows: dict[tuple[str, int], list[str]] = {}
    leads: dict[str, list[float]] = {}
    for r in records:
        rows.setdefault((_shape(r), r["m"]), []).append(cell(r))
        best = min(r["humming_us"], r["marlin_us"])
        leads.setdefault(f"`{r['scheme']}`", []).append(best / r["us"])
    table = _table(["N × K", "M", *leads], ([*key, *cells] for key, cells in rows.items()))
    means = "; ".join(
        f"{name} {_times(statistics.geometric_mean(lead))}, and at worst {_times(min(lead))}"
        for name, lead in leads.items()
    )
    return f"{table}\n\nSpeed over the better peer in each cell, by geometric mean: {means}."


def offload(records: list[dict[str, Any]]) -> str:
    def row(r: Results) -> list[object]:
        own, other = r["ms"], r["baseline_ms"]
        return [r["work"], f"{own:.3g}", r["baseline"], f"{other:.3g}", f"{own / other:.2f}×"]

    return _table(["Work", "ms", "Beside", "ms", "Time"], map(row, records))


def tables(results: Results) -> dict[str, str]:
    nf4 = (record for record in results["four_bit"] if record["scheme"] == "nf4")
    return {
        "codecs": codecs(results),
        "block_codecs": codecs(results, "block_codecs"),
        "four_bit": four_bit(results),
        "nf4": _against(nf4, "bitsandbytes_us", "bitsandbytes"),
        "other_formats": other_formats(results),
        "w8a8": _against(results["w8a8"], "int_mm_us", "`torch._int_mm`"),
        "cliffs": _against(results["cliffs"], "dense_us", "dense f16"),
        "portable": _against(results["portable"], "dense_us", "dense f16"),
        "prepack": _table(["N × K", "µs"], ([_shape(r), r["us"]] for r in results["prepack"])),
        "cpu": cpu(results),
        "bulk": bulk(results["service"]),
        "small_calls": small_calls(results["service"]),
        "on_gpu": on_gpu(results["service"]),
        "convert": convert(results),
        "perplexity": perplexity(results["perplexity"]),
        "layer_errors": layer_errors(results["layer_errors"]),
        "llama_quantize": llama_quantize(results["llama_quantize"]),
        "llama_quantize_gpu": llama_quantize(results["llama_quantize_gpu"]),
        "gptq": gptq(results["gptq"]),
        "searches": _table(
            ["Type", "Plain", "With importance"],
            ([f"`{r['scheme']}`", r["plain"], r["importance"]] for r in results["searches"]),
        ),
        "ggml_matmuls": ggml_matmuls(results["ggml_matmuls"]),
        "fp4_matmuls": fp4_matmuls(results["fp4_matmuls"]),
        "offload": offload(results["offload"]),
        "method_times": _table(
            ["Method", "Scheme", "Seconds"],
            ([r["method"], f"`{r['scheme']}`", f"{r['s']:.1f}"] for r in results["method_times"]),
        ),
    }


def chart(results: Results, path: Path) -> None:
    cells = _cells(results)
    shapes = dict.fromkeys(map(_shape, cells))
    figure, axes = plt.subplots(1, len(shapes), figsize=(11, 3.4), sharey=True, layout="tight")
    labels = {"gemlite": "GemLite", "bitsandbytes": "bitsandbytes NF4"}
    for axis, shape in zip(axes, shapes, strict=True):
        mine = [cell for cell in cells if _shape(cell) == shape]
        ours = [cell["dense_us"] / cell["ours"][VARIANTS[0]] for cell in mine]
        axis.plot([cell["m"] for cell in mine], ours, "o-", linewidth=2.5, label="quantd")
        for name in PEERS:
            timed = [cell for cell in mine if f"{name}_us" in cell]
            ratios = [cell["dense_us"] / cell[f"{name}_us"] for cell in timed]
            axis.plot([cell["m"] for cell in timed], ratios, ".--", label=labels.get(name, name))
        axis.axhline(1, color="gray", linewidth=0.8)
        axis.set(xscale="log", xlabel="M", title=f"N × K = {shape}")
        axis.set_xticks([cell["m"] for cell in mine], [str(cell["m"]) for cell in mine])
        axis.minorticks_off()
    axes[0].set_ylabel("speed-up over dense f16")
    axes[0].legend(frameon=False, fontsize=8)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="together they must have every suite")
    results: Results = {}
    for path in parser.parse_args().results:
        # A key that is in several files, such as the copy's bandwidth, is the first one's.
        results = json.loads(path.read_text()) | results
    for page in DOCS.glob("*.md"):
        text = page.read_text()
        for name, table in tables(results).items():
            place = f"(<!-- {name} -->\n).*?(<!-- end -->)"
            text = re.sub(place, f"\\1{table}\n\\2", text, flags=re.S)
        page.write_text(text)
    chart(results, DOCS / "matmul.png")


if __name__ == "__main__":
    main()
