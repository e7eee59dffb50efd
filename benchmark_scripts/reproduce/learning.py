"""Train QR-DQN, DQN and PPO on Pong at the reference settings, all at once, for some minutes. Run it again to go on.

python benchmark_scripts/reproduce/learning.py --device cuda
"""

import math
import signal
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import tyro

sys.path.append(str(Path(__file__).parent.parent))
from toolkit.machine import ALGOS, CORES, RESULTS, hardware
from toolkit.tables import Row, read_rows, write_rows


def start(name: str, folder: Path, flags: str) -> subprocess.Popen:
    folder.parent.mkdir(parents=True, exist_ok=True)
    where = "--resume" if (folder / "checkpoint.pt").exists() else "--run-dir"
    with folder.with_suffix(".log").open("w") as file:
        command = [sys.executable, "-u", f"{ALGOS}/{name}_atari.py", *flags.split(), where, str(folder)]
        return subprocess.Popen(command, stdout=file)


def await_set_up(process: subprocess.Popen, folder: Path) -> None:
    while process.poll() is None and not folder.with_suffix(".log").read_text():
        time.sleep(0.1)


def rows_so_far(path: Path) -> list[Row]:
    return read_rows(path) if path.exists() else []


def record(folders: dict[Any, Path], out: Path, machine: str) -> list[Row]:
    rows, games = [], []
    for name, folder in folders.items():
        episodes = rows_so_far(folder / "episodes.csv")
        last = (rows_so_far(folder / "progress.csv") or [{"step": 0, "seconds": 0}])[-1]
        last_ten = statistics.mean([float(x["return"]) for x in episodes[-10:]] or [math.nan])
        rows.append({"script": name, "steps": last["step"], "seconds": last["seconds"], "last_ten": last_ten})
        games += [{"script": name} | episode for episode in episodes]
    write_rows(out, [row | {"hardware": machine} for row in rows])
    if games:
        write_rows(out.with_stem(f"{out.stem}_games"), games)
    return rows


def main(
    device: Literal["cuda", "cpu"] = "cuda",
    minutes: float = 6,
    algorithms: tuple[Literal["qrdqn", "dqn", "ppo"], ...] = ("qrdqn", "dqn", "ppo"),
    runs: Path = Path("runs/learning"),
    out: Path = RESULTS,
) -> None:
    """The runs share the cores and the card, on which they use graphs. Their folders and output go to `runs`."""
    folders, machine = {name: runs / f"{name}_{device}" for name in algorithms}, hardware(device)
    flags = f"--device {device} --threads {max(1, CORES // len(folders))}" + " --cuda-graphs" * (device == "cuda")
    path, processes = out / f"pong_learning_{device}.csv", {}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as waits, ExitStack() as stops:  # all save at once
        for name, folder in folders.items():
            processes[name] = waits.enter_context(start(name, folder, flags))
            stops.callback(processes[name].terminate)
            if device == "cuda":  # so that the next run sees what this one's replay leaves of the card
                await_set_up(processes[name], folder)
        for name, folder in folders.items():
            await_set_up(processes[name], folder)
        deadline = time.monotonic() + 60 * minutes
        while (left := deadline - time.monotonic()) > 0 and any(x.poll() is None for x in processes.values()):
            time.sleep(min(10, left))
            record(folders, path, machine)
    print(*record(folders, path, machine), sep="\n")
    if failed := [name for name, process in processes.items() if process.returncode not in (0, 128 + signal.SIGTERM)]:
        sys.exit(f"error: {', '.join(failed)} failed")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
