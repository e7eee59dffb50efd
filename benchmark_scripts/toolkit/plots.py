"""A report's pictures, sized and lettered for a paper: curves with bands over seeds, and intervals across games."""

import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from toolkit.run_folders import Record

PAPER: Any = {"text.parse_math": False, "text.usetex": False}  # a $ in a name is a $
PAPER |= {"pdf.fonttype": 42, "svg.fonttype": "none", "svg.hashsalt": "report"}  # many venues refuse Type 3 fonts
PAPER |= {"font.size": 9, "axes.titlesize": 10, "axes.spines.top": False, "axes.spines.right": False}
PAPER |= {"legend.frameon": False, "legend.handlelength": 3.5, "legend.title_fontsize": 8}
COLOURS = ["#1b2a6b", "#e69f00", "#00875a", "#d1495b", "#000000", "#8fc7e8"]  # each prints as another grey
DASHES = ["-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1, 1, 1)), (0, (2, 1, 1, 1, 1, 1))]
STYLES: list[dict[str, Any]] = [{"color": COLOURS[i % 6], "linestyle": DASHES[i % 5]} for i in range(30)]


class Curve(NamedTuple):
    run: Record
    series: np.ndarray  # [rows, 3]: step, seconds and a finite value


def smoothed(returns: np.ndarray, episodes: int) -> np.ndarray:
    """The mean of the last `episodes`, or of as many as there are."""
    ends, sums = np.arange(1, len(returns) + 1), np.concatenate([[0], np.cumsum(returns)])
    starts = (ends - episodes).clip(0)
    return (sums[ends] - sums[starts]) / (ends - starts)


def band(curves: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Points [P] that every seed covers, and the seeds' values there [seeds, P].

    Beyond them, a mean would jump to that of the surviving seeds, or rest on values that nobody measured.
    """
    first, last = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    points = np.linspace(first, last, 200 if first < last else int(first == last))
    return points, np.array([np.interp(points, x, y) for x, y in curves])


def end_together(seeds: list[Curve]) -> bool:
    """Finished runs of one length still have their last episodes at different steps."""
    ends = [series[-1, 0] for _, series in seeds]
    overlap = max(series[0, 0] for _, series in seeds) <= min(ends)
    return all(run.finished for run, _ in seeds) and overlap and min(ends) >= 0.95 * max(ends)


def draw(axes: Axes, seeds: list[Curve], minutes: bool, style: dict[str, Any]) -> Any:
    """Returns the line of the mean."""
    together = end_together(seeds)
    curves = [(series[:, 1] / 60 if minutes and not together else series[:, 0], series[:, 2]) for _, series in seeds]
    points, values = band(curves)
    if minutes and together:  # the same curve, at the mean time at which the seeds reached each step
        points = band([(series[:, 0], series[:, 1] / 60) for _, series in seeds])[1].mean(0)
    (mean,) = axes.plot(points, values.mean(0), marker="o" if len(points) == 1 else "", linewidth=1.8, **style)
    axes.fill_between(points, values.min(0), values.max(0), color=style["color"], alpha=0.15, linewidth=0)
    for (run, _), (x, y) in zip(seeds, [] if together else curves, strict=False):
        axes.plot(x, y, linewidth=0.6, marker="." if run.finished else "x", markevery=[-1], **style)
    return mean


def key(groups: list[list[Curve]]) -> str:
    """What the lines, bands and marks in a picture of these groups mean."""
    several = [seeds for seeds in groups if len(seeds) > 1]
    apart = not all(map(end_together, several))
    meanings = {
        "Line: mean of n seeds. Band: their minimum to maximum.": bool(several),
        "\nThin lines: single seeds that end apart. Their mean stops when the first does.": apart,
        "\nCross: an unfinished run.": any(not run.finished for seeds in groups for run, _ in seeds),
    }
    return "".join(text for text, shown in meanings.items() if shown).strip()


def save(figure: Figure, path: Path) -> None:
    """`path` is the PNG's. The PDF and SVG carry no date, so the same runs give the same files."""
    figure.savefig(path, dpi=200)
    figure.set_layout_engine("none")
    figure.savefig(path.with_suffix(".pdf"), metadata={"CreationDate": None})
    figure.savefig(path.with_suffix(".svg"), metadata={"Date": None})


@matplotlib.rc_context(PAPER)
def curves(task: str, label: str, groups: dict[str, list[Curve]], styles: dict[str, int], path: Path) -> None:
    """`styles` numbers every name of the report, so that each keeps its colour from picture to picture."""
    figure, lines, note = Figure(layout="constrained"), {}, key(list(groups.values()))
    for axes, minutes in zip(figure.subplots(1, 2, sharey=True), (False, True), strict=True):
        for name, seeds in groups.items():
            line = draw(axes, seeds, minutes, STYLES[styles[name] % len(STYLES)])
            lines[textwrap.fill(f"{name} (n = {len(seeds)})", 80)] = line
        axes.set(xlabel="minutes of training" if minutes else "environment steps", xlim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    figure.suptitle(task)
    figure.axes[0].set(ylabel=label)
    figure.axes[0].xaxis.set_major_formatter(EngFormatter(sep=""))
    if len(lines) > len(STYLES):  # a legend could not tell them apart
        lines = {}
    columns = min(4, max(1, 90 // (10 + max(map(len, lines), default=0))))
    rows = -(-sum(len(name.splitlines()) for name in lines) // columns) + len(note.splitlines())
    figure.set_size_inches(7, 2.7 + 0.19 * rows)
    legend = figure.legend(lines.values(), lines, loc="outside lower center", ncols=columns, title=note)
    legend.get_title().set_multialignment("center")
    save(figure, path)


@matplotlib.rc_context(PAPER)
def intervals(estimates: dict[str, tuple[float, float, float]], path: Path) -> None:
    names = [textwrap.fill(name, 45) for name in estimates]
    height = 0.9 + len(names) * (0.15 + 0.15 * max(len(name.splitlines()) for name in names))
    figure = Figure(figsize=(7, height), layout="constrained")
    axes, (middle, low, high) = figure.subplots(), np.array([*estimates.values()]).T
    axes.hlines(range(len(names)), low, high, linewidth=8, color=COLOURS[1])
    axes.plot(middle, range(len(names)), "k|", markersize=14)
    axes.set_yticks(range(len(names)), names)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.set(xlabel="human-normalised score\nTick: interquartile mean. Bar: its 95% bootstrap interval.")
    axes.set_ylim(len(names) - 0.5, -0.5)
    save(figure, path)
