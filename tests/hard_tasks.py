"""Small valid tasks that are easy to mislearn in silence. Importing the module registers them."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Order(gym.Env):
    """Order 10 units or more; 11 or 13 are wanted. The best return is 0, and always ordering 10 gets -20."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, least=10, sign=1):
        """With `sign=-1` all amounts are negative, so that the bound is an upper one."""
        self.least, self.sign = least, sign
        self.action_space = spaces.Box(*sorted([sign * least, sign * np.inf]), (1,))

    def observe(self):
        self.side = self.np_random.choice([-1, 1])
        return np.float32([self.side])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        reward = -abs(self.sign * float(action[0]) - self.least - 2 - self.side)
        return self.observe(), reward, False, False, {}


class Reading(gym.Env):
    """Say whether a float64 reading lies above its centre, ten times. The best return is 10, and chance gets 5.

    It may be a clock time (`centre=1.7e9, spread=30`) or a current in amperes (`spread=1e-7`). `setting` never changes
    within a run. With `continuous`, the action's sign is the answer, and its size how sure it is.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def __init__(self, centre=0.0, spread=1.0, setting=100.0, continuous=False):
        self.centre, self.spread, self.setting, self.continuous = centre, spread, setting, continuous
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def observe(self):
        self.offset = self.np_random.uniform(-1, 1)
        return np.array([self.centre + self.spread * self.offset, self.setting])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        yes = float(action[0] + 1) / 2 if self.continuous else float(action)
        reward = yes if self.offset > 0 else 1 - yes
        return self.observe(), reward, False, False, {}


class SetPoint(Reading):
    """The reading stays all but the same for a whole episode."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.centre = self.np_random.uniform(-1, 1)
        return self.observe(), {}


class SwitchedCorridor(gym.Env):
    """Sutton and Barto's example 13.1: three cells look alike, and the second swaps left and right.

    Going right with probability 0.59 gets -11.7. Every deterministic policy gets -100, the time limit.
    """

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.cell = max(0, self.cell + (1 if action == (self.cell != 1) else -1))
        return np.ones(1, np.float32), -1.0, self.cell == 3, False, {}


class MaskInObservation(gym.Env):
    """The mask is a key of the observation, as in PettingZoo and RLlib. No forbidden action is ever taken."""

    observation_space = spaces.Dict(observation=spaces.Box(0, 1, (4,)), action_mask=spaces.MultiBinary(4))
    action_space = spaces.Discrete(4)

    def __init__(self, strict=True):
        self.strict = strict

    def observe(self):
        self.prices = self.np_random.random(4, np.float32)
        self.mask = self.np_random.permutation(np.int8([1, 1, 0, 0]))
        return {"observation": self.prices, "action_mask": self.mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        assert self.mask[action] or not self.strict, f"action {action} is forbidden"
        reward = float(self.prices[action])
        return self.observe(), reward, False, False, {}


gym.register("SetPoint-v0", SetPoint, max_episode_steps=600, kwargs={"spread": 1e-3, "continuous": True})
gym.register("SwitchedCorridor-v0", SwitchedCorridor, max_episode_steps=100)
for task in (Order, Reading, MaskInObservation):
    gym.register(f"{task.__name__}-v0", task, max_episode_steps=10)
