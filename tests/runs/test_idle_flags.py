"""A flag takes effect, or is refused."""

import shlex
from pathlib import Path

import pytest
from helpers import SCRIPTS, is_speedrun, tiny, tiny_atari, weight_hash

EVERY = {
    "--eval-frequency 100": ("--eval-episodes 0", "--eval-episodes 1"),
    "--capture-video": ("--eval-episodes 0", "--eval-episodes 1"),
    "--wandb-project-name mine": ("", "--track"),
}
NORM = {"--layer-norm": ("--hidden-sizes", "")}
DQNS = NORM | dict.fromkeys(["--start-e 0.5", "--exploration-fraction 0.1"], ("--total-timesteps 1e5", ""))
PPOS = {"--target-kl 0.01": ("--update-epochs 1", "")}
MEMORY = ("--memory-size 128", "--memory_span=5", "--shared-memory", "--burn-in 3", "--embedding-size 4")
OWN = {  # a flag: the flags under which it is idle, and those under which it is not
    "dqn_atari": DQNS | dict.fromkeys(["--priority-alpha 0.6", "--priority-beta 1"], ("", "--prioritized")),
    "qrdqn_atari": DQNS,
    "ppo_atari": PPOS | NORM,
    "ppo_control": PPOS,
    "speedrun_atari": {"--exploration-steps 4000": ("", "--learning-starts 1000")},
    "ddpg_continuous": NORM | {"--ou-theta 0.15": ("", "--preset fast --env-id MountainCarContinuous-v0")},
    "sacd_rnn_pomdp": NORM
    | dict.fromkeys(MEMORY, ("--memory none", "--memory gru"))
    | {"--window 5": ("--memory none", "--memory none --preset fast"), "--td-lambda 0.5": ("--window 1", "")}
    | {"--target-entropy 0.5": ("--alpha 0", ""), "--initial-alpha 2": ("--env-id DelayedCatch", "")},
}


@pytest.mark.scripts(*SCRIPTS)
def test_a_flag_that_the_others_leave_idle_is_refused(script):
    for flag, (idle, active) in (EVERY | OWN[script.__name__]).items():
        name = flag.replace("=", " ").replace("_", "-").split()[0]
        with pytest.raises(script.UsageError, match=f"^{name} has no effect w"):
            script.parse_args(shlex.split(f"{idle} {flag}"))
        script.parse_args(shlex.split(f"{active} {flag}"))


@pytest.mark.scripts("sacd_rnn_pomdp")
def test_a_presets_value_and_a_flag_that_turns_something_off_are_accepted(script):
    args = script.parse_args(shlex.split("--preset fast --memory none --no-shared-memory --burn-in 0"))
    assert args.memory_span and not args.shared_memory


@pytest.mark.scripts(*SCRIPTS)
def test_evaluate_refuses_the_flags_of_training(script, train):
    flags = tiny_atari(script) if is_speedrun(script) else tiny(script)
    train(f"{flags} --total-timesteps 1 --run-dir run")
    for flag in ("--total-timesteps 99", "--target-return 1", "--eval-frequency 9", "--log-frequency 9", "--compile"):
        with pytest.raises(script.UsageError, match="has no effect with --evaluate"):
            script.parse_args(shlex.split(f"--evaluate run {flag}"))
        script.parse_args(shlex.split(f"--resume run --eval-episodes 1 {flag}"))
    assert script.parse_args(shlex.split("--evaluate run --total-timesteps 1")).evaluate  # as the run was started


@pytest.mark.atari
@pytest.mark.parametrize("flag", ["--frame-size 32", "--env-backend sb3", "--convs 4 2 2", "--center-frames"])
def test_a_flag_for_pictures_is_refused_without_them(script, train, flag):
    with pytest.raises(script.UsageError, match=f"{flag.split()[0]} has no effect on this task"):
        train(f"{tiny(script)} {flag}")
    assert not Path("runs").exists()


@pytest.mark.once
def test_the_consoles_ram_is_no_picture(script, train):
    with pytest.raises(script.UsageError, match="--frame-size has no effect"):
        train("--obs-type ram --frame-size 32")


@pytest.mark.scripts("sacd_rnn_pomdp")
def test_convolutions_are_refused_without_an_image(script, train):
    with pytest.raises(script.UsageError, match="--convs has no effect"):
        train(f"{tiny(script)} --convs 4 2 1")


@pytest.mark.scripts("sacd_rnn_pomdp")
def test_lambda_takes_effect_without_memory(script, train):
    flags = "--env-id toy_envs:Counter-v0 --memory none --learning-starts 8 --total-timesteps 16 --eval-episodes 0"
    for value in (0.1, 0.9):
        train(f"{flags} --td-lambda {value} --threads 1 --run-dir {value}")
    assert weight_hash("0.1") != weight_hash("0.9")


@pytest.mark.parametrize(
    ("script", "cap"), [("speedrun_atari", 0), ("speedrun_atari", 3), ("dqn_atari", -1)], indirect=["script"]
)
def test_a_frame_cap_below_one_step_is_refused(script, train, cap):
    with pytest.raises(script.UsageError, match="max_num_frames_per_episode must be at least"):
        train(f"""--env-kwargs '{{"max_num_frames_per_episode": {cap}}}'""")
