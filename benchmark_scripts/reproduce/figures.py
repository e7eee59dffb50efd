"""Draw the README's learning curves from the stored results, and its animation from an evaluation video.

python benchmark_scripts/reproduce/figures.py curves
python benchmark_scripts/reproduce/figures.py animation --video runs/make_pong/43/videos/VIDEO.mp4
"""

import itertools
import sys
from pathlib import Path

import imageio.v3 as imageio
import matplotlib
import numpy as np
import tyro
from matplotlib.figure import Figure

sys.path.append(str(Path(__file__).parent.parent))
from toolkit import plots
from toolkit.machine import HOME, RESULTS
from toolkit.run_folders import read_runs
from toolkit.tables import read_rows, write_rows

STORED = HOME / "results/speedrun_curves.csv"


def store(runs: Path, path: Path) -> None:
    """Each finished run's training games, and then its evaluation."""
    if not (found := [run for run in read_runs(runs) if run.evaluation is not None and not run.left_out]):
        sys.exit(f"error: {runs} holds no finished run with an evaluation")
    if len({(run.name, run.task) for run in found}) > 1:
        sys.exit(f"error: the runs in {runs} differ in more than their seeds; report.py compares such runs")
    rows = []
    for run in found:
        games = [("training", *game) for game in run.episodes] + [("evaluation", run.steps, run.seconds, run.score)]
        for kind, step, seconds, score in games:
            row = {"task": run.task, "seed": run.seed, "kind": kind}
            rows.append(row | {"step": int(step), "seconds": seconds, "return": score})
    write_rows(path, rows)


@matplotlib.rc_context(plots.PAPER)
def curves(runs: Path | None = None, out: Path = RESULTS / "speedrun.png") -> None:
    """A line for each seed's training games, and a dot for its evaluation. `runs` are first stored beside `out`."""
    if runs:
        store(runs, out.with_suffix(".csv"))
    rows = read_rows(out.with_suffix(".csv") if runs else STORED)
    axes = (figure := Figure(figsize=(6, 2.6), layout="constrained")).subplots()
    for style, (seed, own) in zip(itertools.cycle(plots.STYLES), itertools.groupby(rows, lambda row: row["seed"])):
        minutes, scores = np.array([(float(row["seconds"]) / 60, float(row["return"])) for row in own]).T
        axes.plot(minutes[:-1], plots.smoothed(scores[:-1], 10), linewidth=1.2, label=f"seed {seed}", **style)
        axes.plot(minutes[-1], scores[-1], "o", color=style["color"], markeredgecolor="black")
    axes.set(xlabel="minutes of training; a dot is the final evaluation", xlim=(0, None))
    axes.set(ylabel=f"score on {rows[0]['task']}\n(mean of the last 10 games)")
    axes.legend(loc="upper left")
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out, dpi=130)


def animation(video: Path, frames: int = 450, out: Path = RESULTS / "pong.gif") -> None:
    """The first `frames` steps of a video, as a looping GIF."""
    steps = np.array(list(itertools.islice(imageio.imiter(video, plugin="FFMPEG"), frames)))
    out.parent.mkdir(parents=True, exist_ok=True)
    imageio.imwrite(out, steps // 16 * 16 + 8, duration=40, loop=0)  # fewer shades hide the codec's noise


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"curves": curves, "animation": animation}, description=__doc__)
