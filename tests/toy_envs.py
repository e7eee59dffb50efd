"""Environments whose every number is known in advance. Importing the module registers them."""

from typing import ClassVar

import gymnasium as gym
import numpy as np


class Counter(gym.Env):
    """Observes [episode, step], through one array that it reuses. Step t pays rewards[t], cyclically."""

    metadata: ClassVar = {"render_modes": []}
    seeds: ClassVar = []  # every seed that any instance was given

    def __init__(
        self, length=3, ending="terminated", rewards=(1,), first_action=0, count_episodes=True, nan_at=None, size=2
    ):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,), np.float64)
        self.action_space = gym.spaces.Discrete(2, start=first_action)
        self.length, self.ending, self.rewards, self.nan_at = length, ending, rewards, nan_at
        self.count_episodes, self.obs, self.total = count_episodes, np.zeros(size), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.seeds.append(seed)
        self.obs[:2] = self.obs[0] + self.count_episodes, 0
        return self.obs, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.total += 1
        reward = np.nan if self.total == self.nan_at else float(self.rewards[int(self.obs[1]) % len(self.rewards)])
        self.obs[1] += 1
        over = bool(self.obs[1] == self.length)
        return self.obs, reward, over and self.ending == "terminated", over and self.ending == "truncated", {}


class Cue(gym.Env):
    """One step: the action that equals the cue pays 1. The cue comes inside a Dict observation."""

    def __init__(self):
        self.observation_space = gym.spaces.Dict(cue=gym.spaces.Discrete(3))
        self.action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(3))
        return {"cue": self.cue}, {}

    def step(self, action):
        return {"cue": 0}, float(action == self.cue), True, False, {}


class Bytes(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 255, (2,), np.uint8), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.full(2, 200, np.uint8), {}


class ScriptedEmulator:
    """Stands in for AtariVectorEnv: white frames, and three lives of two steps that pay 4, 7 and 10."""

    def __init__(self, game, num_envs, **settings):
        self.num_envs, self.t, self.actions = num_envs, 0, []
        self.frames = np.full((num_envs, 4, settings["img_height"], settings["img_width"]), 255, np.uint8)

    def reset(self, seed):
        return self.frames, {"lives": np.full(self.num_envs, 3)}

    def send(self, action):
        self.actions.append(action.copy())

    def recv(self):
        reward, lives, over = [4, 0, 7, 0, 10, 0][self.t], [3, 2, 2, 1, 1, 3][self.t], self.t == 5
        self.t = (self.t + 1) % 6
        reward, lives, over, never = (np.full(self.num_envs, x) for x in (reward, lives, over, False))
        return self.frames, reward, over, never, {"lives": lives, "final_obs": self.frames}

    def close(self):
        pass


gym.register("Counter-v0", Counter, disable_env_checker=True)
gym.register("Cue-v0", Cue)
gym.register("Bytes-v0", Bytes)
