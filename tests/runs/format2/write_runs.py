"""Write runs.zip with the scripts of release 0.2.0: small stopped runs, their scores, and how they go on.

git worktree add ../release 0f20071
python tests/runs/format2/write_runs.py ../release
"""

import importlib
import json
import os
import shlex
import shutil
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch

GAME = """--env-id ALE/Breakout-v5 --env-kwargs '{"max_num_frames_per_episode": 800}' --num-envs 2"""
ATARI = f"{GAME} --frame-size 24 --convs 4 4 4 --hidden-sizes 8"
REPLAY = "--learning-starts 24 --train-frequency 4 --batch-size 4 --buffer-size 60"
DQN = f"{REPLAY} --n-step 2 --eval-epsilon 0.5"
SAC = f"{REPLAY} --num-envs 2 --memory-size 4 --embedding-size 4 --hidden-sizes 8"
RUNS = {  # each stops at step 80 of 120. Those that are `extended` had finished at step 76, and so lost their buffer
    "qrdqn": ("qrdqn_atari", f"--preset fast {ATARI} {DQN} --num-quantiles 4"),
    "dqn": ("dqn_atari", f"{ATARI} {DQN} --prioritized --env-backend sb3"),
    "dqn_extended": ("dqn_atari", f"--preset classic {DQN} --gradient-steps 1 --hidden-sizes 8"),
    "speedrun": ("speedrun_atari", f"{GAME} {DQN}"),
    "ppo": ("ppo_atari", f"{ATARI} --num-steps 12"),
    "ppo_extended": ("ppo_atari", "--preset classic --hidden-sizes 8 --num-envs 2 --num-steps 12 --update-epochs 2"),
    "control": ("ppo_control", "--preset fast --hidden-sizes 8 --num-envs 2 --num-steps 12"),
    "control_extended": ("ppo_control", "--preset fast --hidden-sizes 8 --num-envs 2 --num-steps 12"),
    "ddpg": ("ddpg_continuous", f"--preset fast {REPLAY} --hidden-sizes 8"),
    "sacd": ("sacd_rnn_pomdp", f"{SAC} --window 5 --burn-in 3"),
}
MASKS = """--env-id hard_tasks:MaskInObservation-v0 --env-kwargs '{"strict": false}' --hidden-sizes 8 --num-envs 2"""
READING = """--preset fast --env-id hard_tasks:Reading-v0 --hidden-sizes 8 --env-kwargs '{"continuous": true,
    "centre": 1000, "spread": 1e-4, "setting": 10000.1}'"""
RUNS |= {  # what that release rounded, or left unused
    "control_reading": ("ppo_control", f"{READING} --num-envs 2 --num-steps 12"),
    "ddpg_reading": ("ddpg_continuous", f"{READING} {REPLAY}"),
    "sacd_no_memory": ("sacd_rnn_pomdp", f"{SAC} --memory none --td-lambda 0.8"),
    "dqn_masks": ("dqn_atari", f"--preset classic {MASKS} {DQN} --gradient-steps 1"),
    "ppo_masks": ("ppo_atari", f"--preset classic {MASKS} --num-steps 12 --update-epochs 2"),
    "control_masks": ("ppo_control", f"--preset fast {MASKS} --num-steps 12"),
    "sacd_masks": ("sacd_rnn_pomdp", f"{SAC} {MASKS} --window 5 --burn-in 3"),
}


def write(name, script, flags):
    record_step = script.Run.record_step

    def train(flags):
        return script.train(script.parse_args(shlex.split(flags)))

    def stopping(self, episodes, **schedules):
        if self.step == 80:
            signal.raise_signal(signal.SIGTERM)
        record_step(self, episodes, **schedules)

    flags += f" --log-frequency 16 --eval-episodes 4 --device cpu --precision fp32 --threads 1 --run-dir {name}"
    if "extended" in name:
        train(f"{flags} --total-timesteps 76")
        flags = f"--resume {name}"
    with mock.patch.object(script.Run, "record_step", stopping), suppress(SystemExit):
        train(f"{flags} --total-timesteps 120")
    expected = {"returns": train(f"--evaluate {name}")["eval_returns"]}
    if name == "sacd":
        args = script.parse_args(["--resume", name])
        buffer = script.SequenceReplay(args, script.Environments(args).parts, torch.device("cpu"))
        buffer.load_state_dict(torch.load(f"{name}/replay.pt"))
        rows, mask = buffer.gather(buffer.locate(torch.arange(len(buffer))), 8, torch.device("cpu"))
        expected["steps"] = rows["observation"][1:][mask].tolist()
    shutil.copytree(name, "resumed")
    train("--resume resumed")
    shutil.copy("resumed/progress.csv", f"{name}.csv")
    shutil.rmtree("resumed")
    Path(f"{name}.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    sys.path[:0] = str(Path(sys.argv[1], "algos").resolve()), str(Path(__file__).resolve().parents[2])
    archive = Path(__file__).resolve().with_name("runs")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        with mock.patch("socket.gethostname", lambda: "host"):
            for name, (script, flags) in RUNS.items():
                write(name, importlib.import_module(script), flags)
        shutil.make_archive(str(archive), "zip")
