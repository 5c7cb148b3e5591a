"""Medians and their spread, as data and as tables."""

import statistics
from collections.abc import Iterable
from typing import Any

from .field import FIELD, SETTINGS
from .heat import Heat


def spread(values: Iterable[float]) -> dict[str, float]:
    ordered = sorted(values)
    figures = {"median": statistics.median(ordered), "least": ordered[0], "most": ordered[-1]}
    return {key: float(f"{value:.4g}") for key, value in figures.items()}


def summarize(heat: Heat) -> dict[str, Any]:
    work = heat.workload
    rates = {
        name: [sample.bytes / sample.seconds / 1e9 for sample in samples]
        for name, samples in heat.samples.items()
    }

    def best(kind: str, setting: str) -> str | None:
        names = [c.name for c in FIELD if c.kind == kind and setting in c.settings]
        finished = [name for name in names if name in rates]
        return max(finished, key=lambda name: statistics.median(rates[name]), default=None)

    ratios: dict[str, dict[str, Any]] = {}
    for setting in SETTINGS:
        for kind in ("peer", "ceiling", "release"):
            if (ours := best("kvlane", setting)) and (theirs := best(kind, setting)):
                rounds = (a / b for a, b in zip(rates[ours], rates[theirs], strict=True))
                ratios.setdefault(setting, {})[kind] = {"name": theirs, **spread(rounds)}

    contestants = {
        name: {
            "gb_per_second": spread(rates[name]),
            "milliseconds": spread(work.bytes / rate / 1e6 for rate in rates[name]),
            "cpu_seconds_per_gb": spread(s.cpu_seconds / s.bytes * 1e9 for s in samples),
            "share_moved": round(samples[0].bytes / work.bytes, 4),
            "rounds": [float(f"{rate:.4g}") for rate in rates[name]],
        }
        for name in (c.name for c in FIELD)
        if (samples := heat.samples.get(name))
    }
    return {
        "workload": work.name,
        "bytes": work.bytes,
        "run_bytes": work.run_bytes,
        "contestants": contestants,
        "ratios": ratios,
        "failures": heat.failures,
    }


def _show(figure: dict[str, float]) -> str:
    return f"{figure['median']:.3g} ({figure['least']:.3g}-{figure['most']:.3g})"


def table(summary: dict[str, Any]) -> str:
    size = f"{summary['bytes'] / 2**20:,.0f} MiB in runs of {summary['run_bytes']:,} B"
    lines = [f"{summary['workload']}: {size}", f"  {'':26}{'GB/s':28}{'ms':>9}{'CPU s/GB':>10}"]
    for name, row in summary["contestants"].items():
        share = f"  on {row['share_moved']:.1%} of it" if row["share_moved"] < 1 else ""
        lines.append(
            f"  {name:26}{_show(row['gb_per_second']):28}{row['milliseconds']['median']:9.1f}"
            f"{row['cpu_seconds_per_gb']['median']:10.2f}{share}"
        )
    lines += [f"  {name:26}didn't finish: {why}" for name, why in summary["failures"].items()]
    for setting, ratios in summary["ratios"].items():
        against = (f"{_show(ratio)} times {ratio['name']}" for ratio in ratios.values())
        lines.append(f"  => {setting}: {'; '.join(against)}")
    return "\n".join(lines) + "\n"
