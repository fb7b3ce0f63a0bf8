"""Stand-ins for `torch.cuda`, which describe the simulated GPU."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.nn.attention
import torch.utils._device

from tilewright import _core
from tilewright.errors import UnsupportedError
from tilewright.simulation import disown_timings, settings
from tilewright.simulation.torch_tensors import GPU, GPU_IN_DISGUISE, PretendGpuMode, is_gpu, keep_on_host

_MEMORY = 80 << 30


def _properties(device: object = None) -> SimpleNamespace:
    target = _core.Target.cuda(settings().arch)
    shared_per_sm, shared_per_block = _core.shared_memory_limits(target)
    return SimpleNamespace(
        name=f"Tilewright simulator ({target.arch})",
        major=target.sm // 10,
        minor=target.sm % 10,
        multi_processor_count=settings().sm_count,
        total_memory=_MEMORY,
        L2_cache_size=50 << 20,
        warp_size=32,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=shared_per_block,
        shared_memory_per_multiprocessor=shared_per_sm,
    )


def _returning(value: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _all_returning(names: str, value: object) -> dict[str, Any]:
    """A function for each name: torch's compiler, which its optimisers import, tells them apart by identity."""
    return {name: _returning(value) for name in names.split()}


def _synchronize(*args: object, **kwargs: object) -> None:
    """A dependent launch that comes after this cannot overlap the kernel before."""
    _core.finish_simulated_launches()


class _Event:
    """Work is done by the time that its call returns, so an event is a reading of the host's clock."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        self._time = time.perf_counter()

    def record(self, stream: object = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: _Event) -> float:
        disown_timings()
        return (end._time - self._time) * 1e3

    query = _returning(True)
    synchronize = _synchronize
    wait = _returning(None)


class _Scope(contextlib.nullcontext):  # type: ignore[type-arg]
    """Chooses among devices or streams that are all the same."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(self)


class _Stream(_Scope):
    cuda_stream = 0
    device = GPU

    def record_event(self, event: _Event | None = None) -> _Event:
        event = event or _Event()
        event.record()
        return event

    query = _returning(True)
    synchronize = _synchronize
    wait_event = wait_stream = _returning(None)


class _Graph:
    def __init__(self, *args: object, **kwargs: object) -> None:
        raise UnsupportedError("a CUDA graph cannot be simulated: call the kernels directly")


def _cuda_stand_ins() -> dict[str, object]:
    no_effect = (
        "init set_device set_stream empty_cache set_per_process_memory_fraction reset_peak_memory_stats "
        "reset_max_memory_allocated"
    )
    zero = "current_device memory_allocated memory_reserved max_memory_allocated max_memory_reserved"
    return {
        **_all_returning(no_effect, None),
        **_all_returning(zero, 0),
        **_all_returning("is_available is_bf16_supported", True),
        **_all_returning("current_stream default_stream", _Stream()),
        "synchronize": _synchronize,
        # The GPU's random numbers come from the CPU's generator.
        "manual_seed": lambda seed: torch.default_generator.manual_seed(seed),
        "manual_seed_all": lambda seed: torch.default_generator.manual_seed(seed),
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda new_state, device=None: torch.set_rng_state(new_state),
        "is_current_stream_capturing": _returning(False),
        "device_count": _returning(1),
        "mem_get_info": _returning((_MEMORY, _MEMORY)),
        "get_device_properties": _properties,
        "get_device_name": lambda device=None: _properties().name,
        "get_device_capability": lambda device=None: (_properties().major, _properties().minor),
        "Event": _Event,
        "Stream": _Stream,
        "CUDAGraph": _Graph,
        "device": _Scope,
        "stream": lambda stream: _Scope(),
    }


_RealGenerator = torch.Generator


class _GeneratorType(type(_RealGenerator)):  # type: ignore[misc]
    def __call__(cls, device: object = "cpu") -> Any:
        return _RealGenerator("cpu" if is_gpu(device) else device)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _RealGenerator)


def _uncompiled(model: Any = None, **options: object) -> Any:
    return _uncompiled if model is None else model


def _pretending(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any) -> Any:
        with PretendGpuMode():
            return function(*args)

    return call


@contextlib.contextmanager
def _any_backend(*args: object, **kwargs: object) -> Iterator[None]:
    yield


@contextlib.contextmanager
def pretend_to_have_gpu() -> Iterator[None]:
    device_context = torch.utils._device.DeviceContext
    backward = torch.autograd.function.BackwardCFunction
    set_device, from_numpy = device_context.__init__, torch.from_numpy
    autocast, start_thread = torch.autocast.__init__, threading.Thread.start
    restore = torch.serialization.default_restore_location

    def autocast_on_cpu(self: Any, device_type: str, dtype: object = None, *args: Any, **kwargs: Any) -> None:
        if is_gpu(device_type):
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        autocast(self, device_type, dtype, *args, **kwargs)

    # A mode belongs to one thread.
    def start_pretending(thread: Any) -> None:
        thread.run = _pretending(thread.run)
        start_thread(thread)

    def set_default_device(self: Any, device: object) -> None:
        set_device(self, GPU_IN_DISGUISE if is_gpu(device) else device)

    replacements: dict[Any, dict[str, Any]] = {
        torch.cuda: _cuda_stand_ins(),
        torch.cuda.nvtx: _all_returning("range_push range_pop range_start range_end", 0),
        torch.accelerator: {"synchronize": _synchronize},
        torch.Tensor: _all_returning("record_stream", None),  # It would refuse the stream before the mode saw it.
        torch.nn.attention: {"sdpa_kernel": _any_backend},
        torch.serialization: {
            "default_restore_location": lambda storage, device: restore(storage, "cpu" if is_gpu(device) else device)
        },
        torch.autocast: {"__init__": autocast_on_cpu},
        threading.Thread: {"start": start_pretending},
        torch: {
            "compile": _uncompiled,
            "Generator": _GeneratorType("Generator", (), {}),
            "from_numpy": lambda array: keep_on_host(from_numpy(array)),
        },
        device_context: {"__init__": set_default_device},
        # torch leaves the mode for the whole of `backward()`, which may call the program's own code.
        backward: {"apply": _pretending(backward.apply)},
    }
    with contextlib.ExitStack() as stack:
        for owner, attributes in replacements.items():
            stack.enter_context(mock.patch.multiple(owner, **attributes))
        stack.enter_context(PretendGpuMode())
        yield
