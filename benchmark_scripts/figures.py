"""Draw the README's learning curves from the committed results, and its animation from an evaluation video.

python benchmark_scripts/figures.py curve
python benchmark_scripts/figures.py animation --video runs/pong/videos/VIDEO.mp4
"""

import csv
import itertools
from pathlib import Path

import imageio.v3 as imageio
import numpy as np
import tyro
from matplotlib.figure import Figure

HERE = Path(__file__).parent
IMAGES = HERE.parent / "docs/images"
TITLES = {"qrdqn": "QR-DQN, fast", "dqn": "DQN, fast", "ppo": "PPO, fast"}


def curve(results: Path = HERE / "results", out: Path = IMAGES / "pong_curves.png") -> None:
    """The mean of the last ten training games against time: a panel for each script, and a line for each seed."""
    figure = Figure(figsize=(11, 3), layout="constrained")
    for axes, (algorithm, title) in zip(figure.subplots(1, len(TITLES), sharey=True), TITLES.items(), strict=True):
        with (results / f"{algorithm}_pong_games.csv").open() as file:
            for seed, rows in itertools.groupby(csv.DictReader(file), lambda row: row["seed"]):
                seconds, scores = np.array([(row["seconds"], row["return"]) for row in rows], float).T
                means = np.convolve(scores, np.ones(10) / 10, "valid")
                axes.plot(seconds[9:] / 60, means, marker="o", markevery=[-1], linewidth=1, label=f"seed {seed}")
        axes.axhline(18, color="grey", linestyle=":")
        axes.set(title=title, xlabel="minutes of training", ylim=(-21.5, 21.5), xlim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="lower right", fontsize="small")
    figure.axes[0].set_ylabel("Pong, mean of the last ten games")
    figure.savefig(out, dpi=110)


def animation(video: Path, frames: int = 450, out: Path = IMAGES / "pong.gif") -> None:
    """The first `frames` steps of a video, as a looping GIF."""
    steps = np.array(list(itertools.islice(imageio.imiter(video, plugin="FFMPEG"), frames)))
    imageio.imwrite(out, steps // 16 * 16 + 8, duration=40, loop=0)  # fewer shades hide the codec's noise


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"curve": curve, "animation": animation}, description=__doc__)
