"""Run the grid of scripts, tasks and seeds that a TOML file lists. The same command continues a sweep.

python benchmark_scripts/sweep.py benchmark_scripts/experiments/smoke.toml --out runs/smoke
"""

import sys
from pathlib import Path

import tyro
from toolkit.experiment import Experiment, Planned, plan, read, settings_of
from toolkit.job import Job, digest, require_same_script
from toolkit.run_folders import INCIDENTAL, Entries, Entry, read_config, read_sweep
from toolkit.slurm import run_on_slurm
from toolkit.workers import claim, run_here, share_out


def require_same_run(run: Planned, old: Entry | None, folder: Path) -> None:
    """Keeps an old result from passing for a new one."""
    cure = "delete that folder, or use another `name` or --out"
    require_same_script(run.script, folder, cure, keep="`name` to what it was and ")
    if old and (old.flags != run.flags or (old.script != run.script.name and not (folder / "script.py").exists())):
        sys.exit(f"error: {folder} began as `{' '.join([old.script, *old.flags])}`; {cure}")
    if config := read_config(folder, "config.first.json") or read_config(folder):
        if (config.settings.env_id, config.settings.seed) != (run.task, run.seed):
            sys.exit(f"error: {folder} holds seed {config.settings.seed} of {config.settings.env_id}; {cure}")
        if not old and (folder / "checkpoint.pt").exists():
            wanted, found = settings_of(run.script, run.flags), config.settings.model_dump(exclude=INCIDENTAL)
            if wanted is None or any(wanted.get(key) != value for key, value in found.items()):
                sys.exit(f"error: {folder} holds a run that this sweep did not begin with these flags; {cure}")


def record(runs: list[Planned], file: Path, out: Path) -> None:
    """sweep.json lets a report name the runs that never began, and those that have left their experiment."""
    entries = {folder: entry for folder, entry in read_sweep(out).items() if (out / folder).exists()}
    listed, source = {(run.name, run.task) for run in runs}, str(file.resolve())
    for entry in entries.values():  # those still in the file are written anew below
        moved = not Path(entry.file).is_file() and (entry.name, entry.task) in listed
        entry.removed |= entry.file == source or moved
    for run in runs:
        require_same_run(run, entries.get(run.folder), out / run.folder)
        entries[run.folder] = Entry.model_validate(run._asdict() | {"script": run.script.name, "file": source})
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
