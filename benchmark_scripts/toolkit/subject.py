"""The script that smoke.py checks: which of ours it is a copy of, the flags that make it quick, and its runs."""

import hashlib
import io
import os
import re
import runpy
import shlex
import signal
import sys
import tempfile
import threading
from contextlib import redirect_stdout, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from toolkit import probes
from toolkit.scripts import Crash, apart, import_script

HOME = Path(__file__).resolve().parent.parent
CORES = threading.Semaphore(len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1)
Settings = dict[str, Any]


class Family(NamedTuple):
    forms: tuple[str, ...]  # of the probe tasks. The first that a copy takes is used
    settings: Settings  # that learn a probe task in seconds


GREEDY = {"batch_size": 32, "learning_starts": 384, "train_frequency": 4, "end_e": 0.2}
DQN = GREEDY | {"total_timesteps": 1792, "learning_rate": 2e-3, "gradient_steps": 1, "target_network_frequency": 64}
DQN |= {"exploration_fraction": 0.5, "anneal_lr": True}
PPO = {"total_timesteps": 4096, "learning_rate": 2e-3, "num_steps": 16, "update_epochs": 4, "num_minibatches": 2}
PPO |= {"clip_coef": 0.2, "ent_coef": 0.02}
DDPG = {"total_timesteps": 1536, "learning_rate": 1e-3, "learning_starts": 512, "batch_size": 64, "tau": 0.2}
DDPG |= {"train_frequency": 4, "exploration_noise": 0.2}
SAC = {"total_timesteps": 2048, "learning_rate": 2e-3, "learning_starts": 512, "batch_size": 32, "tau": 0.2}
SAC |= {"train_frequency": 8, "initial_alpha": 0.5}  # a colder actor saturates on a bait
SPEEDRUN = GREEDY | {"total_timesteps": 1280, "train_frequency": 8, "exploration_steps": 640, "tau": 0.2}
FAMILIES = {
    "dqn_atari": Family(("Discrete", "Atari"), DQN),
    "qrdqn_atari": Family(("Discrete", "Atari"), DQN | {"num_quantiles": 16}),
    "ppo_atari": Family(("Discrete", "Atari"), PPO),
    "ppo_control": Family(("Box", "Discrete"), PPO),
    "ddpg_continuous": Family(("Box",), DDPG),
    "sacd_rnn_pomdp": Family(("Discrete", "Box"), SAC),
    "speedrun_atari": Family(("Atari",), SPEEDRUN),
}
ALWAYS = {"num_envs": 8, "buffer_size": 8192, "eval_episodes": 16, "device": "cpu", "threads": 1, "precision": "fp32"}
ALWAYS |= {"eval_epsilon": 0, "eval_sample": False, "eval_frequency": 0, "target_return": None, "init_from": None}
ALWAYS |= {"env_kwargs": {}, "sticky_actions": None, "obs_type": "pixels"}
ALWAYS |= dict.fromkeys(("track", "capture_video", "compile", "cuda_graphs"), False)
THRIFTY = {"total_timesteps": 1280, "train_frequency": 8, "batch_size": 16, "learning_rate": 1e-3}  # for large networks
BRIEF: Settings = {"total_timesteps": 192, "learning_starts": 24, "num_envs": 2, "num_steps": 16, "eval_episodes": 2}
FEW_STEPS: Settings = BRIEF | {"total_timesteps": 64}
LENGTHS = {"total_timesteps", "learning_starts", "exploration_steps"}


def ancestor(script: Path) -> str:
    """The script of algos/ that has most names in common with it."""
    paths = {name: HOME.parent / f"algos/{name}.py" for name in FAMILIES} | {"": script}
    names = {name: set(re.findall(rb"\w+", path.read_bytes())) for name, path in paths.items()}
    return max(FAMILIES, key=lambda name: len(names[name] & names[""]) / len(names[name] | names[""]))


def as_words(settings: Settings) -> list[str]:
    words = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words += [f"--{flag}" if value else f"--no-{flag}"]
        else:
            words += [f"--{flag}", *map(str, np.ravel(value))]
    return words


