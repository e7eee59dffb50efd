"""Measure speed and memory beside Stable-Baselines3 and sb3-contrib, and learning times. Use a quiet Linux machine.

python benchmark_scripts/speed.py throughput
python benchmark_scripts/speed.py memory
python benchmark_scripts/speed.py priorities
python benchmark_scripts/speed.py pong --algorithm qrdqn --runs runs/timed
"""

import importlib
import itertools
import json
import math
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch
import tyro
from toolkit.machine import ALGOS, CORES, HOME, RESULTS, hardware, run
from toolkit.tables import Row, read_rows, write_rows

STEPS_PER_UPDATE = {"qrdqn": 4, "dqn": 4, "ddpg": 1, "sacd": 1, "speedrun": 32}
PEER_ENVS = {"qrdqn": (1, 8), "dqn": (1, 8), "ppo": (8,), "control": (1,), "ddpg": (1, 4)}  # usual, and ours
OUR_FLAGS = {  # as in most of a full run, and as the peer has it
    "qrdqn": "--exploration-fraction 0",
    "dqn": "--exploration-fraction 0",
    "ddpg": "--policy-frequency 1",
}
Atari = Literal["speedrun", "qrdqn", "dqn", "ppo"]
Algorithm = Literal["qrdqn", "dqn", "ppo", "control", "ddpg", "sacd", "speedrun"]


def script_of(algorithm: Algorithm) -> Path:
    return ALGOS / "ppo_control.py" if algorithm == "control" else min(ALGOS.glob(f"{algorithm}_*.py"))


def timed_run(script: Path, flags: str) -> Row:
    """A script's speed and updates between the first and the last row of its log."""
    with tempfile.TemporaryDirectory() as folder:
        result = run(script, f"{flags} --eval-episodes 0 --run-dir", folder)
        first, *_, last = read_rows(Path(folder, "progress.csv"))
    steps, seconds, updates = (float(last[key]) - float(first[key]) for key in ("step", "seconds", "updates"))
    return result | {"steps_per_second": steps / seconds, "updates": int(updates)}


