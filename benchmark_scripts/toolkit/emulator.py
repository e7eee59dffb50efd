"""Stand-ins for ale-py's emulators, which play the probe tasks as Atari games. Importing this puts them in place."""

import functools
from types import SimpleNamespace
from typing import Any

import ale_py
import cv2
import gymnasium as gym
import numpy as np

from toolkit.probes import BLANKS, TASKS, Probe

REAL = ale_py.AtariVectorEnv


@functools.cache
def picture(look: int, faint: bool, height: int, width: int) -> np.ndarray:
    """Each look has a place of its own. A faint one is as hard to see as the ball in Pong."""
    screen, (row, column) = np.full((210, 160), 40 * faint, np.uint8), divmod(look, 3)
    side, shade = (16, 200) if faint else (48, 255)
    screen[30 + 55 * row :, 10 + 50 * column :][:side, :side] = shade
    return cv2.resize(screen, (width, height), interpolation=cv2.INTER_AREA)


class Screen(gym.ObservationWrapper):
    """A probe task in grey pictures, with lives."""

    def __init__(self, game: str, height: int, width: int):
        self.probe, self.game, self.size = Probe(game), game, (height, width)
        super().__init__(self.probe)
        self.observation_space = gym.spaces.Box(0, 255, self.size, np.uint8)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return picture(int(observation[BLANKS:].argmax()), self.game == "Image", *self.size).copy()

    def lives(self) -> int:
        return int(self.probe.state) if self.game == "Score" and self.probe.state != "end" else 0


class AtariEnv(ale_py.AtariEnv):
    """One game, frame by frame: a step of the task lasts four. The scripts know an emulator by this class's name."""

    def __init__(self, game: str, obs_type: str = "rgb", frameskip: int = 4, **_: Any):
        self.screen, self.colour, self.frameskip = Screen(game, 210, 160), obs_type == "rgb", frameskip
        self.observation_space = gym.spaces.Box(0, 255, (210, 160, 3) if self.colour else (210, 160), np.uint8)
        self.action_space = self.screen.action_space
        self.ale: Any = SimpleNamespace(lives=self.screen.lives, getFloat=lambda _: 0.0, getInt=lambda _: 108_000)

    def get_action_meanings(self) -> list[str]:
        return ["UP"] * self.screen.probe.task.options  # no NOOP and no FIRE, which a script would press by itself

    def shown(self) -> np.ndarray:
        return cv2.cvtColor(self.grey, cv2.COLOR_GRAY2RGB) if self.colour else self.grey.copy()

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        gym.Env.reset(self, seed=seed)
        self.grey, self.frame = self.screen.reset(seed=seed)[0], 0
        return self.shown(), {"lives": self.screen.lives()}

    def step(self, action: Any, *_: Any) -> Any:
        reward, ends = 0.0, [False, False]
        for _frame in range(self.frameskip):
            if self.frame % 4 == 0:
                self.grey, paid, *self.ends, _info = self.screen.step(action)
                reward += float(paid)
            self.frame += 1
            if self.frame % 4 == 0 and any(ends := self.ends):
                break
        return self.shown(), reward, *ends, {"lives": self.screen.lives()}


class AtariVectorEnv(gym.vector.SyncVectorEnv):
    """Several games, step by step, with the real one's defaults."""

    def __init__(self, game: str, num_envs: int, **options: Any):
        sides, stack = [options.get(f"img_{side}", 84) for side in ("height", "width")], options.get("stack_num", 4)

        def make() -> gym.Env:
            return gym.wrappers.FrameStackObservation(Screen(game, *sides), stack, padding_type="zero")

        super().__init__([make] * num_envs, autoreset_mode=options.get("autoreset_mode", "NextStep"))
        self.clipping = options.get("reward_clipping", True)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        obs, _ = super().reset(seed=np.asarray(seed).tolist(), options=options)
        return obs, {"lives": np.array(self.call("lives"))}

    def step(self, actions: Any) -> Any:
        obs, reward, *ends, info = super().step(actions)
        return obs, np.sign(reward) if self.clipping else reward, *ends, info | {"lives": np.array(self.call("lives"))}

    def send(self, actions: np.ndarray) -> None:
        self.sent = actions

    def recv(self) -> Any:
        return self.step(self.sent)


def emulators(game: str, *inputs: Any, **options: Any) -> Any:
    return (AtariVectorEnv if game in TASKS else REAL)(game, *inputs, **options)


ale_py.AtariVectorEnv = emulators  # type: ignore[assignment,misc]
