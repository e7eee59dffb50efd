"""`load_policy`, the export recipe, `--init-from` and `best.pt`."""

import importlib
import inspect
import json
import re
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from helpers import ROOT, SCRIPTS, checkpoint, column, counter, is_ddpg, is_dqn, is_speedrun, tiny, tiny_atari

GUIDE = (ROOT / "docs/trained-agents.md").read_text()
BLOCKS = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
BREAKOUT = "--env-id BreakoutNoFrameskip-v4"


def test_every_script_has_the_same_form():
    scripts = [importlib.import_module(name) for name in SCRIPTS]
    forms = [[x.load_policy, x.Policy.__call__, x.Policy.reset] for x in scripts]
    names = {
        tuple(name for f in form for name in inspect.signature(f).parameters if name != "sample") for form in forms
    }
    assert len(names) == 1


def test_a_policy_makes_evaluations_moves(script, train, spy, monkeypatch):
    """In two episodes, so that `reset` counts. PPO for Atari samples in evaluation, so it is made sure of itself."""
    monkeypatch.syspath_prepend(ROOT / "docs")
    kwargs = {"discrete": script.__name__ not in ("ddpg_continuous", "ppo_control"), "max_episode_steps": 30}
    flags = f"{tiny(script)} --env-id trader:Trader-v0 --env-kwargs '{json.dumps(kwargs)}'"
    train(f"{flags} --total-timesteps 16 --run-dir run" + " --normalize-obs" * is_ddpg(script))
    saved = checkpoint("run")
    for name, x in saved["agent"]["online"].items():
        if "weight" in name:  # so that the actions vary
            x.normal_(0, 1e4 if name == "actor.weight" else 1)
    torch.save(saved, "run/checkpoint.pt")
    env = gym.make("trader:Trader-v0", **kwargs)
    steps = spy(type(env.unwrapped), "step")
    train("--evaluate run --eval-episodes 2" + " --eval-epsilon 0" * is_dqn(script))
    policy = script.load_policy(Path("run"))
    for seed in (int(script.env_seeds(1, 0, 1, evaluation=True)[0]), None):
        obs, reward = env.reset(seed=seed)[0], None
        policy.reset()
        for _ in range(30):
            action = policy(obs, reward=reward)
            assert action in env.action_space
            obs, reward, *_ = env.step(action)
    evaluated, played = np.array([action for _, action in steps]).reshape(2, 60)
    assert played.tolist() == evaluated.tolist() and len(set(played)) > 1
    with pytest.raises(script.UsageError, match=r"observation\.prices"):
        policy(obs | {"prices": [1, 2, 3]})


@pytest.mark.scripts("sacd_rnn_pomdp")
def test_a_memory_that_is_not_told_the_reward_gets_the_usual_one(script, train, spy):
    train(f"{counter(script, length=5, rewards=[2, 2, 2, 2, 50])} --total-timesteps 20 --run-dir run")
    policy, acts = script.load_policy("run"), spy(script.Agent, "act")
    for reward in (9, None, 7):
        policy([0, 0], reward=reward)
    assert [rows["reward"].item() for _, rows, _ in acts] == [0, 2, 7]


@pytest.mark.scripts("qrdqn_atari", "ppo_atari", "speedrun_atari")
def test_an_atari_policy_takes_the_stack_of_frames(script, train, spy):
    train(f"{tiny_atari(script)} {BREAKOUT} --total-timesteps 8 --run-dir run")
    policy, acts, side = script.load_policy("run"), spy(script.Agent, "act"), 64 if is_speedrun(script) else 84
    frames = np.random.default_rng(0).integers(256, size=(4, side, side), dtype=np.uint8)
    assert policy(frames) in range(4) and np.array_equal(acts[0][1], frames[None])
    for wrong in (frames / 255, frames.T, frames[0]):
        with pytest.raises(script.UsageError, match="observation"):
            policy(wrong)


