"""The scripts outside the checkout: copied, and installed from a wheel and from git."""

import ast
import difflib
import importlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from helpers import ROOT, SCRIPTS, is_atari, is_speedrun, tiny, tiny_atari
from packaging.requirements import Requirement

pytestmark = pytest.mark.scripts(*SCRIPTS)
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def run(*command, **env):
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_trains(script, *command, **env):
    flags = (tiny_atari if is_atari(script) else tiny)(script)
    if script.__name__ == "sacd_rnn_pomdp":  # only a process of its own shows that it registers the Atari ids
        flags += """ --env-id ALE/Pong-v5 --env-kwargs '{"obs_type": "ram"}' --eval-episodes 0"""
    out = run(*command, *shlex.split(flags), "--total-timesteps", "40", **env)
    assert json.loads(out.splitlines()[-1])["updates"] == 10


@pytest.mark.scripts("ppo_atari", "sacd_rnn_pomdp")
def test_a_copy_trains_alone(script):
    """A process takes seconds to start. Other tests start the other scripts, and read what each imports."""
    shutil.copy(script.__file__, "my_idea.py")
    assert_trains(script, sys.executable, "-I", "my_idea.py")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_commands_train(tmp_path, source):
    project, pip = tmp_path / "project", [sys.executable, "-m", "pip", "--no-input"]
    shutil.copytree(ROOT / "algos", project / "algos", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    if source == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", "dist", project)
        (target,) = Path("dist").glob("*.whl")
    else:
        git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
            run(*git, *words)
        target = f"git+{project.as_uri()}"
    run(*pip, "install", *offline, "--target", "site", target)
    assert {path.name for path in Path("site/bin").iterdir()} == set(SCRIPTS)
    for name in SCRIPTS:  # so each does what its lone copy does
        assert f"from onefile_rl.{name} import main" in Path("site/bin", name).read_text()
        assert Path(f"site/onefile_rl/{name}.py").read_bytes() == (ROOT / f"algos/{name}.py").read_bytes()
    name = "qrdqn_atari" if source == "wheel" else "ddpg_continuous"
    assert_trains(importlib.import_module(name), f"site/bin/{name}", PYTHONPATH="site")


def test_a_script_imports_nothing_of_ours(script):
    nodes = list(ast.walk(ast.parse(Path(script.__file__).read_text())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += ["." * node.level + (node.module or "") for node in nodes if isinstance(node, ast.ImportFrom)]
    assert not {name.split(".")[0] for name in names} & {"", "onefile_rl", "algos", *SCRIPTS}


def test_the_three_dependency_lists_agree(script):
    block = re.match(r"# /// script\n(.*?)# ///", Path(script.__file__).read_text(), re.DOTALL)[1]
    unused = ("stable-baselines3", "opencv") * (is_speedrun(script) or not is_atari(script))
    unused += ("ale-py",) * (script.__name__ in CONTROL)
    needed = [x for x in PROJECT["dependencies"] if not x.startswith(unused)]
    assert sorted(tomllib.loads(re.sub("(?m)^# ", "", block))["dependencies"]) == sorted(needed)
    pins = dict(re.findall(r"(?m)^([\w-]+)==(\S+)", (ROOT / "requirements.txt").read_text()))
    for requirement in map(Requirement, PROJECT["dependencies"]):
        assert pins[requirement.name] in requirement.specifier


def definitions(name):
    """The source text of each top-level function, class and assignment of a script, and each method of `Run`."""
    source = (ROOT / "algos" / f"{name}.py").read_text()
    lines, found = source.splitlines(keepends=True), {}
    nodes = ast.parse(source).body
    (run_class,) = [node for node in nodes if getattr(node, "name", "") == "Run"]
    for node in [*run_class.body, *nodes]:
        first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
        assigned = [x.id for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)]
        names = [node.name] if hasattr(node, "name") else assigned
        found |= dict.fromkeys(names, lines[first - 1 : node.end_lineno])
    return found


def but(*names):
    return [name for name in SCRIPTS if name not in names]


DQNS, PPOS, CONTROL = ["dqn_atari", "qrdqn_atari"], ["ppo_atari", "ppo_control"], ["ddpg_continuous", "ppo_control"]
SHARED = [  # scripts, and the definitions that they keep word for word
    (SCRIPTS, "UsageError atomic load number buffer_device env_seeds main FORMAT SOURCE Size Count Share Json Free"),
    (SCRIPTS, "graphed parts_of networks_of evaluate_saved summary as_text"),
    (SCRIPTS, "open_folder note_signal stop_if_signalled finished record_update judge keep_if_best log write rewrite"),
    (SCRIPTS, "check_finite checkpoint"),  # the rest of `Run` knows of torchrun in PPO
    (but(*CONTROL), "load_agent"),
    (CONTROL, "Normalizer row_dtype"),
    (but(*PPOS), "Run pieces fill_from"),
    (PPOS, "Run join_processes joined average learn learning_rate_at clipped_policy_loss value_loss"),
    (but("speedrun_atari", "sacd_rnn_pomdp"), "conform"),
    (but("speedrun_atari", "ddpg_continuous"), "Checked mask_in"),
    (but("speedrun_atari", *CONTROL), "legal_actions"),
    ([*DQNS, "ppo_atari", "speedrun_atari"], "Transition of_action"),
    ([*DQNS, "ppo_atari"], "Environments make_env atari_rules native_options make_agent"),
    ([*DQNS, "ppo_atari"], "Flat channels_first fit_convs Body Encoder"),
    ([*DQNS, *PPOS], "parse_args"),
    ([*DQNS, "speedrun_atari"], "ReplayBuffer Batch init_from put"),
    (DQNS, "evaluate epsilon_at epsilon_greedy Policy compiled"),
    (["ddpg_continuous", "sacd_rnn_pomdp"], "MLP"),
]


@pytest.mark.parametrize(("scripts", "names"), SHARED, ids=[names.split()[0] for _, names in SHARED])
def test_shared_definitions_are_the_same_text(scripts, names):
    first, *others = map(definitions, scripts)
    for other, script_name in zip(others, scripts[1:], strict=True):
        for name in names.split():
            diff = "".join(difflib.unified_diff(first[name], other[name], f"{scripts[0]}.{name}", script_name))
            assert not diff, f"\n{diff}"


def test_the_algorithm_comes_first(script):
    source = Path(script.__file__).read_text()
    nodes = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    assert [node.name for node in nodes[:2]] == ["Args", "train"] and nodes[1].lineno <= 180
