"""Upgrade the run folders of release 0.1.0 (format 1) to format 2, in place. It needs only torch and filelock.

python benchmark_scripts/migrate.py runs/pong runs/my_sweep

Every run at or below each folder is upgraded. The old checkpoint stays as checkpoint.format1.pt. If this is killed,
run it again; a run that is already upgraded is left as it is.
"""

import argparse
import csv
import hashlib
import json
import os
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import torch

# Each script's settings in format 1. A run with any other setting comes from an edited copy.
EVERY = """total_timesteps learning_rate gamma hidden_sizes layer_norm env_id env_kwargs num_envs preset seed exp_name
run_dir resume evaluate target_return eval_episodes eval_frequency capture_video checkpoint_frequency log_frequency
track wandb_project_name device precision threads compile cuda_graphs"""
REPLAY = "buffer_size batch_size learning_starts train_frequency"
ATARI = "anneal_lr adam_eps muon convs center_frames env_backend obs_type frame_size sticky_actions"
DQNS = """n_step double dueling gradient_steps target_network_frequency start_e end_e exploration_fraction eval_epsilon
split_cores"""
SETTINGS = {
    "qrdqn_atari": f"""{EVERY} {REPLAY} {ATARI} {DQNS} num_quantiles kappa start_gamma start_n_step horizon_steps
        advantage_learning""",
    "dqn_atari": f"""{EVERY} {REPLAY} {ATARI} {DQNS} weight_decay max_grad_norm huber prioritized priority_alpha
        priority_beta""",
    "ppo_atari": f"""{EVERY} {ATARI} max_grad_norm gae_lambda num_steps update_epochs num_minibatches norm_adv clip_coef
        clip_vloss ent_coef vf_coef target_kl separate_critic""",
    "ddpg_continuous": f"{EVERY} {REPLAY} tau policy_frequency noise exploration_noise ou_theta normalize_obs",
    "sacd_rnn_pomdp": f"""{EVERY} {REPLAY} anneal_lr muon td_lambda huber tau alpha initial_alpha target_entropy
        final_entropy memory memory_size memory_span shared_memory window burn_in default_windows convs embedding_size
        dueling value_scale obs_scale""",
}
GONE_SWITCHES = {"muon", "split_cores"}
GONE_NUMBERS = {"advantage_learning", "start_gamma", "start_n_step", "horizon_steps"}
GONE_NUMBERS |= {"default_windows", "final_entropy", "obs_scale"}
State = dict[str, Any]


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def read(path: Path) -> State:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                raise ValueError("a checksum is wrong")
        state = torch.load(path, map_location="cpu", mmap=os.name == "posix")  # Windows cannot replace a mapped file
        return state | {"format_version": state["format_version"], "algorithm": state["algorithm"]}
    except Exception as error:
        raise ValueError(f"{path.name} is damaged, or not from one of these scripts") from error


def fold_motion(network: State, settings: State) -> list[str]:
    """Format 1 damped what the stacked frames share in each forward pass. Returns the names of the changed weights."""
    changed = []
    for name in [name for name in network if name.endswith("encoder.layers.0.weight")]:
        weight, mean_frame = network[name], name.replace("layers.0.weight", "mean_frame")
        if mean_frame in network:
            network[name] = weight - 0.9 * weight.mean(1, keepdim=True)
            changed.append(name)
        else:
            network[mean_frame] = torch.zeros(settings["frame_size"], settings["frame_size"], weight.shape[1])
    return changed


def fold_obs_scale(network: State, settings: State) -> list[str]:
    """Move SAC-discrete's factor on the observation into the layers that read it."""
    readers: tuple[str, ...] = ("embed_obs.weight", "shortcut.weight")
    if settings["memory"] == "none":
        readers = ("hidden.0.weight",) if settings["hidden_sizes"] else ("output.weight",)
    changed = [name for name in network if name.endswith(readers) and settings["obs_scale"] != 1]
    network.update({name: network[name] * settings["obs_scale"] for name in changed})
    return changed


def upgrade_agent(agent: State, algorithm: str, settings: State) -> None:
    """Adam starts afresh on the weights that Muon trained, and on those that change here."""
    if algorithm == "ddpg_continuous":
        return
    sac = algorithm == "sacd_rnn_pomdp"
    weights = {name: x for name, x in agent["online"].items() if not name.endswith("mean_frame")}
    hidden = [name for name in weights if ("output" not in name if sac else name.startswith(("body.", "bodies.")))]
    under_adam = [name for name in weights if not (settings["muon"] and name in hidden and weights[name].ndim > 1)]
    moments = {under_adam[i]: state for i, state in agent["optimizer"]["state"].items()}
    fold = fold_obs_scale if sac else fold_motion
    changed = fold(agent["online"], settings)
    fold(agent.get("target", {}), settings)
    kept = {i: moments[name] for i, name in enumerate(weights) if name in moments and name not in changed}
    agent["optimizer"] = {"state": kept}
    del agent["momenta"]


def upgrade_settings(state: State, protocol: State) -> State:
    settings, counters = state["settings"], state["counters"]
    new = {name: value for name, value in settings.items() if name not in GONE_SWITCHES | GONE_NUMBERS}
    if state["algorithm"] != "ddpg_continuous":
        new["action_masks"] = False
    if "frame_size" in settings and not any("encoder.layers" in name for name in state["agent"]["online"]):
        new["convs"] = ()  # format 1 flattened every image outside Atari
    if "default_windows" in settings and settings["memory"] != "none":
        new["batch_size"] = settings["batch_size"] or settings["default_windows"]
    if settings.get("final_entropy"):  # the target stays where its fall had brought it
        progress = min(1.0, counters["step"] / counters["planned"])
        new["target_entropy"] += (settings["final_entropy"] - settings["target_entropy"]) * progress
    if protocol.get("game") == "None":  # a wrapped game, whose stickiness format 1 did not read from the emulator
        new["sticky_actions"] = protocol["sticky_actions"]
    return new


