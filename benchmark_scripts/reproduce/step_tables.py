"""Where a step's time goes, and how it changes with the environments and the replay. Use a quiet machine.

python benchmark_scripts/reproduce/step_tables.py parts
python benchmark_scripts/reproduce/step_tables.py envs
python benchmark_scripts/reproduce/step_tables.py replay
"""

import importlib
import io
import itertools
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro

sys.path.append(str(Path(__file__).parent.parent))
from toolkit import phases
from toolkit.machine import ALGOS, CORES, RESULTS, hardware
from toolkit.tables import Row, read_rows, write_rows

sys.path.append(str(ALGOS))
LEARNING = "--learning-starts 0 --buffer-size 100000"
SCRIPTS = {  # steps in a period, and the flags that make a short run like the middle of a full one
    "qrdqn_atari": (256, f"{LEARNING} --exploration-fraction 0"),
    "dqn_atari": (256, f"{LEARNING} --exploration-fraction 0"),
    "ppo_atari": (1024, ""),
    "ddpg_continuous": (256, LEARNING),
    "sacd_rnn_pomdp": (96, "--learning-starts 1056"),  # it samples whole episodes, so some must have ended
}
KERNELS = {
    "convolutions": ("convolution",),
    "linear": ("::mm", "::addmm", "::bmm"),
    "lstm": ("rnn",),
    "adam": ("adam",),
}


def reference_flags(name: str, count: int, num_envs: int | None = None) -> list[str]:
    """For `count` periods of learning at the reference settings."""
    script, (period, flags) = importlib.import_module(name), SCRIPTS[name]
    if num_envs:  # PPO's rollouts keep their size, and so its updates keep theirs
        flags += f" --num-envs {num_envs}" + f" --num-steps {period // num_envs}" * (name == "ppo_atari")
    warm_up = getattr(script.parse_args(flags.split()), "learning_starts", 0)
    flags += f" --total-timesteps {warm_up + count * period} --log-frequency {period} --eval-episodes 0"
    return f"{flags} --device cpu --precision fp32 --threads {CORES}".split()


def periods(name: str, count: int, num_envs: int | None = None) -> list[Row]:
    """The rows of progress.csv for those periods."""
    script = importlib.import_module(name)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        script.train(script.parse_args([*reference_flags(name, count, num_envs), "--run-dir", folder]))
        return [{k: float(x) for k, x in row.items()} for row in read_rows(Path(folder, "progress.csv"))[-count:]]


def publish(rows: list[Row], path: Path) -> None:
    write_rows(path, [row | {"hardware": hardware("cpu")} for row in rows])
    print(path.read_text())


def parts(scripts: tuple[str, ...] = tuple(SCRIPTS), out: Path = RESULTS) -> None:
    """The percentage of a step in each phase of the loop and, from a second run under the profiler, in each kernel."""
    rows = []
    for name in scripts:
        with redirect_stdout(io.StringIO()):
            row: Row = {"script": name} | phases.measure(importlib.import_module(name), reference_flags(name, 4))
        with torch.profiler.profile() as profile:
            seconds = periods(name, 1)[0]["seconds"]
        events = profile.key_averages()
        for kernel, words in KERNELS.items():
            row[kernel] = sum(x.self_cpu_time_total for x in events if any(w in x.key for w in words)) / seconds / 1e4
        rows.append(row)
    publish(rows, out / "step_parts.csv")


def envs(
    scripts: tuple[str, ...] = tuple(SCRIPTS),
    counts: tuple[int, ...] = (1, 8, 32),
    rounds: int = 3,
    out: Path = RESULTS,
) -> None:
    """Steps a second with each number of environments. The updates for each step stay the same."""
    if rounds < 1 or any(count < 1 or 32 % count for count in counts):
        sys.exit("error: --counts must divide 32, and --rounds must be positive")
    rows = []
    for name, i, count in itertools.product(scripts, range(rounds), counts):
        first, timed = periods(name, 2, count)
        row = {"script": name, "round": i + 1, "num_envs": count, "updates": int(timed["updates"] - first["updates"])}
        rows.append(row | {"steps_per_second": timed["SPS"]})
        print(*rows[-1].values(), file=sys.stderr)
    publish(rows, out / "step_envs.csv")


def replay(sizes: tuple[int, ...] = (10_000, 100_000, 1_000_000), rounds: int = 3, out: Path = RESULTS) -> None:
    """Milliseconds to draw a batch of 32 from a full Atari replay of each size."""
    dqn, rows, width = importlib.import_module("dqn_atari"), [], 100
    args = dqn.Args(device="cpu", threads=CORES)
    dqn.make_agent(args, dqn.Environments(args))  # it tunes the machine, as in a run
    device = dqn.buffer_device(sum(sizes) * 84 * 84 / 2**30, torch.device("cpu"), "lower --sizes")
    obs, no = np.ones((width, 4, 84, 84), np.uint8), np.zeros(width, bool)
    settings = [dqn.Args(buffer_size=size, num_envs=width) for size in sizes]
    buffers = [dqn.ReplayBuffer(args, obs.shape[1:], torch.uint8, device) for args in settings]
    for buffer in buffers:
        while buffer.rows_added < buffer.size:
            buffer.add(dqn.Transition(obs, np.zeros(width, int), np.zeros(width), obs, no, no, no))
    for i, buffer in itertools.product(range(rounds), buffers):
        start = time.monotonic()
        for _ in range(1000):
            buffer.sample(32, 1, 0.99)
        rows.append({"round": i + 1, "transitions": len(buffer), "sample_ms": time.monotonic() - start})
    publish(rows, out / "step_replay.csv")


if __name__ == "__main__":
    commands: dict[str, Any] = {"parts": parts, "envs": envs, "replay": replay}
    tyro.extras.subcommand_cli_from_dict(commands, description=__doc__)
