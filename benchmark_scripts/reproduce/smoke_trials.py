"""Run smoke.py on each unedited script with ten seeds, and on the faults and honest variants of smoke_edits.toml.

python benchmark_scripts/reproduce/smoke_trials.py
"""

import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args

import tyro

sys.path.append(str(Path(__file__).parent.parent))
from edits import edited, recipe
from smoke import outcomes
from toolkit.machine import RESULTS, hardware
from toolkit.subject import FAMILIES, Subject
from toolkit.tables import write_rows

Kind = Literal["unedited", "honest", "fault"]
EDITS = tomllib.loads(Path(__file__).with_name("smoke_edits.toml").read_text("utf-8"))


def copies(kind: Kind) -> Iterator[tuple[str, str, str]]:
    """The name, script and source of each."""
    for entry in EDITS.get(kind, [{"name": "", "scripts": FAMILIES}]):
        for script in entry["scripts"]:
            changes = recipe(entry["recipe"]) if "recipe" in entry else entry.get("edits", [])
            yield entry["name"], script, edited(script, changes)


def main(
    kinds: tuple[Kind, ...] = get_args(Kind),
    named: str = "",
    seeds: tuple[int, ...] = tuple(range(1, 11)),
    out: Path = RESULTS,
) -> None:
    """An edited copy gets the first seed alone. `named` is a part of a name or script. A false alarm gives status 1."""
    rows = []
    for kind in kinds:
        for name, script, source in (copy for copy in copies(kind) if named in " ".join(copy[:2])):
            for seed in seeds if kind == "unedited" else seeds[:1]:
                with tempfile.TemporaryDirectory() as folder:
                    (path := Path(folder, "copy.py")).write_text(source, "utf-8")
                    began, found = time.monotonic(), dict(outcomes(Subject(path, [], seed, Path(folder))))
                failures = {check: outcome.text for check, outcome in found.items() if outcome.status == "FAIL"}
                row = {"kind": kind, "name": name, "script": script, "seed": seed, "failed": " ".join(failures)}
                rows.append(row | {"seconds": round(time.monotonic() - began), "hardware": hardware("cpu")})
                alarms = () if kind == "fault" else failures.values()
                print(*row.values(), f"{rows[-1]['seconds']} s", *alarms, sep=" | ", flush=True)
                write_rows(out / f"smoke_{kind}.csv", [row for row in rows if row["kind"] == kind])
    if any(row["failed"] for row in rows if row["kind"] != "fault"):
        sys.exit("error: a sound script failed")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
