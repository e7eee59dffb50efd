"""Time what a user waits for besides training, beside Stable-Baselines3 and sb3-contrib. Use a quiet Linux machine.

python benchmark_scripts/reproduce/waits.py
"""

import importlib
import io
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, Literal, get_args
from unittest import mock

import numpy as np
import tyro

sys.path.append(str(Path(__file__).parent.parent))
from contest import CASES, PEERS, Algorithm, as_json, script_of, settings
from toolkit import machine
from toolkit.tables import Row, write_rows

SMALL, LARGE = "--env-id Acrobot-v1", "--env-id Humanoid-v5"
ATARI = """--env-id SeaquestNoFrameskip-v4 --env-kwargs {"max_num_frames_per_episode":600}"""  # or a game may idle
TASKS: dict[Algorithm, list[str]] = {  # no preset was tuned on the small ones or on Humanoid
    "qrdqn": [f"--preset classic {SMALL}", ATARI],
    "dqn": [f"--preset classic {SMALL}", ATARI],
    "ppo": [f"--preset classic {SMALL}", ATARI],
    "control": [SMALL, LARGE],
    "ddpg": ["--env-id LunarLanderContinuous-v3", LARGE],
    "sacd": [SMALL],
    "speedrun": [ATARI],
}
Wait = Literal["start", "evaluate", "act", "replay", "report"]
Timings = Iterator[tuple[str, str, float]]  # what, who, and the seconds


def seconds(function: Callable, *inputs: Any) -> float:
    start = time.perf_counter()
    function(*inputs)
    return time.perf_counter() - start


class Subject:
    """A script on a task, and its peer if it has one. Both are untrained."""

    def __init__(self, algorithm: Algorithm, flags: str, folder: Path):
        self.script, self.folder = importlib.import_module(script_of(algorithm).stem), folder
        self.flags = f"{flags} --device cpu --threads {machine.CORES} --eval-episodes 0"
        self.args, self.has_peer = settings(algorithm, self.flags), bool(CASES[algorithm, "reference"].peers)
        self.script.train(replace(self.args, total_timesteps=1, run_dir=str(folder / "run")))

    def peer(self, **changes: Any) -> Any:
        return importlib.import_module("peers").peer_of(replace(self.args, **changes))

    def start(self) -> Timings:
        """A whole process that takes one step. A peer's PPO cannot stop within a rollout, so it takes none."""
        program, folder = Path(self.script.__file__ or ""), tempfile.mkdtemp(dir=self.folder)
        yield "start", "ours", seconds(machine.run, program, f"{self.flags} --total-timesteps 1 --run-dir", folder)
        if self.has_peer:
            args = replace(self.args, total_timesteps=0)
            args = replace(args, buffer_size=min(args.buffer_size, 100_000)) if hasattr(args, "buffer_size") else args
            yield "start", "SB3", seconds(machine.run, PEERS, "--timed-steps 0", as_json(args))

    def evaluate(self) -> Timings:
        """Ten episodes with their set-up, for each thousand of their steps. The peer has our number of environments."""
        args = self.script.parse_args([f"--evaluate={self.folder / 'run'}", "--eval-episodes=10"])
        step = self.script.Environments.step
        lengths = list[int]()

        def counted(envs: Any, actions: np.ndarray) -> Any:
            transition, episodes = step(envs, actions)
            lengths.extend(length for _, _, length in episodes)
            return transition, episodes

        with mock.patch.object(self.script.Environments, "step", counted):
            yield "evaluate", "ours", 1000 * seconds(self.script.train, args) / (10 * statistics.mean(lengths))
        if self.has_peer:
            evaluate, steps = importlib.import_module("stable_baselines3.common.evaluation").evaluate_policy, []
            model, start = (
                self.peer(**{"buffer_size": 1000} if hasattr(args, "buffer_size") else {}),
                time.perf_counter(),
            )
            evaluate(model, importlib.import_module("peers").environments(args), callback=lambda *_: steps.append(1))
            yield "evaluate", "SB3", 1000 * (time.perf_counter() - start) / len(steps)

    def act(self, calls: int = 300) -> Timings:
        """The median call of `load_policy`'s result, and of the peer's `predict`."""
        policy = self.script.load_policy(self.folder / "run")
        space = getattr(policy.envs, "space", None)
        obs = space.sample() if space else np.zeros((4, 64, 64), np.uint8)
        yield "act", "ours", statistics.median(seconds(policy, obs) for _ in range(calls))
        if self.has_peer:
            model = self.peer(**{"buffer_size": 1000} if hasattr(self.args, "buffer_size") else {})
            yield "act", "SB3", statistics.median(seconds(model.predict, obs, None, None, True) for _ in range(calls))

    def replay(self, size: int) -> Timings:
        """Stopping with a full replay, which waits for the disk, and resuming it. The peer's saving does not wait."""
        if not hasattr(self.args, "buffer_size"):
            return
        script, folder, path = self.script, self.folder / "stopped", self.folder / "replay.pkl"
        kind = next(getattr(script, x) for x in ("ReplayBuffer", "FlatReplay", "SequenceReplay") if hasattr(script, x))
        add, restore, marks = kind.add, script.Run.restore, list[float]()

        def fill_and_stop(buffer: Any, *step: Any) -> None:
            while buffer.rows_added < size:
                add(buffer, *step)
            marks.append(time.perf_counter())
            raise KeyboardInterrupt

        def restore_and_stop(run: Any) -> None:
            marks.append(seconds(restore, run))
            raise KeyboardInterrupt

        with mock.patch.object(kind, "add", fill_and_stop), suppress(KeyboardInterrupt):
            script.train(replace(self.args, buffer_size=size, num_envs=16, run_dir=str(folder)))
        yield f"save {size}", "ours", time.perf_counter() - marks[-1]
        with mock.patch.object(script.Run, "restore", restore_and_stop), suppress(KeyboardInterrupt):
            script.train(script.parse_args([f"--resume={folder}"]))
        yield f"resume {size}", "ours", marks[-1]
        shutil.rmtree(folder)
        if self.has_peer and size <= 100_000:  # a million of its Atari transitions take 53 GiB
            model = self.peer(buffer_size=size)
            for column in (x for x in vars(model.replay_buffer).values() if isinstance(x, np.ndarray)):
                column.fill(1)
            yield f"save {size}", "SB3", seconds(model.save_replay_buffer, path)
            yield f"resume {size}", "SB3", seconds(model.load_replay_buffer, path)
            path.unlink()

    def report(self, runs: int, episodes: int = 1000) -> Timings:
        """The command, on copies of the run: ten seeds of ten names on each task, with made-up episodes."""
        root, config = (
            Path(tempfile.mkdtemp(dir=self.folder)),
            json.loads((self.folder / "run/config.json").read_text()),
        )
        for i in range(runs):
            folder = shutil.copytree(self.folder / "run", root / f"{i}", ignore=shutil.ignore_patterns("*.pt"))
            config["settings"] |= {"seed": i % 10, "exp_name": f"name{i // 10 % 10}", "env_id": f"Task{i // 100}-v0"}
            (folder / "config.json").write_text(json.dumps(config))
            result = {"steps": 100 * episodes, "seconds": episodes, "updates": episodes, "eval_mean": i}
            (folder / "result.json").write_text(json.dumps(result))
            lines = [f"{100 * n},{n},{(n + i) % 97},100\n" for n in range(1, episodes + 1)]
            (folder / "episodes.csv").write_text("step,seconds,return,length\n" + "".join(lines))
        command: Any = [sys.executable, machine.HOME / "report.py", root, "--out", self.folder / "report"]
        yield f"report {runs}", "ours", seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))


