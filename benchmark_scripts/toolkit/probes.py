"""Tiny tasks with known answers, for smoke.py. Importing this registers each in three forms, as NAME-FORM-v0.

Discrete has vectors and Discrete actions, Box has vectors and a Box of actions, and Atari is a game of emulator.py.
"""

import os
import random
import signal
from itertools import pairwise
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

Move = tuple[float, str]  # the reward, and the next state
LOW, HIGH = 2.0, 6.0  # of a Box of actions; bounds that are not symmetric are easy to get wrong
BLANKS = 8  # zeros that begin a vector, so that a bonus written for the readings of another task pays nothing
CHOICES: list[tuple[str, bool]] = []  # each state that has a right option, and whether it was taken


class Task(NamedTuple):
    moves: dict[str, tuple[Move, ...]]  # for each state and option. States that are alike up to a colon look alike
    starts: tuple[str, ...]
    right: dict[str, int]
    early: str = ""  # "truncated" or "terminated": how most episodes end at their first step

    @property
    def looks(self) -> list[str]:
        return list(dict.fromkeys(state.partition(":")[0] for state in [*self.moves, "end"]))

    @property
    def options(self) -> int:
        return len(self.moves[self.starts[0]])


def either(reward: float, then: str = "end") -> tuple[Move, ...]:
    return (reward, then), (reward, then)


def choose(right: int, then: str = "end") -> tuple[Move, ...]:
    return tuple((1 if option == right else -1, then) for option in (0, 1))


def recall(blanks: int, cues: int, ask_at_once: bool) -> Task:
    """A cue, and after `blanks` steps the choice that it called for."""
    moves, right = dict[str, tuple[Move, ...]](), {}
    for cue in range(cues):
        states = [f"cue {cue}", *(f"blank {step}:{cue}" for step in range(blanks)), "end"]
        for state, then in pairwise(states):
            if then == "end" or ask_at_once:
                right[state] = cue % 2
            moves[state] = choose(cue % 2, then) if state in right else either(0, then)
    return Task(moves, tuple(f"cue {cue}" for cue in range(cues)), right)


# Rewards are signs, which Atari's clipping leaves alone. A fork's bait makes a fault choose wrongly, not at random.
SIDES = {f"side {i}": option for i, option in enumerate([0, 1, 1, 0, 1, 0])}
BAIT = {"fork": ((1, "poor"), (0, "rich")), "rich": either(1), "poor": either(-1)}
CHAIN = {"fork 0": ((0, "path"), (0, "detour")), "fork 1": ((0, "detour"), (0, "path")), "path": either(0, "gate")}
CHAIN |= {"gate": ((-1, "poor"), (1, "end")), "poor": either(-1), "detour": either(0, "flat"), "flat": either(0)}
LOAN = {"fork": ((-1, "gain 1"), (1, "loss 1")), "gain 1": either(1, "gain 2"), "gain 2": either(1)}
LOAN |= {"loss 1": either(-1, "loss 2"), "loss 2": either(-1)}
ROUND = {"1": choose(0, "2"), "2": choose(1, "3"), "3": choose(1, "4"), "4": choose(0)}
TASKS = {
    "Action": Task({"only": tuple((reward, "end") for reward in (-2, -1, 0, 1))}, ("only",), {"only": 3}),
    "Observation": Task({state: choose(option) for state, option in SIDES.items()}, tuple(SIDES), SIDES),
    "Credit": Task(CHAIN, ("fork 0", "fork 1", "gate"), {"fork 0": 0, "fork 1": 1, "gate": 1}),
    "Discount": Task(LOAN, ("fork",), {"fork": 1}),  # at a discount of 0.3; near 1, the other option wins
    "TimeLimit": Task(BAIT, ("fork",), {"fork": 1}, "truncated"),  # worth 1 against 0
    "TrueEnd": Task(BAIT, ("fork",), {"fork": 0}, "terminated"),  # worth 0.85 against 0.15
    "Image": recall(blanks=1, cues=4, ask_at_once=True),
    "Memory": recall(blanks=3, cues=4, ask_at_once=False),
    "Score": Task({"3": either(4, "2"), "2": either(7, "1"), "1": either(10)}, ("3",), {}),  # a state is the lives left
    "Round": Task(ROUND, ("1",), {}),  # the same for every seed, so that a resume can be exact
}


class Probe(gym.Env):
    """The options share out a Box. An action between two earns a mix of their rewards, and takes either by chance."""

    def __init__(self, name: str, box: bool = False):
        self.task, self.box, self.steps, self.early_end = TASKS[name], box, 0, ""
        self.observation_space = gym.spaces.Box(0, 1, (BLANKS + len(self.task.looks),))
        self.action_space = gym.spaces.Box(LOW, HIGH, (1,)) if box else gym.spaces.Discrete(self.task.options)
        rows = np.eye(BLANKS + len(self.task.looks), dtype=np.float32)[BLANKS:]
        self.rows = dict(zip(self.task.looks, rows, strict=True))

    def observe(self) -> np.ndarray:
        return self.rows[self.state.partition(":")[0]].copy()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        if self.task is TASKS["Round"]:  # no checkpoint holds these generators, and it is no fault to draw from them
            random.seed(0)
            np.random.seed(0)
        self.state = self.early_end or self.task.starts[self.np_random.integers(len(self.task.starts))]
        self.early_end = ""
        return self.observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        task, state = self.task, self.state
        place = task.options * (float(action[0]) - LOW) / (HIGH - LOW) - 0.5 if self.box else int(action)
        option = min(max(place, 0), task.options - 1)
        if state in task.right:
            CHOICES.append((state, abs(option - task.right[state]) < 0.4))
        rewards, successors = zip(*task.moves[state], strict=True)
        reward = float(np.interp(option, range(task.options), rewards))
        reward -= 2 * (place - option) ** 2 * bool(task.right)  # this keeps a tanh from saturating at a bound
        self.state = successors[int(option + self.np_random.random())]
        early = task.early if state == "fork" and self.np_random.random() < 0.85 else ""
        if early == "terminated":  # so that a return which runs on into the next episode is wrong as well
            self.early_end = self.state
        self.steps += 1
        if (stop := os.environ.get("PROBE_STOP", "").split()) and self.steps == int(stop[1]):  # a process, and a step
            os.kill(int(stop[0]), signal.SIGTERM)
        return self.observe(), reward, self.state == "end" or early == "terminated", early == "truncated", {}


for name in TASKS:
    gym.register(f"{name}-Discrete-v0", Probe, kwargs={"name": name})  # type: ignore[arg-type]
    gym.register(f"{name}-Box-v0", Probe, kwargs={"name": name, "box": True})  # type: ignore[arg-type]
    gym.register(f"{name}-Atari-v0", "toolkit.emulator:AtariEnv", kwargs={"game": name, "full_action_space": False})
