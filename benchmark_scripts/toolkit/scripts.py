"""Use a script, or a user's copy of one, from outside: import it by its path, or call into it in a fresh process."""

import functools
import importlib.util
import multiprocessing
import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

SECONDS = 60  # that a call may take
FORKS = multiprocessing.get_context("forkserver")  # so that the libraries are imported once
LIBRARIES = ["torch._dynamo", "torch.utils.tensorboard", "gymnasium", "tyro", "stable_baselines3.common.atari_wrappers"]


class Crash(Exception):
    """A call did not return. The text says why, and where in the script."""

    command = ""  # that repeats it


@functools.cache
def import_script(path: Path) -> Any:
    loader = SourceFileLoader(f"checked_{len(sys.modules)}", str(path))
    spec: Any = importlib.util.spec_from_loader(loader.name, loader)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # for what a user's script imports from beside it
    loader.exec_module(module)
    return module


def apart(function: Callable, script: Path, *inputs: Any) -> Any:
    """`function(script, *inputs)` in a process of its own, whose output is hidden."""
    FORKS.set_forkserver_preload(LIBRARIES)
    ours, theirs = FORKS.Pipe(duplex=False)
    with ours, tempfile.NamedTemporaryFile("r", errors="replace") as log:
        with theirs:
            (process := FORKS.Process(target=serve, args=(theirs, log.name, function, script, *inputs))).start()
        try:
            answer = ours.recv() if ours.poll(SECONDS) else Crash(f"no end after {SECONDS} seconds")
        except EOFError:
            process.join()
            answer = SystemExit(process.exitcode)
        finally:
            process.kill()
            process.join()
        if isinstance(answer, SystemExit):  # tyro prints its reason, in a frame
            last = [line.strip("│╭╮╰╯─ ") for line in log.read().splitlines()[-12:]]
            answer = Crash(f"exit status {answer.code}: {' '.join(filter(None, last))}")
    if isinstance(answer, Crash):
        raise answer
    return answer


def serve(pipe: Any, log: str, function: Callable, script: Path, *inputs: Any) -> None:
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    multiprocessing.set_start_method(None, force=True)  # the script may start processes of its own
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(script.parent))
    importlib.import_module("torch").seed()  # or every fork would draw alike, as if the script had seeded it
    importlib.import_module("numpy").random.seed()
    try:
        answer = function(script, *inputs)
    except SystemExit as error:
        answer = Crash(error.code) if isinstance(error.code, str) else error
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(script)]
        place = "".join(f"\n{script.name}:{frame.lineno}: {frame.line}" for frame in frames[-2:])
        answer = Crash(f"{type(error).__name__}: {error}{place}")
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send(answer)
