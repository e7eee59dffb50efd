"""Draw the README's learning curves from run folders, and its animation from an evaluation video.

python benchmark_scripts/figures.py curves --runs runs/make_pong
python benchmark_scripts/figures.py animation --video runs/make_pong/43/videos/VIDEO.mp4
"""

import itertools
import sys
from pathlib import Path

import imageio.v3 as imageio
import numpy as np
import tyro
from matplotlib.figure import Figure
from toolkit.plots import smoothed
from toolkit.run_folders import read_runs

IMAGES = Path(__file__).parent.parent / "docs/images"


def curves(runs: Path, out: Path = IMAGES / "speedrun.png") -> None:
    """A line for each finished run's training games, against time, and a dot for its evaluation."""
    if not (found := [run for run in read_runs(runs) if run.evaluation is not None and not run.left_out]):
        sys.exit(f"error: {runs} holds no finished run with an evaluation")
    figure = Figure(figsize=(7, 2.8), layout="constrained")
    axes = figure.subplots()
    for run in found:
        _, seconds, scores = run.episodes.T
        (line,) = axes.plot(seconds / 60, smoothed(scores), linewidth=1, label=f"seed {run.seed}")
        axes.plot(run.seconds / 60, run.score, "o", color=line.get_color(), markeredgecolor="black")
    axes.set(xlabel="minutes of training; a dot is the final evaluation", ylabel=f"score on {found[0].task}")
    axes.set_xlim(left=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left", fontsize="small")
    figure.savefig(out, dpi=110)


def animation(video: Path, frames: int = 450, out: Path = IMAGES / "pong.gif") -> None:
    """The first `frames` steps of a video, as a looping GIF."""
    steps = np.array(list(itertools.islice(imageio.imiter(video, plugin="FFMPEG"), frames)))
    imageio.imwrite(out, steps // 16 * 16 + 8, duration=40, loop=0)  # fewer shades hide the codec's noise


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"curves": curves, "animation": animation}, description=__doc__)
