"""Dealing out the tiles of a grid to persistent blocks."""

from __future__ import annotations

from typing import Any

from tilewright.language._allocation import alloc_var
from tilewright.language._arithmetic import ceildiv
from tilewright.tracing.buffers import Cell
from tilewright.tracing.expressions import call
from tilewright.devices import get_num_sms

__all__ = ["PersistentTileScheduler"]


class PersistentTileScheduler:
    """Gives each of `num_workers` blocks, or clusters, every so many tiles of a grid, panel after panel.

    A panel is `swizzle_size` columns wide, or rows high unless `column_major`. A cluster's blocks share one `m_idx`.
    """

    def __init__(
        self,
        num_m_tiles: Any,
        num_n_tiles: Any,
        num_workers: Any = None,
        swizzle_size: int = 1,
        column_major: bool = True,
        cluster_size: int = 1,
        stateful: bool = True,
        name: str | None = None,
    ) -> None:
        self.num_workers = get_num_sms() // cluster_size if num_workers is None else num_workers
        self.swizzle_size, self.cluster_size = swizzle_size, cluster_size
        self._order = 1 if column_major else -1
        self._along, self._across = (ceildiv(num_m_tiles, cluster_size), num_n_tiles)[:: self._order]
        self._cells: dict[str, Cell] = {}
        for field in ("m_idx", "n_idx", "linear_idx", "current_iter") if stateful else ():
            self._cells[field] = alloc_var("int32")
            self._cells[field].buffer.take_name(f"{name}_{field}" if name else field)

    m_idx = property(lambda self: self._cells["m_idx"].element)
    n_idx = property(lambda self: self._cells["n_idx"].element)
    linear_idx = property(lambda self: self._cells["linear_idx"].element)
    current_iter = property(lambda self: self._cells["current_iter"].element)

    def coord(self, tile_id: Any) -> tuple[Any, ...]:
        """The row and column of a tile."""
        panel_tiles = self._along * self.swizzle_size
        first, position = tile_id // panel_tiles * self.swizzle_size, tile_id % panel_tiles
        width = call("max", call("min", self._across - first, self.swizzle_size), 1)
        return (position // width, first + position % width)[:: self._order]

    def init(self, worker_id: Any) -> None:
        self._move(worker_id, 0)

    def next_tile(self) -> None:
        self._move(self.linear_idx + self.num_workers, self.current_iter + 1)

    def valid(self) -> Any:
        return self.linear_idx < self._along * self._across

    def _move(self, tile_id: Any, iteration: Any) -> None:
        self.linear_idx.store(tile_id)
        self.current_iter.store(iteration)
        for cell, index in zip((self.m_idx, self.n_idx), self.coord(self.linear_idx), strict=True):
            cell.store(index)
