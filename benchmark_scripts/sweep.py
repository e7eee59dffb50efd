"""Run the grid of scripts, tasks and seeds that a TOML file lists. The same command continues a sweep.

python benchmark_scripts/sweep.py benchmark_scripts/experiments/smoke.toml --out runs/smoke
"""

import json
import sys
from pathlib import Path

import tyro
from experiment import Experiment, Planned, plan, read
from job import Job
from workers import claim, run_here, run_on_slurm, share_out


def record(runs: list[Planned], out: Path) -> None:
    """sweep.json lets a report name the runs that never began, and keeps new flags from passing for old results."""
    path = out / "sweep.json"
    entries = json.loads(path.read_text()) if path.exists() else {}
    entries = {folder: entry for folder, entry in entries.items() if (out / folder).exists()}
    for run in runs:
        entry = run._asdict() | {"script": run.script.name}
        if (old := entries.setdefault(run.folder, entry)) != entry:
            began = " ".join([old["script"], *old["flags"]])
            sys.exit(f"error: {out / run.folder} began as `{began}`; delete it, or use another `name` or --out")
    path.with_suffix(".partial").write_text(json.dumps(entries, indent=1) + "\n")
    path.with_suffix(".partial").replace(path)


def sweep(file: Path, /, out: Path, slurm: bool = False, workers: int | None = None) -> None:
    """Run every run of an experiment that has not finished.

    Args:
        file: The experiment.
        out: Folder for the runs and their logs.
        slurm: Submit a Slurm array, and wait for it.
        workers: Runs at a time on this machine; None is as many as have cores.
    """
    experiment = read(file, Experiment)
    if slurm and workers is not None:
        sys.exit("error: --workers is for this machine; for Slurm, set array_parallelism under [slurm]")
    places = [] if slurm else share_out(experiment.cores, workers)
    runs = list(plan(experiment, file))
    with claim(out):
        record(runs, out)
        jobs = [Job(run.script, run.flags, out.absolute() / run.folder, experiment.cores) for run in runs]
        jobs = [job for job in jobs if not job.finished]
        print(f"{len(jobs)} of {len(runs)} runs to do", flush=True)
        if slurm:
            run_on_slurm(jobs, out, experiment.slurm)
        else:
            run_here(jobs, out, places)
    if failures := [job.failure() for job in jobs if not job.finished]:
        sys.exit("\n".join([*failures, f"error: {len(failures)} of {len(runs)} runs failed"]))
    print(f"All {len(runs)} runs have finished.")


if __name__ == "__main__":
    try:
        tyro.cli(sweep, description=__doc__)
    except KeyboardInterrupt:
        sys.exit(130)
