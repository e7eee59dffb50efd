"""Three checks that stand in for a GPU, each shown to fail on planted mistakes, and torch.compile."""

import copy
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import checkpoint, column, is_atari, is_ddpg, is_dqn, is_speedrun, main_loss, started, tiny
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

SWITCHES = ["double", "dueling", "huber", "prioritized", "layer_norm", "center_frames", "separate_critic"]
VARIANTS = {  # each script takes the settings that it has
    "reference": ([4, 84, 84], {}),
    "extras": (
        [4, 84, 84],
        dict.fromkeys(SWITCHES, True) | {"n_step": 3, "max_grad_norm": 1.0, "weight_decay": 0.1},
    ),
    "vector": ([1, 5], {"kappa": 0.0, "clip_vloss": False, "norm_adv": False}),
    "small": ([4, 84, 84], {"hidden_sizes": (8,), "num_quantiles": 8}),
}
UPLOADS = (torch.ops.aten.lift_fresh.default, torch.ops.aten._to_copy.default)
SWITCHED = {"layer_norm": True, "normalize_obs": True, "dueling": True, "huber": 1.0, "td_lambda": 0.9}
OTHER_VARIANTS = {  # the same names, for SAC-discrete and DDPG
    "reference": {"env_id": "toy_envs:Nested-v0"},
    "extras": SWITCHED | {"memory": "gru", "shared_memory": True},
    "vector": {"memory": "none", "alpha": 0.1},
    "small": SWITCHED | {"env_id": "DelayedCatch", "env_kwargs": {"runs": 1}},
}


class Mistake(AssertionError):
    pass


def sampler(script, args, shape, device, agent):
    """A function that draws the arguments of one update, as the loop does."""
    obs, no = np.ones((2, *shape), np.uint8 if len(shape) == 3 else np.float32), np.zeros(2, bool)
    step, dtype = script.Transition(obs, np.ones(2, int), np.ones(2), obs, no, no, no), torch.from_numpy(obs).dtype
    if not is_dqn(script):
        rollout = script.Rollout(args, shape, dtype, device)
        rollout.add(step, -np.ones(2), np.ones(2), ~no)
        with mock.patch.object(agent, "act", lambda obs: (None, torch.ones(2))):
            batch = rollout.drain(agent)

        def minibatch():
            return [next(script.epochs(args, batch, lambda rows: {"approx_kl": rows.value[0], "rows": rows}))["rows"]]

        return minibatch
    prioritized = getattr(args, "prioritized", False)
    buffer = (script.PrioritizedReplay if prioritized else script.ReplayBuffer)(args, shape, dtype, device)
    for _ in range(5):
        buffer.add(step)

    def draw():
        index, weight = buffer.draw(4, 0.5)
        buffer.prioritize(index, weight)
        return buffer.gather(index, args.n_step, 0.9), weight

    return draw if prioritized else lambda: [buffer.sample(4, args.n_step, 0.9)]


def sequence_sampler(script, args, envs, device):
    buffer, rng = script.SequenceReplay(args, envs.parts, device), np.random.default_rng(0)
    for _ in range(30):
        buffer.add(*envs.step(rng.integers(2, size=1))[0])
    return lambda: buffer.sample(4, rng, device, length=9)


def flat_sampler(script, device):
    buffer = script.FlatReplay(8, 5, 3, device)
    buffer.rows, buffer.added = torch.rand(buffer.rows.shape, device=device), 8
    return lambda: [buffer.sample(4, device)]


def learn(agent, inputs):
    """All that the loop may run on one batch."""
    return [agent.update(*inputs), *([agent.update_actor(*inputs)] if hasattr(agent, "update_actor") else [])]


def act(agent, batch):
    if hasattr(batch, "rows"):
        rows = {name: x[0] for name, x in batch.rows.items()}
        return agent.act(rows, agent.act(rows)[1])[0]
    if hasattr(getattr(agent, "normalizer", None), "observe"):
        agent.normalizer.observe(batch.obs)
    return agent.act(batch.obs)


