"""Speed by run length, on one host and over TCP."""

from pathlib import Path
from typing import Any, TypeAlias

from .field import FIELD, MAPPED, OWN, TCP

# Each line is the best of the contestants whose names start so. Then its label, colour and style.
Line: TypeAlias = tuple[str | tuple[str, ...], str, str, str]
LINES: dict[str, tuple[tuple[str, ...], list[Line]]] = {
    "One host": (
        (OWN, MAPPED),
        [
            ("kvlane, allocated", "kvlane, allocated cache", "#08519c", "-"),
            ("kvlane, own", "kvlane, your own memory", "#4292c6", "-"),
            ("NIXL", "NIXL, best set-up", "#d95f02", "-"),
            ("NIXL, default", "NIXL, default", "#d95f02", "--"),
            ("Mooncake", "Mooncake, best set-up", "#7570b3", "-"),
            (("memcpy", "streamed"), "flat copy", "#666666", ":"),
        ],
    ),
    "TCP": (
        (TCP,),
        [
            ("kvlane", "kvlane", "#08519c", "-"),
            ("NIXL", "NIXL, best set-up", "#d95f02", "-"),
            ("NIXL, TCP, default", "NIXL, default", "#d95f02", "--"),
            ("Mooncake", "Mooncake, best set-up", "#7570b3", "-"),
            ("plain sockets", "plain sockets", "#666666", ":"),
        ],
    ),
}


def plot(summaries: list[dict[str, Any]], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    labels = [summary["workload"] for summary in summaries]
    for axes, (title, (settings, lines)) in zip(
        figure.subplots(1, 2, sharey=True), LINES.items(), strict=True
    ):
        for prefix, label, color, style in lines:
            names = [
                c.name for c in FIELD if c.name.startswith(prefix) and {*c.settings} & {*settings}
            ]
            points = [_best(summary, names) for summary in summaries]
            medians, least, most = ([p[key] for p in points] for key in ("median", "least", "most"))
            axes.plot(labels, medians, style, color=color, marker="o", markersize=3, label=label)
            axes.fill_between(labels, least, most, color=color, alpha=0.12, linewidth=0)
        axes.set(title=title, xlabel="length of a run", ylim=(0.002, 40), yscale="log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.25)
        axes.legend(loc="lower right", fontsize=8)
    figure.supylabel("GB/s", fontsize=10)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvlane"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _best(summary: dict[str, Any], names: list[str]) -> dict[str, float]:
    rows = [row["gb_per_second"] for name, row in summary["contestants"].items() if name in names]
    nothing = dict.fromkeys(("median", "least", "most"), float("nan"))
    return max(rows, key=lambda row: row["median"], default=nothing)
