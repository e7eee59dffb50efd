"""What smoke.py asks of a script, and which part of the script each failure points to."""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from toolkit.scripts import Crash
from toolkit.subject import BRIEF, FEW_STEPS, Subject, choices, command_line, saved_parts
from toolkit.tables import read_series


class Failure(Exception):
    """Its arguments are what was expected, and what came out."""


class Skip(Exception):
    """The check does not apply to this copy."""


def require(holds: Any, expected: str, got: str) -> None:
    if not holds:
        raise Failure(expected, got)


def need(subject: Subject, *names: str) -> None:
    if missing := [name for name in names if name not in subject.defaults]:
        raise Skip(f"it has no --{missing[0].replace('_', '-')}")


def result(folder: Path) -> dict[str, Any]:
    require((folder / "result.json").exists(), "a run that ends with `run.finish()`", "no result.json")
    return json.loads((folder / "result.json").read_bytes())


def episodes(folder: Path, column: str = "return") -> np.ndarray:
    require(len(rows := read_series(folder / "episodes.csv", column)), "a row for each episode", "none in episodes.csv")
    return rows[:, 2]


def starts(subject: Subject) -> str | None:
    """A copy may give up a form of task, but not that of its own default task."""
    subject.survey()
    usual, env_id = subject.family.forms[0], subject.defaults.get("env_id", "")
    kinds = {"Atari": "ALE/|NoFrameskip", "Box": "Pendulum", "Discrete": "CartPole"}
    own = next((form for form in subject.family.forms if re.search(kinds[form], env_id)), None)
    if not subject.forms or (own and own not in subject.forms):
        crash = subject.refusals[own or usual]
        subject.command = crash.command
        raise crash
    result(subject.train("Round", **FEW_STEPS))
    if usual not in subject.forms:
        return f"runs a few steps, but not on a {usual} task: {str(subject.refusals[usual]).splitlines()[0]}"
    return None


def learns(subject: Subject, task: str, expected: str, form: str = "", **changes: Any) -> None:
    if (form := form or next(iter(subject.forms))) not in subject.forms:
        raise Skip(f"it does not start on such a task: {str(subject.refusals[form]).splitlines()[0]}")
    folder = subject.train(task, form, **changes)
    require(result(folder)["updates"], "updates of the agent", f"none in {result(folder)['steps']} steps")
    try:
        made = subject.call(choices, folder, form)
    except Crash as crash:
        raise Crash(f"load_policy fails after the run: {crash}") from None
    states, wrong = {state for state, _ in made}, {state for state, right in made if not right}
    require(made and not wrong, expected, f"a wrong choice in {len(wrong)} of the {len(states)} states that matter")


def discounts(subject: Subject) -> None:
    need(subject, "gamma")
    learns(subject, "Discount", "at --gamma 0.3, the rewards 1, -1, -1 over -1, 1, 1", gamma=0.3)


def ends(subject: Subject, task: str, expected: str) -> None:
    learns(subject, task, expected, n_step=max(3, subject.defaults.get("n_step", 1)))


def remembers(subject: Subject) -> None:
    if subject.defaults.get("memory", "none") == "none":
        raise Skip("it has no --memory")
    learns(subject, "Memory", "the action that a cue called for, three steps later")


def explores(subject: Subject) -> None:
    need(subject, "learning_rate")
    returns = episodes(subject.train("Action", total_timesteps=256, learning_starts=0, learning_rate=1e-12))[64:]
    require(returns.std() > 0.01 * abs(returns).mean(), "several actions from an untrained agent", "always the same")


def exploits(subject: Subject) -> None:
    need(subject, *{"exploration_fraction", "exploration_steps"} & subject.family.settings.keys())
    returns = episodes(subject.train("Action"))
    first, last = returns[:128], returns[-128:]
    got = f"a mean of {first.mean():.2f} in the first, and {last.mean():.2f} in the last"
    require(last.mean() > first.mean() + first.std() / 2, "training episodes that improve as the agent does", got)


def evaluates(subject: Subject) -> None:
    folder = subject.train("Observation")
    device = json.loads((folder / "config.json").read_bytes())["settings"]["device"]
    printed = subject.call(command_line, ["--evaluate", str(folder), "--device", device])
    final, later = result(folder)["eval_mean"], json.loads(printed.splitlines()[-1])["eval_mean"]
    trained, slack = episodes(folder)[-128:].mean(), 0.1 * np.ptp(episodes(folder))
    require(final > trained - slack, f"at least training's last score, {trained:.2f}", f"{final:.2f} in evaluation")
    require(abs(later - final) < slack, f"the run's final score, {final:.2f}", f"{later:.2f} from --evaluate")


def scores(subject: Subject) -> None:
    for form in subject.forms:
        folder = subject.train("Score", form, **FEW_STEPS)
        logged = {"returns": episodes(folder), "evaluations": result(folder)["eval_returns"]}
        for name, values in logged.items():
            found = ", ".join(f"{x:g}" for x in np.unique(values)[:5])
            require(found == "21", "21 for each episode that pays 4, 7 and 10", f"{name} of {found}")


def differences(subject: Subject, first: Path, second: Path) -> str:
    ours, theirs = subject.call(saved_parts, first, second)
    found = [name for name in ours if ours[name].digest != theirs[name].digest]
    found += [name for name in ("steps", "updates", "eval_returns") if result(first)[name] != result(second)[name]]
    return ", ".join(found + ["training episodes"] * (episodes(first).tolist() != episodes(second).tolist()))


