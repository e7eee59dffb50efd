"""Run the grid of scripts, tasks and seeds that a TOML file lists. The same command continues a sweep.

python benchmark_scripts/sweep.py benchmark_scripts/experiments/smoke.toml --out runs/smoke
"""

import sys
from pathlib import Path

import tyro
from toolkit.experiment import Experiment, Planned, plan, read
from toolkit.job import Job, digest, require_same_script
from toolkit.run_folders import Entries, Entry, read_config, read_sweep
from toolkit.slurm import run_on_slurm
from toolkit.workers import claim, run_here, share_out


def record(runs: list[Planned], file: Path, out: Path) -> None:
    """sweep.json lets a report name the runs that never began, and keeps old results from passing for new ones."""
    entries = {folder: entry for folder, entry in read_sweep(out).items() if (out / folder).exists()}
    listed, cure = {(run.name, run.task) for run in runs}, "delete that folder, or use another `name` or --out"
    for entry in entries.values():
        entry.removed |= entry.file == file.name or (entry.name, entry.task) in listed  # unless it is listed below
    for run in runs:
        new = Entry.model_validate(run._asdict() | {"script": run.script.name, "file": file.name})
        folder = out / run.folder
        old, config = entries.get(run.folder, new), read_config(folder)
        require_same_script(run.script, folder, cure)
        if old.flags != new.flags or (old.script != new.script and not (folder / "script.py").exists()):
            sys.exit(f"error: {folder} began as `{' '.join([old.script, *old.flags])}`; {cure}")
        if config and (config.settings.env_id, config.settings.seed) != (run.task, run.seed):
            sys.exit(f"error: {folder} holds seed {config.settings.seed} of {config.settings.env_id}; {cure}")
        entries[run.folder] = new
    (out / "sweep.partial").write_bytes(Entries.dump_json(entries, indent=1) + b"\n")
    (out / "sweep.partial").replace(out / "sweep.json")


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
        digests = {script: digest(script) for script in {run.script for run in runs}}
        record(runs, file, out)
        jobs = [Job(x.script, digests[x.script], x.flags, out.absolute() / x.folder, experiment.cores) for x in runs]
        jobs = [job for job in jobs if not job.finished]
        print(f"{len(jobs)} of {len(runs)} runs to do", flush=True)
        if slurm:
            run_on_slurm(jobs, out, experiment.slurm)
        else:
            run_here(jobs, places)
    if failures := [job.failure() for job in jobs if not job.finished]:
        sys.exit("\n".join([*failures, f"error: {len(failures)} of {len(runs)} runs failed"]))
    print(f"All {len(runs)} runs have finished.")


if __name__ == "__main__":
    try:
        tyro.cli(sweep, description=__doc__)
    except KeyboardInterrupt:
        sys.exit(130)
