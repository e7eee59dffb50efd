"""What test_torchrun.py runs in each of torchrun's two processes. It saves what it finds as RANK.pt."""

import os
import shlex
import signal
from functools import partial
from unittest import mock

import ppo_atari
import ppo_control
import torch
from helpers import CPU, tiny
from torch import distributed


def one_update(script, rows, **settings):
    """The metrics, gradient and state after an update on some of the same 12 rows."""
    torch.manual_seed(0)
    args = script.Args(hidden_sizes=(8,), ent_coef=0.1, **settings)
    obs, columns = torch.randn(12, 3) * 5, torch.randn(3, 12) - 1
    if script is ppo_atari:
        agent, chosen = script.Agent(args, [1, 3], 4, CPU), (torch.arange(12) > 3).float()
        batch = obs[:, None], torch.randint(4, (12,)), *columns, chosen
    else:
        agent, batch = script.Agent(args, 3, script.gym.spaces.Box(-1, 1, (2,)), CPU), (obs, obs[:, :2] / 9, *columns)
        agent.online.normalizer.observe(script.joined(obs[rows]))
    metrics = (script.compiled(agent) if args.compile else agent).update(script.Batch(*(x[rows] for x in batch)))
    return metrics, [x.grad for x in agent.optimizer.param_groups[0]["params"]], agent.online.state_dict()


def trace_only(compile, function, options):
    """Generating code would take half a minute."""
    assert not options["cpp_wrapper"], "Inductor's C++ wrapper fails at a call of torch.distributed"
    return compile(function, backend="aot_eager")


def run(script, flags, stop_at=None):
    """Trains, and returns what this process ended with. Only the second process gets the stop signal."""
    record_step, found = script.Run.record_step, {"obs": []}

    def watched(self, episodes, **schedules):
        if self.step == stop_at and script.RANK == 1:
            signal.raise_signal(signal.SIGTERM)
        found["obs"].append(torch.tensor(self.envs.obs))
        found.update(agent=self.agent.state_dict(), step=self.step, draw=self.rng.random() + torch.rand(()).item())
        record_step(self, episodes, **schedules)

    with (
        mock.patch.object(script.Run, "record_step", watched),
        mock.patch.object(torch, "save", wraps=torch.save) as save,
    ):
        try:
            script.train(script.parse_args(shlex.split(flags)))
        except SystemExit as stop:
            found["status"] = stop.code
    distributed.barrier()
    return found | {"saves": save.call_count}


if __name__ == "__main__":
    rank, results = int(os.environ["RANK"]), {}
    for script in (ppo_control, ppo_atari):
        name, task = script.__name__, "--env-id control_tasks:Images-v0 --center-frames" * (script is ppo_atari)
        flags = f"{tiny(script)} {task or '--env-id control_tasks:Orders-v0'} --num-envs 2 --target-kl 1e-4"
        flags += " --update-epochs 3 --total-timesteps 102 --log-frequency 40 --eval-episodes 1"
        results[name] = {"stopped": run(script, f"{flags} --run-dir {name}", stop_at=36)}
        mock.patch.multiple(distributed, init_process_group=mock.DEFAULT).start()  # it is joined already
        mock.patch("atexit.register").start()
        results[name] |= {"resumed": run(script, f"--resume {name}")}
        results[name] |= {"update": one_update(script, slice(6 * rank, 6 * rank + 6))}
    with mock.patch.object(torch, "compile", partial(trace_only, torch.compile)):
        results["compiled"] = one_update(ppo_control, slice(6 * rank, 6 * rank + 6), compile=True)
    torch.save(results, f"{rank}.pt")
