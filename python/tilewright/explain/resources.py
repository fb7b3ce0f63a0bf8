"""What a kernel takes of an SM, by the device compiler's own count, and why it spills."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from typing import NamedTuple

from tilewright import _core
from tilewright.explain.notes import Note, refusal

_MOST_NAMED_BUFFERS = 4
_COUNTS = re.compile(r"(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) registers", re.DOTALL)


class Figure(NamedTuple):
    name: str
    text: str
    share: float | None = None  #: Of what there is.


@dataclasses.dataclass(frozen=True)
class Resources:
    account: _core.KernelAccount
    machine: _core.Target
    # Of each thread. All are 0 where there is no device compiler to ask.
    stack_bytes: int = 0
    spilled_bytes: int = 0
    registers: int = 0

    @staticmethod
    def read(account: _core.KernelAccount, machine: _core.Target, ptxas_log: str) -> Resources:
        counts = _COUNTS.search(ptxas_log.partition(f"Function properties for {account.name}\n")[2])
        return Resources(account, machine, *map(int, counts.groups() if counts else ()))

    @property
    def occupancy(self) -> _core.Occupancy:
        return _core.occupancy(self.machine, self.account.threads, self.registers, self.account.shared_bytes)

    def figures(self) -> Iterator[Figure]:
        account = self.account
        grid = f"a grid of {' x '.join(account.grid)}" if account.grid else "a grid sized to the GPU"
        yield Figure("launch", f"{account.threads} threads a block, in {grid}")
        yield self._shared_memory()
        if not self.registers:
            yield Figure("registers", "not known without NVRTC, nor are spills and occupancy: see `tilewright doctor`")
            return
        limit = "at launch, and up to {} in a consumer" if self._grows else "of {}"
        registers = f"{self.registers} a thread {limit.format(account.register_limit)}"
        yield Figure("registers", registers, None if self._grows else self.registers / account.register_limit)
        yield Figure("spills", f"{self.spilled_bytes:,} bytes a thread" if self.spilled_bytes else "none")
        held = self.occupancy
        text = f"{held.blocks} block{'s' * (held.blocks != 1)} an SM, {held.warps} of {held.most_warps} warps"
        yield Figure("occupancy", f"{text}, limited by {' and '.join(held.limits)}", held.warps / held.most_warps)

    def notes(self) -> Iterator[Note]:
        if self.spilled_bytes:
            yield self._spill()
        for name, line in self.account.indexed_arrays if self.stack_bytes else ():
            text = f"`{name}` lives in local memory, not registers, as this index is known only at run time"
            yield refusal(line, "stack", text, "index it by T.unroll's variables, or use shared memory")

    @property
    def _grows(self) -> bool:
        """Do some threads take over the registers of others?"""
        return self.account.register_limit > _core.register_limit(self.account.threads, 1)

    def _shared_memory(self) -> Figure:
        used, limit = self.account.shared_bytes, _core.shared_bytes_per_block(self.machine)
        buffers = sorted(self.account.shared, key=lambda buffer: -buffer.bytes)
        parts = [f"`{buffer.name}` {buffer.bytes:,}" for buffer in buffers[:_MOST_NAMED_BUFFERS]]
        if rest := sum(buffer.bytes for buffer in buffers[_MOST_NAMED_BUFFERS:]):
            parts.append(f"others {rest:,}")
        return Figure(
            "shared memory", f"{used:,} of {limit:,} bytes{': ' * bool(parts)}{', '.join(parts)}", used / limit
        )

    def _spill(self) -> Note:
        account = self.account
        # A compile flag may have lowered the limit, and a kernel that spills has used all that it may.
        limit = account.register_limit if self._grows else self.registers
        text = f"each thread spills {self.spilled_bytes:,} bytes to local memory, as it may have only {limit} registers"
        fragments = sorted((tile for tile in account.tiles if tile.registers), key=lambda tile: -tile.registers)
        if not fragments or 2 * account.live_registers < limit:
            return refusal(account.line, "spill", text, "unroll less, or allow each thread more registers")
        sizes = ", ".join(f"`{tile.name}` {tile.registers}" for tile in fragments[:3])
        text += f" and its tiles take {account.live_registers} at once ({sizes})"
        remedy, threads = f"make `{fragments[0].name}` smaller", account.tile_threads
        # Past this, each thread's share of the registers shrinks as fast as its share of the tiles.
        if _core.register_limit(2 * threads, 1) == _core.register_limit(threads, 1):
            remedy += f", or spread it over threads={2 * threads}"
        return refusal(fragments[0].line, "spill", text, remedy)
