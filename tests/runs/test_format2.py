"""Run folders that release 0.2.0 wrote (format2/write_runs.py) open as they are."""

import importlib
import json
import zipfile
from pathlib import Path

import pytest
import torch
from hard_tasks import MaskInObservation
from helpers import CPU, SCRIPTS, checkpoint, column, main_loss, table

ARCHIVE = Path(__file__).parent / "format2/runs.zip"
with zipfile.ZipFile(ARCHIVE) as archive:
    NAMES = sorted(Path(name).stem for name in archive.namelist() if "/" not in name and name.endswith(".json"))


def unpack(name):
    """The run's script, and what release 0.2.0 found in it."""
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall(members=[x for x in archive.namelist() if x.startswith((f"{name}/", f"{name}."))])
    return importlib.import_module(checkpoint(name)["algorithm"]), json.loads(Path(f"{name}.json").read_text())


def test_every_script_is_among_the_runs():
    assert {unpack(name)[0].__name__ for name in NAMES} == set(SCRIPTS)


def move_statistics_first(script, monkeypatch):
    """Release 0.2.0's ppo_control.py moved its input statistics before a rollout's updates, and not after them."""
    drain, observe = script.Rollout.drain, script.Normalizer.observe

    def observing(rollout, agent):
        obs, action = (torch.tensor(x).flatten(0, 1) for x in rollout.steps[:2])
        log_prob = agent.online(obs, action.float())[0].detach()
        observe(agent.online.normalizer, obs)
        monkeypatch.setattr(agent.online.normalizer, "observe", lambda _: None)
        return drain(rollout, agent)._replace(log_prob=log_prob)

    monkeypatch.setattr(script.Rollout, "drain", observing)


@pytest.mark.parametrize("name", [name for name in NAMES if "masks" not in name])
def test_a_run_evaluates_to_the_same_scores_and_resumes(name, monkeypatch):
    script, expected = unpack(name)
    if name in ("control", "control_reading"):
        move_statistics_first(script, monkeypatch)
    returns = script.train(script.parse_args(["--evaluate", name]))["eval_returns"]
    assert returns == pytest.approx(expected["returns"], rel=1e-4)

    before, episodes = table(name, "progress"), Path(name, "episodes.csv").read_text()
    result = script.train(script.parse_args(["--resume", name, "--eval-episodes", "0"]))
    assert result["steps"] == 120 and result["updates"] > before[-1]["updates"]
    assert Path(name, "episodes.csv").read_text().startswith(episodes)
    assert column(name, "progress", "step") == column(".", name, "step")
    assert column(name, "progress", "act_share")[: len(before)] == [row["act_share"] for row in before]
    if (
        "extended" not in name and "sacd" not in name
    ):  # with the same buffer, moments and draws, it goes on as it did then
        for key in ("updates", main_loss(script)):
            assert column(name, "progress", key) == pytest.approx(column(".", name, key), rel=1e-3, nan_ok=True)


@pytest.mark.parametrize("name", [name for name in NAMES if "masks" in name])
def test_a_mask_in_the_observation_is_now_obeyed_and_the_stored_rows_allow_everything(name, spy):
    script, _ = unpack(name)
    steps, updates = spy(MaskInObservation, "step"), spy(script.Agent, "update")
    script.train(script.parse_args(["--resume", name]))
    assert (
        steps and updates and script.train(script.parse_args(["--evaluate", name, "--env-kwargs", '{"strict": true}']))
    )
    batches = [batch for _, batch, *_ in updates]
    masks = torch.cat([x.rows["legal"].flatten(0, 1) if "sacd" in name else x.obs.flatten(1)[:, -4:] for x in batches])
    assert set(masks.sum(1).tolist()) == {2, 4}


@pytest.mark.parametrize("name", [name for name in NAMES if "masks" in name])
def test_a_run_can_go_on_ignoring_that_mask(name):
    script, expected = unpack(name)
    assert script.train(script.parse_args(["--evaluate", name, "--no-action-masks"]))["eval_returns"] == pytest.approx(
        expected["returns"]
    )


def test_a_run_without_memory_goes_on_without_the_lambda_that_it_never_used():
    script, _ = unpack("sacd_no_memory")
    assert script.parse_args(["--resume", "sacd_no_memory"]).td_lambda == 0


def test_a_rounded_constant_stays_zero_after_a_resume():
    script, _ = unpack("control_reading")
    script.train(script.parse_args(["--resume", "control_reading"]))
    policy = script.load_policy("control_reading")
    assert policy.agent.online.normalizer(torch.tensor([0, 10000.1], dtype=torch.float64))[1] == 0


@pytest.mark.parametrize("name", ["ppo_extended", "control_extended"])
def test_the_blank_rows_of_a_lost_rollout_are_not_learnt_from(name, spy):
    script, _ = unpack(name)
    adds, drains = spy(script.Rollout, "add"), spy(script.Rollout, "drain")
    script.train(script.parse_args(["--resume", name, "--total-timesteps", "102", "--eval-episodes", "0"]))
    assert len(adds) == 11 and not drains  # a whole new rollout takes twelve


def test_the_sequence_replay_gives_every_step_that_it_gave():
    script, expected = unpack("sacd")
    args = script.parse_args(["--resume", "sacd"])
    buffer = script.SequenceReplay(args, script.Environments(args).parts, CPU)
    buffer.load_state_dict(torch.load("sacd/replay.pt"))
    groups = buffer.sample(20_000, buffer.room, CPU)
    steps, counts = torch.cat([rows["observation"][1:][mask] for rows, mask in groups]).unique(
        dim=0, return_counts=True
    )
    assert set(map(tuple, expected["steps"])) <= set(map(tuple, steps.tolist()))
    assert counts.max() < 1.2 * counts.min() and all((rows["action"][1:][mask] >= 0).all() for rows, mask in groups)
