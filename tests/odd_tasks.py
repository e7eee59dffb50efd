"""Tasks that are valid but unusual, or invalid in a way that is easy to miss. Importing the module registers them."""

import ale_py
import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Base(gym.Env):
    """Episodes of 4 to 8 steps that pay `pay` each. `bound` makes the actions continuous."""

    observation_space = spaces.Box(-1, 1, (3,))

    def __init__(self, bound=None, pay=1, reach=1):
        self.action_space, self.pay = spaces.Box(-bound, bound, (1,)) if bound else spaces.Discrete(2), pay
        self.observation_space = spaces.Box(-reach, reach, (3,))

    def observe(self):
        return self.np_random.uniform(-1, 1, 3).astype(np.float32)

    def info(self):
        return {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.length = 0, int(self.np_random.integers(4, 9))
        return self.observe(), self.info()

    def step(self, action):
        self.time += 1
        return self.observe(), self.pay, self.time == self.length, False, self.info()


class LegalMoves(Base):
    def info(self):
        return {"legal_moves": np.arange(self.np_random.integers(2, 6))}


class MaybeNone(Base):
    def info(self):
        return {"last_order": self.time or None, "lives": self.time or None}


class Single(Base):
    """Only one may be open at a time, as with some simulators."""

    busy = False

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        if Single.busy:
            raise RuntimeError("only one instance may be open")
        Single.busy = True

    def close(self):
        Single.busy = False


class Given(Base):
    """Declares the space `declared`, and observes `value`. A test sets both."""

    declared = value = None

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.observation_space = self.declared

    def observe(self):
        return self.value


class Flicker(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Blanks half of the frames, and says so in an `info` that does not stack."""

    def __init__(self, env):
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)

    def step(self, action):
        obs, *rest, info = self.env.step(action)
        shown = bool(self.np_random.random() < 0.5)
        return obs * shown, *rest, info | {"shown": np.ones(1 + shown)}


def bonus_pong(**kwargs):
    """Pong with 1 more for each frame."""
    return gym.wrappers.TransformReward(gym.make("PongNoFrameskip-v4", **kwargs), lambda reward: reward + 1)


class GenerousGame(ale_py.AtariEnv):
    """The same without a wrapper."""

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + 1, *rest


gym.register_envs(ale_py)
gym.register("BonusPong-v0", bonus_pong)
gym.register("GenerousPong-v0", GenerousGame, kwargs=gym.spec("PongNoFrameskip-v4").kwargs)
SHORT = {"max_num_frames_per_episode": 4_000}
gym.register("FlickerPong-v0", lambda **kwargs: Flicker(gym.make("PongNoFrameskip-v4", **SHORT | kwargs)))
for task in (Base, *Base.__subclasses__()):
    gym.register(f"Odd{task.__name__}-v0", task, disable_env_checker=True)
