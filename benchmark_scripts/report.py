"""Turn a folder of runs into report.md, runs.csv and plots (PNG, PDF and SVG). It can be run while they train.

python benchmark_scripts/report.py runs/smoke --out runs/smoke_report
"""

import csv
import math
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Literal

import numpy as np
import tyro
from toolkit import plots
from toolkit.aggregate import bootstrap, game_and_version, human_normalised
from toolkit.run_folders import Record, differences, read_runs
from toolkit.tables import read_rows, read_series
from toolkit.text import file_name, markdown, not_a_formula, number, table

PUBLISHED = Path(__file__).parent / "published/scores.csv"
Score = Literal["evaluation", "training"]
Grid = dict[str, dict[str, list[Record]]]  # by task, then by name
MARKS = {
    "†": "includes a run that has not finished, at the mean of its last ten training episodes if it has any",
    "‡": "includes a finished run without an evaluation, at the mean of its last ten training episodes if it has any",
    "§": "leaves out a score that is not finite",
    "¶": "includes an evaluation that cut episodes short",
    "◊": "pools runs of release 0.1.0 with later ones",
}


def score_of(run: Record, kind: Score) -> float:
    return run.training if kind == "training" else run.score


def scores(runs: list[Record], kind: Score) -> list[float]:
    return [x for run in runs if math.isfinite(x := score_of(run, kind))]


def marks(runs: list[Record], kind: Score) -> str:
    evaluation = kind == "evaluation"
    scored = [run for run in runs if len(run.episodes) or (evaluation and run.evaluation is not None)]
    holds = {
        "†": any(not run.finished for run in runs),
        "‡": evaluation and any(run.finished and run.evaluation is None for run in runs),
        "§": len(scores(scored, kind)) < len(scored),
        "¶": evaluation and any(run.cut for run in runs),
        "◊": len({"script" in run.settings for run in runs if run.settings}) > 1,
    }
    return "".join(f" {mark}" for mark in MARKS if holds[mark])


def cell(runs: list[Record], kind: Score) -> str:
    if not runs:
        return ""
    values = scores(runs, kind)
    mean = number(statistics.mean(values) if values else math.nan)
    spread = f" ± {number(statistics.stdev(values))}" if len(values) > 1 else ""
    count = len(runs) if len(values) == len(runs) else f"{len(values)} of {len(runs)}"
    return f"{mean}{spread} ({count}){marks(runs, kind)}"


def final_scores(grid: Grid, names: list[str], kind: Score) -> list[str]:
    published = [row for row in read_rows(PUBLISHED) if row["task"] in grid]
    sources = list(dict.fromkeys(row["source"] for row in published))
    rows = [["Task", *map(markdown, names), "Published"]]
    for task, groups in grid.items():
        theirs = [
            f"{row['algorithm']} {row['score']} at {row['steps']} steps [{sources.index(row['source']) + 1}]"
            for row in published
            if row["task"] == task
        ]
        rows.append([markdown(task), *(cell(groups.get(name, []), kind) for name in names), "<br>".join(theirs)])
    measure = "its final evaluation" if kind == "evaluation" else "its last ten training episodes"
    method = f"Mean ± sample standard deviation over (seeds). A run scores the mean return of {measure}."
    notes = [f"- {mark} {meaning}." for mark, meaning in MARKS.items() if mark in table(*rows)]
    notes += [f"- [{i}] {source}." for i, source in enumerate(sources, 1)]
    return ["## Final scores", method, table(*rows), "\n".join(notes)]


def pools(runs: list[Record]) -> dict[str, list[Record]]:
    """Games are pooled only at one version, length and preset. A label names whatever else differs between them."""
    by_name, pooled, labelled = defaultdict(list), defaultdict(list), {}
    mixed = len({game_and_version(run.task)[1] for run in runs}) > 1
    for run in runs:
        by_name[run.name + f" on {game_and_version(run.task)[1]}" * mixed].append(run)
    for name, group in by_name.items():
        keys = {"total_timesteps", "preset"} & {*differences([run.settings for run in group if run.settings])}
        for run in group:
            pooled[name + "".join(f" {k}={run.settings[k]}" for k in sorted(keys) if k in run.settings)].append(run)
    for label, group in pooled.items():
        others = differences([run.settings | {"stickiness": run.stickiness} for run in group if run.settings])
        others += ["steps taken"] * (len({run.steps for run in group if run.finished}) > 1)
        labelled[label + f" (games differ in {', '.join(others)})" * bool(others)] = group
    return labelled


