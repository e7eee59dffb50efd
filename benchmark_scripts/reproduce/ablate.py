"""Train the speedrun without each of its tricks in turn. The same command continues.

python benchmark_scripts/reproduce/ablate.py runs/ablation
"""

import json
import sys
from pathlib import Path

import tyro

sys.path.append(str(Path(__file__).parent.parent))
from edits import edited
from sweep import sweep

# For each row of the table: its flags, and the edits to a copy of the script.
REMOVALS: dict[str, tuple[str, dict[str, str]]] = {
    "nothing": ("", {}),
    "priorities": ("--priority-alpha 0", {}),
    "advantage learning": ("--advantage-learning 0", {}),
    "dueling": ("", {"return value + advantage - advantage.mean(1, keepdim=True)": "return advantage"}),
    "weight decay": ("--weight-decay 0", {}),
    "histograms": (
        "",
        {
            "BINS, WIDTH = 61,": "BINS, WIDTH = 1,",
            "logits.softmax(-1) @ (centers.sinh() / inflation)": "logits[..., 0]",
            "cross_entropy(of_action(logits, batch.action), histogram(targets))": (
                "huber_loss(of_action(logits, batch.action)[:, 0], targets)"
            ),
        },
    ),
    "normalisation": ("", {"nn.GroupNorm(1, outputs), ": "", "nn.LayerNorm(128), ": ""}),
    "centring": ("", {"x.sub_(self.mean_frame).mul_(8 / 255)": "x.mul_(1 / 255)"}),
    "average": ("--tau 1", {}),
    "falling rate": ("", {"(1 - step / args.total_timesteps)": "0.5"}),
    "Muon": ("--learning-rate 0.001", {"[weight for weight in body if weight.ndim > 1]": "[]"}),
    "n-step": ("--n-step 1", {}),
    "life penalty": ("--life-penalty 0", {}),
}


def main(
    out: Path,
    /,
    tasks: tuple[str, ...] = ("ALE/Pong-v5", "ALE/Seaquest-v5"),
    seeds: tuple[int, ...] = (191,),
    flags: str = "--total-timesteps 160000 --precision fp32 --eval-episodes 10",
) -> None:
    """Write the copies and their experiment, and sweep it.

    Args:
        out: Folder for the copies and the runs.
        tasks: Games to train on.
        seeds: Seeds for each game and removal.
        flags: For every run.
    """
    out.mkdir(parents=True, exist_ok=True)
    lines = [f"seeds = {list(seeds)}", f"flags = {json.dumps(flags)}"]
    for name, (own, edits) in REMOVALS.items():
        (script := out / f"without_{name.replace(' ', '_')}.py").write_text(edited("speedrun_atari", edits.items()))
        entry = {"name": f"without {name}", "script": script.name, "tasks": tasks, "flags": own}
        lines += ["[[runs]]", *(f"{key} = {json.dumps(value)}" for key, value in entry.items())]
    (out / "ablation.toml").write_text("\n".join(lines))
    sweep(out / "ablation.toml", out)


if __name__ == "__main__":
    try:
        tyro.cli(main, description=__doc__)
    except KeyboardInterrupt:
        sys.exit(130)
