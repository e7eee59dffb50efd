"""A user's mistake gets one line that names it, a failing exit status, and no run folder."""

import importlib
import json
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SCRIPTS, checkpoint, counter, is_ddpg, is_dqn, start, tiny
from toy_envs import Counter


@pytest.fixture
def refused(script, monkeypatch):
    def run(flags, *phrases):
        before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
        monkeypatch.setattr(sys, "argv", ["script.py", *shlex.split(flags)])
        with pytest.raises(SystemExit) as stop:
            script.main()
        line = stop.value.code
        assert line.startswith("error: ") and "\n" not in line
        assert all(phrase in line for phrase in phrases), line
        assert before == {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    return run


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--env-id CartPole-v9", "v1"),
        ("--env-id no_such_module:Thing-v0", "no_such_module"),
        ("""--env-id CartPole-v1 --env-kwargs '{"colour": 1}'""", "colour"),
        ("--env-kwargs '{colour: 1}'", "--env-kwargs"),
        ("--env-kwargs '[1]'", "JSON object"),
        ("--gamma 1.5", "--gamma must be between 0 and 1, not 1.5"),
        ("--learning-rate nan", "--learning-rate"),
        ("--num-envs 0", "--num-envs"),
        ("--seed -1", "--seed"),
        ("--threads 0", "--threads"),
        ("--threads many", "--threads"),
        ("--hidden-sizes 64 0", "--hidden-sizes"),
        ("--total-timesteps 1.5", "whole number"),
        ("--preset quick", "fast"),
        ("--learnin-rate 1", "--learning-rate"),
        ("--device cuda:99", "--device cuda:99 is not available"),
        ("--device abacus", "--device abacus is not available"),
        ("--device cpu --cuda-graphs", "CUDA"),
        ("--resume nowhere", "nowhere/checkpoint.pt"),
        ("--evaluate nowhere", "nowhere/checkpoint.pt"),
        ("--resume ''", "--resume must be a folder"),
        ("--evaluate ''", "--evaluate must be a folder"),
        ("--resume", "--resume"),
    ],
)
def test_a_wrong_flag(refused, flags, phrase):
    refused(flags, phrase)


@pytest.mark.scripts("qrdqn_atari")
@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--advantage-learning 1", "--advantage-learning must be 0 or more, and below 1"),
        ("--start-gamma 1.5", "--start-gamma must be between 0 and 1"),
        ("--start-n-step 0", "--start-n-step must be above 0"),
        ("--horizon-steps 0", "--horizon-steps must be above 0"),
        ("--start-n-step 10 --buffer-size 79", "--buffer-size must be at least"),
    ],
)
def test_a_wrong_flag_of_the_targets(refused, flags, phrase):
    refused(flags, phrase)


@pytest.mark.atari
@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--env-id PongNoFrameskp-v4", "PongNoFrameskip"),
        ("--env-id ALE/Brekout-v5", "Breakout"),
        ("--env-id Pendulum-v1", "Discrete"),
        ("--env-id Pong-v4", "PongNoFrameskip-v4 or ALE/Pong-v5"),
        ("""--env-kwargs '{"obs_type": "ram"}'""", "RGB"),
        ("""--env-kwargs '{"mode": 1}'""", "--env-backend sb3"),
        ("""--env-kwargs '{"max_episode_steps": 50}'""", "--env-backend sb3"),
        ("--env-id CartPole-v1 --sticky-actions 0.25", "--sticky-actions"),
        ("--env-id CartPole-v1 --obs-type ram", "--obs-type"),
        ("--frame-size 16", "--frame-size"),
    ],
)
def test_a_wrong_atari_flag(refused, flags, phrase):
    refused(flags, phrase)


