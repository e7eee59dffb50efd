"""The README and docs/: each command runs at a tiny size, and what they quote from the code is so."""

import contextlib
import importlib
import re
import shlex
import subprocess
import sys
import textwrap
import urllib.request
from dataclasses import replace
from pathlib import Path
from unittest import mock

import control_tasks
import ddpg_continuous
import hard_tasks
import pytest
import smoke
import tune
from helpers import ROOT, SCRIPTS, run_here, run_main
from toolkit import experiment, job, machine, workers
from toolkit.scripts import import_script

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BIN = Path(sys.executable).parent
MOST = {"total_timesteps": 32, "learning_starts": 24, "batch_size": 4, "buffer_size": 200, "num_envs": 2}
MOST |= {"train_frequency": 4, "gradient_steps": 1, "num_steps": 8, "update_epochs": 1, "num_minibatches": 1}
MOST |= {"eval_episodes": 1, "window": 4, "burn_in": 1}
TINY = "--total-timesteps 32 --num-envs 2 --threads 1 --eval-episodes 1"
SHORT_GAMES = """--env-kwargs {"max_num_frames_per_episode":60}"""
ONE_CASE = "--algorithms control --presets reference --task Pendulum-v1"
SMALLER = {  # flags that follow a benchmark's own
    "speed.py throughput": f"{ONE_CASE} --no-extras --steps 32 --rounds 1 --out results",
    "speed.py memory": "--sizes 64 --peer-sizes --out results",
    "speed.py priorities": "--size 400 --steps 8 --out results",
    "speed.py pong": f"--seeds 1 --out results --flags='{TINY} {SHORT_GAMES}'",
    "waits.py --rounds": "--waits act --algorithms sacd --rounds 1 --out results",
    "step_tables.py parts": "--scripts ddpg_continuous --out results",
    "step_tables.py envs": "--scripts ddpg_continuous --counts 8 --rounds 1 --out results",
    "step_tables.py replay": "--sizes 200 --rounds 1 --out results",
    "classic_peer.py --tasks": "--seeds 1 --flags='--total-timesteps 8 --learning-starts 0 --eval-episodes 1'",
    "smoke_trials.py --seeds": "--kinds fault --named nothing",
    "pomdp.py solve": "--names cartpole_v --seeds 1 --flags='--total-timesteps 500'",
    "pomdp.py peer": "--seeds 1 --total-timesteps 256",
    "pomdp.py collect": "--out results",
    "pomdp.py replay": "--steps 1400 --out results",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def train_briefly(program, *flags):
    """The script reads the flags as they are, and then its sizes are cut."""
    path = Path(program)
    script = importlib.import_module(path.stem) if path.stem in SCRIPTS else import_script(path)
    args = script.parse_args(flags)
    cuts = {name: min(vars(args)[name] or most, most) for name, most in MOST.items() if name in vars(args)}
    if "ALE/" in args.env_id or "NoFrameskip" in args.env_id or "Flickering" in args.env_id:
        cuts["env_kwargs"] = args.env_kwargs | {"max_num_frames_per_episode": 200}
    with contextlib.ExitStack() as exits:
        if args.cuda_graphs:
            exits.enter_context(importlib.import_module("card").Card().installed())
        result = script.train(replace(args, **cuts, threads=1, compile=False))
    assert args.evaluate or result["updates"] > 0


@pytest.fixture
def in_one_process(monkeypatch):
    """What the tools would start as processes runs here, for one seed, task and trial of the first entries."""
    read = experiment.read

    def read_less(path, model):
        table = read(path, model)
        del getattr(table, "runs", [])[len(SCRIPTS) :]
        for part in [table, *getattr(table, "runs", [])]:
            for name in {"seeds", "tasks"} & part.model_fields_set:
                setattr(part, name, getattr(part, name)[:1])
        return table.model_copy(update={name: 1 for name in ("cores", "trials") if hasattr(table, name)})

    def run(program, flags, *more):
        narrow = "--convs 4 8 4 --hidden-sizes 8" * ("dqn" in program.name and "--evaluate" not in flags)
        return run_here(program, f"{narrow} {flags}", *more)

    monkeypatch.setattr(experiment, "read", read_less)
    monkeypatch.setattr(job.Job, "start", lambda x, **_: train_briefly(x.script, *x.flags, f"--run-dir={x.folder}"))
    monkeypatch.setattr(workers, "POLL_SECONDS", 0)
    monkeypatch.setattr(machine, "run", run)
    monkeypatch.setattr(machine, "CORES", 1)
    monkeypatch.delitem(sys.modules, "sweep", raising=False)  # so that ablate.py imports it with these
    for module in (control_tasks, hard_tasks):  # or their tasks are registered twice
        monkeypatch.setitem(sys.modules, f"tests.{module.__name__}", module)
    for name in ("MAKEFLAGS", "ARGS"):  # those of `make test`
        monkeypatch.delenv(name, raising=False)
    for folder in (ROOT, ROOT / "tests/device"):
        monkeypatch.syspath_prepend(folder)


def follow(words):
    match words:
        case ["python", program, *flags] if program.startswith("algos/"):
            train_briefly(program, *flags)
        case ["python", "benchmark_scripts/step_time.py" as program, script, *flags] if flags:
            run_main(program, script, *flags, "--total-timesteps", "1280", "--gradient-steps", "1", "--threads", "1")
        case ["python", "benchmark_scripts/reproduce/step_tables.py" as program, table]:
            parse, narrow = ddpg_continuous.parse_args, ["--hidden-sizes", "8", "--train-frequency", "16"]
            with mock.patch.object(ddpg_continuous, "parse_args", lambda flags: parse([*flags, *narrow])):
                run_main(program, table, *shlex.split(SMALLER[f"step_tables.py {table}"]))
        case ["python", program, *flags]:
            run_main(program, *flags, *shlex.split(SMALLER.get(f"{Path(program).name} {flags[0]}", "")))
        case ["cp", *_]:
            subprocess.run(words, check=True)
        case ["torchrun", *flags]:
            more = f"{TINY} {SHORT_GAMES} --num-steps 8 --update-epochs 1".split()
            subprocess.run([BIN / "torchrun", *flags, *more], check=True, timeout=300)
            assert Path(flags[flags.index("--run-dir") + 1], "result.json").exists()
        case ["tensorboard", *flags]:
            command = [BIN / "tensorboard", *flags, "--port", "0", "--load_fast", "false"]
            with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
                try:
                    address = next(x[0] for line in server.stderr if (x := re.search(r"http://localhost:\d+", line)))
                    assert urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address).status == 200
                finally:
                    server.kill()
        case ["make", "pong", *_]:
            before = list(Path("runs").glob("**/result.json"))
            more = [f"BIN={BIN}", f"ARGS+={TINY} --learning-starts 16 {shlex.join(SHORT_GAMES.split())}"]
            subprocess.run([*words, "-f", ROOT / "Makefile", "-o", ".venv/requirements.installed", *more], check=True)
            assert len(list(Path("runs").glob("**/result.json"))) == len(before) + 1
        case ["make", "smoke", *variables]:
            with mock.patch.object(smoke, "smoke") as checked:  # test_guide.py runs it for real
                flags = [word for x in variables for word in shlex.split(x.partition("=")[2])]
                smoke.tyro.cli(smoke.main, args=flags)
            assert checked.called
        case _:  # test_make_gpu.py runs the last
            assert words in (["make", "test"], ["make", "gpu", "DEVICE=cpu"])


