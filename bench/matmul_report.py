"""The tables and the chart of the GPU's matmuls."""

import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from cells import Results, ratio_of, table_of, text_of

PEERS = {"humming_us": "Humming", "marlin_us": "Marlin", "machete_us": "Machete"}
FURTHEST = 8


def _shape(record: Results) -> str:
    return f"{record['n']} × {record['k']}"


def _by(key: Callable[[Results], str], records: Iterable[Results]) -> dict[str, list[Results]]:
    groups: dict[str, list[Results]] = {}
    for record in records:
        groups.setdefault(key(record), []).append(record)
    return groups


def _grid(corner: str, rows: dict[str, list[Results]], cell: Callable[[Results], str]) -> str:
    batches = sorted({r["m"] for cells in rows.values() for r in cells})
    texts = {name: {r["m"]: cell(r) for r in cells} for name, cells in rows.items()}
    head = [corner, *(f"M = {m}" for m in batches)]
    return table_of(head, ([name, *map(row.get, batches)] for name, row in texts.items()))


def _figures(record: Results, *keys: str) -> str:
    return " / ".join(text_of(record[key]) for key in keys if key in record)


def _leads(ratios: dict[str, list[float]]) -> str:
    rows = (
        [label, *map(ratio_of, (statistics.geometric_mean(some), min(some), max(some)))]
        for label, some in ratios.items()
    )
    return table_of(["Speed", "Geometric mean", "Worst", "Best"], rows)


def four_bit(records: list[Results]) -> str:
    def best(r: Results) -> str:
        return min(PEERS, key=lambda peer: r[peer])

    def cell(r: Results) -> str:
        return _figures(r, "us", best(r)) + {"marlin_us": "ᵃ", "machete_us": "ᵇ"}.get(best(r), "")

    ratios = {"Over each cell's best peer": [r[best(r)] / r["us"] for r in records]}
    ratios |= {f"Over {name}": [r[key] / r["us"] for r in records] for key, name in PEERS.items()}
    sides = _by(lambda r: "M up to 16" if r["m"] <= 16 else "M from 48", records)
    for label, ours, theirs in (
        ("Over dense f16", "us", "dense_us"),
        ("Portable over Marlin", "portable_us", "marlin_us"),
    ):
        ratios |= {f"{label}, {side}": [r[theirs] / r[ours] for r in sides[side]] for side in sides}
    return f"{_leads(ratios)}\n\n{_grid('N × K', _by(_shape, records), cell)}"


def cliffs(records: list[Results]) -> str:
    def cell(r: Results) -> str:
        return f"{_figures(r, 'us', 'dense_us')} ({ratio_of(r['us'] / r['tuned_us'])})"

    return _grid("", _by(lambda r: r["case"], records), cell)


def at_random(records: list[Results]) -> str:
    def row(r: Results) -> list[object]:
        scheme = f"`{r['scheme']}`" + ("" if r["transpose"] else ", `transpose=false`")
        problem = [scheme, f"{r['dtype']}, {r['x']}", _shape(r), r["m"]]
        return [*problem, r["us"], r["floor_us"], r["dense_us"]]

    ratios = {
        f"Over {label}": [r[key] / r["us"] for r in records]
        for label, key in (("the floor", "floor_us"), ("a dense product", "dense_us"))
    }
    furthest = sorted(records, key=lambda r: r["floor_us"] / r["us"])[:FURTHEST]
    head = ["Furthest from the floor", "Weights, `x`", "N × K", "M", "quantd", "Floor", "Dense"]
    return f"{_leads(ratios)}\n\n{table_of(head, map(row, furthest))}"


def fp8(records: list[Results], peers: dict[str, str]) -> str:
    def cell(r: Results) -> str:
        return f"{text_of(r['quantize_us'])} + {_figures(r, 'us', *peers)}"

    ratios = {f"Over {name}": [r[key] / r["us"] for r in records] for key, name in peers.items()}
    return f"{_grid('N × K', _by(_shape, records), cell)}\n\n{_leads(ratios)}"


def experts(records: list[Results]) -> str:
    lines = {"us": "quantd", "portable_us": "quantd, portable", "humming_us": "Humming"}
    rows = [[label, *(r[key] for r in records)] for key, label in lines.items()]
    rows.append(["Speed over Humming", *(ratio_of(r["humming_us"] / r["us"]) for r in records)])
    return table_of(["Tokens", *(str(r["tokens"]) for r in records)], rows)


