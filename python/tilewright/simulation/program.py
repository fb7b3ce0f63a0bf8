"""Which lowering of a program a simulated call runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tilewright import _core
from tilewright.simulation import journal, recording, settings

if TYPE_CHECKING:
    from tilewright.tracing import PrimFunc


class SimulatedProgram:
    """The very code that a GPU would get, unless it is being watched or probed."""

    def __init__(
        self,
        func: PrimFunc,
        compiled: _core.Compiled,
        outputs: Sequence[int],
        machine: _core.Target,
        lower: Callable[..., _core.Compiled],
    ) -> None:
        """`lower(function, **options)` lowers another function as `compiled` was, but for those options."""
        self._func, self._compiled, self._outputs, self._machine, self._lower = func, compiled, outputs, machine, lower

    def load(self) -> _core.Executable:
        journal.note_launch(self._func.name)
        if recording.is_active() or self._func.breakpoints:
            probed, lowered = self._with_line_probes
            watcher = recording.watch(self._func, probed)
            return self._loaded(lowered, None, watcher)
        if "outside" in settings().report:
            return self._loaded(self._with_bounds_probes)
        unmerged = (lambda: self._unmerged) if self._compiled.merges_blocks else None
        return self._loaded(self._compiled.program, unmerged)

    def _loaded(self, lowered: _core.ir.Function, *helpers: object) -> _core.Executable:
        return _core.load_in_simulator(lowered, self._outputs, self._machine, self._func.function, *helpers)

    def _with_own_blocks(self, function: _core.ir.Function) -> _core.ir.Function:
        return self._lower(function, keep_blocks=True, schedule="").program

    @functools.cached_property
    def _unmerged(self) -> _core.ir.Function:
        return self._with_own_blocks(self._func.function)

    @functools.cached_property
    def _with_bounds_probes(self) -> _core.ir.Function:
        return self._with_own_blocks(_core.with_bounds_probes(self._func.function))

    @functools.cached_property
    def _with_line_probes(self) -> tuple[_core.Probed, _core.ir.Function]:
        probed = _core.with_line_probes(self._func.function)
        return probed, self._with_own_blocks(probed.function)
