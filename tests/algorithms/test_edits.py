"""An edit to a copy of a script does what it looks as if it does."""

import json
import pickle
import shlex
from pathlib import Path

import ale_py
import numpy as np
import pytest
import torch
from helpers import SCRIPTS, checkpoint, column, counter, held, is_speedrun, tiny, tiny_atari
from toolkit.scripts import import_script

FRAMES = 240  # in a game. Nobody scores in Pong by then, and no-ops take at most 30 of them
SHORT = f"""--env-kwargs '{{"max_num_frames_per_episode": {FRAMES}}}' --total-timesteps 64 --eval-episodes 2"""
MADE = "    env = gym.make(args.env_id, **args.env_kwargs)\n"
STACKED = 'gym.wrappers.FrameStackObservation(Checked(env), 4, padding_type="zero")'
BONUS = "gym.wrappers.TransformReward({}, lambda reward: reward + 1)"


def edited(script, *edits):
    """A copy with each `old` replaced by its `new`, and its `train` for a command line."""
    source = Path(script.__file__).read_text()
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    (path := Path(f"mine{len(source)}.py")).write_text(source)
    mine = import_script(path.resolve())
    return mine, lambda flags: mine.train(mine.parse_args(shlex.split(flags)))


def protocol():
    return json.loads(Path("run/config.json").read_text())["protocol"]


@pytest.mark.atari
@pytest.mark.parametrize(
    ("edit", "each_step"),
    [((MADE, f"{MADE}    env = {BONUS.format('env')}\n"), 4), ((STACKED, BONUS.format(STACKED)), 1)],
    ids=["in", "around"],
)
def test_a_wrapper_in_or_around_make_env_pays_in_training_and_evaluation(script, edit, each_step):
    result = edited(script, edit)[1](f"{tiny_atari(script)} {SHORT} --run-dir run")
    for score in (*column("run", "episodes", "return"), *result["eval_returns"]):
        assert FRAMES - 30 <= score * 4 / each_step <= FRAMES
    assert len(column("run", "episodes", "return")) == 1 and not protocol()["native"]


@pytest.mark.once
@pytest.mark.parametrize("game", ["BonusPong", "GenerousPong"])
def test_a_registered_game_with_rules_of_its_own_is_obeyed(script, train, game):
    result = train(f"{tiny_atari(script)} --env-id odd_tasks:{game}-v0 {SHORT} --run-dir run")
    assert min(*column("run", "episodes", "return"), *result["eval_returns"]) >= FRAMES - 30


@pytest.mark.once
@pytest.mark.parametrize("kwargs", [{"mode": 1}, {"max_episode_steps": 5}, {"obs_type": "rgb"}], ids=str)
def test_env_kwargs_reach_the_game(script, kwargs):
    envs = script.Environments(script.Args(env_kwargs=kwargs))
    with envs.start(np.ones(1, np.int32)):
        spec = envs.vector.envs[0].spec
        assert kwargs.items() <= (spec.kwargs | {"max_episode_steps": spec.max_episode_steps}).items()


@pytest.mark.once
@pytest.mark.parametrize("env_id", ["PongNoFrameskip-v4", "ALE/Breakout-v5", "ALE/Backgammon-v5"])
def test_an_unedited_game_runs_natively_even_when_filmed(script, env_id):
    envs = script.Environments(script.Args(env_id=env_id, capture_video=True), eval_cap=1)
    with envs.start(np.ones(1, np.int32)):
        assert isinstance(envs.vector, ale_py.AtariVectorEnv)


@pytest.mark.once
def test_the_numbers_in_make_env_reach_the_native_emulator(script):
    edits = (("ResizeObservation(MaxAndSkipEnv(env, skip=4)", "ResizeObservation(MaxAndSkipEnv(env, skip=6)"),)
    mine, _ = edited(script, *edits, ("Checked(env), 4,", "Checked(env), 2,"), ('"ram" else 30', '"ram" else 1'))
    envs = mine.Environments(mine.Args())
    with envs.start(np.arange(4, dtype=np.int32)):
        assert set(envs.vector.step(np.zeros(4, int))[-1]["episode_frame_number"]) <= {6, 7}
    assert envs.obs.shape == (4, 2, 84, 84)


@pytest.mark.once
@pytest.mark.parametrize("game", ["Pong", "AirRaid"])
def test_a_wrapper_that_does_nothing_changes_no_pixel(script, monkeypatch, game):
    native = ale_py.AtariVectorEnv
    monkeypatch.setattr(ale_py, "AtariVectorEnv", lambda **options: native(**options | {"noop_max": 0}))
    monkeypatch.setattr(script.NoopResetEnv, "reset", lambda self, **options: self.env.reset(**options))
    mine, _ = edited(script, (STACKED, f"gym.Wrapper({STACKED})"))
    plain, wrapped = (x.Environments(x.Args(env_id=f"{game}NoFrameskip-v4")) for x in (script, mine))
    with plain.start(np.ones(1, np.int32)), wrapped.start(np.ones(1, np.int32)):
        for action in np.random.default_rng(0).integers(6, size=(100, 1)):
            np.testing.assert_equal(plain.step(action), wrapped.step(action))
    assert plain.native and not wrapped.native


