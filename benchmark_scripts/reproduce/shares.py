"""Print a CSV table of the runs under a folder, with each evaluation as a share of Dopamine's QR-DQN at 2.5M steps.

python benchmark_scripts/reproduce/shares.py runs/speedrun

published/dopamine_qrdqn.csv is from google/dopamine's baselines/atari/data/GAME_CNN.json, with sticky actions: the mean
over five seeds of the training games in the 250k steps that end at each column.
"""

import csv
import sys
from pathlib import Path

import tyro

sys.path.append(str(Path(__file__).parent.parent))
from toolkit.aggregate import HUMANS
from toolkit.machine import HOME
from toolkit.run_folders import read_runs
from toolkit.text import not_a_formula


def main(folder: Path, /) -> None:
    """A share is 0 for random play and 1 for Dopamine. A game without a published score has none.

    Args:
        folder: The --out of a sweep, or any folder that holds run folders.
    """
    runs = [run for run in read_runs(folder) if run.evaluation is not None and not run.left_out]
    if not runs:
        sys.exit(f"error: {folder} holds no finished run with an evaluation")
    with (HOME / "published/dopamine_qrdqn.csv").open() as file:
        bounds = {f"ALE/{x['game']}-v5": (HUMANS[x["game"]][0], float(x["2.5M"])) for x in csv.DictReader(file)}
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["name", "task", "seed", "steps", "minutes", "training", "evaluation", "share"])
    for run in runs:
        random, dopamine = bounds.get(run.task, (0, 0))
        share = round((run.score - random) / (dopamine - random), 3) if run.task in bounds else None
        figures = [round(x, 2) for x in (run.seconds / 60, run.training, run.score)]
        table.writerow([not_a_formula(run.name), not_a_formula(run.task), run.seed, int(run.steps), *figures, share])


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