def main(
    waits: tuple[Wait, ...] = get_args(Wait),
    algorithms: tuple[Algorithm, ...] = get_args(Algorithm),
    rounds: int = 3,
    sizes: tuple[int, ...] = (100_000, 1_000_000),
    runs: int = 1000,
    out: Path = machine.RESULTS,
) -> None:
    """Each wait in seconds. Replays have `sizes`, and are timed where they differ; the report is on `runs` runs."""
    rows, medians = list[Row](), defaultdict[tuple, list](list)
    for i, (algorithm, flags) in enumerate((name, flags) for name in algorithms for flags in TASKS[name]):
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
            subject = Subject(algorithm, flags, Path(folder))
            inputs: dict[str, Any] = {"report": [(runs,)] * (i == 0), "replay": []}
            if algorithm in ("qrdqn", "ddpg", "sacd") and flags == TASKS[algorithm][-1]:
                inputs["replay"] = [(size,) for size in sizes]
            for number, wait in product(range(rounds), waits):
                for what, name, value in (
                    x for given in inputs.get(wait, [()]) for x in getattr(subject, wait)(*given)
                ):
                    row = {"wait": what, "algorithm": algorithm, "task": subject.args.env_id, "name": name}
                    medians[tuple(row.values())].append(value)
                    rows.append(row | {"round": number + 1, "seconds": value, "hardware": machine.hardware("cpu")})
                    write_rows(out / "waits.csv", rows)
    for key, values in sorted(medians.items()):
        print("{:16} {:9} {:26} {:5}".format(*key), f"{statistics.median(values):.3g} s")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
