"""Writes a benchmark's results as a table, JSON and a plot."""

import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Rows = list[dict[str, Any]]


def _cell(value: Any) -> str:
    if not isinstance(value, float):
        return f"{value:,}" if isinstance(value, int) else str(value)
    if value >= 100:
        return f"{value:,.0f}"
    return f"{value:.3g}" if value >= 10 else f"{value:.3f}"


def table(rows: Rows) -> str:
    columns = list({column: None for row in rows for column in row})
    lines = [columns, *([_cell(row.get(column, "")) for column in columns] for row in rows)]
    widths = [max(map(len, cells)) for cells in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def publish(path: Path, title: str, rows: Rows) -> None:
    """Prints the table and writes `path`.json; timings also get `path`.png."""
    print(f"\n{title}\n\n{table(rows)}", flush=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".json").write_text(json.dumps({"title": title, "rows": rows}, indent=1))
    if "ms 25%" in rows[0]:
        by_speed = len({row.get("Mbit/s") for row in rows}) > 1
        figure = Figure((8, 4.5 if by_speed else 1.3 + 0.3 * len(rows)), layout="constrained")
        (_plot_by_speed if by_speed else _plot_bars)(figure.subplots(), rows)
        figure.suptitle(title, fontsize=9)
        figure.savefig(path.with_suffix(".png"), dpi=100)


def _plot_by_speed(axes: Any, rows: Rows) -> None:
    for name in dict.fromkeys(row["contender"] for row in rows):
        points = [(row["Mbit/s"], row["ms"] / 1000) for row in rows if row["contender"] == name]
        axes.semilogx(*zip(*sorted(points)), "o-", label=name)
    speeds = sorted({row["Mbit/s"] for row in rows})
    axes.set_xticks(speeds, [f"{speed:,}" for speed in speeds])
    axes.set_xticks([], minor=True)
    axes.set(xlabel="the link's Mbit/s", ylabel="seconds an iteration (median)", ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()


def _plot_bars(axes: Any, rows: Rows) -> None:
    names = [row["contender"] for row in rows]
    bars = axes.barh(
        names,
        [row["ms"] for row in rows],
        xerr=[[r["ms"] - r["ms 25%"] for r in rows], [r["ms 75%"] - r["ms"] for r in rows]],
        color=["tab:red" if "dist_mars" in name else "tab:gray" for name in names],
    )
    axes.bar_label(bars, fmt="%.4g", padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("milliseconds (median and quartiles)")
