"""Three checks that stand in for a GPU, on all that the real loop captures. Each fails on planted mistakes."""

from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from card import Card
from helpers import SCRIPTS, checkpoint, column, is_ddpg, main_loss, off_policy, tiny, tiny_atari, without_memory
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from variants import CASES, flags


class Mistake(AssertionError):
    pass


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
        if dynamic or torch.Tag.data_dependent_output in func.tags or func is torch.ops.aten.lift_fresh.default:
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


class MetaReadsZeros(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        if name in ("cpu", "__bool__") and args[0].is_meta:
            args = [torch.zeros(args[0].shape, dtype=args[0].dtype)]
        if name == "__setitem__" and args[0].is_cpu and getattr(args[2], "is_meta", False):
            return None
        return func(*args, **kwargs or {})


def run_under(check, script, train, command, warm_up=3):
    """Trains. After a function's first calls with the same key, when it would be captured, `check` makes the call."""
    checked, checking = set(), []

    def graphed(function, agent, device):
        calls = defaultdict(int)

        def call(*inputs):
            key = function, repr(tree_map_only(torch.Tensor, torch.Tensor.size, inputs))
            calls[key] += 1
            if calls[key] <= warm_up or checking:
                return function(*inputs)
            checked.add(getattr(function, "func", function).__name__)
            checking.append(function)
            result = check(key, function, inputs)
            checking.clear()
            return result

        return call

    with mock.patch.object(script, "graphed", graphed):
        train(f"{command} --cuda-graphs")
    assert checked >= {"act", "learn" if off_policy(script) else "update"}


def check_no_sync(script, train, command):
    def check(key, function, inputs):
        with NoHostCalls(), NoDataDependence():
            return function(*inputs)

    with Card().installed():
        run_under(check, script, train, command)


def check_no_cpu_tensor(script, train, command):
    def check(key, function, inputs):
        with NoCpuOperands():
            outputs = function(*inputs)
        assert all(x.is_meta for x in tree_leaves(outputs) if x is not None)
        return outputs

    def optimizer(weights, lr, **_):  # fused Adam cannot run on meta
        return mock.Mock(param_groups=[{"lr": lr, "params": list(weights)}])

    def on_meta(agent, *inputs):
        init(agent, *(torch.device("meta") if isinstance(x, torch.device) else x for x in inputs))

    init, make_agent = script.Agent.__init__, script.make_agent
    machine = {"make_agent": lambda args, envs: make_agent(replace(args, device="cpu", cuda_graphs=False), envs)}
    machine["buffer_device"] = lambda _, device, cure: device
    with (
        mock.patch.multiple(script, **machine),
        mock.patch.object(script.Agent, "__init__", on_meta),
        mock.patch.multiple(script.Run, log=mock.DEFAULT, checkpoint=mock.DEFAULT, suspend=lambda *_: None),
        mock.patch.multiple(torch.optim, Adam=optimizer, AdamW=optimizer),
        MetaReadsZeros(),
    ):
        run_under(check, script, train, f"{command} --total-timesteps 16", warm_up=0)


def check_replayable(script, train, command):
    first = {}

    def check(key, function, inputs):
        recorder = Recorder()
        with recorder:  # the inputs count as the graph's own memory, as `graphed` copies them there
            outputs = function(*tree_map_only(torch.Tensor, torch.clone, inputs))
        trace = recorder.trace[sum(isinstance(x, torch.Tensor) for x in tree_leaves(inputs)) :]
        if not trace or trace != first.setdefault(key, (trace, recorder))[0]:
            raise Mistake("two calls differ")
        return outputs

    with Card().installed():
        run_under(check, script, train, command)


@pytest.mark.parametrize(("script", "variant"), CASES, indirect=["script"])
@pytest.mark.parametrize("check", [check_no_sync, check_no_cpu_tensor, check_replayable])
def test_the_script_passes(script, train, check, variant):
    check(script, train, flags(script, variant))


def python_schedule(agent, loss):
    agent.calls = getattr(agent, "calls", 0) + 1
    return loss * agent.calls


def assigned_number(agent, loss):
    loss.new_ones(2)[torch.arange(1, device=loss.device)] = 0  # the 0 is uploaded
    return loss


def rebound_state(agent, loss):
    agent.average = getattr(agent, "average", loss.detach()) + loss.detach()
    return loss


@pytest.mark.parametrize("method", ["loss", "act"])
@pytest.mark.scripts("ppo_atari")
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
        (check_no_sync, assigned_number),
        (check_no_cpu_tensor, lambda agent, loss: loss * torch.ones(())),
        (check_no_cpu_tensor, lambda agent, loss: loss[None][torch.arange(1)].sum()),
        (check_replayable, python_schedule),
        (check_replayable, rebound_state),
    ],
)
def test_a_planted_mistake_fails(script, train, monkeypatch, check, mistake, method):
    honest = getattr(script.Agent, method)

    def planted(agent, *inputs):
        first, second = honest(agent, *inputs)
        return first + 0 * mistake(agent, first.sum()), second

    monkeypatch.setattr(script.Agent, method, planted)
    with pytest.raises(Mistake):
        check(script, train, flags(script))


