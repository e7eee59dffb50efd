"""Where jobs run, through submitit: on this machine's cores, or as a Slurm array."""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock
import submitit
import torch
from job import Job

POLL_SECONDS, SLURM_POLL_SECONDS = 0.2, 10


@contextmanager
def claim(out: Path) -> Iterator[None]:
    """Make the output folder, and keep other sweeps and searches out of it."""
    with ExitStack() as exits:
        try:
            out.mkdir(parents=True, exist_ok=True)
            exits.enter_context(filelock.FileLock(out / ".lock", blocking=False))
        except filelock.Timeout:
            sys.exit(f"error: another command is at work in {out}; wait for it, or stop it")
        except OSError as error:
            sys.exit(f"error: cannot write to {out}: {error}")
        yield


def usable_cpus() -> list[int]:
    cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))
    with suppress(OSError, ValueError):  # a container's quota, where it has one
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return cpus[: max(1, quota // period)]
    return cpus


def share_out(cores: int, workers: int | None) -> list[dict[str, Any]]:
    """Cores of its own for each worker, and the visible GPUs in turn."""
    cpus, visible = usable_cpus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = [str(i) for i in range(torch.cuda.device_count())] if visible is None else visible.split(",")
    count = max(1, len(cpus) // cores) if workers is None else workers
    if count < 1:
        sys.exit(f"error: --workers must be above 0, not {count}")
    if count * cores > len(cpus):
        sys.exit(f"error: {count} workers of {cores} cores exceed the {len(cpus)} here; lower --workers or `cores`")
    return [
        {"cpus": tuple(cpus[i * cores : (i + 1) * cores]), "gpu": gpus[i % len(gpus)] if gpus else None}
        for i in range(count)
    ]


class Pool:
    """Workers on this machine. Leaving the `with` block has every run save, and waits for that."""

    def __init__(self, out: Path, places: list[dict[str, Any]]):
        self.free, self.signals = list(places), list[int]()
        self.running: list[tuple[Job, dict[str, Any], submitit.Job[None]]] = []
        self.executor = submitit.LocalExecutor(out / ".submitit")
        self.executor.update_parameters(timeout_min=10**8)

    def __enter__(self) -> "Pool":
        stops = (signal.SIGINT, signal.SIGTERM)
        self.handlers = {n: signal.signal(n, lambda number, _: self.signals.append(number)) for n in stops}
        return self

    def __exit__(self, *_: object) -> None:
        while self.running:
            for job, _place, _handle in self.running:  # again and again: a worker that is starting up can miss one
                self.stop(job)
            self.collect()
        for number, handler in self.handlers.items():
            signal.signal(number, handler)
        if self.signals:
            print("Stopped and saved. The same command continues.", file=sys.stderr)
            sys.exit(128 + self.signals[0])

    def start(self, job: Job) -> None:
        place = self.free.pop(0)
        # Workers inherit the mask. At a Ctrl-C of its own, submitit would kill them before they have saved.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            self.running.append((job, place, self.executor.submit(replace(job, **place))))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def stop(self, job: Job) -> None:
        for candidate, _, handle in self.running:
            if candidate is job and not handle.done():
                os.kill(int(handle.job_id), signal.SIGTERM)

    def collect(self) -> list[Job]:
        """Wait a moment, and return the jobs that have ended."""
        time.sleep(POLL_SECONDS)
        ended = [entry for entry in self.running if entry[2].done()]
        self.running = [entry for entry in self.running if entry not in ended]
        self.free += [place for _, place, _ in ended]
        return [job for job, _, _ in ended]


def run_here(jobs: list[Job], out: Path, places: list[dict[str, Any]]) -> None:
    waiting = list(jobs)
    with Pool(out, places) as pool:
        while (waiting or pool.running) and not pool.signals:
            while waiting and pool.free:
                pool.start(waiting.pop(0))
            for job in pool.collect():
                print(f"{'finished' if job.finished else 'did not finish'}: {job.folder}", flush=True)


def run_on_slurm(jobs: list[Job], out: Path, options: dict[str, Any]) -> None:
    """Waits with squeue, which also works on a cluster that keeps no accounts."""
    if not shutil.which("sbatch"):
        sys.exit("error: --slurm needs Slurm, and there is no sbatch on the PATH")
    name = f"sweep-{hashlib.sha256(bytes(out.resolve())).hexdigest()[:10]}"

    def squeue() -> subprocess.CompletedProcess[str]:
        return subprocess.run(["squeue", "--noheader", "--name", name], capture_output=True, text=True)

    def wait() -> None:
        print(f"Waiting for Slurm. Ctrl-C leaves the jobs running; `scancel --name {name}` stops them.", flush=True)
        while (answer := squeue()).stdout or answer.returncode:  # a busy controller may fail to answer
            time.sleep(SLURM_POLL_SECONDS)

    if (answer := squeue()).returncode:
        sys.exit(f"error: Slurm does not answer: {answer.stderr.strip()}")
    if answer.stdout:  # from an earlier call
        wait()
    if jobs := [job for job in jobs if not job.finished]:
        executor = submitit.SlurmExecutor(out / ".submitit", max_num_timeout=1000)
        executor.update_parameters(**{"time": 240} | options | {"job_name": name, "cpus_per_task": jobs[0].cores})
        try:
            executor.submit_array(jobs)
        except submitit.core.utils.FailedJobError as error:
            sys.exit(f"error: Slurm refused the jobs: {' '.join(str(error).split())}")
        wait()