def marked(page):
    """Two pages run the benchmarks."""
    return pytest.param(page, id=page.name, marks=[pytest.mark.long] * (page.stem in ("results", "speedrun")))


@pytest.mark.parametrize("page", [marked(page) for page in PAGES if page.stem != "copy-and-modify"])
def test_a_pages_commands_run_in_order(page, in_one_process):
    """test_guide.py follows the page that is left out."""
    for name in ("algos", "docs", "benchmark_scripts"):
        Path(name).symlink_to(ROOT / name)
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    assert lines
    for line in lines:
        follow(shlex.split(line, comments=True))


def test_the_files_that_the_pages_show_are_accepted():
    runs, search = blocks(ROOT / "docs/experiments.md", "toml")
    Path("runs.toml").write_text(runs + blocks(ROOT / "docs/gpu.md", "toml")[0])
    Path("search.toml").write_text(search)
    grid = experiment.read(Path("runs.toml"), experiment.Experiment)
    assert len(list(experiment.plan(grid, Path("runs.toml")))) == 3 * 2 * 2 * 2 and grid.slurm["time"] == 240
    tune.check(experiment.read(Path("search.toml"), tune.Search), ROOT / "algos/ppo_atari.py", Path("search.toml"))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r'(?:\]\(|src=")(?!http)([^)"]+)', page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles], link


def test_the_readme_quotes_the_scripts():
    lengths = re.findall(r"\[`(\w+)\.py`\]\S+ \| ([\d,]+) ", PAGES[0].read_text())
    sources = {name: (ROOT / f"algos/{name}.py").read_text() for name in SCRIPTS}
    assert dict(lengths) == {name: f"{len(source.splitlines()):,}" for name, source in sources.items()}
    assert textwrap.indent(blocks(PAGES[0], "python")[0], 8 * " ") in sources["qrdqn_atari"]
