"""Three checks that stand in for a GPU, each shown to fail on planted mistakes, and torch.compile."""

import functools
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import TINY, checkpoint, column
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

VARIANTS = {
    "reference": ([4, 84, 84], {}),
    "extras": ([4, 84, 84], {"double": True, "dueling": True, "layer_norm": True, "center_frames": True, "n_step": 3}),
    "vector": ([1, 5], {"kappa": 0.0}),
    "muon": ([4, 84, 84], {"muon": True, "hidden_sizes": (8,)}),
}


class Mistake(AssertionError):
    pass


def build(script, variant, device):
    shape, settings = VARIANTS[variant]
    args, pixels = script.Args(**settings), len(shape) == 3
    buffer = script.ReplayBuffer(20, 2, shape, torch.uint8 if pixels else torch.float32, device)
    for _ in range(5):
        obs, no = np.ones((2, *shape), np.uint8), np.zeros(2, bool)
        buffer.add(script.Transition(obs, np.ones(2, int), np.ones(2), obs, no, no, no))
    stub = mock.patch.object(torch.optim, "Adam") if device == "meta" else nullcontext()  # it cannot run there
    with stub:
        agent = script.Agent(args, shape, 3, torch.device(device))
    if device == "meta":
        agent.optimizer.param_groups = [{"lr": torch.ones((), device=device)}]
    return agent, functools.partial(buffer.sample, 4, args.n_step, 0.9)


class NoHostCalls(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        if name in {"item", "cpu", "numpy", "tolist", "tensor", "as_tensor", "__bool__", "__float__", "__int__"}:
            raise Mistake(name)
        if name in {"__getitem__", "__setitem__"}:
            for index in args[1] if isinstance(args[1], tuple) else [args[1]]:
                if isinstance(index, list | np.ndarray) or getattr(index, "dtype", None) == torch.bool:
                    raise Mistake("list index or boolean mask")
        return func(*args, **kwargs or {})


class NoDataDependence(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        dynamic = torch.Tag.dynamic_output_shape in func.tags and func is not torch.ops.aten.index.Tensor
        if dynamic or torch.Tag.data_dependent_output in func.tags:
            raise Mistake(func)
        return func(*args, **kwargs or {})


class NoCpuOperands(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(isinstance(x, torch.Tensor) and x.is_cpu for x in tree_leaves((args, kwargs))):
            raise Mistake(func)
        return func(*args, **kwargs or {})


class Recorder(TorchDispatchMode):
    """What a CUDA graph would freeze: ops, scalars, shapes, and the addresses of tensors made outside it."""

    def __init__(self):
        super().__init__()
        self.trace, self.alive, self.made = [], [], set()

    def describe(self, x):
        if not isinstance(x, torch.Tensor):
            return repr(x)
        address = x.untyped_storage().data_ptr()
        return x.shape, x.dtype, x.storage_offset(), None if address in self.made else address

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, inputs = func(*args, **kwargs or {}), tree_leaves((args, kwargs))
        if func.namespace == "aten":
            self.trace.append((func, [self.describe(x) for x in inputs]))
            old, new = (
                {x.untyped_storage().data_ptr() for x in xs if isinstance(x, torch.Tensor)}
                for xs in (inputs, tree_leaves(result))
            )
            self.made |= new - old
            self.alive.append((inputs, result))  # so that no address is used twice
        return result


def check_no_sync(agent, sample):
    agent.update(batch := sample())
    with NoHostCalls(), NoDataDependence():
        agent.update(batch)
        agent.act(sample().obs)


def check_no_cpu_tensor(agent, sample):
    with NoCpuOperands():
        batch = sample()
        outputs = [agent.act(batch.obs), *agent.update(batch).values()]
    assert all(x.is_meta for x in outputs)


def check_replayable(agent, sample):
    agent.update(batch := sample())
    recorders = [Recorder(), Recorder()]
    for i, recorder in enumerate(recorders):
        agent.optimizer.param_groups[0]["lr"].fill_(1e-4 / (i + 1))  # what the loop does between updates
        agent.sync_target()
        with recorder:
            agent.update(batch)
    if not recorders[0].trace or recorders[0].trace != recorders[1].trace:
        raise Mistake("two updates differ")


DEVICES = {check_no_sync: "cpu", check_no_cpu_tensor: "meta", check_replayable: "cpu"}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("check", DEVICES)
def test_the_script_passes(script, check, variant):
    check(*build(script, variant, DEVICES[check]))


def python_schedule(agent, loss):
    agent.calls = getattr(agent, "calls", 0) + 1
    return loss * agent.calls


def rebound_state(agent, loss):
    agent.average = getattr(agent, "average", loss.detach()) + loss.detach()
    return loss


@pytest.mark.parametrize(
    ("check", "mistake"),
    [
        (check_no_sync, lambda agent, loss: loss * loss.item()),
        (check_no_sync, lambda agent, loss: loss.cpu()),
        (check_no_sync, lambda agent, loss: loss if loss > 0 else -loss),
        (check_no_sync, lambda agent, loss: loss * torch.tensor(2.0)),
        (check_no_sync, lambda agent, loss: loss[None][[0]].sum()),
        (check_no_sync, lambda agent, loss: loss[None][loss[None] > 0].sum()),
        (check_no_sync, lambda agent, loss: loss * loss[None].nonzero().sum()),
        (check_no_cpu_tensor, lambda agent, loss: loss * torch.ones(())),
        (check_no_cpu_tensor, lambda agent, loss: loss[None][torch.arange(1)].sum()),
        (check_replayable, python_schedule),
        (check_replayable, rebound_state),
    ],
)
def test_a_planted_mistake_fails(script, check, mistake):
    agent, sample = build(script, "vector", DEVICES[check])
    honest = agent.loss

    def planted(batch):
        loss, *rest = honest(batch)
        return mistake(agent, loss), *rest

    agent.loss = planted
    with pytest.raises(Mistake):
        check(agent, sample)


def test_tensordict_accepts_the_update(script):
    """Without CUDA the module calls through, which checks only the signature."""
    from tensordict.nn import CudaGraphModule

    agent, sample = build(script, "vector", "cpu")
    batch = sample()
    expected = agent.loss(batch)[0].item()
    assert CudaGraphModule(agent.update, warmup=5)(batch)["td_loss"].item() == expected


def test_a_compiled_run_matches_and_loads_without_compiling(train, spy):
    compiles = spy(torch, "compile")
    for name, flag in (("eager", ""), ("compiled", "--compile")):
        train(f"{TINY} --total-timesteps 80 --log-frequency 20 --run-dir {name} {flag}")
    assert len(compiles) == 1
    assert column("compiled", "progress", "td_loss") == pytest.approx(column("eager", "progress", "td_loss"), rel=1e-4)
    torch.testing.assert_close(checkpoint("compiled")["agent"]["online"], checkpoint("eager")["agent"]["online"])
    assert train("--resume compiled --no-compile --total-timesteps 100")["updates"] == 25