def measure(algorithm: Algorithm, peer: bool, flags: str, timed: int, untimed: int = 1024) -> Row:
    """One run of the default task at the reference settings. Updates begin 256 steps before the timed part."""
    flags += f" --total-timesteps {untimed + timed} --threads {CORES}"
    if algorithm == "ppo":  # the untimed part is one rollout
        flags, expected = f"{flags} --num-steps {untimed // 8}", 16 * timed // untimed
    elif algorithm == "control":  # so too here, in minibatches of 64 steps
        minibatches = max(1, untimed // 64)
        flags += f" --num-steps {untimed} --num-minibatches {minibatches}"
        expected = 10 * minibatches * timed // untimed
    else:
        flags, expected = f"{flags} --learning-starts {max(0, untimed - 256)}", timed // STEPS_PER_UPDATE[algorithm]
    if peer:
        result = run(HOME / "peers.py", f"{flags} --algorithm {algorithm} --timed-steps {timed}")
    else:
        flags += f" {OUR_FLAGS.get(algorithm, '')}"
        result = timed_run(script_of(algorithm), f"{flags} --log-frequency {untimed}")
    if result["updates"] != expected:
        sys.exit(f"error: {algorithm} {flags} made {result['updates']} updates in {timed} steps: not comparable")
    return result


def contenders(algorithm: Algorithm, device: str, extras: bool) -> dict[str, str]:
    """Names and flags. Speeds are compared with the first."""
    peers = enumerate(PEER_ENVS.get(algorithm, ())[: 2 if extras or device != "cpu" else 1])
    found = {f"peer {envs} envs" if i else "peer": f"--num-envs {envs}" for i, envs in peers}
    found["ours fp32"] = "--precision fp32"
    if device != "cpu":
        found["ours fp32 graphs"] = "--precision fp32 --cuda-graphs"
    if extras and algorithm in ("ddpg", "control"):
        found["ours fp32 compiled"] = "--precision fp32 --compile"
    if extras and (device != "cpu" or torch.cpu.get_capabilities().get("avx512_bf16")):
        found["ours bf16"] = "--precision bf16"
    common = f" --device {device}" + " --buffer-size 100000" * (algorithm in STEPS_PER_UPDATE)
    return {name: flags + common for name, flags in found.items()}


def throughput(
    algorithms: tuple[Algorithm, ...] = get_args(Algorithm),
    rounds: int = 3,
    steps: int = 2048,
    device: str = "cpu",
    extras: bool = True,
    minutes: float = math.inf,
    task: str | None = None,
    out: Path = RESULTS,
) -> None:
    """Steps a second at the reference settings. Each round runs every contender once, for `steps` timed steps.

    SAC-discrete gets an eighth of the steps, and the speedrun eight times as many. `control` is ppo_control.py.
    `extras` adds bf16, `control` and DDPG compiled, and on a CPU the peer with our number of environments. No run
    starts after `minutes`. `task` replaces Pong or Pendulum.
    """
    if steps <= 0 or steps % (1024 if steps > 1024 else 32) or rounds <= 0:
        sys.exit("error: --steps must be a positive multiple of 32, and above 1024 of 1024; --rounds must be positive")
    deadline, machine, failed = time.monotonic() + 60 * minutes, hardware(device), False
    rows: dict[str, list[Row]] = {algorithm: [] for algorithm in algorithms}
    for i, algorithm in itertools.product(range(rounds), algorithms):
        timed = {"sacd": steps // 8, "speedrun": steps * 8}.get(algorithm, steps)
        for name, flags in contenders(algorithm, device, extras).items():
            if time.monotonic() > deadline:
                print(f"out of time for round {i + 1} of {algorithm}, {name}")
                continue
            flags += f" --env-id {task}" if task else ""
            try:
                result = measure(algorithm, name.startswith("peer"), flags, timed, min(1024, max(steps, timed)))
            except SystemExit as error:  # the others are still worth their time
                print(error, file=sys.stderr)
                failed = True
                continue
            rows[algorithm].append({"round": i + 1, "name": name, "steps_per_second": result["steps_per_second"]})
            write_rows(
                out / f"{algorithm}_throughput_{device}.csv", [x | {"hardware": machine} for x in rows[algorithm]]
            )
    for algorithm in algorithms:
        summarize(algorithm, rows[algorithm], next(iter(contenders(algorithm, device, extras))))
    if failed:
        sys.exit("error: some runs failed")


def summarize(algorithm: str, rows: list[Row], baseline: str) -> None:
    base = {row["round"]: row["steps_per_second"] for row in rows if row["name"] == baseline}
    for name in dict.fromkeys(row["name"] for row in rows):
        speeds = {row["round"]: row["steps_per_second"] for row in rows if row["name"] == name}
        ratio = statistics.median([x / base[i] for i, x in speeds.items() if i in base] or [math.nan])
        print(f"{algorithm:8} {name:18} {statistics.median(speeds.values()):7.1f} steps/s  {ratio:.2f}x {baseline}")


def memory(
    sizes: tuple[int, ...] = (100_000, 1_000_000), peer_sizes: tuple[int, ...] = (100_000,), out: Path = RESULTS
) -> None:
    """Peak resident memory of a QR-DQN run that fills its whole replay and then learns. The peer needs 53 GiB at 1M."""
    rows = []
    for name, size in [("ours", size) for size in sizes] + [("peer", size) for size in peer_sizes]:
        flags = f"--device cpu --num-envs 8 --buffer-size {size}"
        peak = measure("qrdqn", name == "peer", flags, 64, size + 256)["peak_gib"]
        rows.append({"name": name, "transitions": size, "peak_gib": peak})
        print(f"{name:5} {size:9} transitions  {peak:.2f} GiB", flush=True)
    write_rows(out / "qrdqn_memory.csv", rows)


def priorities(size: int = 1_000_000, steps: int = 1024, out: Path = RESULTS) -> None:
    """What `size` priorities add to a step of DQN at the reference settings."""
    step_ms = 1000 / measure("dqn", False, "--device cpu --buffer-size 100000", steps)["steps_per_second"]
    sys.path.append(str(ALGOS))
    dqn, obs, no = importlib.import_module("dqn_atari"), np.zeros((4, 1, 1), np.uint8), np.zeros(4, bool)
    args, seconds = dqn.Args(buffer_size=size, num_envs=4), []
    for kind in (dqn.ReplayBuffer, dqn.PrioritizedReplay):  # frames of one byte: priorities never touch them
        buffer = kind(args, obs.shape[1:], torch.uint8, torch.device("cpu"))
        buffer.oldest_frame.extend([1] * (size // 4))
        buffer.rows_added = len(buffer)
        buffer.recount()
        if kind is dqn.PrioritizedReplay:
            buffer.prioritize(torch.arange(len(buffer)), torch.randn(len(buffer)))
        start = time.monotonic()
        for _ in range(steps):  # each pass stores four steps, and serves one update
            buffer.add(dqn.Transition(obs, np.zeros(4, int), np.zeros(4), obs, no, no, no))
            if kind is dqn.PrioritizedReplay:
                buffer.prioritize(buffer.draw(32, beta=0.5)[0], torch.randn(32))
        seconds.append(time.monotonic() - start)
    added_ms = 1000 * (seconds[1] - seconds[0]) / (4 * steps)
    row = {"transitions": size, "step_ms": step_ms, "added_ms": added_ms, "percent": 100 * added_ms / step_ms}
    write_rows(out / "dqn_priorities.csv", [row | {"hardware": hardware("cpu")}])
    print(f"priorities add {added_ms:.2f} ms to a step of {step_ms:.1f} ms: {row['percent']:.1f}%")


def pong(
    runs: Path,
    algorithm: Atari = "qrdqn",
    seeds: tuple[int, ...] = (1, 2, 3, 4, 5),
    minutes: float = 12,
    flags: str = "",
    label: str = "pong",
    out: Path = RESULTS,
) -> None:
    """Time for the speedrun, or a --preset fast, to reach a last-ten mean of 18. Each seed is stopped after `minutes`.

    The run folders go to `runs`. A seed that has one already is reported from it, and not run again.
    """
    rows, games, script = [], [], ALGOS / f"{algorithm}_atari.py"
    for seed in seeds:
        folder = runs / f"{algorithm}_{label}_{seed}"
        if not folder.exists():
            preset = "--preset fast" * (algorithm != "speedrun")
            command = f"{preset} --target-return 18 --device cpu --seed {seed} {flags} --run-dir".split()
            with subprocess.Popen([sys.executable, script, *command, folder], stdout=subprocess.DEVNULL) as process:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(60 * minutes)
                process.terminate()
            if process.returncode not in (0, 128 + signal.SIGTERM):
                sys.exit(f"error: seed {seed} failed")
        if (folder / "result.json").exists():
            result = json.loads((folder / "result.json").read_text())
        else:
            result = run(script, "--evaluate", str(folder))
            result["seconds"] = torch.load(folder / "checkpoint.pt")["counters"]["seconds"]
        episodes = read_rows(folder / "episodes.csv")
        games += [{"seed": seed} | episode for episode in episodes]
        scores = [float(x["return"]) for x in episodes]
        won = next((episodes[i] for i in range(9, len(scores)) if sum(scores[i - 9 : i + 1]) >= 180), {})
        row = {"seed": seed, "steps_to_18": won.get("step"), "seconds_to_18": won.get("seconds")}
        row |= {"last_ten": statistics.mean(scores[-10:] or [math.nan])}
        row |= {key: result[key] for key in ("steps", "seconds", "eval_mean")}
        rows.append(row | {"hardware": hardware("cpu")})
        print(rows[-1], flush=True)
        write_rows(out / f"{algorithm}_{label}.csv", rows)
        if games:
            write_rows(out / f"{algorithm}_{label}_games.csv", games)


if __name__ == "__main__":
    commands: dict[str, Any] = {"throughput": throughput, "memory": memory, "priorities": priorities, "pong": pong}
    tyro.extras.subcommand_cli_from_dict(commands, description=__doc__, args=sys.argv[1:] or ["throughput"])