@pytest.mark.parametrize(
    ("check", "mistake"),
    [
        (check_no_sync, lambda agent, loss: loss * loss.item()),
        (check_no_cpu_tensor, lambda agent, loss: loss * torch.ones(())),
        (check_replayable, python_schedule),
    ],
)
@pytest.mark.scripts(*SCRIPTS)
def test_each_check_reaches_each_scripts_loss(script, train, monkeypatch, check, mistake):
    honest = script.Agent.loss

    def planted(agent, *inputs):
        loss, rest = honest(agent, *inputs)
        return mistake(agent, loss), rest

    monkeypatch.setattr(script.Agent, "loss", planted)
    with pytest.raises(Mistake):
        check(script, train, flags(script))


@pytest.mark.parametrize(
    ("check", "draw"),
    [
        (check_no_sync, lambda buffer: torch.randint(int(buffer.held), (4,), device=buffer.device)),
        (check_no_cpu_tensor, lambda buffer: torch.zeros(4, dtype=torch.int64).to(buffer.device)),
        (check_replayable, lambda buffer: torch.randint(len(buffer), (4,), device=buffer.device)),
    ],
)
@pytest.mark.scripts("qrdqn_atari")
def test_a_mistake_planted_in_the_sampling_fails(script, train, monkeypatch, check, draw):
    monkeypatch.setattr(script.ReplayBuffer, "sample", lambda self, _, *rest: self.gather(draw(self), *rest))
    with pytest.raises(Mistake):
        check(script, train, flags(script))


@pytest.mark.parametrize(("script", "variant"), CASES, indirect=["script"])
def test_a_step_downloads_once_and_nothing_waits_between_learning_and_the_environments(
    script, train, variant, card, monkeypatch
):
    def noted(owner, name, note):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *x, **y: card.transfers.append(note) or method(*x, **y))

    noted(script.Run, "record_update", "learnt")
    noted(script.Environments, "recv" if hasattr(script.Environments, "recv") else "step", "stepping")
    noted(script.Run, "record_step", "|")
    train(f"{flags(script, variant)} --cuda-graphs --log-frequency 1000" + " --num-steps 99" * (not off_policy(script)))
    steps = " ".join(card.transfers).split("|")[1:-1]
    assert len(steps) >= 29 and all(step.count("download") == 1 for step in steps)
    after_learning = {
        step.partition("learnt")[2].replace("learnt", "").split()[0] for step in steps if "learnt" in step
    }
    assert after_learning == ({"stepping"} if off_policy(script) else set())


def graphed(script, function):
    agent = SimpleNamespace(args=script.Args(cuda_graphs=True), device=torch.device("cuda"))
    return script.graphed(function, agent, agent.device)


@pytest.mark.scripts("qrdqn_atari", "ppo_control")
def test_evaluation_does_not_replay_a_graph_from_training(script, train, card, monkeypatch):
    act, modes = script.Agent.act, []
    monkeypatch.setattr(script.Agent, "act", lambda self, *x: modes.append(self.online.training) or act(self, *x[:1]))
    train(f"{flags(script)} --cuda-graphs --eval-episodes 1")
    assert modes[-4:] == [False] * 4 and modes[0]


@pytest.mark.once
def test_a_graph_is_replayed_for_each_shape_and_python_value_without_running_python(script, card):
    calls, total = [], torch.zeros((), device="cuda")
    add = graphed(script, lambda x, factor: calls.append(factor) or total.add_(x.sum() * factor) + 0)
    cases = [(1, 1), (1, 10), (2, 10)] * 6
    results = [add(torch.full((size,), i, device="cuda"), factor) for i, (size, factor) in enumerate(cases)]
    assert [x.item() for x in results] == np.cumsum(
        [i * size * factor for i, (size, factor) in enumerate(cases)]
    ).tolist()
    assert len(calls) == 3 * 4


