"""Where the `gpu` tests run, and the record of their results."""

import csv
from pathlib import Path

import pytest
import torch
from card import Card


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cuda", "cpu"], help="for the gpu tests; cpu rehearses on a simulated card")
    parser.addoption("--out", type=Path, help="a CSV file that gets each result as it comes")


class Record:
    def __init__(self, path, card):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("test,outcome,seconds,hardware,torch\n")
        self.path, self.card = path.resolve(), card

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            row = report.nodeid.partition("::")[2], report.outcome, round(report.duration, 1)
            with self.path.open("a") as file:
                csv.writer(file, lineterminator="\n").writerow([*row, self.card, torch.__version__])


def pytest_configure(config):
    if config.option.device == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError("PyTorch finds no CUDA device; `make gpu DEVICE=cpu` rehearses without one")
    if config.option.out:
        real = config.option.device != "cpu" and torch.cuda.is_available()
        config.pluginmanager.register(Record(config.option.out, torch.cuda.get_device_name() if real else "no GPU"))


@pytest.fixture
def card():
    with Card().installed() as card:
        yield card


@pytest.fixture(autouse=True)
def gpu(request):
    if request.node.get_closest_marker("gpu"):
        torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32 = False, True  # as in a new process
        if request.config.option.device == "cpu":
            request.getfixturevalue("card")
        elif not torch.cuda.is_available():
            pytest.skip("no CUDA device")