class Subject:
    """Each use of the script is a process of its own. `flags` are the user's, and outrank the quick settings."""

    def __init__(self, script: Path, flags: list[str], seed: int, folder: Path):
        self.script, self.flags, self.seed, self.folder = script, flags, seed, folder
        self.ancestor, self.runs = ancestor(script), dict[tuple, Path]()
        self.family, self.length = FAMILIES[self.ancestor], 1
        self.forms, self.refusals = dict[str, Settings](), dict[str, Crash]()  # each form with its own settings
        self.command = ""  # of the latest run
        self.cancelled = threading.Event()

    def call(self, function: Any, *inputs: Any) -> Any:
        with CORES:
            if self.cancelled.is_set():
                raise Crash("interrupted")
            return apart(function, self.script.resolve(), *inputs)

    def survey(self) -> None:
        """Find the settings that the script takes, and the forms of task that it runs on."""
        self.defaults = self.call(accepted, self.flags, ALWAYS | self.family.settings)
        convs = [(8, *np.ravel(layer)[1:]) for layer in self.defaults.get("convs") or ()]
        narrow = {"convs": convs, "hidden_sizes": [64] * np.size(self.defaults.get("hidden_sizes") or ())}
        for form in self.family.forms:
            for sizes in [narrow, {}] if form == "Atari" and convs else [{}]:  # a copy may have its sizes built in
                frames_only = form == "Atari" and "Discrete" in self.refusals
                self.forms[form] = sizes | (THRIFTY if frames_only else {})
                try:
                    self.train("Round", form, **FEW_STEPS)
                    break
                except Crash as crash:
                    self.refusals[form] = crash
                    del self.forms[form]
                    crash.command = self.command

    def words(self, task: str, form: str, changes: Settings) -> list[str]:
        quick: Settings = ALWAYS | self.family.settings | self.forms[form]
        quick |= {name: self.length * quick[name] for name in LENGTHS & quick.keys()}
        if "learning_rate" in quick:  # another optimiser may need its own, larger one
            quick["learning_rate"] = max(quick["learning_rate"], self.defaults.get("learning_rate", 0))
        quick = {name: x for name, x in quick.items() if x != self.defaults.get(name, x) and name not in changes}
        changes = {"seed": self.seed} | {name: x for name, x in changes.items() if name in self.defaults}
        return [*as_words(quick), *self.flags, *as_words(changes), "--env-id", f"toolkit.probes:{task}-{form}-v0"]

    def train(self, task: str, form: str = "", again: bool = False, stop: int = 0, **changes: Any) -> Path:
        """The folder of a run, which checks share. It gets SIGTERM when an environment takes its step `stop`."""
        words = self.words(task, form or next(iter(self.forms)), changes)
        self.command = f"PYTHONPATH={shlex.quote(str(HOME))} {shlex.join([sys.executable, str(self.script), *words])}"
        if (key := (again, stop, *words)) not in self.runs:
            folder = Path(tempfile.mkdtemp(dir=self.folder))
            self.call(command_line, [*words, "--run-dir", str(folder)], stop)
            self.runs[key] = folder
        return self.runs[key]


# ---- What runs in the script's processes ----
def accepted(script: Path, flags: list[str], wanted: Settings) -> Settings:
    """The script's own settings, without those for which it refuses the `wanted` value."""
    parse = import_script(script).parse_args
    plain = int | float | str | tuple | dict | None
    defaults = {name: x for name, x in vars(parse(flags)).items() if isinstance(x, plain)}
    wanted, kept = {name: x for name, x in wanted.items() if x != defaults.get(name, x)}, Settings()
    for part in [wanted, *({name: x} for name, x in wanted.items())]:  # one by one, if not all together
        with suppress(Exception, SystemExit):
            if part.keys() - kept.keys():
                parse([*as_words(kept | part), *flags])
                kept |= part
    return {name: x for name, x in defaults.items() if name in kept or name not in wanted}


def command_line(script: Path, words: list[str], stop: int = 0) -> str:
    """What the script prints."""
    os.environ["PROBE_STOP"] = f"{os.getpid()} {stop}"
    sys.argv = [str(script), *words]
    with redirect_stdout(io.StringIO()) as printed:
        try:
            runpy.run_path(str(script), run_name="__main__")
        except SystemExit as error:
            if error.code and not (stop and error.code == 128 + signal.SIGTERM):
                raise
    return printed.getvalue()


def choices(script: Path, folder: Path, form: str, steps: int = 100) -> list[tuple[str, bool]]:
    """Play the run's task through `load_policy`, with the wrappers that the script adds."""
    import_module("torch").set_num_threads(1)
    policy = import_script(script).load_policy(folder)
    probes.CHOICES.clear()
    if form == "Atari":
        with policy.envs.start(np.zeros(1, np.int32)):
            stacks = policy.envs.vector.reset()[0]
            for _ in range(steps):
                stacks = policy.envs.vector.step(np.array([policy(stacks[0])]))[0]
        return probes.CHOICES
    env = policy.envs.make() if hasattr(policy.envs, "make") else policy.envs.env
    while "<Checked" in str(env):  # the policy itself does what lies above the user's wrappers
        env = env.env
    (obs, _), reward = env.reset(seed=0), 0.0
    for _ in range(steps):
        obs, reward, terminated, truncated, _ = env.step(policy(obs, reward=reward))
        if terminated or truncated:
            (obs, _), reward = env.reset(), 0.0
            policy.reset()
    return probes.CHOICES


class Part(NamedTuple):
    """A network or optimiser in a checkpoint."""

    digest: str
    addresses: set[int]  # of its tensors. Saving keeps what they share


def saved_parts(_: Path, *folders: Path) -> list[dict[str, Part]]:
    torch, found = import_module("torch"), []
    for folder in folders:
        parts = {}
        for name, part in torch.load(folder / "checkpoint.pt", "cpu")["agent"].items():
            tensors = [x for x in torch.utils._pytree.tree_leaves(part) if torch.is_tensor(x) and x.numel()]
            data = b"".join(x.detach().double().numpy().tobytes() for x in tensors)
            parts[name] = Part(hashlib.sha256(data).hexdigest(), {x.data_ptr() for x in tensors})
        found.append(parts)
    return found
