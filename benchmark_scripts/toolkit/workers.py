"""Jobs on this machine, each with cores of its own."""

import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import torch

from toolkit.job import Job

POLL_SECONDS = 0.1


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
    cpus = sorted(os.sched_getaffinity(0))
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

    def __init__(self, places: list[dict[str, Any]]):
        self.free, self.signals = list(places), list[int]()
        self.running: list[tuple[Job, dict[str, Any]]] = []

    def __enter__(self) -> "Pool":
        stops = (signal.SIGINT, signal.SIGTERM)
        self.handlers = {n: signal.signal(n, lambda number, _: self.signals.append(number)) for n in stops}
        return self

    def __exit__(self, *_: object) -> None:
        for job, _place in self.running:
            job.stop()
        while self.running:
            self.collect()
        for number, handler in self.handlers.items():
            signal.signal(number, handler)
        if self.signals:
            print("Stopped and saved. The same command continues.", file=sys.stderr)
            sys.exit(128 + self.signals[0])

    def start(self, job: Job) -> None:
        """Runs on one GPU start in turn, so that each sees what the others' replays have left of it."""
        gpu = self.free[0]["gpu"]
        while gpu and not self.signals and any(x.setting_up() for x, place in self.running if place["gpu"] == gpu):
            time.sleep(POLL_SECONDS)
        job.start(**self.free[0])
        self.running.append((job, self.free.pop(0)))

    def collect(self) -> list[Job]:
        """Wait a moment, and return the jobs that have ended."""
        time.sleep(POLL_SECONDS)
        ended = [(job, place) for job, place in self.running if not job.running()]
        self.running = [entry for entry in self.running if entry not in ended]
        self.free += [place for _, place in ended]
        return [job for job, _ in ended]


def run_here(jobs: list[Job], places: list[dict[str, Any]]) -> None:
    waiting = list(jobs)
    with Pool(places) as pool:
        while (waiting or pool.running) and not pool.signals:
            while waiting and pool.free:
                pool.start(waiting.pop(0))
            for job in pool.collect():
                print(f"{'finished' if job.finished else 'did not finish'}: {job.folder}", flush=True)
