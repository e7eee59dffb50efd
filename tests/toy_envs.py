"""Environments whose every number is known in advance. Importing the module registers them."""

import time
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np


class Counter(gym.Env):
    """Observes [episode, step], through one array that it reuses. Step t pays rewards[t], cyclically.

    `odd` is [step of the run, its reward instead]. `bounds`, [low, high], makes the actions continuous.
    """

    metadata: ClassVar = {"render_modes": []}
    seeds: ClassVar = []  # every seed that any instance was given

    def __init__(
        self,
        length=3,
        ending="terminated",
        rewards=(1,),
        first_action=0,
        count_episodes=True,
        odd=(),
        size=2,
        bounds=None,
    ):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,), np.float64)
        self.action_space = gym.spaces.Discrete(2, start=first_action)
        if bounds:
            self.action_space = gym.spaces.Box(*np.float32(bounds))
        self.length, self.ending, self.rewards, self.odd = length, ending, rewards, dict([odd] if odd else [])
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
        reward = float(self.odd.get(self.total, self.rewards[int(self.obs[1]) % len(self.rewards)]))
        self.obs[1] += 1
        over = bool(self.obs[1] == self.length)
        return self.obs, reward, over and self.ending == "terminated", over and self.ending == "truncated", {}


class Gated(Counter):
    """Crawls until the file `gate` exists, so that a test has time to interrupt it."""

    def step(self, action):
        time.sleep(0 if Path("gate").exists() else 0.1)
        return super().step(action)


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


class Recall(gym.Env):
    """Shows one of three cues, then blanks. After `delay` of them, the action that equals the cue pays 1."""

    observation_space, action_space = gym.spaces.Discrete(4, start=-1), gym.spaces.Discrete(3)

    def __init__(self, delay=4):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = int(self.np_random.integers(3)), 0
        return self.cue, {}

    def step(self, action):
        self.t += 1
        over = self.t > self.delay
        return -1, float(over and action == self.cue), over, False, {}


class Nested(gym.Env):
    """Random observations from a space with every kind of part. `nan` names a number to spoil at the third step."""

    def __init__(self, continuous=False, nan=None, text=False, side=5):
        spaces, self.nan, self.t = gym.spaces, nan, 0
        wallet = spaces.Tuple([spaces.Box(-1, 1, (), np.float64), spaces.Discrete(3, start=5)])
        parts = {"camera": spaces.Box(0, 255, (side, side, 3), np.uint8), "inner": spaces.Dict(wallet=wallet)}
        parts |= {"dials": spaces.MultiDiscrete([2, 3], start=[1, -1]), "flags": spaces.MultiBinary(2)}
        self.observation_space = spaces.Dict(parts | ({"note": spaces.Text(5)} if text else {}))
        self.action_space = spaces.Box(0, 1, (2, 3)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.t += 1
        obs, spoil = self.observation_space.sample(), self.t == 3 and self.nan
        if spoil == "observation":
            obs["inner"]["wallet"] = np.array(np.nan), 5
        return obs, np.nan if spoil == "reward" else 0.0, self.t % 4 == 0, False, {}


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

    def step(self, action):
        self.send(action)
        return self.recv()

    def close(self):
        pass


gym.register("Counter-v0", Counter, disable_env_checker=True)
gym.register("Gated-v0", Gated, disable_env_checker=True)
gym.register("Cue-v0", Cue)
gym.register("Recall-v0", Recall)
gym.register("Nested-v0", Nested, disable_env_checker=True)
gym.register("Bytes-v0", Bytes)
