"""The benchmark programs run, and refuse a comparison of unequal work. No test here looks at a time."""

from pathlib import Path

import figures
import imageio.v3 as imageio
import numpy as np
import pytest
import speed


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    monkeypatch.setattr(speed, "CORES", 1)


@pytest.mark.parametrize("algorithm", ["qrdqn", "dqn"])
def test_a_peer_makes_the_reference_number_of_updates(algorithm):
    flags = "--device cpu --num-envs 8 --buffer-size 500"
    assert speed.measure(algorithm, True, flags, timed=16, untimed=8)["updates"] == 4


def test_unequal_work_is_refused():
    with pytest.raises(SystemExit, match="made 8 updates in 16 steps"):
        speed.measure("dqn", False, "--device cpu --train-frequency 2 --batch-size 1 --convs 2 8 8", 16, untimed=16)


def test_the_ratio_is_the_median_of_each_rounds(monkeypatch, capsys):
    speeds = {True: iter([100, 50, 200]), False: iter([150, 200, 400])}
    monkeypatch.setattr(speed.torch.cpu, "get_capabilities", lambda: {"cpu_name": "toy"})
    monkeypatch.setattr(speed, "measure", lambda _, peer, *more: {"steps_per_second": next(speeds[peer])})
    speed.throughput(("ppo",), out=Path())
    assert "200.0 steps/s  2.00x" in capsys.readouterr().out
    assert [row["name"] for row in speed.read_rows(Path("ppo_throughput_cpu.csv"))] == ["peer", "ours fp32"] * 3


def test_a_run_that_does_not_win_is_reported_as_it_ended():
    flags = """--env-kwargs {"max_num_frames_per_episode":60} --total-timesteps 256 --eval-episodes 1 --threads 1"""
    speed.pong(Path(), seeds=(7,), flags=flags, out=Path())
    (row,) = speed.read_rows(Path("qrdqn_pong.csv"))
    assert (row["seed"], row["steps"], row["last_ten"], row["eval_mean"]) == ("7", "256", "0.0", "0.0")


def test_the_curve_is_drawn_from_the_committed_results():
    figures.curve(out=Path("curve.png"))
    assert len(np.unique(imageio.imread("curve.png").reshape(-1, 4), axis=0)) > 100


def test_the_animation_keeps_the_first_frames():
    imageio.imwrite("video.mp4", np.arange(0, 250, 25, np.uint8).repeat(32 * 32 * 3).reshape(10, 32, 32, 3))
    figures.animation(Path("video.mp4"), frames=4, out=Path("out.gif"))
    assert imageio.imread("out.gif", index=None).mean((1, 2, 3)) == pytest.approx([0, 25, 50, 75], abs=12)