@pytest.mark.once
@pytest.mark.dqns
def test_a_wrapper_that_changes_whole_stacks_is_stored_as_it_was_seen(script, spy):
    noisy = f"gym.wrappers.TransformObservation({STACKED}, lambda x: x ^ np.uint8(random.randrange(1, 256)), None)"
    flickering = f"gym.wrappers.TransformObservation({STACKED}, lambda x: x * (random.random() < 0.5), None)"
    for wrapped in (flickering, BONUS.format(noisy)):
        mine, train = edited(script, (STACKED, wrapped))
        adds = spy(mine.ReplayBuffer, "add")
        train(f"{tiny_atari(script)} {SHORT}")
        for name in ("obs", "next_obs"):
            seen = np.concatenate([getattr(t, name) for _, t in adds])
            np.testing.assert_array_equal(getattr(held(adds[0][0]), name), seen)

    mine, train = edited(script, (STACKED, BONUS.format(flickering)))
    with pytest.raises(mine.UsageError, match="changes stacked frames"):
        train(f"{tiny_atari(script)} {SHORT}")


@pytest.mark.once
def test_frames_that_a_wrapper_has_scaled_are_not_scaled_again(script, spy):
    space = "gym.spaces.Box(0, 1, (4, 84, 84))"
    scaled = f"gym.wrappers.TransformObservation({STACKED}, lambda x: np.float32(x / 255), {space})"
    convolutions = spy(torch.nn.Conv2d, "forward")
    edited(script, (STACKED, scaled))[1](f"{tiny_atari(script)} --total-timesteps 8")
    assert convolutions[-1][1][0, -1, 45, 20].item() == pytest.approx(87 / 255)  # Pong's background


@pytest.mark.parametrize(
    ("script", "task"),
    [
        ("qrdqn_atari", "ALE/Breakout-v5"),
        ("ppo_atari", "odd_tasks:BonusPong-v0"),
        ("speedrun_atari", "ALE/Breakout-v5"),
        ("ppo_control", "Pendulum-v1"),
        ("ddpg_continuous", "Pendulum-v1"),
        ("sacd_rnn_pomdp", "CartPole-V"),
    ],
    indirect=["script"],
)
def test_filming_changes_no_score(script, train, monkeypatch, task):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    flags = f"""{tiny(script)} --env-kwargs '{{"max_episode_steps": 12}}'"""
    if script.__name__.endswith("_atari"):
        frames = 600 if "Breakout" in task else 60
        flags = f"""{tiny_atari(script)} --env-kwargs '{{"max_num_frames_per_episode": {frames}}}'"""
        flags += " --eval-epsilon 0.9" * hasattr(script.Args, "eval_epsilon")
    plain = train(f"{flags} --env-id {task} --num-envs 2 --total-timesteps 8 --eval-episodes 3 --run-dir run")
    assert train("--evaluate run --capture-video")["eval_returns"] == plain["eval_returns"]
    assert len(set(plain["eval_returns"])) > 1 and len(list(Path("run/videos").iterdir())) == 3


def quick(script):
    return tiny_atari(script) if is_speedrun(script) else counter(script)


BUILT = "        self.online = "
MORE = """        self.extra, self.others = nn.Linear(1, 1), [nn.Linear(1, 1)]
        self.scale = torch.ones((), requires_grad=True)
        weights = [*self.extra.parameters(), *self.others[0].parameters(), self.scale]
        self.optimizers = {"extra": torch.optim.Adam(weights, 0.1)}
"""
RECORDED = "        self.updates += 1\n"
TRAINED = """        (agent := self.agent).optimizers["extra"].zero_grad()
        (agent.scale * agent.others[0](agent.extra(torch.ones(1)))).square().sum().backward()
        agent.optimizers["extra"].step()
"""


@pytest.mark.scripts(*SCRIPTS)
def test_whatever_is_set_on_the_agent_is_saved_and_restored(script, train):
    mine, train_mine = edited(script, (BUILT, MORE + BUILT), (RECORDED, TRAINED + RECORDED))
    train_mine(f"{quick(script)} --total-timesteps 24 --run-dir whole")
    train_mine(f"{quick(script)} --total-timesteps 12 --run-dir run")
    half = checkpoint("run")["agent"]
    train_mine("--resume run --total-timesteps 24")
    whole, loaded = checkpoint("whole")["agent"], mine.load_policy("run").agent
    torch.testing.assert_close(loaded.extra.state_dict(), whole["extra"], rtol=0, atol=0)
    torch.testing.assert_close(loaded.others[0].state_dict(), whole["others[0]"], rtol=0, atol=0)
    assert loaded.scale == whole["scale"] != half["scale"]
    with pytest.raises(script.UsageError, match=r"only one of Agent and run has .*extra"):
        train("--resume run --total-timesteps 36")
    train_mine(f"{quick(script)} --total-timesteps 1 --seed 2 --init-from run --run-dir warm")
    torch.testing.assert_close(checkpoint("warm")["agent"]["others[0]"], whole["others[0]"], rtol=0, atol=0)


