"""An example environment: trade one asset whose synthetic price drifts back towards a fair value."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Trader(gym.Env):
    """The action is the number of shares to buy, or to sell if negative. The reward is the change in wealth."""

    def __init__(self, window: int = 8, fee: float = 0.05, discrete: bool = False):
        self.window, self.fee, self.discrete = window, fee, discrete
        portfolio = spaces.Dict(shares=spaces.Box(-2, 2, (1,)))
        self.observation_space = spaces.Dict(prices=spaces.Box(-np.inf, np.inf, (window,)), portfolio=portfolio)
        self.action_space = spaces.Discrete(3, start=-1) if discrete else spaces.Box(-1, 1, (1,))

    def tick(self) -> None:
        self.prices.append(0.8 * self.prices[-1] + self.np_random.normal())  # in dollars above the fair value

    def observe(self) -> dict[str, Any]:
        shares = np.array([self.shares], np.float32)
        return {"prices": np.array(self.prices[-self.window :], np.float32), "portfolio": {"shares": shares}}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict]:
        super().reset(seed=seed)
        self.prices: list[float] = [0.0]
        self.shares = 0.0
        for _ in range(self.window):
            self.tick()
        return self.observe(), {}

    def step(self, action: Any) -> tuple[dict[str, Any], float, bool, bool, dict]:
        order = float(action if self.discrete else action[0])
        bought = min(max(self.shares + order, -2), 2) - self.shares
        self.shares += bought
        self.tick()
        reward = self.shares * (self.prices[-1] - self.prices[-2]) - self.fee * abs(bought)
        return self.observe(), reward, False, False, {}  # the market never ends: only the time limit stops an episode


gym.register("Trader-v0", f"{__name__}:Trader", max_episode_steps=100)
