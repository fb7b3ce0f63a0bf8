"""A kernel's calling convention, under the name by which TileLang's users read and patch it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.compilation.params import KernelParam, output_positions, params_of
from tilewright.tracing import PrimFunc


class BaseKernelAdapter:
    def __init__(
        self, prim_func: PrimFunc, result_idx: int | Sequence[int] | None, func: Callable[..., Any] | None = None
    ) -> None:
        self.prim_func, self.func = prim_func, func
        self.result_idx = self._legalize_result_idx(result_idx)

    @property
    def params(self) -> list[KernelParam]:
        return params_of(self.prim_func)

    def _legalize_result_idx(self, result_idx: int | Sequence[int] | None) -> list[int]:
        return output_positions(self.prim_func, result_idx)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if self.func is None:
            raise TypeError(f"`{self.prim_func.name}` is not compiled yet")
        return self.func(*inputs, **options)
