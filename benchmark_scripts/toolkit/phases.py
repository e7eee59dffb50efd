"""Time the phases of any script's loop from outside, by wrapping the methods at which they begin."""

import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from typing import Any
from unittest import mock

import torch

PHASES = ("env", "act", "learn")
BEGINS = {  # a phase lasts until the next one begins. So storing counts as `env`, and logging as `act`
    "Run.next_steps": "learn",
    "Rollout.drain": "learn",
    "Agent.update": "learn",
    "Environments.step": "env",
    "Environments.recv": "env",
    "Run.record_step": "act",
}


class Timeline:
    """Where each phase began. The host runs ahead of a GPU, so there the marks are the card's own."""

    def __init__(self) -> None:
        self.phase, self.marks, self.on_card, self.steps = "", list[tuple[str, Any]](), False, list[int]()

    def begin(self, phase: str) -> None:
        if phase != self.phase:
            event = self.on_card and torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
            self.phase = phase
            self.marks.append((phase, event or time.perf_counter()))

    def milliseconds(self) -> Counter:
        spent = Counter[str]()
        for (phase, start), (_, end) in pairwise(self.marks):
            spent[phase] += start.elapsed_time(end) if self.on_card else 1000 * (end - start)
        return spent


def measure(script: Any, flags: list[str]) -> dict[str, float]:
    """Train in a temporary folder. Returns the milliseconds of a step, and the percentage of them in each phase.

    The clock starts after the first update, which leaves out the warm-up.
    """
    timeline = Timeline()

    def wrapped(method: Callable, phase: str) -> Callable:
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            if phase == "act" and self.updates:
                timeline.on_card = self.agent.device.type == "cuda"
                timeline.steps[1:] = [self.step]
            if timeline.steps:
                timeline.begin(phase)
            return method(self, *args, **kwargs)

        return call

    with ExitStack() as exits:
        for name, phase in BEGINS.items():
            owner, method = getattr(script, name.split(".")[0], None), name.split(".")[1]
            if hasattr(owner, method):
                exits.enter_context(mock.patch.object(owner, method, wrapped(getattr(owner, method), phase)))
        folder = exits.enter_context(tempfile.TemporaryDirectory())
        script.train(script.parse_args([*flags, "--eval-episodes", "0", "--run-dir", folder]))
    if len(timeline.steps) < 2:
        raise script.UsageError("no step followed the first update; raise --total-timesteps")
    if timeline.on_card:
        torch.cuda.synchronize()
    spent, (first, last) = timeline.milliseconds(), timeline.steps
    return {"step_ms": spent.total() / (last - first)} | {x: 100 * spent[x] / spent.total() for x in PHASES}
