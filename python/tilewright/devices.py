"""What kernel libraries ask about the GPU, to size their tiles. Without one, the simulated GPU answers."""

from __future__ import annotations

import os
from typing import Any

from tilewright import _core, simulation
from tilewright import target as targets

_UNITS = {"bytes": 1, "kb": 1 << 10, "mb": 1 << 20}
#: The same on every GPU that we support.
_STATIC_SHARED_BYTES, _REGISTERS_PER_BLOCK = 48 << 10, 1 << 16
_MOST_PERSISTING_L2_BYTES = 108  # A CUdevice_attribute.


def _gpu(device: Any) -> _core.Gpu | None:
    """`device` is an index, a torch.device, or None for the current one."""
    current = None if simulation.active_arch() else targets.current_gpu()
    index = device if isinstance(device, int) else getattr(device, "index", None)
    return None if current is None else targets.gpu_at(current if index is None else index)


def _machine(device: Any) -> _core.Target:
    gpu = _gpu(device)
    return targets.machine(targets.default_arch() if gpu is None else f"sm_{gpu.sm}")


def _in_unit(size: int, unit: str) -> int:
    if unit not in _UNITS:
        raise ValueError(f"`format` is one of {', '.join(_UNITS)}, not {unit!r}")
    return size // _UNITS[unit]


def get_num_sms(device_id: int = 0) -> int:
    gpu = _gpu(device_id)
    return simulation.settings().sm_count if gpu is None else gpu.sm_count


def get_device_name(device_id: int = 0) -> str:
    gpu = _gpu(device_id)
    return f"Tilewright simulator ({_machine(device_id).arch})" if gpu is None else gpu.name


def get_shared_memory_per_block(device_id: int = 0, format: str = "bytes") -> int:
    """What a block may declare statically. `get_max_dynamic_shared_memory` is what a kernel can have."""
    return _in_unit(_STATIC_SHARED_BYTES, format)


def get_max_dynamic_shared_size_bytes(device_id: int = 0, format: str = "bytes") -> int:
    """Of a whole multiprocessor."""
    return _in_unit(_core.shared_memory_limits(_machine(device_id))[0], format)


def get_max_dynamic_shared_memory(device: Any = None) -> int:
    """The bytes that one block can have."""
    return _core.shared_memory_limits(_machine(device))[1]


def get_registers_per_block(device_id: int = 0) -> int:
    return _REGISTERS_PER_BLOCK


def get_device_attribute(attr: int, device_id: int = 0) -> int | None:
    """By its number in CUDA's list. None without a GPU, or for a number that the driver does not know."""
    import ctypes

    if _gpu(device_id) is None:
        return None
    value = ctypes.c_int()
    status = ctypes.CDLL("libcuda.so.1").cuDeviceGetAttribute(ctypes.byref(value), attr, device_id)
    return None if status else value.value


def get_persisting_l2_cache_max_size(device_id: int = 0) -> int | None:
    return get_device_attribute(_MOST_PERSISTING_L2_BYTES, device_id)


def get_cuda_device_properties(device_id: int = 0) -> Any:
    """Torch's description of the GPU, or None if it sees none."""
    import torch

    return torch.cuda.get_device_properties(device_id) if torch.cuda.is_available() else None


def get_current_device() -> Any:
    """Where tensors for a kernel belong, in a form that torch takes: a GPU's index, or "cpu"."""
    import torch

    return torch.cuda.current_device() if torch.cuda.is_available() and not simulation.active_arch() else "cpu"


def device_synchronize(device: Any = None) -> None:
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize(device)


def get_available_cpu_count() -> int:
    return len(os.sched_getaffinity(0))


class CUDA:
    """The figures of the GPU that a target stands for."""

    platform, warp_size, reg_cap, smem_cap = "CUDA", 32, _REGISTERS_PER_BLOCK, _STATIC_SHARED_BYTES

    def __init__(self, target: targets.TargetLike = "cuda") -> None:
        self.target = targets.determine_target(target, return_object=True)
        self.sm_version = targets.machine(self.target.attrs["arch"]).sm
        self.compute_capability = str(self.sm_version)
        self.name, self.compute_max_core = get_device_name(), get_num_sms()
