"""Run folders that release 0.1.0 wrote (format1/write_runs.py) open whole after migrate.py."""

import importlib
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import filelock
import migrate
import pytest
import sweep
import torch
from helpers import ROOT, checkpoint, column, table

ARCHIVE = Path(__file__).parent / "format1/runs.zip"
with zipfile.ZipFile(ARCHIVE) as archive:
    NAMES = sorted(Path(name).stem for name in archive.namelist() if "/" not in name)


def unpack(name):
    """The run `name` as the folder `run`, and its script."""
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall(members=[x for x in archive.namelist() if x.startswith((f"{name}/", f"{name}.pt"))])
    Path(name).rename("run")
    return importlib.import_module(checkpoint("run")["algorithm"])


def files():
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path().rglob("*") if path.is_file()}


def run(script, flags):
    return script.train(script.parse_args(flags.split()))


def test_every_script_and_preset_is_among_the_runs():
    with zipfile.ZipFile(ARCHIVE) as archive:
        settings = [json.loads(archive.read(f"{name}/config.json"))["settings"] for name in NAMES]
    presets = {(name, preset) for name in migrate.SETTINGS for preset in importlib.import_module(name).PRESETS}
    assert {(x["exp_name"], x["preset"]) for x in settings} == presets


@pytest.mark.parametrize("name", NAMES)
def test_a_run_evaluates_with_the_same_policy_and_resumes_with_its_logs_and_replay(name, spy, capsys):
    script, expected = unpack(name), torch.load(f"{name}.pt")
    with pytest.raises(script.UsageError, match=r"python benchmark_scripts/migrate\.py run$"):
        run(script, "--evaluate run")
    old, original, progress = checkpoint("run"), Path("run/checkpoint.pt").read_bytes(), table("run", "progress")
    episodes, had_replay = Path("run/episodes.csv").read_text(), Path("run/replay.pt").exists()
    migrate.migrate([Path("run")])
    assert Path("run/checkpoint.format1.pt").read_bytes() == original
    before = files()
    migrate.migrate([Path("run")])
    assert files() == before
    assert checkpoint("run")["settings"].get("action_masks") is (None if name.startswith("ddpg") else False)

    acts = spy(script.Agent, "act")
    assert run(script, "--evaluate run")["eval_returns"] == pytest.approx(expected["returns"], rel=1e-3)
    agent = acts[0][0]
    for inputs, outputs in expected["acts"]:
        torch.testing.assert_close(agent.act(*inputs), outputs, rtol=1e-4, atol=1e-5)
    assert agent.loss(script.Batch(*expected["batch"]))[0].item() == pytest.approx(expected["loss"], rel=1e-4)

    result = run(script, "--resume run --total-timesteps 120")
    assert result["steps"] == 120 and result["updates"] > old["counters"]["updates"]
    assert ("No saved replay" in capsys.readouterr().out) != had_replay
    if "train_frequency" in old["settings"]:  # a refill costs no update
        assert result["updates"] == (120 - 24) // old["settings"]["train_frequency"]
    assert Path("run/episodes.csv").read_text().startswith(episodes)
    for key in progress[0]:
        assert column("run", "progress", key)[:5] == pytest.approx([row[key] for row in progress], nan_ok=True)
    assert column("run", "progress", "step")[5:] == [96, 112, 120]


@pytest.mark.parametrize(
    ("name", "fresh"),
    [
        ("qrdqn_reference", []),
        ("dqn_centred_under_adam", ["body.encoder.layers.0.weight"]),
        ("qrdqn_fast", ["body.encoder.layers.0.weight", "body.encoder.layers.2.weight", "body.hidden.0.weight"]),
    ],
)
def test_adam_keeps_the_moments_of_each_weight_that_it_trained(name, fresh):
    script, old = unpack(name), checkpoint("run")["agent"]["optimizer"]["state"]
    migrate.migrate([Path("run")])
    saved = checkpoint("run")
    agent = script.Agent(script.Args(**saved["settings"]), [4, 32, 32], 6, torch.device("cpu"))
    agent.load_state_dict(saved["agent"])
    kept = {key: (w, agent.optimizer.state.get(w)) for key, w in agent.online.named_parameters()}
    assert [key for key, (_, state) in kept.items() if not state] == fresh
    assert all(state["exp_avg"].shape == w.shape for w, state in kept.values() if state)
    assert torch.equal(kept["head.weight"][1]["exp_avg"], old[len(old) - 2]["exp_avg"])


def test_evaluation_knows_an_upgraded_runs_bounds_and_longest_episode(monkeypatch):
    script = unpack("ddpg_fast")
    Path("run/episodes.csv").write_text("step,seconds,return,length\n7,0.1,0,7\n9,0.2,0,2\n\n")
    migrate.migrate([Path("run")])
    assert checkpoint("run")["counters"]["longest"] == 7
    flags = '--evaluate run --eval-episodes 1 --env-kwargs {"g":0}'
    assert len(run(script, flags)["eval_returns"]) == 1
    pendulum = importlib.import_module("gymnasium.envs.classic_control.pendulum").PendulumEnv
    monkeypatch.setattr(pendulum, "max_torque", property(lambda _: 3.0, lambda *_: None), raising=False)
    with pytest.raises(script.UsageError, match=r"the actions changed from Box.-2.0, 2.0.* to Box.-3.0"):
        run(script, flags)


