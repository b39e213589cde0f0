"""A second device, which computes on the CPU and is as strict as a GPU.

It refuses float64, tensors of two devices in one operation, and NumPy. It has a generator of its
own. Registering it lasts for the whole process, so each test that uses it starts a new one.
"""

import contextlib

import torch
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

KIND = "second"
aten = torch.ops.aten
# These take indices from the CPU, or are what crosses over.
MIXING = {aten.copy_, aten._to_copy, aten.index, aten.index_put_, aten._index_put_impl_}
largest_copy_to_the_host = [0]


class Backend(_DummyBackendModule):
    generator = torch.Generator()

    def manual_seed(self, seed):
        self.generator.manual_seed(seed + 1)

    manual_seed_all = manual_seed

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)


class Far(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        if inner.dtype == torch.float64:
            raise TypeError("This device has no float64.")
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        with torch.inference_mode(inner.is_inference()):
            tensor = cls._make_wrapper_subclass(
                cls, inner.shape, dtype=inner.dtype, device=f"{KIND}:0", **layout
            )
        tensor.inner = inner
        return tensor

    def tolist(self):
        return self.inner.tolist()

    def __repr__(self):
        return f"Far({self.inner})"

    def __reduce_ex__(self, protocol):
        return self.inner.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copy = Far(self.inner.clone()).requires_grad_(self.requires_grad)
        vars(copy).update({k: v for k, v in vars(self).items() if k != "inner"})
        return memo.setdefault(id(self), copy)

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return run(operation, args, kwargs or {})


def run(operation, args, kwargs):
    if operation.overloadpacket is aten.to:  # It arrives whole only in inference mode.
        with Operations():
            return operation.decompose(*args, **kwargs)
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    far = {id(each.inner): each for each in tensors if isinstance(each, Far)}
    wanted = kwargs.get("device")
    is_far = bool(far) if wanted is None else wanted.type == KIND
    if not (far or is_far):
        return operation(*args, **kwargs)
    is_mixed = any(each.ndim and not isinstance(each, Far) for each in tensors)
    if far and is_mixed and (operation.overloadpacket not in MIXING or not is_far):
        raise RuntimeError(f"{operation} has got tensors of two devices.")
    if operation.overloadpacket is aten.index and not isinstance(args[0], Far):
        raise RuntimeError("A tensor on the CPU is indexed by one on the device.")
    if operation.overloadpacket is aten.copy_:
        is_far = isinstance(args[0], Far)
    if not is_far:
        sizes = (each.inner.nbytes for each in far.values())
        largest_copy_to_the_host[0] = max(*largest_copy_to_the_host, *sizes)
    args, kwargs = tree_map_only(Far, lambda each: each.inner, (args, dict(kwargs)))
    if wanted is not None:
        kwargs["device"] = torch.device("cpu")
    draws = torch.Tag.nondeterministic_seeded in operation.tags
    with own_generator() if draws else contextlib.nullcontext():
        result = operation(*args, **kwargs)
    if operation._schema.is_mutable:
        return tree_map_only(torch.Tensor, lambda each: far.get(id(each), each), result)
    return tree_map_only(torch.Tensor, Far, result) if is_far else result


@contextlib.contextmanager
def own_generator():
    before = torch.get_rng_state()
    torch.set_rng_state(Backend.generator.get_state())
    yield
    Backend.generator.set_state(torch.get_rng_state())
    torch.set_rng_state(before)


class Operations(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return run(operation, args, kwargs or {})


class Constructors(TorchFunctionMode):
    """These build a tensor from Python's numbers, out of sight of the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function in (torch.tensor, torch.as_tensor) and (device := kwargs.pop("device", None)):
            return function(*args, **kwargs).to(device)
        if function is torch.Tensor.__setitem__ and isinstance(args[2], int | float):
            args = (*args[:2], torch.tensor(args[2], dtype=args[0].dtype).to(args[0].device))
        return (gru_cell if function is torch.gru_cell else function)(*args, **kwargs)


def gru_cell(inputs, hidden, input_weight, hidden_weight, input_bias, hidden_bias):
    """PyTorch expects a fused kernel of any device but the CPU."""
    new = torch.addmm(input_bias, inputs, input_weight.T).chunk(3, 1)
    old = torch.addmm(hidden_bias, hidden, hidden_weight.T).chunk(3, 1)
    reset, keep = ((new[gate] + old[gate]).sigmoid() for gate in (0, 1))
    return (1 - keep) * (new[2] + reset * old[2]).tanh() + keep * hidden


class Second(Accelerator):
    def setup_device(self, device): ...
    def teardown(self): ...

    parse_devices = staticmethod(lambda devices: 1)
    get_parallel_devices = staticmethod(lambda devices: [torch.device(KIND, 0)])
    auto_device_count = staticmethod(lambda: 1)
    is_available = staticmethod(lambda: True)
    name = staticmethod(lambda: KIND)


def placement():
    """The arguments that put a Trainer on the device."""
    return {"accelerator": Second(), "strategy": SingleDeviceStrategy(torch.device(KIND, 0))}


@contextlib.contextmanager
def paused():
    """For a tracer, which brings modes of its own. The device's tensors still work."""
    with _disable_current_modes():
        yield


def with_the_device(work, *arguments):
    _setup_privateuseone_for_python_backend(KIND, Backend())
    torch.autograd.set_multithreading_enabled(False)
    with Constructors(), Operations():
        work(*arguments)
