"""Small things that kernel libraries ask of their compiler."""

from __future__ import annotations

from typing import Any

from tilewright import simulation
from tilewright import target as targets


def cdiv(a: Any, b: Any) -> Any:
    return (a + b - 1) // b


def next_power_of_2(x: int) -> int:
    """The least power of two that is at least `x`."""
    return 1 << max(int(x) - 1, 0).bit_length()


def get_target_compute_version(target: targets.TargetLike = None) -> str:
    """Such as "9.0": of the target's architecture, else of the GPU."""
    arch = targets.named_arch(targets.requested(target))
    major, minor = divmod(targets.machine(targets.default_arch() if arch in (None, "c") else str(arch)).sm, 10)
    return f"{major}.{minor}"


def parse_compute_version(compute_version: str) -> tuple[int, int]:
    major, minor = compute_version.split(".")[:2]
    return int(major), int(minor)


def get_num_sms(device_id: int = 0) -> int:
    """Of a GPU. Where there is none, that of the simulated one."""
    if simulation.active_arch() or targets.current_gpu() is None:
        return simulation.settings().sm_count
    return targets.gpu_at(device_id).sm_count


def get_current_device() -> Any:
    """Where tensors for a kernel belong, in a form that torch takes: a GPU's index, or "cpu"."""
    import torch

    return torch.cuda.current_device() if torch.cuda.is_available() and not simulation.active_arch() else "cpu"


def apply_simplify(program: Any, inline_let: bool = False) -> Any:
    """Every program is simplified as it is compiled, so there is nothing to do beforehand."""
    return program


simplify_prim_func = apply_simplify