@pytest.mark.once
def test_state_that_could_not_be_read_back_fails_at_once_and_replaces_no_checkpoint(script, train, monkeypatch):
    train(f"{counter(script)} --total-timesteps 8 --run-dir run")
    saved, state_dict = Path("run/checkpoint.pt").read_bytes(), script.Agent.state_dict
    monkeypatch.setattr(script.Agent, "state_dict", lambda self: state_dict(self) | {"optimizer": np.ones(1)})
    with pytest.raises(pickle.UnpicklingError, match="numpy"):
        train("--resume run --total-timesteps 16")
    assert Path("run/checkpoint.pt").read_bytes() == saved


@pytest.mark.scripts("ppo_atari")
def test_an_intrinsic_reward_from_a_second_network_is_learnt_from_and_not_scored(script, spy):
    built = """        self.predictor = Body(args, obs_shape, white).to(device)
        self.predictor_optimizer = torch.optim.Adam(self.predictor.parameters())
"""
    stored = "            rollout.add(transition"
    bonus = """            error = agent.predictor(torch.as_tensor(transition.next_obs)).square().mean(1)
            transition.reward[:] += 0.5 + 0 * error.detach().numpy()
            agent.predictor_optimizer.zero_grad(), error.mean().backward(), agent.predictor_optimizer.step()
"""
    mine, train = edited(script, (BUILT, built + BUILT), (stored, bonus + stored))
    learns = spy(mine, "learn")
    result = train(f"{tiny_atari(script)} {SHORT} --center-frames --gamma 0 --run-dir run")
    batch, saved = learns[-1][2], checkpoint("run")["agent"]
    assert (batch.value + batch.advantage).tolist() == pytest.approx([0.5] * 4, abs=1e-5) and result["eval_mean"] == 0
    assert (
        saved["predictor"]["encoder.mean_frame"][45, 20, 0] == 87
        and saved["predictor_optimizer"]["state"][0]["step"] == 64
    )


@pytest.mark.scripts(*SCRIPTS)
def test_evaluation_and_a_loaded_policy_run_in_eval_mode_and_training_goes_on_in_its_own(script, spy, monkeypatch):
    mine, train = edited(script, (BUILT, "        self.frozen = nn.Dropout().eval()\n" + BUILT))
    act, modes = mine.Agent.act, []

    def noting(self, *inputs):
        modes.append({module.training for module in self.online.modules()} | {self.frozen.training and None})
        return act(self, *inputs)

    monkeypatch.setattr(mine.Agent, "act", noting)
    short = """ --env-kwargs '{"max_num_frames_per_episode": 40}'""" * is_speedrun(script)
    train(f"{quick(script)}{short} --total-timesteps 3 --eval-frequency 2 --eval-episodes 1 --run-dir run")
    in_turn = [mode for i, mode in enumerate(modes) if i == 0 or mode != modes[i - 1]]
    assert in_turn == [{True, False}, {False}] * 2
    assert not any(module.training for module in mine.load_policy("run").agent.online.modules())


@pytest.mark.once
def test_dropout_and_batch_norm_stand_still_in_evaluation(script):
    _, train = edited(script, ("norm, nn.ReLU()])", "nn.BatchNorm1d(size), nn.ReLU(), nn.Dropout(0.5)])"))
    flags = f"{tiny(script)} --num-envs 2 --total-timesteps 40"
    result = train(f"{flags} --eval-episodes 1 --eval-frequency 10 --run-dir evaluated")  # on one row at a time
    train(f"{flags} --run-dir plain")
    torch.testing.assert_close(*(checkpoint(x)["agent"]["online"] for x in ("evaluated", "plain")), rtol=0, atol=0)
    assert train("--evaluate evaluated")["eval_returns"] == result["eval_returns"]


@pytest.mark.dqns
def test_a_reward_shaped_in_the_loop_is_shaped_in_a_refill_too(script, spy):
    mine, train = edited(
        script, ("buffer.add(transition)", "buffer.add(transition._replace(reward=transition.reward + 5))")
    )
    train(f"{counter(script)} --learning-starts 6 --total-timesteps 9 --run-dir run")
    adds = spy(mine.ReplayBuffer, "add")
    train("--resume run --total-timesteps 12")
    assert held(adds[0][0]).reward.tolist() == [6] * (6 + 3) and column("run", "episodes", "return") == [3] * 4
