"""Evaluate each Atari agent under a folder with and without sticky actions, and print a CSV table.

python benchmark_scripts/sticky.py runs/sticky
"""

import csv
import statistics
import sys
from pathlib import Path

import torch
import tyro
from toolkit import machine
from toolkit.run_folders import read_runs
from toolkit.text import not_a_formula


def main(folder: Path, /, episodes: int = 16) -> None:
    """An agent that has memorised a sequence of moves scores well only without them.

    Args:
        folder: The --out of a sweep, or any folder that holds run folders.
        episodes: Whole games for each agent and probability.
    """
    runs = [run for run in read_runs(folder) if run.protocol.get("atari") and not run.left_out]
    if not runs or episodes < 2:
        sys.exit(f"error: {folder} must hold a run on Atari, and --episodes must be 2 or more")
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["name", "task", "seed", "steps", "sticky_actions", "mean", "deviation"])
    for run in runs:
        script = machine.ALGOS / f"{torch.load(run.folder / 'checkpoint.pt')['algorithm']}.py"
        for sticky in (0, 0.25):
            flags = f"--sticky-actions {sticky} --eval-episodes {episodes} --threads {machine.CORES} --evaluate"
            result = machine.run(script, flags, str(run.folder))
            scores = [round(f(result["eval_returns"]), 1) for f in (statistics.mean, statistics.stdev)]
            table.writerow(
                [not_a_formula(run.name), not_a_formula(run.task), run.seed, result["steps"], sticky, *scores]
            )
            sys.stdout.flush()


if __name__ == "__main__":
    try:
        tyro.cli(main, description=__doc__)
    except KeyboardInterrupt:
        sys.exit(130)
