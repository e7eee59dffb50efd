"""Check that a copy of a script still learns, in under a minute. Without a script, check those in algos/.

python benchmark_scripts/smoke.py my.py
"""

import copy
import os
import re
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import tyro
from toolkit.checks import CHECKS, Failure, Skip
from toolkit.scripts import Crash
from toolkit.subject import FAMILIES, HOME, Subject

CRASH_POINTS_TO = "the error's line; for a NaN, the loss; for a run without end, a loop or a huge network"


class Outcome(NamedTuple):
    status: str  # ok, FAIL or skip
    text: str
    blocks: str = ""  # the failed check that leaves those after it without meaning


def attempt(name: str, subject: Subject) -> Outcome:
    check = CHECKS[name]
    try:
        return Outcome("ok", check.test(subject) or check.claim)
    except Skip as reason:
        return Outcome("skip", str(reason))
    except (Failure, Crash) as error:
        crashed = isinstance(error, Crash)
        if check.by_chance and subject.length == 1 and not crashed:
            second = copy.copy(subject)
            second.seed, second.length = subject.seed + 1000, 2
            return attempt(name, second)
        expected, got = ("no error", str(error)) if crashed else error.args
        cause = CRASH_POINTS_TO if crashed else check.points_to
        details = {"expected": expected, "got": got + ", in the second of two tries" * (subject.length > 1)}
        details |= {"look at": cause, "its run": subject.command}
        lines = [f"  {title + ':':10}{text}".replace("\n", "\n" + 12 * " ") for title, text in details.items() if text]
        return Outcome("FAIL", "\n".join([check.claim, *lines]), blocks=name)


def outcomes(subject: Subject, only: tuple[str, ...] = ()) -> Iterator[tuple[str, Outcome]]:
    """In the order of CHECKS. All run at once, as far as they do not need each other and there are cores."""
    names = [name for name, check in CHECKS.items() if re.search(check.only_for, subject.ancestor)]
    names, futures = [name for name in names if not only or name in ("start", *only)], dict[str, Future]()

    def outcome(name: str) -> Outcome:
        if name == "start":
            return attempt(name, subject)
        if failed := futures.get(CHECKS[name].needs, futures["start"]).result().blocks:
            return Outcome("skip", f"it needs {failed} to pass", failed)
        return attempt(name, copy.copy(subject))

    with ThreadPoolExecutor(len(names)) as threads:
        for name in names:
            futures[name] = threads.submit(outcome, name)
        try:
            yield from ((name, future.result()) for name, future in futures.items())
        finally:
            subject.cancelled.set()  # after Ctrl-C, the checks that are left start no more runs


def smoke(script: Path, flags: str, seed: int, only: tuple[str, ...]) -> bool:
    began, statuses = time.monotonic(), []
    with tempfile.TemporaryDirectory() as folder:
        subject = Subject(script, shlex.split(flags), seed, Path(folder))
        print(f"{script}, checked as {subject.ancestor}.py", flush=True)
        for name, (status, text, _) in outcomes(subject, only):
            print(f"{status:5}{name:13}{text}", flush=True)
            statuses.append(status)
            if status == "FAIL":
                words = [sys.executable, sys.argv[0], str(script), "--seed", str(seed), "--only", name]
                print(f"  repeat:   {shlex.join(words + [f'--flags={flags}'] * bool(flags))}", flush=True)
    counts = statuses.count("ok"), statuses.count("FAIL"), statuses.count("skip")
    print("{} passed, {} failed, {} skipped".format(*counts), f"in {time.monotonic() - began:.0f} seconds")
    return "FAIL" not in statuses


def main(scripts: tuple[Path, ...] = (), /, flags: str = "", seed: int = 1, only: tuple[str, ...] = ()) -> None:
    """The exit status is 1 if a check fails.

    Args:
        scripts: Copies of any script of algos/.
        flags: For every run, such as --flags="--double --my-option".
        seed: Of the runs.
        only: Names of the checks to make.
    """
    if unknown := set(only) - CHECKS.keys():
        sys.exit(f"error: there is no check {min(unknown)}; choose from {', '.join(CHECKS)}")
    for script in (scripts := tuple(script.expanduser() for script in scripts)):
        if not script.is_file():
            sys.exit(f"error: {script} is not a file")
        if b"def parse_args(" not in script.read_bytes():  # importing any other program might run it
            sys.exit(f"error: {script} has no parse_args, so it is not a copy of a script of algos/")
    ours = [Path(os.path.relpath(HOME.parent / f"algos/{name}.py")) for name in FAMILIES]
    passed = [smoke(script, flags, seed, only) for script in scripts or ours]
    if not all(passed):
        sys.exit(1)


if __name__ == "__main__":
    try:
        tyro.cli(main, description=__doc__)
    except KeyboardInterrupt:
        sys.exit(130)