def _against(records: list[Results], key: str) -> str:
    return _grid("N × K", _by(_shape, records), lambda r: _figures(r, "us", key))


def other_formats(results: Results) -> str:
    def row(r: Results) -> list[object]:
        share = r["weight_bytes"] / r["us"] / 1e3 / results["copy_gbps"]
        return [f"`{r['scheme']}`", r["m"], r["us"], f"{share:.0%}"]

    return table_of(["Scheme", "M", "µs", "Of copy bandwidth"], map(row, results["other_formats"]))


def ggml_matmuls(records: list[dict[str, Any]]) -> str:
    def cell(r: Results) -> str:
        affine = r["affine_us"] / r["affine_weight_bytes"]
        return f"{r['us']:.1f} ({ratio_of(r['us'] / r['weight_bytes'] / affine)})"

    rows: dict[tuple[str, int], dict[str, str]] = {}
    for r in records:
        rows.setdefault((_shape(r), r["m"]), {})[f"`{r['scheme']}`"] = cell(r)
    head = ["N × K", "M", *next(iter(rows.values()))]
    return table_of(head, ([*key, *cells.values()] for key, cells in rows.items()))


def fp4_matmuls(records: list[dict[str, Any]]) -> str:
    rows: dict[tuple[str, int], list[str]] = {}
    leads: dict[str, list[float]] = {}
    for r in records:
        rows.setdefault((_shape(r), r["m"]), []).append(
            _figures(r, "us", "humming_us", "marlin_us")
        )
        best = min(r["humming_us"], r["marlin_us"])
        leads.setdefault(f"`{r['scheme']}`", []).append(best / r["us"])
    table = table_of(["N × K", "M", *leads], ([*key, *cells] for key, cells in rows.items()))
    means = "; ".join(
        f"{name} {ratio_of(statistics.geometric_mean(lead))}, and at worst {ratio_of(min(lead))}"
        for name, lead in leads.items()
    )
    return f"{table}\n\nSpeed over the better peer in each cell, by geometric mean: {means}."


def tables(results: Results) -> dict[str, str]:
    w8a8_peers = {
        "scaled_mm_us": "`_scaled_mm`",
        "scaled_mm_fast_us": "`_scaled_mm` with `use_fast_accum`",
        "cutlass_us": "CUTLASS",
    }
    return {
        "four_bit": four_bit(results["four_bit"]),
        "cliffs": cliffs(results["cliffs"]),
        "random": at_random(results["random"]),
        "fp8_w8a8": fp8(results["fp8_w8a8"], w8a8_peers),
        "fp8_w4a8": fp8(results["fp8_w4a8"], {"cutlass_us": "CUTLASS", "humming_us": "Humming"}),
        "experts": experts(results["experts"]),
        "nf4": _against(results["nf4"], "bitsandbytes_us"),
        "other_formats": other_formats(results),
        "w8a8": _against(results["w8a8"], "int_mm_us"),
        "prepack": table_of(["N × K", "µs"], ([_shape(r), r["us"]] for r in results["prepack"])),
        "ggml_matmuls": ggml_matmuls(results["ggml_matmuls"]),
        "fp4_matmuls": fp4_matmuls(results["fp4_matmuls"]),
    }


def chart(records: list[Results], path: Path) -> None:
    shapes = _by(_shape, records)
    figure, axes = plt.subplots(2, len(shapes) // 2, figsize=(12, 6), sharey=True, layout="tight")
    lines = {"us": "quantd", "portable_us": "quantd, portable"} | PEERS
    for axis, (shape, cells) in zip(axes.flat, shapes.items(), strict=True):
        for key, label in lines.items():
            ratios = [cell["dense_us"] / cell[key] for cell in cells]
            axis.plot([c["m"] for c in cells], ratios, "o-" if key == "us" else ".--", label=label)
        axis.axhline(1, color="gray", linewidth=0.8)
        axis.set(xscale="log", xlabel="M", title=f"N × K = {shape}")
    for axis in axes[:, 0]:
        axis.set_ylabel("speed-up over dense f16")
    axes[0, 0].legend(frameon=False, fontsize=8)
    figure.savefig(path, dpi=100)