def across_games(runs: list[Record], kind: Score, out: Path) -> list[str]:
    runs = [run for run in runs if human_normalised(run.task, 0) is not None]
    played = {game_and_version(run.task) for run in runs}
    rows, estimates = [["Name", "Interquartile mean", "95% interval", "Games", "Runs"]], {}
    for name, group in pools(runs).items():
        by_game = defaultdict(list)
        games = sum(version == game_and_version(group[0].task)[1] for _, version in played)
        for run in group:
            if math.isfinite(score := score_of(run, kind)):
                by_game[game_and_version(run.task)].append(human_normalised(run.task, score) or 0.0)
        if strata := list(by_game.values()):
            label = name + marks(group, kind) + f" ({len(strata)} of {games} games)" * (len(strata) < games)
            estimates[label] = bootstrap(strata)
            middle, low, high = (f"{x:.3f}" if abs(x) >= 0.1 else number(x) for x in estimates[label])
            interval = f"{low} to {high}" if max(map(len, strata)) > 1 else "needs more seeds"
            rows.append([markdown(label), middle, interval, str(len(strata)), str(sum(map(len, strata)))])
    if not estimates:
        return []
    plots.intervals(estimates, out / "interquartile_mean.png")
    method = (
        "Scores are scaled so that random play is 0 and a human is 1 (dqn_zoo's figures, without sticky actions). The"
        " interval is a bootstrap over each game's seeds (arXiv 2108.13264), and is too narrow with few of them."
        " Compare only rows with the same games and version: v5 has sticky actions, and NoFrameskip-v4 has none."
    )
    return ["## Across Atari games", method, table(*rows), "![Interquartile means](interquartile_mean.png)"]


def curves_of(groups: dict[str, list[Record]], file: str, column: str) -> dict[str, list[plots.Curve]]:
    found = defaultdict(list)
    for name, runs in groups.items():
        for run in runs:
            series = run.episodes if column == "return" else read_series(run.folder / file, column, required=False)
            if column == "eval_mean" and len(series) and run.evaluation is not None and series[-1, 0] < run.steps:
                series = np.vstack([series, [run.steps, run.seconds, run.evaluation]])
            if len(series := series[np.isfinite(series[:, 2])]):
                found[name].append(plots.Curve(run, series))
    return found


