"""The programs behind the speedrun's tables."""

import json
import shlex
from pathlib import Path

import ablate
import ale_py
import figures
import pytest
import shares
from helpers import checkpoint
from toolkit.experiment import Experiment, plan, read
from toolkit.scripts import import_script
from toolkit.tables import read_rows
from toy_envs import ScriptedEmulator


@pytest.mark.long
def test_each_removal_trains_and_changes_what_is_learnt(monkeypatch):
    monkeypatch.setattr(ale_py, "AtariVectorEnv", ScriptedEmulator)
    monkeypatch.setattr(ablate, "sweep", lambda *_: None)
    flags = "--total-timesteps 32 --num-envs 2 --buffer-size 40 --learning-starts 12 --train-frequency 4 --batch-size 4"
    ablate.main(Path("out"), ("ALE/Pong-v5",), (1,), f"{flags} --eval-episodes 0 --precision fp32")
    file, sums = Path("out/ablation.toml"), set()
    for run in plan(read(file, Experiment), file):
        script = import_script(run.script)
        script.train(script.parse_args([*run.flags, *shlex.split(f"--threads 1 --run-dir {run.folder}")]))
        sums.add(sum(x.double().sum().item() for x in checkpoint(run.folder)["agent"]["target"].values()))
    assert len(sums) == len(ablate.REMOVALS)


def test_an_edit_that_no_longer_fits_is_refused():
    with pytest.raises(SystemExit, match="must hold `gone` once"):
        ablate.edited("speedrun_atari", [("gone", "")])


def test_a_share_is_0_for_random_play_and_1_for_dopamine(capsys):
    with pytest.raises(SystemExit, match="no finished run"):
        shares.main(Path())
    scores = [("ALE/Pong-v5", -20.7), ("ALE/Pong-v5", 15.4), ("ALE/Enduro-v5", 303), ("PongNoFrameskip-v4", 21)]
    for seed, (task, score) in enumerate(scores):
        (folder := Path(str(seed))).mkdir()
        (folder / "config.json").write_text(json.dumps({"settings": {"env_id": task, "seed": seed}}))
        (folder / "result.json").write_text(json.dumps({"steps": 8, "seconds": 90, "eval_mean": score}))
    shares.main(Path())
    rows = [line.split(",") for line in capsys.readouterr().out.splitlines()[1:]]
    assert [row[-1] for row in rows] == ["0.0", "1.0", "0.25", ""] and rows[0][4] == "1.5"


def test_a_run_is_drawn_against_minutes_with_its_evaluation_at_the_end(spy):
    with pytest.raises(SystemExit, match="no finished run"):
        figures.curves(Path())
    Path("config.json").write_text(json.dumps({"settings": {"env_id": "ALE/Boxing-v5", "seed": 1}}))
    Path("result.json").write_text(json.dumps({"steps": 8, "seconds": 90, "eval_mean": 50}))
    Path("episodes.csv").write_text("step,seconds,return\n3,30,10\n6,60,30\n")
    saved = spy(figures.Figure, "savefig")
    figures.curves(Path(), Path("out.png"))
    assert [line.get_xydata().tolist() for line in saved[0][0].axes[0].lines] == [[[0.5, 10], [1, 20]], [[1.5, 50]]]


def test_the_readmes_curves_come_from_the_stored_runs_of_its_table(spy):
    saved = spy(figures.Figure, "savefig")
    figures.curves()
    dots = [line.get_ydata()[0] for line in saved[0][0].axes[0].lines[1::2]]
    assert dots == [float(row["evaluation"]) for row in read_rows(figures.STORED.with_name("speedrun_pong.csv"))]
    assert len(dots) == 5 and Path("runs/results/speedrun.png").exists()
