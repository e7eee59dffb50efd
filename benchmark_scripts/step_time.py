"""Where a step's time goes in any script, or a copy of one. The flags are the script's own. Use a quiet machine.

python benchmark_scripts/step_time.py my.py --preset fast --total-timesteps 10000
"""

import sys
from contextlib import redirect_stdout
from pathlib import Path

from toolkit import phases
from toolkit.scripts import import_script


def one_script(path: Path, flags: list[str]) -> None:
    """Train a script or a copy of one, and print the share of a step in each phase of its loop. No run is kept."""
    if not path.is_file():
        sys.exit(f"error: {path} is not a file")
    script = import_script(path.resolve())
    try:
        with redirect_stdout(sys.stderr):
            row = phases.measure(script, flags)
    except script.UsageError as error:
        sys.exit(f"error: {error}")
    line = "a step takes {step_ms:.3g} ms: environment {env:.0f}%, acting {act:.0f}%, learning {learn:.0f}%"
    print(line.format(**row))


if __name__ == "__main__":
    if not sys.argv[1:] or sys.argv[1].startswith("-"):
        print(__doc__)
        sys.exit(0 if {"-h", "--help"} & set(sys.argv) else 2)
    one_script(Path(sys.argv[1]), sys.argv[2:])