def smooth(groups: dict[str, list[plots.Curve]]) -> int:
    """Average a picture's episodes over one window, which is returned: ten, or a fiftieth of a usual run's."""
    window = max(10, statistics.median_low(len(series) for seeds in groups.values() for _, series in seeds) // 50)
    for seeds in groups.values():
        for i, (run, series) in enumerate(seeds):
            series[:, 2] = plots.smoothed(series[:, 2], window)
            moment = (series[:, 0] - 1) // run.settings.get("num_envs", 1)  # episodes that end at once are one point
            seeds[i] = plots.Curve(run, series[np.diff(moment, append=np.inf) > 0])
    return window


def curves(grid: Grid, names: list[str], metrics: dict[str, str], out: Path) -> list[str]:
    text = [
        "## Curves",
        "Each picture is also a PDF and an SVG. A mean covers only what all of its seeds have reached. Seeds that end"
        " within 5% of one step are drawn at the mean time at which they reached each step.",
    ]
    shown = {"return": ("", "training return"), "eval_mean": ("_evaluations", "evaluation return")}
    shown |= {"length": ("_length", "episode length"), "SPS": ("_SPS", "steps a second")}
    styles, taken = {name: i for i, name in enumerate(names)}, {"interquartile_mean"}
    for task, groups in grid.items():
        for column, file in ({"return": "episodes.csv", "eval_mean": "evaluations.csv"} | metrics).items():
            suffix, label = shown.get(column, (f"_{column}", column))
            if found := curves_of(groups, file, column):
                picture = f"{file_name(task + suffix, taken)}.png"
                note = f"\n(mean of the last {smooth(found)} episodes)" if file == "episodes.csv" else ""
                plots.curves(task, label + note, found, styles, out / picture)
                text.append(f"![{markdown(task)}: {markdown(label)}]({picture})")
            elif column == "return":
                text.append(f"No episode of {markdown(task)} has ended with a finite return.")
    return text


def find_metrics(runs: list[Record], wanted: tuple[str, ...]) -> dict[str, str]:
    """The file that holds each metric. It may be named by its TensorBoard tag."""
    logged = {"return": "episodes.csv", "length": "episodes.csv", "eval_mean": "evaluations.csv"}
    for run in runs if wanted else []:
        if (run.folder / "progress.csv").exists() and (rows := read_rows(run.folder / "progress.csv")):
            logged = dict.fromkeys(filter(None, rows[0]), "progress.csv") | logged
    columns = [name if name in logged else name.split("/", 1)[-1].removeprefix("episodic_") for name in wanted]
    if unknown := [name for name in columns if name not in logged]:
        sys.exit(f"error: no run has logged {unknown[0]}; choose from {', '.join(sorted(logged))}")
    return {name: logged[name] for name in columns}


def every_run(runs: list[Record], out: Path) -> list[str]:
    header = ["name", "task", "seed", "status", "steps", "minutes", "training", "evaluation"]
    rows, exact = [header], [header]
    for run in runs:
        status = f"left out: {run.left_out}" if run.left_out else run.status
        labels = [run.name, run.task, str(run.seed), status, str(int(run.steps)), f"{run.seconds / 60:.2f}"]
        returns = [run.training, math.nan if run.evaluation is None else run.evaluation]
        rows.append([*map(markdown, labels), *map(number, returns)])
        exact.append([*map(not_a_formula, labels), *("none" if math.isnan(x) else f"{x:.12g}" for x in returns)])
    with (out / "runs.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(exact)
    return ["## Every run", table(*rows)]


def report(folder: Path, /, out: Path, score: Score = "evaluation", metrics: tuple[str, ...] = ()) -> None:
    """Report every run under a folder.

    Args:
        folder: The --out of a sweep, or any folder that holds run folders.
        out: Folder for the report.
        score: What counts as a run's final score.
        metrics: Columns of progress.csv to plot as well, such as td_loss or SPS, or the episodes' length.
    """
    if not (everything := read_runs(folder)):
        sys.exit(f"error: there is no run in {folder}")
    runs = [run for run in everything if not run.left_out]
    files, names = find_metrics(runs, metrics), list(dict.fromkeys(run.name for run in runs))
    grid: Grid = {}
    for run in runs:
        grid.setdefault(run.task, {}).setdefault(run.name, []).append(run)
    out.mkdir(parents=True, exist_ok=True)
    summary = f"{sum(run.finished for run in runs)} of {len(runs)} runs have finished."
    left_out = [f"{run.folder.relative_to(folder)}: {run.left_out}" for run in everything if run.left_out]
    summary += f" The figures leave out {len(left_out)} more." * bool(left_out)
    text = [f"# {markdown(folder.resolve().name)}", summary, "\n".join(f"- {markdown(x)}" for x in left_out)]
    text += final_scores(grid, names, score)
    text += [*across_games(runs, score, out), *curves(grid, names, files, out), *every_run(everything, out)]
    (out / "report.md").write_text("\n\n".join(filter(None, text)) + "\n", encoding="utf-8")
    print(summary, *left_out, f"The report is {out / 'report.md'}", sep="\n")


if __name__ == "__main__":
    try:
        tyro.cli(report, description=__doc__)
    except OSError as error:
        sys.exit(f"error: {error}")
