"""The compact replay against a naive one."""

import numpy as np
import pytest
import torch
from helpers import SEEDED, held, replay_buffer
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

pytestmark = [pytest.mark.dqns, pytest.mark.once]
EPISODES = st.lists(st.tuples(st.integers(1, 7), st.sampled_from(["terminated", "truncated", "life"])), min_size=1)


def play(episodes, stack, rng):
    """One environment's endless transitions, with random frames and whole zero-padded stacks."""

    def push(frames):
        return np.concatenate([frames[1:], rng.integers(1, 256, (1, 2, 3), np.uint8)])

    obs = push(np.zeros((stack, 2, 3), np.uint8))
    while True:
        for length, ending in episodes:
            for t in range(1, length + 1):
                next_obs, end = push(obs), ending if t == length else None
                reset = end in ("terminated", "truncated")
                yield (
                    obs,
                    rng.integers(6),
                    rng.normal(),
                    next_obs,
                    end in ("terminated", "life"),
                    end == "truncated",
                    reset,
                )
                obs = push(np.zeros_like(obs)) if reset else next_obs


def naive_n_step(history, t, env, n_step, gamma):
    reward, discount = 0.0, 1.0
    for step in history[t : t + n_step]:
        reward, discount = reward + discount * step.reward[env], discount * gamma * (not step.terminated[env])
        if step.terminated[env] or step.truncated[env]:
            break
    return history[t].obs[env], history[t].action[env], reward, step.next_obs[env], discount


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture], **SEEDED)
@given(
    plans=st.lists(EPISODES, min_size=1, max_size=3),
    size=st.integers(9, 40),
    stack=st.sampled_from([1, 4]),
    n_step=st.integers(1, 3),
    resume_at=st.integers(1, 50),
)
def test_every_index_equals_a_naive_store(script, plans, size, stack, n_step, resume_at):
    rng, history, count = np.random.default_rng(0), [], len(plans)
    buffer = replay_buffer(script, size, count, (stack, 2, 3), torch.uint8)
    envs = [play(plan, stack, rng) for plan in plans]
    for t in range(50):
        if t == resume_at:
            state, buffer = buffer.state_dict(), replay_buffer(script, size, count, (stack, 2, 3), torch.uint8)
            buffer.load_state_dict(state)
            history[-1].truncated[:] = True
            envs = [play(plan, stack, rng) for plan in plans]
        history.append(script.Transition(*map(np.array, zip(*map(next, envs), strict=True))))
        buffer.add(history[-1])
        steps = len(buffer) // count
        assert min(t + 1, (size // count + 1) // 2) <= steps <= size // count
        if steps >= n_step:
            starts = range(t + 1 - steps, t + 2 - n_step)
            rows = [naive_n_step(history, start, env, n_step, 0.9) for start in starts for env in range(count)]
            for ours, naive in zip(held(buffer, n_step, 0.9), zip(*rows, strict=True), strict=True):
                np.testing.assert_allclose(ours.numpy(), np.array(naive), atol=1e-5)


def test_sampling_is_uniform_over_complete_transitions(script):
    buffer = replay_buffer(script, 10, 2, (1, 1))
    no = np.zeros(2, bool)
    for t in range(12):
        obs = np.float32([2 * t, 2 * t + 1]).reshape(2, 1, 1)
        buffer.add(script.Transition(obs, np.zeros(2, int), np.zeros(2), obs + 2, no, no, no))
    values, counts = buffer.sample(60_000, 3, 0.9).obs.unique(return_counts=True)
    assert values.tolist() == [14, 15, 16, 17, 18, 19]
    assert counts.tolist() == pytest.approx([10_000] * 6, rel=0.04)


@pytest.mark.parametrize("num_envs", [1, 8, 128])
def test_an_atari_transition_takes_under_7500_bytes(script, num_envs):
    buffer = replay_buffer(script, 100_000, num_envs, (4, 84, 84), torch.uint8)
    assert 84 * 84 < sum(x.nbytes for x in buffer.data.values()) / 100_000 <= 7500
    assert buffer.gib == pytest.approx(sum(x.nbytes for x in buffer.data.values()) / 2**30, rel=1e-3)


def test_a_saved_replay_holds_only_what_was_filled(train, interrupted, tmp_path):
    interrupted("--preset classic --device cpu --buffer-size 1e6 --run-dir run", 100)
    assert (tmp_path / "run/replay.pt").stat().st_size < 20_000
