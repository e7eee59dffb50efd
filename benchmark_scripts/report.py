"""Turn a folder of runs into report.md, runs.csv and plots. It can be run while they train.

python benchmark_scripts/report.py runs/smoke --out runs/smoke_report
"""

import csv
import math
import re
import statistics
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import plots
import tyro
from aggregate import bootstrap, human_normalised
from run_folders import Record, read_runs

PUBLISHED = Path(__file__).parent / "published/scores.csv"
Score = Literal["evaluation", "training"]
Grid = dict[str, dict[str, list[Record]]]  # by task, then by name
MARKS = {
    "†": "includes a run that has not finished, at the mean of its last ten training episodes if it has any",
    "‡": "includes a finished run without an evaluation, at the mean of its last ten training episodes if it has any",
}


def table(*rows: Iterable[object]) -> str:
    cells = [[str(cell).replace("|", r"\|") for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in [cells[0], ["---"] * len(cells[0]), *cells[1:]])


def number(x: float) -> str:
    return "none" if math.isnan(x) else f"{x:.{0 if abs(x) >= 1000 else 1 if abs(x) >= 10 else 2}f}"


def scores(runs: list[Record], kind: Score) -> list[float]:
    return [x for run in runs if not math.isnan(x := run.training if kind == "training" else run.score)]


def marks(runs: list[Record], kind: Score) -> str:
    unevaluated = kind == "evaluation" and any(run.finished and run.evaluation is None for run in runs)
    return " †" * any(not run.finished for run in runs) + " ‡" * unevaluated


def cell(runs: list[Record], kind: Score) -> str:
    if not runs:
        return ""
    values = scores(runs, kind)
    mean = number(statistics.mean(values) if values else math.nan)
    spread = f" ± {number(statistics.stdev(values))}" if len(values) > 1 else ""
    count = len(runs) if len(values) == len(runs) else f"{len(values)} of {len(runs)}"
    return f"{mean}{spread} ({count}){marks(runs, kind)}"


def final_scores(grid: Grid, kind: Score) -> list[str]:
    with PUBLISHED.open(encoding="utf-8") as file:
        published = [row for row in csv.DictReader(file) if row["task"] in grid]
    sources = list(dict.fromkeys(row["source"] for row in published))
    rows = [["Task", *next(iter(grid.values())), "Published"]]
    for task, groups in grid.items():
        theirs = [
            f"{row['algorithm']} {row['score']} at {row['steps']} steps [{sources.index(row['source']) + 1}]"
            for row in published
            if row["task"] == task
        ]
        rows.append([task, *(cell(runs, kind) for runs in groups.values()), "<br>".join(theirs)])
    measure = "its final evaluation" if kind == "evaluation" else "its last ten training episodes"
    method = f"Mean ± sample standard deviation over (seeds). A run scores the mean return of {measure}."
    notes = [f"- {mark} {meaning}." for mark, meaning in MARKS.items() if mark in table(*rows)]
    notes += [f"- [{i}] {source}." for i, source in enumerate(sources, 1)]
    return ["## Final scores", method, table(*rows), "\n".join(notes)]


def across_games(grid: Grid, kind: Score, out: Path) -> list[str]:
    games = [task for task in grid if human_normalised(task, 0) is not None]
    rows, estimates = [["Name", "Interquartile mean", "95% interval", "Games", "Runs"]], {}
    for name in next(iter(grid.values())):
        runs = [run for game in games for run in grid[game][name]]
        strata = [[human_normalised(game, x) or 0.0 for x in scores(grid[game][name], kind)] for game in games]
        if strata := [stratum for stratum in strata if stratum]:
            label = name + marks(runs, kind) + f" ({len(strata)} of {len(games)} games)" * (len(strata) < len(games))
            middle, low, high = estimates[label] = bootstrap(strata)
            interval = f"{low:.3f} to {high:.3f}" if max(map(len, strata)) > 1 else "needs more seeds"
            rows.append([label, f"{middle:.3f}", interval, str(len(strata)), str(sum(map(len, strata)))])
    if not estimates:
        return []
    plots.intervals(estimates, out / "interquartile_mean.png")
    method = (
        "Scores are scaled so that random play is 0 and a human is 1 (dqn_zoo's figures, without sticky actions). The"
        " interval is a bootstrap over each game's seeds (arXiv 2108.13264), and is too narrow with few of them."
        " Compare only rows with the same games."
    )
    return ["## Across Atari games", method, table(*rows), "![Interquartile means](interquartile_mean.png)"]


def curves(grid: Grid, out: Path) -> list[str]:
    text = [
        "## Curves",
        "Training returns, smoothed over ten episodes or a fiftieth of the run's. A thick line is the mean of the"
        " seeds, and its band their range. Where one seed ends, the others go on as thin lines. A cross ends an"
        " unfinished run.",
    ]
    for task, groups in grid.items():
        if any(len(run.episodes) for runs in groups.values() for run in runs):
            picture = re.sub(r"[^\w.-]", "_", task) + ".png"
            plots.curves(task, groups, out / picture)
            text.append(f"![{task}]({picture})")
        else:
            text.append(f"No episode of {task} has ended.")
    return text


def every_run(runs: list[Record], out: Path) -> list[str]:
    rows = [["name", "task", "seed", "status", "steps", "minutes", "training", "evaluation"]]
    for run in runs:
        returns = [number(run.training), number(math.nan if run.evaluation is None else run.evaluation)]
        progress = [run.status, str(int(run.steps)), f"{run.seconds / 60:.2f}"]
        rows.append([run.name, run.task, str(run.seed), *progress, *returns])
    with (out / "runs.csv").open("w", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)
    return ["## Every run", table(*rows)]


def report(folder: Path, /, out: Path, score: Score = "evaluation") -> None:
    """Report every run under a folder.

    Args:
        folder: The --out of a sweep, or any folder that holds run folders.
        out: Folder for the report.
        score: What counts as a run's final score.
    """
    if not (runs := read_runs(folder)):
        sys.exit(f"error: there is no run in {folder}")
    grid: Grid = {task: {run.name: [] for run in runs} for task in dict.fromkeys(run.task for run in runs)}
    for run in runs:
        grid[run.task][run.name].append(run)
    out.mkdir(parents=True, exist_ok=True)
    text = [f"# {folder.resolve().name}", f"{sum(run.finished for run in runs)} of {len(runs)} runs have finished."]
    text += [*final_scores(grid, score), *across_games(grid, score, out), *curves(grid, out), *every_run(runs, out)]
    (out / "report.md").write_text("\n\n".join(filter(None, text)) + "\n", encoding="utf-8")
    print(f"{text[1]} The report is {out / 'report.md'}")


if __name__ == "__main__":
    try:
        tyro.cli(report, description=__doc__)
    except OSError as error:
        sys.exit(f"error: {error}")
