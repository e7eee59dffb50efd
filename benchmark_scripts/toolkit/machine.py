"""Where the project's files are, what this machine is, and how a benchmark runs a program on it."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

HOME = Path(__file__).resolve().parent.parent
ALGOS, CORES = HOME.parent / "algos", len(os.sched_getaffinity(0))
RESULTS = Path("runs/results")  # for new results. Only --out replaces those that the docs report


def run(program: Path, flags: str, *more: str) -> dict[str, Any]:
    """The JSON that a process prints last, with its peak resident memory."""
    with subprocess.Popen([sys.executable, program, *flags.split(), *more], stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"error: {program.name} {flags} failed")
    return json.loads(output.splitlines()[-1]) | {"peak_gib": usage.ru_maxrss / 2**20}


def hardware(device: str) -> str:
    if device != "cpu" and not torch.cuda.is_available():
        sys.exit("error: PyTorch finds no CUDA device; try --device cpu")
    cpu = torch.cpu.get_capabilities()
    name = f"{cpu['cpu_name']} {torch.backends.cpu.get_cpu_capability()} x{CORES}"
    return name if device == "cpu" else f"{torch.cuda.get_device_name()} with {name}"
