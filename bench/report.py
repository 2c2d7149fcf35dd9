#!/usr/bin/env python3
"""Draws the tables and the chart in docs/ from the benchmarks' results."""

import argparse
import json
import re
import statistics
from pathlib import Path
from typing import Any

import matmul_report
from cells import Results, ratio_of, table_of

DOCS = Path(__file__).parents[1] / "docs"
# For each byte of f16 in the bulk calls: 4 bits a value, and two f16 for each 64.
BOTH_DIRECTIONS = 1 + (4 + 32 / 64) / 16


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
        return table_of(["Scheme", "Quantize", "Dequantize"], ([r[0], r[1], r[3]] for r in rows))
    table = table_of(["Scheme", "Quantize", "Peer", "Dequantize", "Peer"], rows)
    return f"{table}\n\nA device-to-device copy moves {results['copy_gbps']:,.0f} GB/s."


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
            ratio_of(r["peer_us"] / ours),
        ]

    head = ["Operation", "Scheme", "Type", "quantd", "Allocating", "Peer", "", "Speed-up"]
    table = table_of(head, map(row, results["cpu"]))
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
        f"{table_of(['GB/s of f16', 'Quantize', 'Dequantize'], rows)}\n\n"
        f"Counting the quantized bytes too, C++ over TCP moves {up:.0%} and {down:.0%} of the "
        "sink's bytes."
    )


def on_gpu(figures: Results) -> str:
    labels = {"gpu": "Shared device memory", "gpu_peer": "bitsandbytes", "gpu_tcp": "Over TCP"}
    rows = (
        [label, figures[f"{name}_quantize_us"], figures[f"{name}_dequantize_us"]]
        for name, label in labels.items()
    )
    return table_of(["", "Quantize", "Dequantize"], rows)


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
    return table_of(["", "p50", "p99", "Calls a second"], rows)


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
    return table_of(
        ["", "Seconds", "Speed-up"],
        ([name, f"{x:.2f}", f"{peer / x:.1f}×"] for name, x in times.items()),
    )


def perplexity(records: list[dict[str, Any]]) -> str:
    figures = {(r["scheme"], r["method"]): f"{r['perplexity']:.2f}" for r in records}
    return table_of(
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
    return table_of(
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

    return table_of(
        ["Mix", "Importance", "`quantctl`", "`llama-quantize`", "Speed-up"], map(row, records)
    )


def gptq(records: list[dict[str, Any]]) -> str:
    def row(r: Results) -> list[object]:
        work = {"solve": "Solve, {n} × {k}", "hessian": "Hessian, K = {k}", "block": "A block"}
        times = [f"{one:,.0f}" if one > 99 else f"{one:.3g}" for one in (r["ms"], r["peer_ms"])]
        errors = f"{r['error']:.2f} / {r['peer_error']:.2f}" if "error" in r else ""
        return [work[r["work"]].format(**r), *times, f"{r['peer_ms'] / r['ms']:.1f}×", errors]

    head = ["Work", "quantd, ms", "llm-compressor, ms", "Speed-up", "Their errors, %"]
    return table_of(head, map(row, records))


def offload(records: list[dict[str, Any]]) -> str:
    def row(r: Results) -> list[object]:
        own, other = r["ms"], r["baseline_ms"]
        return [r["work"], f"{own:.3g}", r["baseline"], f"{other:.3g}", f"{own / other:.2f}×"]

    return table_of(["Work", "ms", "Beside", "ms", "Time"], map(row, records))


def tables(results: Results) -> dict[str, str]:
    return matmul_report.tables(results) | {
        "codecs": codecs(results),
        "block_codecs": codecs(results, "block_codecs"),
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
        "searches": table_of(
            ["Type", "Plain", "With importance"],
            ([f"`{r['scheme']}`", r["plain"], r["importance"]] for r in results["searches"]),
        ),
        "offload": offload(results["offload"]),
        "residence": ", ".join(f"`{name}` {x:.2f}" for name, x in results["residence"].items())
        + ".",
        "method_times": table_of(
            ["Method", "Scheme", "Seconds"],
            ([r["method"], f"`{r['scheme']}`", f"{r['s']:.1f}"] for r in results["method_times"]),
        ),
    }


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
    matmul_report.chart(results["four_bit"], DOCS / "matmul.png")


if __name__ == "__main__":
    main()
