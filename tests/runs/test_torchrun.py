"""Both PPO scripts in two gloo processes."""

import json
import os
import subprocess
import sys
from datetime import timedelta
from unittest import mock

import pytest
import torch
import two_processes
from helpers import ROOT, checkpoint, column


@pytest.mark.scripts("ppo_atari", "ppo_control")
@pytest.mark.parametrize(("device", "gpus"), [("auto", 1), ("cuda", 1), ("cuda:0", 2)])
def test_processes_that_would_share_a_card_are_refused(script, train, monkeypatch, device, gpus):
    monkeypatch.setattr(script, "WORLD", 2)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    with pytest.raises(script.UsageError, match="2 processes need a GPU each"):
        train(f"--device {device}")


@pytest.mark.scripts("ppo_atari", "ppo_control")
def test_processes_on_the_cpu_leave_the_cards_alone(script, monkeypatch):
    monkeypatch.setattr(script, "WORLD", 2)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with mock.patch.object(script, "dist") as dist, mock.patch("atexit.register"):
        script.join_processes(script.Args(device="cpu"))
    dist.init_process_group.assert_called_once_with("gloo", timeout=timedelta(minutes=30))


def test_two_processes_stay_equal_stop_together_and_update_as_one_on_the_joined_batch():
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    env = os.environ | {"PYTHONPATH": f"{ROOT / 'tests'}:{ROOT / 'algos'}"}
    done = subprocess.run([*command, two_processes.__file__], env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Saved at step 48") == 2  # once for each script, at the end of the rollout under way
    for script, length in ((two_processes.ppo_control, 7), (two_processes.ppo_atari, 5)):
        name = script.__name__
        first, second = (torch.load(f"{rank}.pt")[name] for rank in (0, 1))
        for part, step in {"stopped": 48, "resumed": 104}.items():
            one, other = first[part], second[part]
            assert one["step"] == other["step"] == step and other["saves"] == 0 and one["draw"] != other["draw"]
            assert not any(torch.equal(*pair) for pair in zip(one["obs"], other["obs"], strict=True))
            for key in one["agent"].keys() - {"optimizer"}:
                torch.testing.assert_close(one["agent"][key], other["agent"][key], rtol=0, atol=0)
        assert first["stopped"]["status"] == second["stopped"]["status"] == 143 and first["stopped"]["saves"] == 3
        torch.testing.assert_close(checkpoint(name)["agent"]["online"], second["resumed"]["agent"]["online"])
        assert checkpoint(name)["agent"]["online"].get("normalizer.count", 96) == 96
        ends = [*range(4 * length, 49, 4 * length), *range(48 + 4 * length, 105, 4 * length)]
        assert column(name, "episodes", "step") == [end - i for end in ends for i in (3, 2, 1, 0)]
        assert column(name, "progress", "step") == [48, 80, 104]
        with open(f"{name}/result.json") as file:
            assert json.load(file)["steps"] == 104

        joined = two_processes.one_update(script, slice(12))
        for process in (first, second):
            torch.testing.assert_close(process["update"], joined)
        with pytest.raises(AssertionError):
            torch.testing.assert_close(two_processes.one_update(script, slice(6))[1], joined[1])

    saved = torch.load("0.pt")  # ppo_control's --compile takes in the exchange of gradients too
    torch.testing.assert_close(saved["compiled"], saved["ppo_control"]["update"])