def build(script, variant, device):
    (shape, settings), device = VARIANTS[variant], torch.device(device)
    sizes = {"num_minibatches": 1, "num_steps": 1, "num_envs": 2, "buffer_size": 40}
    settings = settings | sizes if is_atari(script) else OTHER_VARIANTS[variant] | {"window": 9}
    args = script.Args(**{name: value for name, value in settings.items() if hasattr(script.Args, name)})
    if is_speedrun(script):
        shape, inputs = [4, 64, 64], []
    elif is_atari(script) or is_ddpg(script):
        inputs = [5 if is_ddpg(script) else shape]
    else:
        inputs = [(envs := started(script, args, [1])).parts]
    stub = mock.patch.multiple(torch.optim, Adam=mock.DEFAULT, AdamW=mock.DEFAULT)  # they cannot run on meta
    with stub if device.type == "meta" else nullcontext():
        agent = script.Agent(args, *inputs, 3, device)
    if device.type == "meta":
        agent.optimizer.param_groups = [{"lr": torch.ones((), device=device)}]
    with mock.patch.object(script, "buffer_device", lambda *_: device):  # as if the buffer fitted on a GPU
        if is_atari(script):
            return agent, sampler(script, args, shape, device, agent)
        return agent, flat_sampler(script, device) if is_ddpg(script) else sequence_sampler(script, args, envs, device)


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
        if args and getattr(args[0], "shape", None) == (4, 4) and args[0].dtype == torch.int64 and func in UPLOADS:
            return func(*args, **kwargs or {})  # the bounds of four windows, which are drawn on the host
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
    learn(agent, inputs := sample())
    with NoHostCalls(), NoDataDependence():
        inputs = inputs if hasattr(inputs[0], "rows") else sample()  # windows are drawn on the host, and uploaded
        learn(agent, inputs)
        act(agent, inputs[0])


def check_no_cpu_tensor(agent, sample):
    with NoCpuOperands():
        outputs = tree_leaves([act(agent, sample()[0]), learn(agent, sample())])
    assert all(x.is_meta for x in outputs)


def check_replayable(agent, sample):
    learn(agent, inputs := sample())
    recorders = [Recorder(), Recorder()]
    for i, recorder in enumerate(recorders):
        if hasattr(agent.args, "anneal_lr") or hasattr(agent, "momenta"):  # what the loop does between updates
            agent.optimizer.param_groups[0]["lr"].fill_(1e-4 / (i + 1))
        if hasattr(agent, "sync_target"):
            agent.sync_target()
        with recorder:
            learn(agent, inputs)
    if not recorders[0].trace or recorders[0].trace != recorders[1].trace:
        raise Mistake("two updates differ")


DEVICES = {check_no_sync: "cpu", check_no_cpu_tensor: "meta", check_replayable: "cpu"}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("check", DEVICES)
def test_the_script_passes(script, check, variant):
    check(*build(script, variant, DEVICES[check]))


@pytest.mark.scripts("speedrun_atari")
@pytest.mark.parametrize("check", DEVICES)
def test_the_speedrun_passes(script, check):
    check(*build(script, "reference", DEVICES[check]))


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

    def planted(*inputs):
        loss, *rest = honest(*inputs)
        return mistake(agent, loss), *rest

    agent.loss = planted
    with pytest.raises(Mistake):
        check(agent, sample)


def test_tensordict_accepts_the_update(script):
    """Without CUDA the module calls through, which checks only the signature."""
    from tensordict.nn import CudaGraphModule

    agent, sample = build(script, "vector", "cpu")
    inputs = sample()
    expected = copy.deepcopy(agent).update(*inputs)
    torch.testing.assert_close(CudaGraphModule(agent.update, warmup=5)(*inputs), expected)


def test_a_compiled_run_matches_and_loads_without_compiling(script, train, spy):
    compiles = spy(torch, "compile")
    for name, flag in (("eager", ""), ("compiled", "--compile")):
        train(f"{tiny(script)} --total-timesteps 80 --log-frequency 20 --run-dir {name} {flag}")
    compiled_part = "critic_gradients" if script.__name__ == "ddpg_continuous" else "loss"
    assert [function.__name__ for (function,) in compiles].count(compiled_part) == 1
    compiled, eager = (column(name, "progress", main_loss(script)) for name in ("compiled", "eager"))
    assert compiled == pytest.approx(eager, rel=1e-4)
    torch.testing.assert_close(checkpoint("compiled")["agent"]["online"], checkpoint("eager")["agent"]["online"])
    assert train("--resume compiled --no-compile --total-timesteps 100")["updates"] == 25


def test_denormal_floats_count_as_zero(script):
    torch.set_flush_denormal(False)
    denormal = torch.tensor(1e-40)
    assert (denormal * 1e30).item() > 0
    script.set_up(script.Args(device="cpu", threads=1), *[False] * is_atari(script))
    assert (denormal * 1e30).item() == 0