@pytest.mark.scripts("dqn_atari", "ppo_atari", "speedrun_atari")
def test_the_guides_atari_game_is_the_one_that_evaluation_plays(script, train, spy):
    """On sticky Pong, whose grey differs between the back ends. The frames must be equal, and so the score."""
    flags = """--env-id ALE/Pong-v5 --env-kwargs '{"max_num_frames_per_episode": 600}' --total-timesteps 8"""
    train(f"{tiny_atari(script)} {flags} --run-dir runs/pong")
    acts = spy(script.Agent, "act")
    likeliest = "--no-eval-sample" if script.__name__ == "ppo_atari" else "--eval-epsilon 0"
    (score,) = train(f"--evaluate runs/pong --eval-episodes 1 {likeliest}")["eval_returns"]
    exec(BLOCKS[2].replace("algos.qrdqn_atari", script.__name__), names := {})
    evaluated, played = torch.cat([obs for _, obs in acts]).chunk(2)
    assert names["score"] == score < 0 and torch.equal(evaluated, played)


@pytest.mark.scripts("ppo_control")
def test_the_guide_trains_plays_and_exports_the_trader(script, train, monkeypatch, capsys):
    (command,) = re.findall(r"python algos/ppo_control.py (.*runs/trader)\n", GUIDE)
    monkeypatch.syspath_prepend(ROOT / "docs")
    assert train(f"{command} --threads 1 --eval-episodes 30")["eval_mean"] > 20
    exec(BLOCKS[0].replace("algos.", ""), names := {})
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(names["score"]) and names["score"] > 0
    exec(BLOCKS[1], names)
    program, session = torch.export.load("agent.pt2").module(), onnxruntime.InferenceSession("agent.onnx")
    seen = [names["env"].reset(seed=seed)[0] for seed in range(20)]
    rows = np.array([gym.spaces.flatten(names["env"].observation_space, obs) for obs in seen])
    expected = np.array([names["policy"](obs) for obs in seen])
    assert (abs(expected) == 1).any() and (abs(expected) < 1).any()
    np.testing.assert_allclose(program(torch.from_numpy(rows)).detach(), expected, atol=1e-5)
    np.testing.assert_allclose(session.run(None, {"obs": rows})[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("script", "task"),
    [
        ("ddpg_continuous", "--normalize-obs"),
        ("dqn_atari", """--env-id control_tasks:Images-v0 --env-kwargs '{"masked": true}' --center-frames"""),
        ("ppo_control", """--env-id hard_tasks:Reading-v0 --env-kwargs '{"centre": 1.7e9, "continuous": true}'"""),
        ("ppo_control", """--env-id control_tasks:Orders-v0 --env-kwargs '{"kind": "amounts"}'"""),
    ],
    indirect=["script"],
)
def test_the_guide_exports_other_agents(script, train, task):
    train(f"{tiny(script)} {task} --total-timesteps 16 --run-dir run")
    policy = script.load_policy("run")
    obs, info = gym.make(policy.agent.args.env_id, **policy.agent.args.env_kwargs).reset(seed=0)
    exec(BLOCKS[1], {"policy": policy, "obs": obs, "info": info})
    row = policy.envs.encode(obs, info.get("action_mask"))
    (action,) = onnxruntime.InferenceSession("agent.onnx").run(None, {"obs": row})[0]
    assert np.ravel(action) == pytest.approx(np.ravel(policy(obs, info.get("action_mask"))), rel=1e-5, abs=1e-5)


def weights(folder):
    agent = checkpoint(folder)["agent"]
    return {f"{part}.{k}": x for part in ("online", "target", "normalizer") for k, x in agent.get(part, {}).items()}


def test_a_new_run_starts_from_anothers_weights_and_statistics(script, train, capsys):
    flags = f"{counter(script, count_episodes=False)} --total-timesteps 20" + " --normalize-obs" * is_ddpg(script)
    train(f"{flags} --run-dir old")
    train(f"{flags} --run-dir new --init-from old --seed 2 --gamma 0.5 --total-timesteps 1")
    old, new = weights("old"), weights("new")
    differing = {name for name in old if not torch.equal(old[name], new[name])}
    stepped = {f"normalizer.{name}" for name in ("count", "mean", "variance")}  # DDPG has seen one more observation
    assert differing - stepped == old.keys() & {"online.log_alpha"} and new.get("normalizer.count", 21) == 21
    assert f"left fresh: {'log_alpha' if 'online.log_alpha' in old else 'nothing'}\n" in capsys.readouterr().out
    assert checkpoint("new")["counters"]["step"] == 1 and not checkpoint("new")["agent"]["optimizer"]["state"]
    shutil.rmtree("old")
    assert train("--resume new --total-timesteps 8")["steps"] == 8


@pytest.mark.scripts("qrdqn_atari", "speedrun_atari")
def test_from_pong_to_breakout_the_head_and_the_background_are_fresh(script, train, capsys):
    flags = tiny_atari(script) + " --center-frames" * (not is_speedrun(script))
    train(f"{flags} --total-timesteps 8 --run-dir pong")
    train(f"{flags} {BREAKOUT} --total-timesteps 1 --init-from pong --run-dir breakout")
    assert re.search(r"left fresh: (body.encoder.mean_frame, head|head, mean_frame)\n", capsys.readouterr().out)
    pong, breakout = weights("pong"), weights("breakout")
    kept = {name for name in pong if torch.equal(pong[name], breakout[name])}
    assert kept == {name for name in pong if not re.search("head|mean_frame", name)}
    assert torch.equal(breakout["online.head.weight"], breakout["target.head.weight"])
    train(f"{flags} --total-timesteps 16 --seed 2 --init-from pong --run-dir again")
    assert all(torch.equal(x, pong[name]) for name, x in weights("again").items() if "mean_frame" in name)


@pytest.mark.scripts("ppo_control")
def test_statistics_that_do_not_fit_are_fresh_in_whole_and_unused_ones_are_named(script, train, capsys):
    train(f"{counter(script)} --total-timesteps 8 --run-dir old")
    train(f"{counter(script, size=3)} --total-timesteps 1 --init-from old --run-dir wider")
    assert "left fresh: actor.hidden.0, critic.hidden.0, normalizer\n" in capsys.readouterr().out
    assert weights("wider")["online.normalizer.count"] == 0
    train(f"{counter(script)} --total-timesteps 1 --init-from old --no-normalize-obs")
    assert "had no place for: normalizer\n" in capsys.readouterr().out


@pytest.mark.once
def test_a_wrong_source_is_refused_before_a_folder_is_made(script, train, interrupted):
    interrupted(f"{counter(script)} --run-dir old", 4)
    for source, phrase in {"nowhere": "missing", "old/best.pt": "missing", "old/replay.pt": "no agent"}.items():
        with pytest.raises(script.UsageError, match=f"{source}.*{phrase}"):
            train(f"{counter(script)} --init-from {source} --run-dir new")
    with pytest.raises(script.UsageError, match="--init-from starts a new run"):
        train("--resume old/checkpoint.pt")
    assert not Path("new").exists()


@pytest.mark.scripts("dqn_atari", "ppo_control")
def test_the_best_agent_is_kept_across_a_hard_kill_and_opens_everywhere(script, train, monkeypatch):
    scores, evaluate = iter([-5, -9, -2, -7, -4, -3, -6, 1]), script.evaluate
    monkeypatch.setattr(script, "evaluate", lambda *x: evaluate(*x) | {"eval_mean": next(scores)})
    flags = counter(script, count_episodes=False)
    train(f"{flags} --total-timesteps 8 --eval-frequency 8 --eval-episodes 1 --run-dir run")
    shutil.copy("run/checkpoint.pt", "early.pt")
    train("--resume run --total-timesteps 24")
    shutil.copy("early.pt", "run/checkpoint.pt")  # as if killed before a later one
    train("--resume run --total-timesteps 16")
    best = torch.load("run/best.pt")
    assert (best["counters"]["step"], best["eval_mean"]) == (16, -2) and column("run", "evaluations", "step") == [8, 16]
    assert train("--evaluate run/best.pt")["steps"] == 16
    train(f"{flags} --total-timesteps 1 --init-from run/best.pt --run-dir new")
    for found in (checkpoint("new")["agent"]["online"], script.load_policy("run/best.pt").agent.online.state_dict()):
        torch.testing.assert_close(found, best["agent"]["online"], rtol=0, atol=0)
    assert not Path("new/best.pt").exists()
