"""Keeps a script's command line and run folder, and starts at once. Each of its ten episodes scores --score.

Halfway, a run that scores under --wait-below waits until the file `gate` exists. A negative score is a crash.
"""

import argparse
import json
import os
import signal
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
for flag in ("--env-id", "--seed", "--run-dir", "--resume", "--threads"):
    parser.add_argument(flag)
for flag in ("--score", "--wait-below"):
    parser.add_argument(flag, type=float, default=0)
args, stops = parser.parse_args(), []
signal.signal(signal.SIGTERM, lambda *_: stops.append(1))
folder = Path(args.resume or args.run_dir)
if not args.resume:
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"settings": vars(args) | {"total_timesteps": 10}}))
    (folder / "episodes.csv").write_text("step,seconds,return,length\n")
    (folder / "checkpoint.pt").write_text("0")
(folder / "script.py").write_bytes(Path(__file__).read_bytes())
settings = json.loads((folder / "config.json").read_text())["settings"]
if settings["score"] < 0:
    sys.exit("error: the score is negative")
for step in range(int((folder / "checkpoint.pt").read_text()), 10):
    while step == 5 and settings["score"] < settings["wait_below"] and not Path("gate").exists():
        if stops:
            (folder / "checkpoint.pt").write_text(str(step))
            (folder / "replay.pt").touch()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a repeated signal meets a script that is shutting down
            signal.raise_signal(signal.SIGTERM)
        (folder / "waiting").touch()
        time.sleep(0.02)
    with (folder / "episodes.csv").open("a") as file:
        print(step + 1, step + 1, settings["score"], 1, sep=",", file=file)
machine = {"cpus": sorted(os.sched_getaffinity(0)), "gpu": os.getenv("CUDA_VISIBLE_DEVICES"), "threads": args.threads}
score = settings["score"] + int(settings["seed"]) / 10**6
(folder / "result.json").write_text(json.dumps({"steps": 10, "seconds": 10, "eval_mean": score} | machine))
