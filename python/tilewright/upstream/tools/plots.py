"""Draws a layout that an author wrote."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from pathlib import Path

from tilewright.compilation import layout_views
from tilewright.layout import Fragment, Layout

__all__ = ["plot_layout"]

_FORMATS = ("pdf", "png", "svg")


def plot_layout(
    layout: Layout,
    save_directory: str | os.PathLike[str] = "./tmp",
    name: str = "layout",
    colormap: str | None = None,
    verbose: bool = False,
    formats: str | Sequence[str] = "pdf",
    view: str = "input",
    grid_shape: tuple[int, int] | None = None,
) -> None:
    """Writes `name`.pdf, .png or .svg. With view="output", the cells are positions rather than elements."""
    asked = [word.strip().lower() for word in (formats.split(",") if isinstance(formats, str) else formats)]
    if not set(asked) <= {*_FORMATS, "all"} or view not in ("input", "output"):
        raise ValueError(f'`formats` are {", ".join(_FORMATS)} or all, and `view` is "input" or "output"')
    if view == "output" and not isinstance(layout, Fragment):
        layout = layout.inverse()
    *leading, columns = layout._extents
    layout = layout.reshape(grid_shape or (math.prod(leading), columns))
    Path(save_directory).mkdir(parents=True, exist_ok=True)
    for extension in _FORMATS if "all" in asked else asked:
        path = Path(save_directory, f"{name}.{extension}")
        if extension == "svg":
            path.write_text(layout._repr_svg_(), encoding="utf-8")
        elif isinstance(layout, Fragment):
            cells, registers = layout._table.cells, layout._table.columns
            first = {element: divmod(at, registers) for at, element in reversed(list(enumerate(cells)))}
            holders = [first[element] for element in range(math.prod(layout._extents))]
            layout_views.plot_holders(name, layout._extents, holders, path)
        else:
            layout_views.plot(name, "position", layout._extents, [(at, str(at)) for at in layout._offsets], path)
