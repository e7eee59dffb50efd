"""Search a script's flags with Optuna, and check the best on fresh seeds. The same command continues a search.

python benchmark_scripts/tune.py benchmark_scripts/searches/cartpole.toml --out runs/search
"""

import json
import math
import shlex
import sqlite3
import statistics
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import optuna
import pydantic
import tyro
from optuna.trial import TrialState
from toolkit.experiment import Some, Table, as_flags, command_line, find_script, read
from toolkit.job import Job, digest, require_same_script
from toolkit.run_folders import Record, read_episodes
from toolkit.workers import Pool, claim, run_here, share_out

FIRST_SEED = 1000  # run n of a search has this seed plus n
STAGES = 10  # a run can be pruned after each tenth of its steps


class Range(Table):
    low: int | float
    high: int | float
    log: bool = False

    @pydantic.model_validator(mode="after")
    def ordered(self) -> "Range":
        if not self.low < self.high or (self.log and self.low <= 0):
            raise ValueError("low must be below high, and above 0 for log")
        return self


Dimension = Annotated[
    Annotated[Range, pydantic.Tag("range")] | Annotated[Some[Any], pydantic.Tag("choices")],
    pydantic.Discriminator(lambda value: "choices" if isinstance(value, list) else "range"),
]


class Search(Table):
    script: str
    task: str
    space: Annotated[dict[str, Dimension], pydantic.Field(min_length=1)]
    flags: str = ""
    trials: pydantic.PositiveInt = 30
    seeds: Some[Annotated[int, pydantic.Field(ge=0, lt=FIRST_SEED)]] = pydantic.Field(default=[1, 2, 3])
    cores: pydantic.PositiveInt = 1


def check(search: Search, script: Path, file: Path) -> None:
    """Show the script every choice, and both ends of every range."""
    values = {key: [x.low, x.high] if isinstance(x, Range) else x for key, x in search.space.items()}
    for i in range(max(map(len, values.values()))):
        try:
            command_line(script, search.task, search.seeds, search.flags, {k: x[i % len(x)] for k, x in values.items()})
        except Exception as error:
            sys.exit(f"error: {file}: {' '.join(str(error).split())}")


def suggest(search: Search, trial: optuna.Trial) -> list[str]:
    settings = {}
    for key, x in search.space.items():
        if not isinstance(x, Range):  # Optuna stores only plain values, and a choice may be a list
            settings[key] = json.loads(trial.suggest_categorical(key, [json.dumps(choice) for choice in x]))
        elif isinstance(x.low, int) and isinstance(x.high, int):
            settings[key] = trial.suggest_int(key, x.low, x.high, log=x.log)
        else:
            rounded = float(f"{trial.suggest_float(key, x.low, x.high, log=x.log):.4g}")
            settings[key] = min(max(rounded, x.low), x.high)
    return ["--env-id", search.task, *shlex.split(search.flags), *as_flags(settings)]


