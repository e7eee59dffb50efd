"""One run of a script, as submitit calls it: begun or resumed, and saved when it is told to stop.

This module reaches the workers inside the pickle, so it imports nothing of ours.
"""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cloudpickle
from submitit.helpers import DelayedSubmission

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def read_result(folder: Path) -> dict[str, Any] | None:
    """None unless the run has finished."""
    with suppress(FileNotFoundError, ValueError):  # a run killed as it wrote the file has not finished
        return json.loads((folder / "result.json").read_text())
    return None


@dataclass
class Job:
    script: Path
    flags: list[str]
    folder: Path
    cores: int = 1
    cpus: tuple[int, ...] = ()  # where to run on this machine; Slurm makes its own choice
    gpu: str | None = None
    pid: int | None = None  # of the script, while it runs

    @property
    def log(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.log")

    @property
    def finished(self) -> bool:
        return read_result(self.folder) is not None

    def failure(self) -> str:
        lines = self.log.read_text(errors="replace").strip().splitlines() if self.log.exists() else []
        return f"failed: {self.folder}\n  log: {self.log}\n  {lines[-1] if lines else 'the script never started'}"

    def __call__(self) -> None:
        if self.finished:
            return
        flags = ["--resume", str(self.folder)]
        if not (self.folder / "checkpoint.pt").exists():
            flags = [*self.flags, "--run-dir", str(self.folder)]
            if self.folder.exists():  # killed before its first checkpoint; a script refuses a folder in use
                self.folder.rename(self.folder.with_name(f".{self.folder.name}.{time.time_ns()}"))
        command = [sys.executable, "-u", str(self.script), *flags, "--threads", str(self.cores)]
        env = os.environ | {"OMP_NUM_THREADS": str(self.cores)}
        if self.gpu is not None:
            env["CUDA_VISIBLE_DEVICES"] = self.gpu
        if self.cpus and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, self.cpus)

        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("a") as log:
            print("$", shlex.join(command), file=log, flush=True)
            signal.signal(signal.SIGTERM, lambda *_: self.terminate())
            # Slurm's warning of the time limit can reach every process, and would kill the script unsaved.
            deaf = {"preexec_fn": lambda: signal.signal(signal.SIGUSR2, signal.SIG_IGN)}
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env, **deaf)  # type: ignore[call-overload]
            self.pid = process.pid
            process.returncode = status = self.wait()
            if status < 0 and status != -signal.SIGTERM:  # that is how a run is stopped, also one that has just saved
                print(f"killed by {signal.Signals(-status).name}", file=log)
        if status:  # an exception would leave a result behind, which submitit cannot replace after a requeue
            sys.exit(1)

    def terminate(self) -> None:
        if self.pid:
            os.kill(self.pid, signal.SIGTERM)

    def wait(self) -> int:
        """Unlike Popen.wait, this takes no lock, so a signal handler can call it while it waits."""
        status = os.waitpid(self.pid, 0)[1] if self.pid else 0
        self.pid = None
        return os.waitstatus_to_exitcode(status)

    def checkpoint(self) -> DelayedSubmission:
        """submitit calls this at a pre-emption or near the time limit, and requeues what it returns."""
        with suppress(ProcessLookupError, ChildProcessError):
            self.terminate()
            self.wait()
        return DelayedSubmission(replace(self, pid=None))
