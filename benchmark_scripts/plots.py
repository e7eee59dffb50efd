"""A report's pictures: learning curves with bands over seeds, and intervals across games."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from run_folders import Record


def smoothed(returns: np.ndarray) -> np.ndarray:
    """The trailing mean of ten episodes, or of a fiftieth of them if that is more."""
    ends, sums = np.arange(1, len(returns) + 1), np.concatenate([[0], np.cumsum(returns)])
    starts = (ends - max(10, len(returns) // 50)).clip(0)
    return (sums[ends] - sums[starts]) / (ends - starts)


def band(curves: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Points [P] that every seed covers, and the seeds' values there [seeds, P].

    Beyond them, a mean would be of the surviving seeds alone.
    """
    first, last = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    points = np.linspace(first, last, 200 if first < last else 0)
    return points, np.array([np.interp(points, x, y) for x, y in curves])


def draw(axes: Axes, runs: list[Record], minutes: bool, style: dict[str, str]) -> None:
    curves = [(x.episodes[:, 1] / 60 if minutes else x.episodes[:, 0], smoothed(x.episodes[:, 2])) for x in runs]
    points, values = band(curves)
    axes.plot(points, values.mean(0), label=f"{runs[0].name} (n = {len(runs)})", **style)  # type: ignore[arg-type]
    axes.fill_between(points, values.min(0), values.max(0), color=style["color"], alpha=0.15, linewidth=0)
    for run, (x, y) in zip(runs, curves, strict=True):
        alone = x >= (points[-1] if len(points) else 0)
        marker = "x" if not run.finished else "." if len(x) == 1 else ""
        axes.plot(x[alone], y[alone], color=style["color"], linewidth=0.6, marker=marker, markevery=[-1])


def curves(task: str, groups: dict[str, list[Record]], path: Path) -> None:
    """`groups` has every name of the report, also with no run of this task, so that each keeps its colour."""
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, minutes in zip(figure.subplots(1, 2, sharey=True), (False, True), strict=True):
        for i, runs in enumerate(groups.values()):
            if runs := [run for run in runs if len(run.episodes)]:
                draw(axes, runs, minutes, {"color": f"C{i % 10}", "linestyle": ("-", "--", ":")[i // 10 % 3]})
        axes.set(xlabel="minutes of training" if minutes else "steps", xlim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set(title=task, ylabel="training return")
    figure.axes[0].xaxis.set_major_formatter(EngFormatter(sep=""))
    lines, labels = figure.axes[0].get_legend_handles_labels()
    columns = min(4, max(1, 100 // (8 + max(map(len, labels)))))
    figure.set_figheight(3 + 0.22 * -(-len(labels) // columns))
    figure.legend(lines, labels, loc="outside lower center", ncols=columns, frameon=False)
    figure.savefig(path, dpi=100)


def intervals(estimates: dict[str, tuple[float, float, float]], path: Path) -> None:
    figure = Figure(figsize=(7, 1 + 0.35 * len(estimates)), layout="constrained")
    axes, (middle, low, high) = figure.subplots(), np.array([*estimates.values()]).T
    axes.hlines(range(len(estimates)), low, high, linewidth=8, alpha=0.5)
    axes.plot(middle, range(len(estimates)), "k|", markersize=14)
    axes.set_yticks(range(len(estimates)), list(estimates))
    axes.set(xlabel="human-normalised interquartile mean, with its 95% interval", ylim=(len(estimates) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