@pytest.mark.parametrize(("name", "convs"), [("ppo_classic", ()), ("ppo_reference", ((4, 4, 4), (4, 4, 2)))])
def test_an_upgraded_run_outside_atari_still_flattens_its_images(name, convs):
    unpack(name)
    migrate.migrate([Path("run")])
    assert checkpoint("run")["settings"]["convs"] == convs


@pytest.mark.parametrize(("name", "reward"), [("sacd_reference", 1), ("sacd_fast_catch", 0)])
def test_an_upgraded_memory_knows_the_usual_reward(name, reward):
    script = unpack(name)
    migrate.migrate([Path("run")])
    assert set(script.load_policy("run").agent.rewards) == {reward}


def test_evaluation_knows_an_upgraded_games_actions():
    script = unpack("qrdqn_fast")
    migrate.migrate([Path("run")])
    with pytest.raises(script.UsageError, match=r"from Discrete\(6\) to Discrete\(18\)"):
        run(script, '--evaluate run --env-kwargs {"full_action_space":true}')


def test_priorities_are_kept_and_rows_that_had_none_yet_get_the_highest():
    unpack("dqn_fast")
    old = torch.load("run/replay.pt")
    migrate.migrate([Path("run")])
    new, tree = torch.load("run/replay.pt")["data"], old["priorities"]
    rows = torch.arange(80 - 2 * len(old["oldest_frame"]), 80)
    seen, waiting = rows[rows < tree["rows"][1]] % 60, rows[-10:] % 60  # five later steps of two environments
    unseen = rows[rows >= tree["rows"][1]][:-10] % 60
    assert (
        torch.equal(new["priority"][seen], tree["levels"][0].flatten()[seen])
        and len(new["priority"][seen].unique()) > 1
    )
    assert new["priority"][unseen].unique().tolist() == new["highest"].tolist() == [tree["highest"].item()]
    assert not new["priority"][waiting].any() and torch.equal(new["frames"], old["data"]["frames"])


@pytest.mark.parametrize("renames", range(3))
def test_a_kill_at_any_point_is_mended_by_a_second_call(monkeypatch, renames):
    script, replace, done = unpack("dqn_fast"), Path.replace, []
    shutil.copytree("run", "whole")
    migrate.migrate([Path("whole")])

    def dying(self, target):
        if len(done) == renames:
            raise KeyboardInterrupt
        done.append(replace(self, target))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", dying)
        migrate.migrate([Path("run")])
    with pytest.raises(script.UsageError, match="migrate"):
        run(script, "--resume run")
    migrate.migrate([Path("run")])
    assert sorted(os.listdir("run")) == sorted(os.listdir("whole"))
    for name, key in (("checkpoint.pt", "agent"), ("replay.pt", "data")):
        torch.testing.assert_close(*(torch.load(Path(x, name))[key] for x in ("run", "whole")), rtol=0, atol=0)


def test_runs_that_cannot_be_upgraded_are_named_and_left_alone_while_the_others_are(capsys):
    unpack("ddpg_fast")
    for name in ("live", "edited", "damaged"):
        shutil.copytree("run", name)
    state = checkpoint("edited")
    torch.save(state | {"settings": state["settings"] | {"twin": True}}, "edited/checkpoint.pt")
    Path("damaged/replay.pt").write_bytes(b"rubbish")
    with filelock.FileLock("live/.lock"), pytest.raises(SystemExit, match="3 of the runs"):
        migrate.migrate([Path()])
    err = capsys.readouterr().err
    assert all(phrase in err for phrase in ("live/.lock", "edited copy", "replay.pt is damaged"))
    assert [checkpoint(name)["format_version"] for name in ("run", "live", "edited", "damaged")] == [2, 1, 1, 1]
    with pytest.raises(SystemExit, match="no run in nowhere"):
        migrate.migrate([Path("nowhere")])


def test_a_sweep_goes_on_after_a_lone_copy_of_the_program_has_upgraded_it():
    unpack("dqn_classic")
    Path("out/a/CartPole-v1").mkdir(parents=True)
    Path("run").rename(folder := Path("out/a/CartPole-v1/seed1"))
    flags = ["--env-id", "CartPole-v1", "--muon", "--preset", "classic", "--no-split-cores", "--seed", "1"]
    entry = {"name": "a", "task": "CartPole-v1", "seed": 1, "script": "dqn_atari.py", "flags": flags}
    Path("out/sweep.json").write_text(json.dumps({"a/CartPole-v1/seed1": entry}))
    shutil.copy(ROOT / "benchmark_scripts/migrate.py", "lone.py")
    done = subprocess.run([sys.executable, "-I", "lone.py", "out"], capture_output=True, text=True)
    assert done.stdout == f"{folder}: upgraded; it goes on without muon\n"
    text = "[[runs]]\nname = 'a'\nscript = 'dqn_atari'\ntasks = ['CartPole-v1']\nflags = '--preset classic'"
    Path("x.toml").write_text(text)
    sweep.sweep(Path("x.toml"), Path("out"))
    assert json.loads((folder / "result.json").read_text())["steps"] == 120


def test_flags_that_are_gone_leave_with_their_values():
    flags = ["--start_gamma", "0.9", "--gamma", "0.5", "--obs-scale=2", "--no-muon", "--exp-name", "muon"]
    assert migrate.without_gone_flags(flags) == ["--gamma", "0.5", "--exp-name", "muon"]