def logged_episodes(folder: Path) -> list[tuple[float, int]]:
    log = folder / "episodes.csv"
    rows = csv.DictReader(log.read_text("utf-8-sig").splitlines() if log.exists() else [])
    return [(float(row["return"]), int(float(row["length"]))) for row in rows if row.get("length")]


def new_counters(folder: Path, state: State) -> State:
    """The run's id comes from its old checkpoint, so that a second call gives the same one."""
    lengths = [length for _, length in logged_episodes(folder)]
    digest = hashlib.sha256((folder / "checkpoint.pt").read_bytes())
    counters = {"longest": max(lengths, default=0), "evaluated": state["counters"]["step"], "refill_step": 0}
    return counters | {"id": digest.hexdigest()[:32]}


def upgrade_replay(replay: State, settings: State) -> None:
    """Only DQN's priorities change: from a tree that caught up when it was sampled to one number a row."""
    if tree := replay.pop("priorities", None):
        envs, added = settings["num_envs"], replay["added"][0]
        size = settings["buffer_size"] - settings["buffer_size"] % envs
        first = added - len(replay["oldest_frame"]) * envs
        rows = torch.arange(first, max(first, added - (settings["n_step"] - 1) * envs))
        priority, leaves = torch.zeros(size), tree["levels"][0].flatten()
        priority[rows % size] = torch.where(rows < tree["rows"][1], leaves[rows % size], tree["highest"])
        replay["data"] |= {"priority": priority, "highest": tree["highest"].reshape(1)}


def upgrade_run(folder: Path) -> str:
    path = folder / "checkpoint.pt"
    if read(path)["format_version"] >= 2:
        return "needs no upgrade"
    with filelock.FileLock(folder / ".lock", blocking=False):
        state = read(path)  # again, as its run may have saved before it let go of the lock
        if state["format_version"] >= 2:
            return "needs no upgrade"
        algorithm, settings = state["algorithm"], state["settings"]
        if settings.keys() - SETTINGS.get(algorithm, "").split():
            raise ValueError("it is from an edited copy of a script, and still opens with that copy")
        config = folder / "config.json"
        protocol = json.loads(config.read_text())["protocol"] if config.exists() else {}
        upgrade_agent(state["agent"], algorithm, settings)
        state |= {"format_version": 2, "settings": upgrade_settings(state, protocol)}
        state["counters"] |= new_counters(folder, state)
        if algorithm == "sacd_rnn_pomdp":  # a step's usual reward; rounding gives 0 where rewards are rare
            state["agent"]["rewards"] = [float(round(x / length)) for x, length in logged_episodes(folder)[-10:]]
        state["spaces"] = {name: protocol[name] for name in ("obs_size", "actions") if name in protocol}  # DDPG's
        if protocol.get("first_action") == 0:
            state["spaces"] = {"actions": f"Discrete({protocol['num_actions']})"}

        # The checkpoint is written last: until then the scripts refuse the run, and a second call finishes it.
        if (folder / "replay.pt").exists() and (replay := read(folder / "replay.pt"))["format_version"] == 1:
            upgrade_replay(replay, settings)
            replay |= {"format_version": 2, "id": state["counters"]["id"], "step": state["counters"]["step"]}
            with replacing(folder / "replay.pt") as file:
                torch.save(replay, file)
        with replacing(folder / "checkpoint.format1.pt") as file:
            file.write(path.read_bytes())
        with replacing(path) as file:
            torch.save(state, file)
    off = (False, None)
    dropped = [x for x in ("muon", "advantage_learning", "start_gamma", "start_n_step") if settings.get(x) not in off]
    return "upgraded" + f"; it goes on without {', '.join(dropped)}" * bool(dropped)


def without_gone_flags(flags: list[str]) -> list[str]:
    kept, words = [], iter(flags)
    for word in words:
        name = word.split("=")[0].removeprefix("--").replace("-", "_") if word.startswith("--") else ""
        if name in GONE_NUMBERS and "=" not in word:
            next(words, None)
        if name.removeprefix("no_") not in GONE_SWITCHES | GONE_NUMBERS:
            kept.append(word)
    return kept


def upgrade_sweep(path: Path) -> None:
    """A sweep goes on only under the flags in its record, so those that no longer exist must leave it."""
    entries = json.loads(text := path.read_text())
    for folder, entry in entries.items():
        if (path.parent / folder / "checkpoint.format1.pt").exists():
            entry["flags"] = without_gone_flags(entry["flags"])
    if entries != json.loads(text):
        with replacing(path) as file:
            file.write((json.dumps(entries, indent=1) + "\n").encode())


def migrate(folders: list[Path]) -> None:
    if empty := [str(folder) for folder in folders if not any(folder.rglob("checkpoint.pt"))]:
        sys.exit(f"error: there is no run in {', '.join(empty)}")
    failures = 0
    for folder in folders:
        for path in sorted(folder.rglob("checkpoint.pt")):
            try:
                print(f"{path.parent}: {upgrade_run(path.parent)}", flush=True)
            except (ValueError, OSError) as error:  # a lock that a live run holds is an OSError
                print(f"{path.parent}: not upgraded: {error}", file=sys.stderr)
                failures += 1
        for path in folder.rglob("sweep.json"):
            upgrade_sweep(path)
    if failures:
        sys.exit(f"error: {failures} of the runs could not be upgraded")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, metavar="RUN", help="a run folder, or a folder of them")
    migrate(parser.parse_args().folders)
