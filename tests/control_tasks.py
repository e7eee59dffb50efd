"""Tasks with masks, images and wide-ranging numbers. Importing the module registers them."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Schedule(gym.Env):
    """Order 12 jobs on one machine. Random legal play gets -1.8, the best order -1.14, and a job done twice raises.

    `style` is how the mask is given. With `cut`, the empty last mask comes with a time limit.
    """

    observation_space = spaces.Box(0, 1, (36,))

    def __init__(self, style="info", cut=False, first=0, strict=True):
        self.strict = strict
        self.style, self.cut, self.action_space = style, cut, spaces.Discrete(12, start=first)
        if style == "method":
            self.action_masks = lambda: self.todo.tolist()

    def observe(self):
        obs = np.concatenate([self.hours * self.todo, self.weight * self.todo, self.todo]).astype(np.float32)
        masks = {"info": self.todo.astype(np.int8), "shared": self.todo, "indices": np.flatnonzero(self.todo)}
        masks |= {"empty": np.zeros(12)} | ({} if self.todo.all() else {"late": self.todo})
        return obs, {"action_mask": masks[self.style]} if self.style in masks else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hours, self.weight = self.np_random.uniform(0.05, 1, (2, 12))
        self.todo = np.ones(12, bool)
        return self.observe()

    def step(self, action):
        if not self.todo[job := action - self.action_space.start] and self.strict:
            raise ValueError(f"job {job} is already done")
        reward = -self.hours[job] * (self.weight * self.todo).sum() / 12
        self.todo[job] = False
        (obs, info), over = self.observe(), not self.todo.any()
        return obs, float(reward), over and not self.cut, over and self.cut, info


class Images(gym.Env):
    """Random images of any shape, which it remembers. With `masked`, only one action, `allowed`, is legal."""

    action_space = spaces.Discrete(3)
    shown = []  # noqa: RUF012

    def __init__(self, shape=(10, 10, 4), dtype="uint8", high=255, masked=False):
        self.observation_space, self.masked = spaces.Box(0, high, tuple(shape), np.dtype(dtype).type), masked

    def observe(self):
        self.shown.append(self.observation_space.sample())
        self.allowed = self.np_random.integers(3)
        return self.shown[-1], {"action_mask": np.arange(3) == self.allowed} if self.masked else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.time = 0
        return self.observe()

    def step(self, action):
        assert not self.masked or action == self.allowed
        self.time += 1
        obs, info = self.observe()
        return obs, float(action), self.time == 5, False, info


class PixelCatch(gym.Env):
    """Catch a red ball with a green paddle, in 64x64x3 bytes. Random play gets -0.75, and the best is 1."""

    observation_space, action_space = spaces.Box(0, 255, (64, 64, 3), np.uint8), spaces.Discrete(3)

    def observe(self):
        image = np.full((64, 64, 3), 60, np.uint8)
        image[56:, 8 * self.paddle : 8 * self.paddle + 8] = 0, 255, 0
        image[8 * self.row : 8 * self.row + 8, 8 * self.column : 8 * self.column + 8] = 255, 0, 0
        return image

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, (self.column, self.paddle) = 0, self.np_random.integers(8, size=2)
        return self.observe(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, min(max(self.paddle + int(action) - 1, 0), 7)
        ended = self.row == 7
        return self.observe(), (1.0 if self.paddle == self.column else -1.0) * ended, ended, False, {}


class Orders(gym.Env):
    """Prices near 10,000 beside numbers near 1, in episodes of 7 steps. It remembers the actions that it gets."""

    observation_space = spaces.Dict(price=spaces.Box(0, np.inf, (2,)), side=spaces.Discrete(2))
    actions = {  # noqa: RUF012
        "unit": spaces.Box(-1, 1, (2,)),
        "amounts": spaces.Box(np.float32([[0, -5], [0, -np.inf]]), np.float32([[1000, -5], [np.inf, np.inf]])),
        "discrete": spaces.Discrete(3, start=-1),
        "multi": spaces.MultiDiscrete([2, 3, 4], start=[0, 5, -1]),
        "bits": spaces.MultiBinary(2),
    }
    taken = []  # noqa: RUF012

    def __init__(self, kind="unit", masks=None):
        self.action_space, self.masks = self.actions[kind], masks

    def observe(self):
        self.side = int(self.np_random.integers(2))
        parts = [np.ones(2, np.int8), np.int8([self.side, 1 - self.side, 0]), np.int8([0, 1, 1, 0])]
        info = {"action_mask": tuple(parts) if self.masks == "tuple" else np.concatenate(parts)} if self.masks else {}
        return {"price": np.float32(self.np_random.normal([10_000, 1], [100, 0.01])), "side": self.side}, info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe()

    def step(self, action):
        assert action in self.action_space and (not self.masks or (action[1] == 6 - self.side and action[2] in (0, 1)))
        self.taken.append(action)
        self.time, reward = self.time + 1, 50.0 * float(np.ravel(action)[0]) * (2 * self.side - 1) + 3
        obs, info = self.observe()
        return obs, reward, self.time == 7 and self.side == 0, self.time == 7 and self.side == 1, info


for task in (Schedule, Images, PixelCatch, Orders):
    gym.register(f"{task.__name__}-v0", task, disable_env_checker=True)