def stage_returns(folder: Path) -> dict[int, float]:
    """The mean return of the episodes that ended in each stage that is over. The last stage is never over."""
    if not len(episodes := read_episodes(folder)):
        return {}
    try:
        total = json.loads((folder / "config.json").read_text())["settings"]["total_timesteps"]
    except (FileNotFoundError, ValueError):  # a resume is writing it
        return {}
    stages = ((episodes[:, 0] - 1) * STAGES // total).clip(max=STAGES - 1).astype(int)
    return {int(stage): float(episodes[stages == stage, 2].mean()) for stage in sorted({*stages} - {stages[-1]})}


def open_study(search: Search, out: Path) -> optuna.Study:
    pruner = optuna.pruners.MedianPruner(n_startup_trials=4, n_warmup_steps=3)
    connect = {"creator": lambda: sqlite3.connect(out / "study.db")}  # in a URL, a path's ? and % would be syntax
    storage = optuna.storages.RDBStorage("sqlite://", engine_kwargs=connect)
    study = optuna.create_study(
        storage=storage, study_name="search", direction="maximize", pruner=pruner, load_if_exists=True
    )
    study.sampler = optuna.samplers.TPESampler(seed=len(study.trials))  # a restart must not repeat the first draws
    definition = search.model_dump(exclude=(free := {"trials", "seeds", "cores"}))
    old = Search.model_validate(study.user_attrs.get("search", definition)).model_dump(exclude=free)
    if any(out.glob("trials/run*/script.py")):  # then its text has been compared, and its name does not matter
        old["script"] = search.script
    if old != definition:
        sys.exit(f"error: {out} holds a search with another script, task, flags or space; choose another --out")
    study.set_user_attr("search", definition)
    for trial in study.get_trials(states=[TrialState.RUNNING]):  # interrupted: a new trial takes over its run
        if "run" in trial.user_attrs:
            study.enqueue_trial(trial.params, trial.user_attrs)
        study.tell(trial.number, state=TrialState.FAIL)
    return study


def run_trials(search: Search, template: Job, study: optuna.Study, out: Path, pool: Pool) -> None:
    begun = len({trial.user_attrs["run"] for trial in study.trials if "run" in trial.user_attrs})
    live: list[tuple[Job, optuna.Trial]] = []
    reported, pruned = set(), set()
    while not pool.signals:
        while pool.free and (begun < search.trials or study.get_trials(states=[TrialState.WAITING])):
            if template.edited:
                sys.exit(f"error: {template.script} has changed; restore it, and the same command continues")
            trial = study.ask()
            flags = suggest(search, trial)
            if "run" not in trial.user_attrs:
                trial.set_user_attr("flags", flags)
                trial.set_user_attr("run", begun)
                begun += 1
            run = trial.user_attrs["run"]
            job = replace(template, flags=[*flags, "--seed", str(FIRST_SEED + run)], folder=out / f"trials/run{run}")
            pool.start(job)
            live.append((job, trial))
        if not live:
            return
        ended = pool.collect()
        for job, trial in live:
            for stage, value in stage_returns(job.folder).items():
                if (trial.number, stage) not in reported:
                    reported.add((trial.number, stage))
                    trial.report(value, stage)
                    if trial.should_prune():
                        pruned.add(trial.number)
            if job not in ended:
                if trial.number in pruned:
                    job.stop()
            elif job.finished and math.isfinite(score := Record("", search.task, 0, job.folder).score):
                study.tell(trial, score)
                print(f"{job.folder.name} scored {score:.6g}: {trial.params}", flush=True)
            elif trial.number in pruned:
                study.tell(trial, state=TrialState.PRUNED)
                (job.folder / "replay.pt").unlink(missing_ok=True)  # it can take gigabytes
                print(f"{job.folder.name} was pruned: {trial.params}", flush=True)
            elif not pool.signals:
                study.tell(trial, state=TrialState.FAIL)
                why = Record("", search.task, 0, job.folder).left_out or "has no finite score"
                print(f"{job.folder.name} {why}" if job.finished else job.failure(), flush=True)
        live = [(job, trial) for job, trial in live if job not in ended]


def tune(file: Path, /, out: Path, workers: int | None = None) -> None:
    """Run the trials that a search still lacks, then its best flags on fresh seeds.

    Args:
        file: The search.
        out: Folder for the study and its runs.
        workers: Runs at a time; None is as many as have cores.
    """
    search, out = read(file, Search), out.absolute()
    script, places = find_script(search.script, file), share_out(search.cores, workers)
    check(search, script, file)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with claim(out):
        template = Job(script, digest(script), [], out, search.cores)
        for folder in [*out.glob("trials/run*"), *out.glob("check/*/seed*")]:
            require_same_script(script, folder, "choose another --out")
        study = open_study(search, out)
        with Pool(places) as pool:
            run_trials(search, template, study, out, pool)
        if not study.get_trials(states=[TrialState.COMPLETE]):
            sys.exit(f"error: no trial has a score; the logs are in {out / 'trials'}")
        flags, run = (study.best_trial.user_attrs[key] for key in ("flags", "run"))
        command = shlex.join(["python", str(script), *flags])
        print(f"The best is run{run}, with {study.best_value:.6g}:\n{command}", flush=True)
        jobs = {
            seed: replace(template, flags=[*flags, "--seed", str(seed)], folder=out / f"check/run{run}/seed{seed}")
            for seed in search.seeds
        }
        run_here([job for job in jobs.values() if not job.finished], places)
        scores = {seed: Record("", search.task, seed, job.folder).score for seed, job in jobs.items() if job.finished}
        finite = {seed: score if math.isfinite(score) else None for seed, score in scores.items()}
        best = {"command": command, "search_score": study.best_value, "fresh_scores": finite}
        (out / "best.json").write_text(json.dumps(best, indent=2) + "\n")
    if failures := [job.failure() for job in jobs.values() if not job.finished]:
        sys.exit("\n".join([*failures, f"error: the best flags failed on {len(failures)} fresh seeds"]))
    each = ", ".join(f"{score:.6g}" for score in scores.values())
    print(f"On fresh seeds it scores {statistics.mean(scores.values()):.6g} ({each}). Report this figure.")


if __name__ == "__main__":
    try:
        tyro.cli(tune, description=__doc__)
    except KeyboardInterrupt:
        sys.exit(130)
