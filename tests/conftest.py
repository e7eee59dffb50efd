import copy
import gc
import importlib
import os
import shlex
import signal
from collections import defaultdict
from dataclasses import is_dataclass
from unittest import mock

import pytest
import torch._dynamo
import tyro
from helpers import REFERENCES, ROOT, is_atari, is_dqn, off_policy

# For toy_envs and sitecustomize in other processes.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
gc.set_threshold(200_000)
FAMILIES = {"atari": is_atari, "dqns": is_dqn, "off_policy": off_policy}


def pytest_generate_tests(metafunc):
    """A test that needs `script` runs on the six references, unless a mark narrows or lists the scripts."""
    listed = any("script" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "script" in metafunc.fixturenames and not listed:
        chosen = metafunc.definition.get_closest_marker("scripts")
        names = list(chosen.args) if chosen else REFERENCES
        for mark in metafunc.definition.iter_markers():
            if mark.name in FAMILIES:
                names = [name for name in names if FAMILIES[mark.name](importlib.import_module(name))]
        if metafunc.definition.get_closest_marker("once"):
            names = [max(names, key=lambda name: is_atari(importlib.import_module(name)))]
        metafunc.parametrize("script", names, indirect=True)


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all of PyTorch's objects again


@pytest.fixture(autouse=True, scope="session")
def parse_once():
    """tyro takes as long as a tiny run does, and many tests give a script the same flags."""
    cli, parsed = tyro.cli, {}

    def remembering(kind, **options):
        if not is_dataclass(kind) or options.get("args") is None:
            return cli(kind, **options)
        if (key := (kind, repr(options))) not in parsed:
            parsed[key] = cli(kind, **options)
        return copy.deepcopy(parsed[key])

    with mock.patch.object(tyro, "cli", remembering):
        yield


@pytest.fixture
def script(request):
    return importlib.import_module(request.param)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Every test starts seeded, on one thread, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch._dynamo.config.trace_autograd_ops = False  # a script's --compile turns it on


@pytest.fixture
def train(script):
    """Run the real `train` on a command line."""
    return lambda flags: script.train(script.parse_args(shlex.split(flags)))


@pytest.fixture
def spy(monkeypatch):
    """`spy(cls, "method")` returns a live list of the arguments, self included, of every later call."""
    calls = defaultdict(list)

    def watch(owner, name):
        original = getattr(owner, name)

        def recorded(*args, **kwargs):
            calls[owner, name].append(args)
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, recorded)
        return calls[owner, name]

    return watch


@pytest.fixture
def interrupted(script, train, monkeypatch):
    """`interrupted(flags, step)` trains, and presses Ctrl-C when that step is reached."""

    def run(flags, step):
        original = script.Run.record_step

        def record_step(self, episodes, **schedules):
            if self.step >= step:
                signal.raise_signal(signal.SIGINT)
            original(self, episodes, **schedules)

        with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
            patch.setattr(script.Run, "record_step", record_step)
            train(flags)

    return run
