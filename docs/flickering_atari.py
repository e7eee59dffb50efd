"""Atari as a task that needs memory (Hausknecht and Stone, arXiv 1507.06527): single frames, half of them blank.

Importing this registers FlickeringPong-v0, FlickeringBreakout-v0 and so on, from the ALE/GAME-v5 ids.
"""

from typing import Any

import ale_py
import gymnasium as gym
import numpy as np


class Flicker(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    def __init__(self, env: gym.Env, blank: float):
        gym.utils.RecordConstructorArgs.__init__(self, blank=blank)
        gym.ObservationWrapper.__init__(self, env)
        self.blank = blank

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return np.zeros_like(observation) if self.np_random.random() < self.blank else observation


def make(game: str, blank: float = 0.5, **kwargs: Any) -> gym.Env:
    """Grey frames of 84x84 bytes, four emulator frames apart, with sticky actions and the game's own rewards."""
    return Flicker(gym.wrappers.AtariPreprocessing(gym.make(game, frameskip=1, **kwargs), noop_max=0), blank)


gym.register_envs(ale_py)
for spec in [spec for spec in gym.registry.values() if spec.namespace == "ALE"]:
    gym.register(f"Flickering{spec.name}-v0", f"{__name__}:make", kwargs={"game": spec.id})