REPLAY_MISTAKES = {
    "--batch-size 0": "--batch-size",
    "--buffer-size 10 --n-step 3": "--buffer-size",
    "--buffer-size 1e9": "GiB; lower --buffer-size",
    "--eval-epsilon 2": "--eval-epsilon",
}
OWN_MISTAKES = {
    "qrdqn_atari": REPLAY_MISTAKES | {"--kappa -1": "--kappa", "--num-quantiles 0": "--num-quantiles"},
    "dqn_atari": REPLAY_MISTAKES
    | {"--priority-alpha -1": "--priority-alpha", "--weight-decay -1": "--weight-decay", "--max-grad-norm 0": "above"},
    "ppo_atari": {
        "--num-envs 1 --num-steps 4 --num-minibatches 4": "--num-minibatches must be at most half",
        "--num-minibatches 3 --cuda-graphs": "a divisor of 1024",
        "--num-steps 1e8": "GiB; lower --num-steps",
        "--gae-lambda 2": "--gae-lambda",
        "--clip-coef 0": "--clip-coef",
        "--target-kl 0": "--target-kl",
    },
    "sacd_rnn_pomdp": {
        "--env-id Pendulum-v1": "Discrete actions",
        """--env-id DelayedCatch --env-kwargs '{"runs": 0}'""": "runs must be",
        """--env-id toy_envs:Nested-v0 --env-kwargs '{"text": true}'""": "observation.note is Text",
        """--env-id toy_envs:Nested-v0 --env-kwargs '{"side": 84}'""": "--convs",
        "--memory transformer": "lstm",
        "--alpha -1": "--alpha",
        "--target-entropy 1": "a share of log(actions)",
        "--td-lambda 2": "--td-lambda",
        "--tau 0": "--tau",
        "--batch-size 0": "--batch-size",
        "--buffer-size 340": "at least 341",
        "--buffer-size 1e12": "GiB; lower --buffer-size",
    },
    "ddpg_continuous": {
        "--env-id CartPole-v1": "discrete or mixed actions Discrete(2)",
        """--env-id toy_envs:Counter-v0 --env-kwargs '{"bounds": [[0, 0], [1, Infinity]]}'""": "unbounded",
        """--env-id toy_envs:Counter-v0 --env-kwargs '{"bounds": [[-3.4e38], [3.4e38]]}'""": "unbounded",
        """--env-id toy_envs:Nested-v0 --env-kwargs '{"text": true, "continuous": true}'""": "observation.note is Text",
        "--noise pink": "gaussian",
        "--exploration-noise -1": "--exploration-noise",
        "--policy-frequency 0": "--policy-frequency",
        "--tau 0": "--tau",
        "--buffer-size 1e12": "GiB; lower --buffer-size",
    },
}


def test_a_wrong_flag_of_the_algorithm(script, refused):
    for flags, phrase in OWN_MISTAKES[script.__name__].items():
        refused(flags, phrase)


def test_a_video_of_a_task_that_cannot_be_drawn(script, refused):
    refused(f"{counter(script)} --capture-video", "rgb_array")


@pytest.mark.parametrize(
    ("flag", "module"), [("--track", "wandb"), ("--capture-video", "imageio_ffmpeg"), ("--capture-video", "pygame")]
)
def test_a_missing_extra(script, refused, monkeypatch, flag, module):
    monkeypatch.setitem(sys.modules, module, None)
    refused(f"{tiny(script)} {flag}", "pip install", module)


@pytest.mark.once
def test_compile_without_a_compiler(script, tmp_path):
    env = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    process = start(script, f"{tiny(script)} --compile --run-dir run".split(), env=env)
    assert process.communicate()[1].startswith("error: --compile") and not Path("run").exists()


@pytest.mark.scripts("ppo_atari")
def test_flags_are_checked_against_their_own_preset(script):
    assert script.parse_args(shlex.split("--preset classic --num-envs 1 --num-steps 5")).num_minibatches == 1


@pytest.mark.atari
def test_a_containers_limits_count(script, refused, monkeypatch):
    monkeypatch.setattr(script, "container_limit", {"memory.max": [4 * 2**30], "cpu.max": [150_000, 100_000]}.get)
    refused("--device cpu" if is_dqn(script) else "--device cpu --num-steps 25000", "6.6 GiB", "4.0 GiB")
    assert script.usable_cores(script.Args()) == 1


@pytest.mark.scripts("ddpg_continuous", "sacd_rnn_pomdp")
@pytest.mark.parametrize(("nan", "name"), [("observation", "observation.inner.wallet.0"), ("reward", "reward")])
def test_a_nan_from_the_environment_is_named(script, train, nan, name):
    kwargs = json.dumps({"nan": nan, "continuous": is_ddpg(script)})
    with pytest.raises(script.UsageError, match=f"the {name} is not finite"):
        train(
            f"{tiny(script)} --env-id toy_envs:Nested-v0 --env-kwargs '{kwargs}' --checkpoint-frequency 1 --run-dir run"
        )
    assert checkpoint("run")["counters"]["step"] == 2


