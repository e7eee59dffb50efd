"""Evaluate each Atari agent under a folder with and without sticky actions, and print a CSV table.

python benchmark_scripts/sticky.py runs/sticky
"""

import csv
import json
import statistics
import sys
from pathlib import Path

import speed
import torch
import tyro
from run_folders import read_runs


def main(folder: Path, /, episodes: int = 16) -> None:
    """An agent that has memorised a sequence of moves scores well only without them.

    Args:
        folder: The --out of a sweep, or any folder that holds run folders.
        episodes: Whole games for each agent and probability.
    """
    runs = [run for run in read_runs(folder) if (run.folder / "checkpoint.pt").exists()]
    runs = [run for run in runs if json.loads((run.folder / "config.json").read_text())["protocol"].get("atari")]
    if not runs or episodes < 2:
        sys.exit(f"error: {folder} must hold a run on Atari, and --episodes must be 2 or more")
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["name", "task", "seed", "steps", "sticky_actions", "mean", "deviation"])
    for run in runs:
        script = speed.ALGOS / f"{torch.load(run.folder / 'checkpoint.pt')['algorithm']}.py"
        for sticky in (0, 0.25):
            flags = f"--sticky-actions {sticky} --eval-episodes {episodes} --threads {speed.CORES} --evaluate"
            result = speed.run(script, flags, str(run.folder))
            scores = [round(f(result["eval_returns"]), 1) for f in (statistics.mean, statistics.stdev)]
            table.writerow([run.name, run.task, run.seed, result["steps"], sticky, *scores])
            sys.stdout.flush()


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
