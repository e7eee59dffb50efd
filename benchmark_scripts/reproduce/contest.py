"""One timed run of a script or a peer, in a fresh process, and who is compared with whom."""

import importlib.util
import json
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from toolkit import machine
from toolkit.tables import Row, read_rows

sys.path.append(str(machine.ALGOS))
Algorithm = Literal["qrdqn", "dqn", "ppo", "control", "ddpg", "sacd", "speedrun"]
Preset = Literal["reference", "fast", "classic"]
PEERS = Path(__file__).with_name("peers.py")
LIBRARIES = {"SB3": "stable_baselines3", "SBX": "sbx"}


class Case(NamedTuple):
    length: float  # of the timed part, in units of --steps
    peers: tuple[str, ...] = ()  # those that have the same maths
    small: bool = False  # a vector task, where a card may lose to the CPU


CASES: dict[tuple[Algorithm, Preset], Case] = {
    ("qrdqn", "reference"): Case(0.5, ("SB3",)),
    ("qrdqn", "fast"): Case(2),
    ("qrdqn", "classic"): Case(2, ("SB3",), small=True),
    ("dqn", "reference"): Case(0.5, ("SB3",)),
    ("dqn", "fast"): Case(2),
    ("dqn", "classic"): Case(2, ("SB3", "SBX"), small=True),
    ("ppo", "reference"): Case(1, ("SB3",)),
    ("ppo", "fast"): Case(1),
    ("ppo", "classic"): Case(4, ("SB3", "SBX"), small=True),
    ("control", "reference"): Case(2, ("SB3", "SBX"), small=True),
    ("control", "fast"): Case(6, ("SB3", "SBX"), small=True),
    ("ddpg", "reference"): Case(0.25, ("SB3", "SBX"), small=True),
    ("ddpg", "fast"): Case(1, ("SB3", "SBX"), small=True),
    ("sacd", "reference"): Case(1 / 16, small=True),
    ("sacd", "fast"): Case(1, small=True),
    ("speedrun", "reference"): Case(4),
}
LIKE_THE_PEERS = {  # and like most of a full run
    "qrdqn": "--exploration-fraction 0",
    "dqn": "--exploration-fraction 0",
    "ddpg": "--policy-frequency 1",
}


def script_of(algorithm: Algorithm) -> Path:
    return machine.ALGOS / "ppo_control.py" if algorithm == "control" else min(machine.ALGOS.glob(f"{algorithm}_*.py"))


def settings(algorithm: Algorithm, flags: str) -> Any:
    return importlib.import_module(script_of(algorithm).stem).parse_args(flags.split())


def as_json(args: Any) -> str:
    return json.dumps(asdict(args) | {"algorithm": args.algorithm})


def contenders(algorithm: Algorithm, preset: Preset, device: str, extras: bool) -> dict[str, str]:
    """Names and flags. A peer's name begins with its library's. Speeds are compared with the first."""
    case, flags = CASES[algorithm, preset], f"--preset {preset}" * (preset != "reference")
    args, found = settings(algorithm, flags), {}
    replay = hasattr(args, "buffer_size")
    for peer in case.peers:
        if peer == "SB3" or (extras and importlib.util.find_spec(LIBRARIES[peer])):
            found[peer] = "--num-envs 1" * replay  # as is usual with them
    if case.peers and replay and args.num_envs > 1 and (extras or device != "cpu"):
        found["SB3 with our environments"] = ""
    found["ours"] = "--precision fp32"
    if device != "cpu":
        found["ours graphs"] = "--precision fp32 --cuda-graphs"
        found |= {"ours on the CPU": "--device cpu --threads 1"} if case.small else {}
    if extras and (device != "cpu" or (case.small and algorithm != "sacd")):  # on a CPU the others leave it off
        found["ours compiled"] = "--precision fp32 --compile"
    if extras and not case.small and (device != "cpu" or torch.cpu.get_capabilities().get("avx512_bf16")):
        found["ours bf16"] = "--precision bf16"
    flags += f" --device {device}" + " --buffer-size 100000" * replay
    return {name: f"{flags} {own}" for name, own in found.items()}


def timed_run(script: Path, flags: str, untimed: int) -> Row:
    """A script's speed and updates from step `untimed` to the last row of its log."""
    with tempfile.TemporaryDirectory() as folder:
        result = machine.run(script, f"{flags} --log-frequency {untimed} --eval-episodes 0 --run-dir", folder)
        first, *_, last = read_rows(Path(folder, "progress.csv"))
    steps, seconds, updates = (float(last[key]) - float(first[key]) for key in ("step", "seconds", "updates"))
    return result | {"steps_per_second": steps / seconds, "updates": int(updates)}


def measure(algorithm: Algorithm, name: str, flags: str, timed: int, untimed: int = 1024) -> Row:
    """Updates begin in the untimed part. A run that makes other than the due number of them is refused."""
    flags = f"--threads {machine.CORES} {LIKE_THE_PEERS.get(algorithm, '')} {flags} --total-timesteps {untimed + timed}"
    args, start = settings(algorithm, flags), time.monotonic()
    if hasattr(args, "num_steps"):  # a rollout that is longer than the untimed part shrinks, and its minibatches don't
        steps = min(args.num_steps, untimed // args.num_envs)
        minibatches = max(1, args.num_minibatches * steps // args.num_steps)
        flags += f" --num-steps {steps} --num-minibatches {minibatches}"
        due = args.update_epochs * minibatches * timed // (steps * args.num_envs)
    else:
        flags += f" --learning-starts {max(0, untimed - max(128, 2 * args.train_frequency))}"
        due = getattr(args, "gradient_steps", 1) * (timed // args.train_frequency)
    if library := LIBRARIES.get(name.split()[0]):
        options = f"--library {library} --timed-steps {timed}"
        result = machine.run(PEERS, options, as_json(settings(algorithm, flags)))
    else:
        result = timed_run(script_of(algorithm), flags, untimed)
    if result["updates"] != due:
        sys.exit(f"error: {name} with {flags} made {result['updates']} updates in {timed} steps: not comparable")
    return result | {"untimed_seconds": time.monotonic() - start - timed / result["steps_per_second"]}