def test_a_reward_may_be_an_array_of_one_number(script, train, monkeypatch):
    monkeypatch.setattr(Counter, "step", lambda self, _: (self.obs, np.full(self.length, 2.0), True, False, {}))
    assert train(f"{counter(script, length=1)} --total-timesteps 8 --eval-episodes 1")["eval_mean"] == 2
    with pytest.raises(script.UsageError, match="not one number"):
        train(f"{counter(script, length=2)} --total-timesteps 8")


def test_a_bug_in_the_users_constructor_is_located(script, refused, monkeypatch):
    def faulty(self):
        return {}["size"]

    monkeypatch.setattr(Counter, "__init__", faulty)
    refused("--env-id toy_envs:Counter-v0", f"'size' (KeyError at {__file__}:{faulty.__code__.co_firstlineno + 1})")


@pytest.mark.once
def test_a_slip_in_a_copy_of_the_script_is_located(script):
    line = "        env = gym.wrappers.TransformReward(env, one_number)"
    source = Path(script.__file__).read_text()
    Path("mine.py").write_text(source.replace(line, line.replace("Reward", "Rewrad")))
    copy = runpy.run_path("mine.py")
    with pytest.raises(copy["UsageError"], match=rf"AttributeError at mine.py:{source.splitlines().index(line) + 1}\)"):
        copy["train"](copy["PRESETS"]["classic"])


def test_an_occupied_or_unwritable_folder(script, refused):
    Path("run").mkdir()
    Path("run/thesis.tex").write_text("months of work")
    refused(f"{tiny(script)} --run-dir run", "not empty")
    refused(f"{tiny(script)} --run-dir run/thesis.tex/below", "writable")


def flip_a_weight(path):
    weight = max(checkpoint(path.parent)["agent"]["online"].values(), key=torch.numel).numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weight, weight[::-1]))


@pytest.mark.parametrize("flag", ["--resume", "--evaluate"])
@pytest.mark.parametrize(
    ("damage", "phrase"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:999]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (flip_a_weight, "checksum"),
        (lambda path: torch.save({"weights": torch.ones(1)}, path), "not written by"),
        (lambda path: torch.save(torch.nn.Linear(1, 1), path), "damaged"),
        (lambda path: torch.save(checkpoint("run") | {"algorithm": "other"}, path), "not written by"),
        (lambda path: torch.save(checkpoint("run") | {"format_version": 99}, path), "newer"),
        (lambda path: torch.save(checkpoint("run") | {"settings": {"extra": 1}}, path), "do not fit"),
        (lambda path: torch.save(checkpoint("run") | {"agent": {"online": {}}}, path), "does not fit"),
    ],
)
def test_a_bad_checkpoint(script, train, refused, flag, damage, phrase):
    train(f"{tiny(script)} --total-timesteps 8 --run-dir run")
    damage(Path("run/checkpoint.pt"))
    refused(f"{flag} run", phrase)


def test_a_resume_keeps_what_defines_the_run(script, interrupted, refused):
    interrupted(f"{tiny(script)} --run-dir run", 20)
    refused("--resume run --gamma 0.5", "--gamma cannot change", "has 0.9")
    refused("--resume run --run-dir other", "only one")
    refused("--resume run --preset fast", "--preset cannot change")
    refused("--resume run --total-timesteps 10", "20 steps done")
    Path("run/replay.pt").write_bytes(b"rubbish")
    refused("--resume run", "replay.pt", "damaged", "delete it")


def test_another_scripts_run_is_named_as_such(script, refused):
    other = importlib.import_module(SCRIPTS[SCRIPTS.index(script.__name__) - 1])
    other.train(other.parse_args(shlex.split(f"{tiny(other)} --total-timesteps 4 --run-dir run")))
    refused("--resume run", f"not written by {script.__name__}")


@pytest.mark.parametrize("flags", ["--env-id Pong-v4", "--gama 1"])
@pytest.mark.once
def test_a_real_process_prints_nothing_else(script, flags):
    process = start(script, flags.split(), env={"PYTHONIOENCODING": "cp1252"})  # where tyro draws its frame in ASCII
    out, err = process.communicate()
    assert not any(piece in err for piece in ("---", "|", "+", " at /"))
    assert (process.returncode, out, err.count("\n"), err[:6]) == (1, "", 1, "error:")
