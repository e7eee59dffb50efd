"""The copy-and-modify guide, applied as it is written."""

import math
import re
import runpy
import shlex
import subprocess
from pathlib import Path

import pytest
from helpers import ROOT
from torch import tensor


def test_the_guide_makes_a_munchausen_dqn_that_learns():
    guide = (ROOT / "docs/copy-and-modify.md").read_text()
    copy, command = re.findall(r"```sh\n(.*?)\n```", guide, re.DOTALL)
    Path("algos").symlink_to(ROOT / "algos")
    subprocess.run(shlex.split(copy), check=True)
    _, name, *flags = shlex.split(command)
    source = Path(name).read_text()
    for block in re.findall(r"```diff\n(.*?)\n```", guide, re.DOTALL):
        old, new = ("\n".join(line[1:] for line in block.splitlines() if line[0] != sign) for sign in "+-")
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    Path(name).write_text(source)

    script = runpy.run_path(name)
    batch = script["Batch"](None, tensor([0, 0]), tensor([1.0, 1.0]), None, tensor([0.5, 0.0]))
    targets = script["munchausen_targets"](batch, tensor([[1.0, 1], [0, 9]]), tensor([[2.0, 2], [5, 5]]), 0.5, 0.9)
    assert targets.tolist() == pytest.approx([1 - 0.45 * math.log(2) + 0.5 * (2 + 0.5 * math.log(2)), 1 - 0.9])
    result = script["train"](script["parse_args"]([*flags, "--device", "cpu", "--threads", "1"]))
    assert result["eval_mean"] > 120  # random play lasts about 22 steps
