"""Read the TOML files of sweep.py and tune.py, and find their mistakes before anything runs."""

import inspect
import itertools
import json
import re
import shlex
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import pydantic
from submitit.slurm import slurm

from toolkit.machine import ALGOS
from toolkit.scripts import import_script

SET_ELSEWHERE = {"--seed": "`seeds`", "--env-id": "the task", "--threads": "`cores`", "--run-dir": "--out"}
SET_ELSEWHERE |= dict.fromkeys(("--resume", "--evaluate", "--help"), "the command")
T = TypeVar("T")
Some = Annotated[list[T], pydantic.Field(min_length=1)]


class Table(pydantic.BaseModel, extra="forbid", strict=True, str_strip_whitespace=True):
    pass


class Runs(Table):
    script: str
    tasks: Some[str]
    name: str | None = None
    flags: str = ""
    grid: dict[str, Some[Any]] = pydantic.Field(default_factory=dict)
    seeds: Some[int] | None = None


class Experiment(Table):
    runs: Some[Runs]
    seeds: Some[int] = pydantic.Field(default=[1])
    cores: pydantic.PositiveInt = 1
    flags: str = ""
    slurm: dict[str, Any] = pydantic.Field(default_factory=dict)

    @pydantic.field_validator("slurm")
    @classmethod
    def known_to_submitit(cls, options: dict[str, Any]) -> dict[str, Any]:
        known = set(inspect.signature(slurm._make_sbatch_string).parameters)
        known -= {"command", "folder", "map_count", "job_name", "cpus_per_task", "nodes", "ntasks_per_node"}
        if unknown := options.keys() - known:
            raise ValueError(f"cannot set {', '.join(sorted(unknown))}; choose from {', '.join(sorted(known))}")
        if not isinstance(options.get("time", 0), int):
            raise ValueError("time is a whole number of minutes")
        return options


class Planned(NamedTuple):
    name: str
    task: str
    seed: int
    script: Path
    flags: list[str]  # all of them, with the task and the seed

    @property
    def folder(self) -> str:
        parts = (self.name, self.task, f"seed{self.seed}")
        return "/".join(re.sub(r"[^\w.=+-]+|^\.", "_", part) for part in parts)


Model = TypeVar("Model", bound=Table)


def as_it_looks(data: bytes) -> str:
    """The text without what editors and web pages leave unseen: other line ends, other spaces, and invisible marks."""
    text = "\n".join(data.decode(json.detect_encoding(data)).splitlines())
    return re.sub(r"[^\S\t\n]", " ", re.sub("[\xad\u200b\u200e\u200f\u2060\ufeff]", "", text))


def read(path: Path, model: type[Model]) -> Model:
    try:
        return model.model_validate(tomllib.loads(text := as_it_looks(path.read_bytes())))
    except pydantic.ValidationError as error:
        faults = []
        for fault in error.errors():
            place = " ".join(f"#{x + 1}" if isinstance(x, int) else x for x in fault["loc"])
            faults.append(f"{place}: {'unknown key' if fault['type'] == 'extra_forbidden' else fault['msg']}")
        sys.exit(f"error: {path}: {'; '.join(faults)}")
    except UnicodeDecodeError as error:
        sys.exit(f"error: {path}: save it as UTF-8 ({error})")
    except tomllib.TOMLDecodeError as error:
        curly = re.search("[\u2018\u2019\u201c\u201d]", text)
        sys.exit(f"error: {path}: {error}" + "; its quotation marks must be straight ones" * bool(curly))
    except OSError as error:
        sys.exit(f"error: {path}: {error}")


def find_script(name: str, file: Path) -> Path:
    """A script of algos/ by its name, or any other by its path from the file or from the working folder."""
    name = name.replace("\\", "/")
    for path in (file.parent / name, Path(name), ALGOS / name, ALGOS / f"{name}.py"):
        if path.is_file():
            return path.resolve()
    ours = ", ".join(sorted(path.stem for path in ALGOS.glob("*.py")))
    sys.exit(f"error: {file}: there is no script {name}; give a path, or one of {ours}")


def as_flags(settings: dict[str, Any]) -> list[str]:
    """{"n_step": 3, "dueling": False, "hidden-sizes": [8, 8]} is --n-step 3 --no-dueling --hidden-sizes 8 8."""

    def words(value: Any) -> list[str]:
        if isinstance(value, list):
            return [word for item in value for word in words(item)]
        return [json.dumps(value) if isinstance(value, dict) else str(value).strip()]

    flags = []
    for key, value in settings.items():
        key = key.lstrip("-").replace("_", "-")
        flags += [f"--{'' if value else 'no-'}{key}"] if isinstance(value, bool) else [f"--{key}", *words(value)]
    return flags


def settings_of(script: Path, flags: list[str]) -> dict[str, Any] | None:
    """What config.json would hold, or None if the script cannot be asked."""
    if not can_be_asked(script):
        return None
    return json.loads(json.dumps(vars(import_script(script).parse_args(flags))))


def can_be_asked(script: Path) -> bool:
    return all(text in script.read_text(errors="replace") for text in ("def parse_args(", "__main__"))


def command_line(script: Path, task: str, seeds: list[int], flags: str, settings: dict[str, Any]) -> list[str]:
    """The flags for a task, without a seed. Raises what the script would, had it been started with them.

    A copy of a script that has lost `parse_args` or `Environments(args)` is checked only as far as it can be.
    """
    words = [*shlex.split(flags), *as_flags(settings)]
    for word in words:
        if (flag := word.split("=")[0].replace("_", "-")) in SET_ELSEWHERE:
            raise ValueError(f"leave out {flag}: that is up to {SET_ELSEWHERE[flag]}")
    words = ["--env-id", task, *words]
    if can_be_asked(script):
        module = import_script(script)
        try:
            args, *_ = [module.parse_args([*words, "--seed", str(seed)]) for seed in {min(seeds), max(seeds)}]
        except SystemExit:  # tyro has printed the reason
            raise ValueError(f"{script.name} refuses these flags: {shlex.join(words)}") from None
        try:
            inspect.signature(module.Environments).bind(args)
        except (AttributeError, TypeError):
            return words
        module.Environments(args)  # it checks the task, and nothing of the machine, which may be another
    return words


def plan(experiment: Experiment, file: Path) -> Iterator[Planned]:
    """Every run that the file lists, each checked by its script."""
    folders = set()
    for number, runs in enumerate(experiment.runs, 1):
        script, seeds = find_script(runs.script, file), runs.seeds or experiment.seeds
        for task, *values in itertools.product(runs.tasks, *runs.grid.values()):
            settings = dict(zip(runs.grid, values, strict=True))
            try:
                flags = command_line(script, task, seeds, f"{experiment.flags} {runs.flags}", settings)
            except Exception as error:
                sys.exit(f"error: {file}: runs #{number}, on {task}: {' '.join(str(error).split())}")
            name = " ".join([runs.name or script.stem, *(word.removeprefix("--") for word in as_flags(settings))])
            for seed in seeds:
                run = Planned(name, task, seed, script, [*flags, "--seed", str(seed)])
                if run.folder.casefold() in folders:
                    sys.exit(f"error: {file}: runs #{number} repeats {run.folder}; drop it, or give it another `name`")
                folders.add(run.folder.casefold())
                yield run
