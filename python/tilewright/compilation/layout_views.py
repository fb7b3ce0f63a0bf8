"""Shows the layouts that inference chose: as text on stdout, and as pictures in ./tmp."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Sequence
from pathlib import Path

from tilewright import _core
from tilewright.errors import KernelWarning

_MOST_LABELLED_CELLS = 1024


def show(account: _core.Account, formats: Sequence[str]) -> None:
    pictures = [extension for extension in formats if extension != "txt"]
    seen: collections.Counter[str] = collections.Counter()
    for layout in (tile for kernel in account.kernels for tile in kernel.tiles if tile.registers):
        print(layout._formulas().rstrip("\n"))
        if pictures and len(layout.shape) != 2:
            warnings.warn(f"`{layout.name}` is not drawn: it has not two dimensions", KernelWarning, stacklevel=2)
            continue
        stem = f"{layout.name}_{seen[layout.name]}" if seen[layout.name] else layout.name
        seen[layout.name] += 1
        for extension in pictures:
            path = Path("tmp", f"{stem}_layout.{extension}")
            path.parent.mkdir(exist_ok=True)
            if extension == "svg":
                path.write_text(layout._repr_svg_(), encoding="utf-8")
            else:
                plot_holders(layout.name, layout.shape, [copies[0] for copies in layout.holders], path)


def plot_holders(name: str, shape: Sequence[int], holders: Sequence[tuple[int, int]], path: Path) -> None:
    """`holders` has a thread and a register for each element."""
    cells = [(thread, f"T{thread}\nR{slot}") for thread, slot in holders]
    plot(f"{name}: the thread and register of each element", "thread", shape, cells, path)


def plot(title: str, scale: str, shape: Sequence[int], cells: Sequence[tuple[int, str]], path: Path) -> None:
    """Each cell has a number, which colours it, and a label."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        warnings.warn(f"{path} is not drawn: PNG and PDF need matplotlib", KernelWarning, stacklevel=2)
        return
    rows, columns = shape
    numbers = [[number for number, _ in cells[row * columns : (row + 1) * columns]] for row in range(rows)]
    figure = Figure(figsize=(min(20, 3 + columns / 2), min(20, 2 + rows / 2)), layout="constrained")
    axes = figure.add_subplot(title=title)
    figure.colorbar(axes.imshow(numbers, cmap="turbo", alpha=0.7, interpolation="nearest"), label=scale)
    if len(cells) <= _MOST_LABELLED_CELLS:
        for index, (_, label) in enumerate(cells):
            axes.text(index % columns, index // columns, label, ha="center", va="center", fontsize=7)
    figure.savefig(path)
