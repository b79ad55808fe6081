"""A device that is not the CPU and holds no data. Like a GPU, it refuses to compute with a CPU tensor.

Registering it can't be undone, so it needs a process of its own.
"""

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

KIND = "standin"
_MOVES = (torch.ops.aten._to_copy.default, torch.ops.aten.empty_like.default)


class _Stream(torch.cpu.Stream):
    def record_event(self):
        return torch.cpu.Event()


class _Module(_DummyBackendModule):
    """Streams and events are the CPU's, which do nothing."""

    Stream, Event = _Stream, torch.cpu.Event
    current_stream, stream = staticmethod(_Stream), staticmethod(torch.cpu.stream)
    set_device = synchronize = staticmethod(lambda *_: None)
    get_amp_supported_dtype = staticmethod(lambda: [torch.bfloat16, torch.float16])


class FakeDevice(TorchDispatchMode):
    """Under it, CPU tensors stay real. Whatever is read from the device is all ones, and counted."""

    def __init__(self):
        super().__init__()
        _setup_privateuseone_for_python_backend(KIND, _Module())
        FakeTensor.tolist = lambda tensor: tensor.cpu().tolist()  # one read, as on a GPU, and not one for each element
        torch.autograd.set_multithreading_enabled(False)
        self.device, self.reads, self.operations = torch.device(KIND, 0), 0, 0
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented  # a DTensor comes back here as its local tensors
        if func is torch.ops.prim.device.default:
            return func(*args)
        target = kwargs.get("device")
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        on_device = [tensor for tensor in tensors if isinstance(tensor, FakeTensor) and tensor.fake_mode is self._fake]
        if not on_device and (target is None or target.type != KIND):
            return func(*args, **kwargs)
        self.operations += 1
        if func is torch.ops.aten._local_scalar_dense.default:
            self.reads += 1
            return 1
        if func is torch.ops.aten._to_copy.default and target == torch.device("cpu"):
            self.reads += 1
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        is_copy = func in (*_MOVES, torch.ops.aten.copy_.default)
        on_cpu = [tensor for tensor in tensors if tensor.device.type == "cpu" and tensor.ndim]
        assert is_copy or not on_cpu, f"{func} mixes a CPU tensor in"
        if func in _MOVES and not on_device:
            args = (self._fake.from_tensor(args[0].clone()),)
        with self._fake:
            return func(*args, **kwargs)
