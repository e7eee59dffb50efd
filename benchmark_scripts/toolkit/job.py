"""One run of a script: begun or resumed, and saved when it is told to stop.

This module reaches Slurm's nodes inside submitit's pickle, so it imports nothing of ours.
"""

import ctypes
import hashlib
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

PR_SET_PDEATHSIG = 1


def read_result(folder: Path) -> dict[str, Any] | None:
    """None unless the run has finished."""
    with suppress(FileNotFoundError, ValueError):
        return json.loads((folder / "result.json").read_bytes())
    return None


def digest(script: Path) -> str:
    """Of a script's text, whatever ends its lines."""
    return hashlib.sha256(b"\n".join(script.read_bytes().splitlines())).hexdigest()[:8]


def require_same_script(script: Path, folder: Path, cure: str, keep: str = "") -> None:
    """A run that holds no script.py, as one from release 0.1.0, cannot be checked."""
    if (copy := folder / "script.py").exists() and digest(copy) != digest(script):
        cure = f"for runs of the new one, {cure}; to go on with the old one, set {keep}`script` to {copy}"
        sys.exit(f"error: {script} is not the script that made {folder}: {cure}")


@dataclass
class Job:
    script: Path
    digest: str  # of the script when the job was planned
    flags: list[str]
    folder: Path
    cores: int = 1
    process: subprocess.Popen | None = None
    stale_config: int = 0  # the inode of the config.json that the script found

    @property
    def log(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.log")

    @property
    def finished(self) -> bool:
        return read_result(self.folder) is not None

    @property
    def edited(self) -> bool:
        return not self.script.exists() or digest(self.script) != self.digest

    def config_inode(self) -> int:
        with suppress(FileNotFoundError):
            return (self.folder / "config.json").stat().st_ino
        return 0

    def setting_up(self) -> bool:
        """A script writes a new config.json once it has taken its replay's memory."""
        return self.running() and self.config_inode() in (0, self.stale_config)

    def failure(self) -> str:
        lines = self.log.read_text(errors="replace").strip().splitlines() if self.log.exists() else []
        return f"failed: {self.folder}\n  log: {self.log}\n  {lines[-1] if lines else 'the script never started'}"

    def note(self, line: str) -> None:
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("a") as log:
            print(line, file=log)

    def start(self, cpus: tuple[int, ...] = (), gpu: str | None = None) -> None:
        """The script saves and stops when the process that started it dies, however that happens."""
        if self.edited:
            self.note(f"not started: {self.script} has changed since this run was planned")
            return
        flags = ["--resume", str(self.folder)]
        if not (self.folder / "checkpoint.pt").exists():
            flags = [*self.flags, "--run-dir", str(self.folder)]
            if self.folder.exists():  # killed before its first checkpoint; a script refuses a folder in use
                self.folder.rename(self.folder.with_name(f".{self.folder.name}.{time.time_ns()}"))
        command = [sys.executable, "-u", str(self.script), *flags, "--threads", str(self.cores)]
        env = os.environ | {"OMP_NUM_THREADS": str(self.cores)} | ({} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu})
        parent, libc = os.getpid(), ctypes.CDLL(None)

        def prepare() -> None:
            signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Slurm's warning of the time limit would kill it unsaved
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            libc.prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
            if os.getppid() != parent:  # too late for that
                os._exit(1)
            if cpus:
                os.sched_setaffinity(0, cpus)

        self.stale_config = self.config_inode()
        self.note(f"$ {shlex.join(command)}")
        with self.log.open("a") as log:
            options: Any = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "start_new_session": bool(cpus)}
            self.process = subprocess.Popen(command, env=env, preexec_fn=prepare, **options)

    def stop(self) -> None:
        if self.process:
            self.process.terminate()

    def running(self) -> bool:
        if self.process and (status := self.process.poll()) is not None:
            self.process = None
            if status < 0 and status != -signal.SIGTERM:  # that is how a run is stopped, also one that has just saved
                self.note(f"killed by {signal.Signals(-status).name}")
        return self.process is not None

    def __call__(self) -> None:
        """On a node of Slurm."""
        if not self.finished:
            signal.signal(signal.SIGTERM, lambda *_: self.stop())
            self.start()
            while self.running():
                time.sleep(0.2)
        if not self.finished:  # an exception would leave a result behind, which submitit cannot replace after a requeue
            sys.exit(1)

    def checkpoint(self) -> Any:
        """submitit's signal handler calls this at a pre-emption or near the time limit, and requeues the result."""
        from submitit.helpers import DelayedSubmission

        if process := self.process:
            with suppress(ProcessLookupError, ChildProcessError):  # Popen's own methods take a lock that may be held
                os.kill(process.pid, signal.SIGTERM)
                os.waitpid(process.pid, 0)
        return DelayedSubmission(replace(self, process=None))