@pytest.mark.once
def test_the_plain_calls_get_the_layout_of_the_capture(script, card):
    """Or a compiled function would compile again while it is captured."""
    strides = []
    double = graphed(script, lambda x: strides.append(x.stride()) or 2 * x)
    for _ in range(4):
        double(torch.ones(3, 5, device="cuda")[:, :2])
    assert strides == [(2, 1)] * 4


def test_a_compiled_run_matches_compiles_before_a_capture_and_loads_without_compiling(script, train, spy, monkeypatch):
    """Generating code is slow, so only DDPG does that here. `make gpu` does it for all."""
    if not is_ddpg(script):
        real = torch.compile
        monkeypatch.setattr(torch, "compile", lambda function, **_: real(function, backend="aot_eager"))
    compiles, record_update, frames = spy(torch, "compile"), script.Run.record_update, []

    def counted(run, metrics):
        record_update(run, metrics)
        frames.append(torch._dynamo.utils.counters["frames"]["total"])

    monkeypatch.setattr(script.Run, "record_update", counted)
    small = without_memory(tiny(script)) if hasattr(script.Args, "memory") else tiny(script)
    for name, flag in (("eager", ""), ("compiled", "--compile")):
        frames.clear()
        train(f"{small} --total-timesteps 80 --log-frequency 20 --run-dir {name} {flag}")
    assert 0 < frames[2] == frames[-1]
    assert [function.__name__ for (function,) in compiles].count("update") == 1
    compiled, eager = (column(name, "progress", main_loss(script)) for name in ("compiled", "eager"))
    assert compiled == pytest.approx(eager, rel=1e-4)
    torch.testing.assert_close(checkpoint("compiled")["agent"]["online"], checkpoint("eager")["agent"]["online"])
    assert train("--resume compiled --no-compile --total-timesteps 100")["updates"] == 25


@pytest.mark.scripts("dqn_atari", "ppo_atari", "sacd_rnn_pomdp", "speedrun_atari")
def test_only_a_card_compiles_convolutions_and_memories(script, card, spy, capsys):
    compiles, small = spy(torch, "compile"), (tiny if hasattr(script.Args, "memory") else tiny_atari)(script)
    for device, count in [("cpu", 0), ("cuda", 1)]:
        args = script.parse_args(f"{small} --compile --device {device}".split())
        script.make_agent(args, script.Environments(args))
        assert (len(compiles), "--compile is left off" in capsys.readouterr().out) == (count, not count)


@pytest.mark.once
def test_compiling_loses_no_gradient_where_an_edit_breaks_the_graph(script, train, monkeypatch):
    """Without the check in `compiled`, this run goes on and learns nothing. With it, PyTorch runs that part eagerly."""

    def clipped(self, batch):
        loss, metrics = self.loss(batch)
        self.optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.online.parameters(), 1)
        self.optimizer.step()
        return metrics

    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: real(function, backend="eager"))
    monkeypatch.setattr(script.Agent, "update", clipped)
    for name in ("no-compile", "compile"):
        train(f"{tiny(script)} --total-timesteps 40 --{name} --run-dir {name}")
    torch.testing.assert_close(*(checkpoint(name)["agent"]["online"] for name in ("no-compile", "compile")))


@pytest.mark.scripts("qrdqn_atari", "ddpg_continuous", "sacd_rnn_pomdp")
def test_a_replay_leaves_the_card_in_pieces_and_comes_back_whole(script, card, interrupted, spy, train):
    x = torch.randint(256, (130, 2**20), dtype=torch.uint8)
    pieces = script.pieces(x[:129])
    assert [piece.untyped_storage().nbytes() for piece in pieces] == [43 * 2**20] * 3
    assert [piece.data_ptr() for piece in pieces] == [x[i].data_ptr() for i in (0, 43, 86)]  # no copies
    script.fill_from(pieces, back := torch.zeros_like(x))
    assert torch.equal(back[:129], x[:129]) and not back[129].any()

    runs, loads = spy(script.Run, "suspend"), spy(script, "fill_from")
    interrupted(f"{flags(script)} --run-dir run", 30)
    card.transfers.clear()
    runs[0][0].buffer.state_dict()
    assert not card.transfers
    train("--resume run")
    assert loads and all(x.untyped_storage().resizable() is False for saved, _ in loads for x in saved)  # mapped


def test_denormal_floats_count_as_zero(script, train):
    torch.set_flush_denormal(False)
    denormal = torch.tensor(1e-40)
    assert (denormal * 1e30).item() > 0
    train(f"{tiny(script)} --total-timesteps 1")
    assert (denormal * 1e30).item() == 0
