"""The Atari protocol, on the real emulator and on a scripted one."""

import json
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import ale_py
import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import CPU, checkpoint, column, held, is_dqn, small, tiny_atari
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv, MaxAndSkipEnv, WarpFrame
from toy_envs import ScriptedEmulator

pytestmark = pytest.mark.atari
BACKENDS = ["native", "sb3"]


@contextmanager
def games(script, seeds, **settings):
    """Environments without random no-ops."""
    native = ale_py.AtariVectorEnv
    with (
        mock.patch.object(ale_py, "AtariVectorEnv", lambda **options: native(**options | {"noop_max": 0})),
        mock.patch.object(script.NoopResetEnv, "reset", lambda self, **options: self.env.reset(**options)),
    ):
        envs = script.Environments(script.Args(**settings))
        with envs.start(np.array(seeds, np.int32)):
            yield envs


def one_game(script, env_id, backend, **settings):
    return games(script, [5], env_id=env_id, env_backend=backend, **settings)


def step(envs, *actions):
    if hasattr(envs, "step"):
        return envs.step(np.array(actions))
    envs.send(np.array(actions))
    return envs.recv()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("game", "differing"), [("Breakout", 0), ("SpaceInvaders", 0), ("Pong", 0.005), ("MsPacman", 0.01)]
)
@pytest.mark.once
def test_a_whole_game_equals_the_stable_baselines3_wrappers(script, game, differing, backend):
    """Native frames turn grey before the max over two frames, theirs after: a few pixels differ in colourful games."""
    peer = WarpFrame(EpisodicLifeEnv(MaxAndSkipEnv(gym.make(f"{game}NoFrameskip-v4"))))
    rng, score, wrong, episodes = np.random.default_rng(0), 0, [], []
    stack = [np.zeros((84, 84))] * 3 + [peer.reset(seed=5)[0][..., 0]]
    with one_game(script, f"{game}NoFrameskip-v4", backend) as envs:
        while not episodes:
            wrong.append(np.mean(envs.obs[0] != stack[-4:]))
            t, episodes = step(envs, rng.integers(peer.action_space.n))
            frame, reward, terminated, truncated, _ = peer.step(t.action[0])
            assert (t.reward[0], t.terminated[0], t.truncated[0]) == (np.sign(reward), terminated, truncated)
            stack, score = [*stack[-3:], frame[..., 0]], score + reward
    assert episodes == [(0, score, len(wrong))]
    assert np.mean(wrong) <= (differing if backend == "native" else 0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.once
@pytest.mark.dqns
def test_the_replay_returns_the_emulators_stacks(script, train, spy, backend):
    adds = spy(script.ReplayBuffer, "add")
    flags = """--env-id BreakoutNoFrameskip-v4 --env-kwargs '{"max_num_frames_per_episode": 402}' --num-envs 2"""
    flags += " --total-timesteps 500 --learning-starts 500 --buffer-size 400"
    train(f"{tiny_atari(script)} {flags} --env-backend {backend}")
    batch, steps = held(adds[0][0]), [t for _, t in adds]
    assert any(t.truncated.any() for t in steps) and any((t.terminated & ~t.reset).any() for t in steps)
    for name in ("obs", "next_obs", "action"):
        np.testing.assert_array_equal(getattr(batch, name), np.concatenate([getattr(t, name) for t in steps])[-400:])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("env_id", ["PongNoFrameskip-v4", "PongNoFrameskip-v0", "ALE/Pong-v5"])
@pytest.mark.once
def test_a_step_is_four_frames(script, env_id, backend):
    with one_game(script, env_id, backend) as envs:
        frames = []
        for _ in range(3):
            info = envs.vector.step(np.array([0]))[-1]
            ale = None if envs.native else envs.vector.get_attr("ale")[0]
            frames.append(info["episode_frame_number"][0] if envs.native else ale.getEpisodeFrameNumber())
    assert frames == [4, 8, 12]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.once
def test_breakout_plays_five_lives_under_a_no_op_policy(script, backend):
    lives, actions, episodes = [], [], []
    with one_game(script, "BreakoutNoFrameskip-v4", backend) as envs:
        while not episodes and len(actions) < 2000:
            before = envs.lives[0]
            t, episodes = step(envs, 0)
            actions.append(t.action[0])
            lives += [before] * int(t.terminated[0])
    assert lives == [5, 4, 3, 2, 1]
    assert len(episodes) == 1 and actions.count(1) == 5


@pytest.mark.scripts("dqn_atari", "speedrun_atari")
def test_sticky_actions_lose_no_serve(script):
    """At 0.5, all four frames of a single press are lost in one life of 16."""
    envs = script.Environments(script.Args(env_id="ALE/Breakout-v5", sticky_actions=0.5))
    with envs.start(np.arange(4, dtype=np.int32)):
        age, lives = np.zeros(4), 0
        while lives < 80:
            lost = step(envs, 0, 0, 0, 0)[0].terminated
            age, lives = np.where(lost, 0, age + 1), lives + lost.sum()
            assert age.max() < 300


@pytest.mark.scripts("dqn_atari", "speedrun_atari")
@pytest.mark.parametrize(("sticky", "presses"), [(0, 1), (0.25, 3)])
def test_fire_is_forced_no_longer_than_stickiness_needs(script, sticky, presses):
    envs = script.Environments(script.Args(sticky_actions=sticky))
    with envs.start(np.ones(1, np.int32)):
        assert [step(envs, 2)[0].action[0] for _ in range(5)] == [1] * presses + [2] * (5 - presses)


@pytest.mark.once
def test_fire_is_not_forced_where_there_is_none(script):
    with one_game(script, "FreewayNoFrameskip-v4", "native") as envs:
        assert step(envs, 2)[0].action == [2]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("env_id", "flag", "sticky"),
    [
        ("PongNoFrameskip-v4", None, 0),
        ("ALE/Pong-v5", None, 0.25),
        ("ALE/Pong-v5", 0, 0),
        ("PongNoFrameskip-v4", 0.5, 0.5),
    ],
)
@pytest.mark.once
def test_stickiness_reaches_the_emulator(script, backend, env_id, flag, sticky):
    parted = False
    with games(script, [1, 2], env_id=env_id, env_backend=backend, sticky_actions=flag) as envs:
        for t in range(60):
            step(envs, 2 + t % 2, 2 + t % 2)
            parted |= not np.array_equal(*envs.obs)
    assert envs.protocol["repeat_action_probability"] == sticky
    assert parted == (sticky > 0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.once
def test_a_quarter_of_frames_repeat_the_last_action(script, backend):
    """In 200 games of two steps, where the paddle ends up shows how many frames late it set off."""
    places = Counter()
    with one_game(script, "ALE/Breakout-v5", backend, env_kwargs={"max_num_frames_per_episode": 8}) as envs:
        envs.presses = envs.must_fire = 0
        while places.total() < 200:
            t, episodes = step(envs, 3)
            places[t.next_obs[0, -1].tobytes()] += len(episodes)
    on_time, one_late, two_late = (count / 200 for _, count in places.most_common(3))
    assert [on_time, one_late] == pytest.approx([0.75, 0.25 * 0.75], abs=0.06)
    assert two_late > 0  # a draw for each step, not each frame, would leave only two places


@pytest.mark.once
def test_the_protocol_is_saved_and_evaluation_keeps_it(script, train, spy):
    made = spy(script.Environments, "start")
    flags = """--env-id ALE/Breakout-v5 --env-kwargs '{"full_action_space": true}'"""
    train(f"{tiny_atari(script)} {flags} --total-timesteps 16 --eval-episodes 1 --run-dir run")
    train("--evaluate run")
    train("--evaluate run --sticky-actions 0")
    saved = json.loads(Path("run/config.json").read_text())["protocol"]
    assert (saved["repeat_action_probability"], saved["num_actions"], saved["max_num_frames_per_episode"]) == (
        0.25,
        18,
        108_000,
    )
    played = [json.loads(json.dumps(envs.protocol)) for envs, _ in made]
    assert played == [saved] * 3 + [saved | {"repeat_action_probability": 0}]
    assert made[0][0].vector.single_action_space.n == 18


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.once
def test_the_frame_cap_ends_an_evaluation_that_would_go_on(script, train, backend):
    flags = """--env-kwargs '{"max_num_frames_per_episode": 120}' --total-timesteps 8 --eval-episodes 2"""
    assert train(f"{tiny_atari(script)} {flags} --env-backend {backend}")["eval_returns"] == [0, 0]


@pytest.mark.parametrize(
    ("backend", "limit", "pooled"),
    [("sb3", 24, [23, 24]), ("native", 24, [19, 20, 23]), ("sb3", 22, [19, 20]), ("native", 22, [19, 20])],
)
@pytest.mark.once
def test_the_frames_in_the_last_observation_before_a_time_limit(script, backend, limit, pooled):
    """Both back ends leave a step early at the limit, and fill in with frames of the step before."""
    actions, emulator = [1, 3, 3, 3, 2, 2], gym.make("BreakoutNoFrameskip-v4")
    frames = [emulator.reset(seed=5)[0]] + [emulator.step(action)[0] for action in np.repeat(actions, 4)]
    expected = WarpFrame(emulator).observation(np.max([frames[i] for i in pooled], axis=0))[..., 0]
    with one_game(script, "BreakoutNoFrameskip-v4", backend, env_kwargs={"max_num_frames_per_episode": limit}) as envs:
        last = [step(envs, action)[0] for action in actions][-1]
    assert last.truncated[0] and not last.terminated[0]
    np.testing.assert_array_equal(last.next_obs[0, -1], expected)


@pytest.mark.once
def test_an_action_out_of_range_raises_instead_of_hanging(script):
    with one_game(script, "PongNoFrameskip-v4", "native") as envs, pytest.raises(IndexError, match="out of bounds"):
        step(envs, 0)  # the first action is replaced by FIRE
        step(envs, 6)


@pytest.mark.dqns
def test_the_log_gets_the_true_score_and_the_learner_its_signs(script, train, spy, monkeypatch):
    monkeypatch.setattr(ale_py, "AtariVectorEnv", ScriptedEmulator)
    adds, sends = spy(script.ReplayBuffer, "add"), spy(ScriptedEmulator, "send")
    result = train(f"{tiny_atari(script)} --total-timesteps 6 --eval-episodes 1 --run-dir run")
    batch = held(adds[0][0])
    assert column("run", "episodes", "return") == result["eval_returns"] == [21]
    assert batch.reward.tolist() == [1, 0, 1, 0, 1, 0]
    assert batch.discount.tolist() == [1, 0, 1, 0, 1, 0]
    assert batch.action.tolist() == [action[0] for _, action in sends[:6]]
    assert batch.action[::2].tolist() == [1, 1, 1]


def test_white_reaches_the_first_convolution_as_one(script, train, spy, monkeypatch):
    monkeypatch.setattr(ale_py, "AtariVectorEnv", ScriptedEmulator)
    convolutions, agents = spy(torch.nn.Conv2d, "forward"), spy(script.Agent, "update")
    flags = "--learning-starts 8 --end-e 0" if is_dqn(script) else "--num-steps 2"
    train(f"{small(script)} --total-timesteps 24 --num-envs 2 --eval-episodes 1 {flags}")
    target = set(agents[0][0].target.modules()) if is_dqn(script) else set()
    first = [(conv, x) for conv, x in convolutions if x.shape[1] == 4][1:]  # the encoder measures itself on a blank
    seen = {(len(x), conv in target, x[:, -1].min().item(), x.max().item()) for conv, x in first}
    evaluating, acting, learning, targets = (1, False), (2, False), (4, False), (4, True)
    assert seen == {(*use, 1.0, 1.0) for use in (evaluating, acting, learning, *[targets] * is_dqn(script))}


def test_the_mean_frame_is_saved_with_the_agent(script, train, spy):
    updates = spy(script.Agent, "update")
    warm_up = "--learning-starts 100" if is_dqn(script) else "--num-steps 60"
    train(f"{tiny_atari(script)} --center-frames {warm_up} --total-timesteps 120 --run-dir run")
    trained, batch = updates[-1]
    loaded = script.Agent(trained.args, [4, 84, 84], 6, CPU)
    loaded.load_state_dict(checkpoint("run")["agent"])
    torch.testing.assert_close(loaded.online(batch.obs), trained.online(batch.obs), rtol=0, atol=0)
    for network in (loaded.online, getattr(loaded, "target", loaded.online)):
        (mean_frame,) = network.buffers()
        assert mean_frame[45, 20].tolist() == [87] * 4  # Pong's background


@pytest.mark.once
@pytest.mark.parametrize(("centered", "expected"), [(True, [[0] * 4, [1.6, -1.6, 0, 0]]), (False, None)])
def test_centring_subtracts_the_mean_frame_and_multiplies_by_eight(script, centered, expected):
    encoder = script.Encoder(script.Args(convs=(), center_frames=centered), [4, 1, 1])
    frames = torch.tensor([[100] * 4, [151, 49, 100, 100]], dtype=torch.uint8).view(2, 4, 1, 1)
    if centered:
        encoder.center(frames)
    torch.testing.assert_close(encoder(frames), torch.tensor(expected) if centered else frames.flatten(1) / 255)


@pytest.mark.parametrize("flag", ["center_frames", "layer_norm"])
def test_a_flag_of_the_network_leaves_the_other_weights_as_they_were(script, flag):
    def weights(**settings):
        torch.manual_seed(0)
        return script.Agent(script.Args(hidden_sizes=(8,), **settings), [4, 84, 84], 6, CPU).online.state_dict()

    plain, flagged = weights(), weights(**{flag: True})
    torch.testing.assert_close({name: flagged[name] for name in plain}, plain, rtol=0, atol=0)


@pytest.mark.once
def test_a_wrapped_game_keeps_its_own_stickiness(script):
    with one_game(script, "odd_tasks:FlickerPong-v0", "sb3") as envs:
        assert envs.vector.envs[0].unwrapped.ale.getFloat("repeat_action_probability") == 0


@pytest.mark.once
@pytest.mark.parametrize("env_id", ["BreakoutNoFrameskip-v4", "ALE/Breakout-v5"])
def test_ram_observations_are_the_consoles_bytes(script, env_id):
    with one_game(script, env_id, "native", obs_type="ram") as envs:
        ale, history = envs.vector.envs[0].unwrapped.ale, []
        for t in range(1, 41):
            step(envs, 2 + t % 2)
            history.append(ale.getRAM())
            assert ale.getEpisodeFrameNumber() == 4 * t
    assert envs.obs.dtype == np.uint8 and envs.obs[0].tolist() == np.array(history[-4:]).tolist()


def test_ram_is_scaled_once(script, train, spy):
    raw, linears = spy(script.Body, "forward"), spy(torch.nn.Linear, "forward")
    assert train(f"{small(script)} --hidden-sizes 8 --obs-type ram --total-timesteps 4 --run-dir run")["updates"] == 1
    inputs = [x for layer, x in linears if layer.in_features == 4 * 128]
    assert raw and all(torch.allclose(255 * x, obs.flatten(1).float()) for x, (_, obs) in zip(inputs, raw, strict=True))
    assert max(x.max() for x in inputs) == 1


@pytest.mark.once
def test_bytes_of_another_task_are_not_taken_for_ram(script):
    args = script.Args(env_id="toy_envs:Bytes-v0")
    obs = script.make_env(args).reset()[0]
    assert script.Encoder(args, obs.shape)(torch.from_numpy(obs[None])).tolist() == [[200, 200]]