def repeats(subject: Subject) -> None:
    first, second = (subject.train("Observation", again=again, **BRIEF) for again in (False, True))
    require(not (found := differences(subject, first, second)), "two equal runs", f"a difference in {found}")
    other = subject.train("Observation", seed=subject.seed + 1, **BRIEF)
    require(differences(subject, first, other), "another run from the next seed", "the same run")


def resumes(subject: Subject) -> None:
    stopped = subject.train("Round", stop=60, **BRIEF)  # at an episode's end, since a resumed run starts new ones
    require(not (stopped / "result.json").exists(), "a run that stops at SIGTERM", "one that went on to its end")
    subject.call(command_line, ["--resume", str(stopped)])
    found = differences(subject, subject.train("Round", **BRIEF), stopped)
    require(not found, "the unbroken run, after SIGTERM at step 120 and --resume", f"a difference in {found}")


def has_own_target(subject: Subject) -> None:
    (parts,) = subject.call(saved_parts, subject.train("Round", **FEW_STEPS))
    if not (targets := [name for name in parts if "target" in name and parts[name].addresses]):
        raise Skip("Agent has no target")
    others = {address for name in parts.keys() - targets for address in parts[name].addresses}
    for name in targets:
        require(parts[name].addresses - others, "a copy of the weights", f"`{name}` is the learning network itself")


class Check(NamedTuple):
    claim: str
    test: Callable[[Subject], str | None]  # it may return a narrower claim
    points_to: str
    needs: str = "start"
    only_for: str = ""  # a pattern for the script that was copied
    by_chance: bool = True  # a sound script may fail it once, so it gets a second, longer try


CHECKS = {
    "start": Check("runs a few steps", starts, "the line of the error", needs="", by_chance=False),
    "action": Check(
        "learns a reward that follows the action",
        partial(learns, task="Action", expected="the action that pays 1, and not 0, -1 or -2"),
        "the loss's sign; the optimiser's weights, zero_grad and step; the stored action; the scaling of actions",
    ),
    "observation": Check(
        "learns a reward that follows the observation",
        partial(learns, task="Observation", expected="the action that pays in each of six states"),
        "obs and next_obs swapped; rows of a batch that do not belong together; weights that never move",
        needs="action",
    ),
    "discrete": Check(
        "learns Discrete actions too",
        partial(learns, task="Observation", expected="the action that pays in each of six states", form="Discrete"),
        "Categorical: the log-probability of the action taken, and how actions are drawn",
        needs="observation",
        only_for="ppo_control",
    ),
    "image": Check(
        "learns from a stack of Atari frames",
        partial(
            learns, task="Image", expected="the action that a ball's place calls for, also a frame later", form="Atari"
        ),
        "the scaling of pixels; the convolutions; the order of the frames in the buffer",
        needs="observation",
        only_for="_atari",
    ),
    "memory": Check(
        "remembers a cue",
        remembers,
        "the recurrent state that acting carries on; the time axis of a batch",
        needs="observation",
        only_for="sacd",
    ),
    "credit": Check(
        "gives credit over several steps",
        partial(
            learns,
            task="Credit",
            expected="the path to a reward two steps on, which needs the best action there",
            n_step=1,
        ),
        "the target: next_obs, the best next action, the target network's updates; [B] meeting [B, 1]",
        needs="observation",
    ),
    "discount": Check("discounts later rewards", discounts, "gamma in the target or the advantages", needs="credit"),
    "time-limit": Check(
        "bootstraps at a time limit",
        partial(ends, task="TimeLimit", expected="0 and a cut just before 1, over 1 and a cut just before -1"),
        "`truncated` counted as `terminated`; the next episode's first observation as next_obs; a value or target"
        " network that does not learn",
        needs="credit",
    ),
    "true-end": Check(
        "does not bootstrap at a true end",
        partial(ends, task="TrueEnd", expected="1 and the end just before -1, over 0 and the end just before 1"),
        "`terminated` missing from the target; a return of several steps that runs on into the next episode",
        needs="credit",
    ),
    "exploration": Check("tries other actions in training", explores, "epsilon, the noise or the sampling in `train`"),
    "exploitation": Check(
        "uses in training what it has learnt",
        exploits,
        "a schedule of epsilon, noise or temperature that is stuck or runs the wrong way",
        needs="action",
    ),
    "target": Check(
        "keeps its target network apart",
        has_own_target,
        "copy.deepcopy in Agent.__init__",
        only_for="^(?!ppo)",
        by_chance=False,
    ),
    "scores": Check(
        "reports the task's true scores",
        scores,
        "a reward that is clipped, scaled or shaped before it is added up; a lost life counted as a game",
        by_chance=False,
    ),
    "evaluation": Check(
        "evaluates the agent that it trained and saved",
        evaluates,
        "exploration left on in `evaluate`; weights or statistics that are not set on Agent, and so not saved",
        needs="observation",
    ),
    "seed": Check(
        "gives the same run for the same seed",
        repeats,
        "a generator or an environment that --seed does not reach",
        by_chance=False,
    ),
    "resume": Check(
        "resumes a stopped run to the same weights and score",
        resumes,
        "a counter, schedule, generator or buffer that is not saved; add it to Agent.state_dict",
        needs="seed",
        by_chance=False,
    ),
}
