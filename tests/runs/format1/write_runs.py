"""Write runs.zip with the scripts of release 0.1.0: small runs, and what their networks compute.

git worktree add ../release 37f7305
python tests/runs/format1/write_runs.py ../release
"""

import importlib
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

SHORT = """--env-kwargs '{"max_num_frames_per_episode": 200}'"""
ATARI = f"{SHORT} --frame-size 32 --convs 4 4 4 4 4 2 --hidden-sizes 8 --num-envs 2"
DQN = "--learning-starts 24 --train-frequency 4 --gradient-steps 1 --batch-size 4 --buffer-size 60"
SAC = "--learning-starts 24 --train-frequency 4 --num-envs 2 --memory-size 4 --embedding-size 4 --hidden-sizes 8"
RUNS = {  # each stops at step 80 of 120, with its replay, except those that finish at 80
    "qrdqn_reference": ("qrdqn_atari", f"{ATARI} {DQN} --num-quantiles 4"),
    "qrdqn_fast": ("qrdqn_atari", f"--preset fast {ATARI} {DQN}"),
    "qrdqn_classic_finished": ("qrdqn_atari", f"--preset classic {DQN} --hidden-sizes 8"),
    "dqn_ram": ("dqn_atari", f"{SHORT} {DQN} --obs-type ram --hidden-sizes 4 --center-frames"),
    "dqn_fast": ("dqn_atari", f"--preset fast {ATARI} {DQN} --train-frequency 12"),
    "dqn_centred_under_adam": ("dqn_atari", f"{ATARI} {DQN} --center-frames"),
    "dqn_classic": ("dqn_atari", f"--preset classic {DQN} --hidden-sizes 8 --muon"),
    "ppo_reference": ("ppo_atari", f"{ATARI} --num-steps 12"),
    "ppo_fast": ("ppo_atari", f"--preset fast {ATARI} --num-steps 12 --separate-critic"),
    "ppo_classic": ("ppo_atari", "--preset classic --hidden-sizes 8 --num-envs 2 --num-steps 12"),
    "ddpg_reference_finished": ("ddpg_continuous", "--hidden-sizes 8 --learning-starts 24"),
    "ddpg_fast": ("ddpg_continuous", "--preset fast --hidden-sizes 8 --learning-starts 24"),
    "sacd_reference": ("sacd_rnn_pomdp", SAC),
    "sacd_fast_catch": (
        "sacd_rnn_pomdp",
        f"""--preset fast --env-id DelayedCatch --env-kwargs '{{"runs": 2}}' {SAC}""",
    ),
    "sacd_fast_lander": ("sacd_rnn_pomdp", f"--preset fast --env-id LunarLander-V {SAC} --window 8 --no-shared-memory"),
    "sacd_fast_no_memory": ("sacd_rnn_pomdp", f"--preset fast --env-id LunarLander-v3 --memory none {SAC}"),
}


def write(name, script, flags):
    """Train, then record the arguments and results of each evaluation's `act`, and of one loss."""
    record_step, update, act, batches, acts = script.Run.record_step, script.Agent.update, script.Agent.act, [], []

    def stopping(self, episodes):
        record_step(self, episodes)
        if self.counters.step == 80 and "finished" not in name:
            signal.raise_signal(signal.SIGTERM)

    def acting(self, *inputs):
        acts.append((self, inputs, act(self, *inputs)))
        return acts[-1][2]

    flags += f" --total-timesteps {80 if 'finished' in name else 120} --log-frequency 16 --eval-episodes 2"
    flags += f" --device cpu --precision fp32 --threads 1 --run-dir {name}"
    with (
        mock.patch.object(script.Run, "record_step", stopping),
        mock.patch.object(script.Agent, "update", lambda self, *x: batches.append(x[0]) or update(self, *x)),
        suppress(SystemExit),
    ):
        script.train(script.parse_args(shlex.split(flags)))
    with mock.patch.object(script.Agent, "act", acting):
        returns = script.train(script.parse_args(["--evaluate", name]))["eval_returns"]
    agent, batch = acts[0][0], batches[-1]
    if hasattr(agent, "target_entropy"):
        agent.target_entropy.fill_(script.target_entropy_at(agent.args, 80, 120))
    object.__setattr__(agent.args, "advantage_learning", 0)
    expected = {"returns": returns, "batch": tuple(batch), "loss": agent.loss(batch)[0].item()}
    torch.save(expected | {"acts": [call[1:] for call in acts[:3]]}, f"{name}.pt")


if __name__ == "__main__":
    sys.path.insert(0, str(Path(sys.argv[1], "algos").resolve()))
    archive = Path(__file__).resolve().with_name("runs")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        with mock.patch("socket.gethostname", lambda: "host"):
            for name, (script, flags) in RUNS.items():
                write(name, importlib.import_module(script), flags)
        shutil.make_archive(str(archive), "zip")
