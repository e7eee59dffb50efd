"""Make edited copies of the scripts, from pairs of old and new text or from a recipe in the docs."""

import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def edited(script: str, changes: Iterable[Sequence[str]]) -> str:
    source = (ROOT / f"algos/{script}.py").read_text("utf-8")
    for old, new in changes:
        if source.count(old) != 1:
            sys.exit(f"error: {script}.py must hold `{old}` once; mend the edit")
        source = source.replace(old, new)
    return source


def blocks(title: str, language: str) -> list[str]:
    """The code under one heading of the guide."""
    sections = (ROOT / "docs/copy-and-modify.md").read_text("utf-8").split("\n## ")
    (section,) = [text for text in sections if text.startswith(title)]
    return re.findall(rf"```{language}\n(.*?)\n```", section, re.DOTALL)


def recipe(title: str) -> list[list[str]]:
    diffs = [diff.splitlines() for diff in blocks(title, "diff")]
    return [["\n".join(line[1:] for line in diff if line[0] != sign) for sign in "+-"] for diff in diffs]
