"""One score across Atari games: the interquartile mean, with a stratified bootstrap (Agarwal et al., arXiv 2108.13264).

Their library, rliable 1.2, fails to import beside pandas 3, and needs the same number of seeds in every game.
"""

import csv
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

with (Path(__file__).parent.parent / "published/atari_humans.csv").open() as file:  # as dqn_zoo lists them
    HUMANS = {row["game"]: (float(row["random"]), float(row["human"])) for row in csv.DictReader(file)}


def game_and_version(task: str) -> tuple[str, str]:
    """Pong and v5 for ALE/Pong-v5. Each version has its own rules: v5 has sticky actions, and NoFrameskip-v4 none."""
    parts = re.fullmatch(r"(?:ale_py:)?(?:ALE/)?(.*?)((?:NoFrameskip|Deterministic)?-v\d)", task)
    return (parts[1], parts[2].lstrip("-")) if parts else (task, "")


def human_normalised(task: str, score: float) -> float | None:
    """0 is random play and 1 a human's. None for a task that is not one of the 57 games."""
    if (game := game_and_version(task)[0]) not in HUMANS:
        return None
    random, human = HUMANS[game]
    return (score - random) / (human - random)


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Along the last axis, without the lowest and the highest quarter, each rounded down."""
    count = scores.shape[-1]
    return np.sort(scores)[..., count // 4 : count - count // 4].mean(-1)


def bootstrap(games: Sequence[Sequence[float]], draws: int = 20_000) -> tuple[float, float, float]:
    """The interquartile mean of all runs, and its 95% interval when each game's runs are redrawn from that game."""
    rng = np.random.default_rng(0)
    redrawn = np.concatenate([rng.choice(runs, (draws, len(runs))) for runs in games], 1)
    low, high = np.percentile(interquartile_mean(redrawn), [2.5, 97.5])
    return float(interquartile_mean(np.concatenate(games))), float(low), float(high)
