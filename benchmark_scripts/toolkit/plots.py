"""A report's pictures: curves with bands over seeds, and intervals across games."""

import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from toolkit.run_folders import Record

PLAIN_TEXT: Any = {"text.parse_math": False, "text.usetex": False}  # a $ in a name is a $
STYLES = [{"color": f"C{i}", "linestyle": line} for line in ("-", "--", ":") for i in range(10)]


class Curve(NamedTuple):
    run: Record
    series: np.ndarray  # [rows, 3]: step, seconds and a finite value


def smoothed(returns: np.ndarray) -> np.ndarray:
    """The trailing mean of ten episodes, or of a fiftieth of them if that is more."""
    ends, sums = np.arange(1, len(returns) + 1), np.concatenate([[0], np.cumsum(returns)])
    starts = (ends - max(10, len(returns) // 50)).clip(0)
    return (sums[ends] - sums[starts]) / (ends - starts)


def band(curves: list[tuple[np.ndarray, np.ndarray]], together: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Points [P] that every seed covers, and the seeds' values there [seeds, P].

    Beyond them, a mean would be of the surviving seeds alone. Seeds that end `together` keep their last values.
    """
    first, last = max(x[0] for x, _ in curves), (max if together else min)(x[-1] for x, _ in curves)
    points = np.linspace(first, last, 200 if first < last else int(first == last))
    return points, np.array([np.interp(points, x, y) for x, y in curves])


def draw(axes: Axes, seeds: list[Curve], minutes: bool, style: dict[str, Any]) -> Any:
    """Returns the line of the mean."""
    together = all(run.finished and run.steps == seeds[0].run.steps for run, _ in seeds)
    curves = [(series[:, 1] / 60 if minutes and not together else series[:, 0], series[:, 2]) for _, series in seeds]
    points, values = band(curves, together)
    if minutes and together:  # the same curve, at the mean time at which the seeds reached each step
        points = band([(series[:, 0], series[:, 1] / 60) for _, series in seeds], together)[1].mean(0)
    (mean,) = axes.plot(points, values.mean(0), marker="o" if len(points) == 1 else "", **style)
    axes.fill_between(points, values.min(0), values.max(0), color=style["color"], alpha=0.15, linewidth=0)
    if not together:
        for (run, _), (x, y) in zip(seeds, curves, strict=True):
            axes.plot(x, y, color=style["color"], linewidth=0.7, marker="." if run.finished else "x", markevery=[-1])
    return mean


@matplotlib.rc_context(PLAIN_TEXT)
def curves(task: str, label: str, groups: dict[str, list[Curve]], styles: dict[str, int], path: Path) -> None:
    """`styles` numbers every name of the report, so that each keeps its colour from picture to picture."""
    figure, lines = Figure(figsize=(9, 3.2), layout="constrained"), {}
    for axes, minutes in zip(figure.subplots(1, 2, sharey=True), (False, True), strict=True):
        for name, seeds in groups.items():
            line = draw(axes, seeds, minutes, STYLES[styles[name] % len(STYLES)])
            lines[textwrap.fill(f"{name} (n = {len(seeds)})", 90)] = line
        axes.set(xlabel="minutes of training" if minutes else "steps", xlim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set(title=task, ylabel=label)
    figure.axes[0].xaxis.set_major_formatter(EngFormatter(sep=""))
    if len(lines) <= len(STYLES):  # with more, a legend could not tell them apart
        columns = min(4, max(1, 100 // (8 + max(map(len, lines)))))
        figure.set_figheight(3 + 0.22 * -(-sum(len(name.splitlines()) for name in lines) // columns))
        figure.legend(lines.values(), lines, loc="outside lower center", ncols=columns, frameon=False)
    figure.savefig(path, dpi=100)


@matplotlib.rc_context(PLAIN_TEXT)
def intervals(estimates: dict[str, tuple[float, float, float]], path: Path) -> None:
    width = 5 + 0.08 * max(map(len, estimates))
    figure = Figure(figsize=(width, 1 + 0.35 * len(estimates)), layout="constrained")
    axes, (middle, low, high) = figure.subplots(), np.array([*estimates.values()]).T
    axes.hlines(range(len(estimates)), low, high, linewidth=8, alpha=0.5)
    axes.plot(middle, range(len(estimates)), "k|", markersize=14)
    axes.set_yticks(range(len(estimates)), list(estimates))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.set(xlabel="human-normalised interquartile mean, with its 95% interval", ylim=(len(estimates) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
