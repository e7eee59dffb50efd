"""A simulated CUDA card, so that the scripts' CUDA branches and the `gpu` tests can be rehearsed on a CPU.

Its tensors are CPU tensors with a mark on their storage. It refuses to mix them with others, and lists each transfer.
Its graphs, like real ones, change nothing while they are captured, and then repeat the same operations on the same
memory. It knows nothing of kernels, streams, memory pools or speed.
"""

import warnings
from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__"}
MIXERS = {"copy_", "__getitem__", "__setitem__"}  # they move what they need between devices
UNCHECKED = {"__set__", "__deepcopy__", "_has_compatible_shallow_copy_type", "_parse_to"}


def tensors(x):
    if isinstance(x, list | tuple):
        return [tensor for part in x for tensor in tensors(part)]
    return [x] if isinstance(x, torch.Tensor) else []


def place(x):
    return getattr(x.untyped_storage(), "place", "host")


def marked(result, where):
    for x in tensors(result):
        x.untyped_storage().place = where
    return result


class Card(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.transfers, self.capturing, self.warns, self.clock = [], False, False, 0.0

    def transfer(self, kind):
        if self.capturing:
            raise RuntimeError(f"{kind} during a capture")
        self.transfers.append(kind)
        if self.warns:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        inputs = tensors([args, list(kwargs.values())])
        on_card = [place(x) == "card" for x in inputs]
        if name == "__get__" and func.__self__.__name__ == "device":
            return CUDA if on_card[0] else CPU
        if name in UNCHECKED:
            return (
                marked(func(*args, **kwargs), "card")
                if name == "__deepcopy__" and on_card[0]
                else func(*args, **kwargs)
            )
        target = CPU if name == "cpu" else kwargs.get("device")
        if name == "to" and len(args) > 1 and isinstance(args[1], str | torch.device):
            target, args = args[1], (args[0], CPU, *args[2:])
        elif target is None and func in _device._device_constructors():
            target = _device.CURRENT_DEVICE
        if target is not None:
            return self.create(func, args, kwargs, torch.device(target).type == "cuda")
        if not any(on_card):
            return func(*args, **kwargs)
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert a cuda tensor to numpy")
        if name in READS or (name in MIXERS and not on_card[0]):
            self.transfer("download")
            return func(*args, **kwargs)
        strays = [x for x in inputs if place(x) != "card" and (x.ndim or name in MIXERS)]
        if name in MIXERS:
            index = args[1] if isinstance(args[1], tuple) else [args[1]]
            for _ in [*strays, *(x for x in index if isinstance(x, np.ndarray | list))]:
                self.transfer("upload")
        elif strays:
            raise RuntimeError(f"{name} got tensors on cuda and on the CPU")
        return marked(func(*args, **kwargs), "card")

    def create(self, func, args, kwargs, to_card):
        """Calls that name a device: they make a tensor there, or move one."""
        name = func.__name__
        if "device" in kwargs or name not in ("to", "cpu"):
            kwargs["device"] = CPU
        result = func(*args, **kwargs)
        if name in ("to", "cpu", "tensor", "as_tensor"):
            from_card = isinstance(args[0], torch.Tensor) and place(args[0]) == "card"
            if from_card != to_card:
                self.transfer("upload" if to_card else "download")
                result = result.clone()
            elif not to_card:
                return result
        return marked(result, "card" if to_card else "host")

    def sleep(self, cycles):
        """Keeps the card busy, and not the host."""
        self.clock += cycles / 1e6

    def record_event(self, event):
        self.clock += 1
        event.time = self.clock
        return event

    @contextmanager
    def capture(self, graph, pool=None, stream=None):
        generator, self.capturing = torch.get_rng_state(), True
        try:
            with graph:
                yield
        finally:
            self.capturing = False
        for storage, before in graph.changed.items():
            storage.copy_(before)
        torch.set_rng_state(generator)

    @contextmanager
    def installed(self):
        group = torch._C._group_tensors_by_device_and_dtype

        def group_on_card(lists, *options):
            device = CUDA if place(lists[0][0]) == "card" else CPU
            return {(device, dtype): value for (_, dtype), value in group(lists, *options).items()}

        cuda = {
            "is_available": lambda: True,
            "is_bf16_supported": lambda: True,
            "get_device_name": lambda *_: "simulated",
        }
        cuda |= {"mem_get_info": lambda _: (80 * 2**30,) * 2, "graph_pool_handle": tuple, "_sleep": self.sleep}
        cuda |= {"Stream": nullcontext, "set_stream": lambda _: None, "current_stream": lambda: self}
        cuda |= {"synchronize": lambda: None, "CUDAGraph": Graph, "graph": self.capture, "Event": Event}
        cuda |= {"is_current_stream_capturing": lambda: self.capturing}
        cuda |= {"set_sync_debug_mode": lambda mode: setattr(self, "warns", mode == "warn")}
        with (
            mock.patch.multiple(torch.cuda, **cuda),
            mock.patch.object(torch._C, "_group_tensors_by_device_and_dtype", group_on_card),
            mock.patch.object(torch, "compile", lambda function, **_: function),  # its kernels would bypass a Graph
            self,
        ):
            yield self


class Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def elapsed_time(self, end):
        return end.time - self.time


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.made, self.changed = [], set(), {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        inputs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        given = {x.untyped_storage() for x in tensors([args, list(inputs[1].values())])}
        writes = func._schema.is_mutable and torch.Tag.inplace_view not in func.tags
        if writes:
            self.changed |= {storage: storage.clone() for storage in given - self.made - self.changed.keys()}
        result = func(*args, **kwargs or {})
        outputs = {i: x.detach() for i, x in enumerate(tensors(result)) if x.untyped_storage() not in given}
        self.made |= {x.untyped_storage() for x in outputs.values()}
        if func.namespace == "aten" and (writes or outputs):
            self.operations.append((func, inputs, outputs, torch.is_grad_enabled()))
        return result

    def replay(self):
        with torch._C.DisableTorchFunction():
            for func, (args, kwargs), outputs, grad in self.operations:
                with torch.inference_mode(any(x.is_inference() for x in outputs.values())), torch.no_grad():
                    with torch.set_grad_enabled(grad):  # the LSTM keeps what its gradient needs only then
                        result = tensors(func(*args, **kwargs))
                    for i, output in outputs.items():
                        output.copy_(result[i])
