"""Gathers what is known of one compiled kernel."""

from __future__ import annotations

import html

from tilewright import _core, target
from tilewright.compilation.build import Build, Variant
from tilewright.compilation.origins import with_origins
from tilewright.explain import text
from tilewright.explain.notes import Note, listings
from tilewright.explain.resources import Resources
from tilewright.toolchain import nvrtc
from tilewright.tracing import PrimFunc


class Explanation:
    """Print it for the annotated source. In a notebook it shows as a page, which `html()` also gives."""

    def __init__(self, func: PrimFunc, build: Build, variant: Variant) -> None:
        lowering = build.with_lines(variant)
        account = _core.explain(func.function, lowering.compiled)
        self._title = f"{func.name} for {'the CPU' if variant.arch == 'c' else variant}"
        self._language = "C" if variant.arch == "c" else "CUDA"
        self._generated = list(with_origins(lowering.source))
        self._assumptions = account.assumptions
        self.schedule: str = lowering.compiled.schedule if lowering.compiled else ""
        log = (
            build.binary(variant, variant.arch).log
            if account.kernels and nvrtc.is_available(variant.arch, lowering.source)
            else ""
        )
        self._kernels = [Resources.read(kernel, target.machine(variant.arch), log) for kernel in account.kernels]
        self._tiles = [tile for kernel in account.kernels for tile in kernel.tiles]

        remarks = (Note(r.file, r.line, r.kind, r.topic, r.text, r.remedy) for r in account.remarks)
        found = (*remarks, *(note for kernel in self._kernels for note in kernel.notes()))
        home = account.line
        placed = (note if note.file else note._replace(file=home[0], line=home[1]) for note in found)
        #: Each with its `file`, `line`, `kind`, `topic`, `text` and `remedy`.
        self.notes: list[Note] = sorted(dict.fromkeys(placed), key=_reading_order)
        origins = (line.origin for line in self._generated if line.origin)
        self._listings = listings((home, *origins), self.notes)

    @property
    def layouts(self) -> dict[str, _core.Tile]:
        """The fragments and shared tiles, by name. Each draws itself in a notebook."""
        return {tile.name: tile for tile in reversed(self._tiles)}

    def html(self) -> str:
        """One page, which needs no other file."""
        from tilewright.explain import page

        return page.render([self])

    def __repr__(self) -> str:
        return text.render(self)

    def _repr_html_(self) -> str:
        return f'<iframe srcdoc="{html.escape(self.html())}" style="width: 100%; height: 720px; border: 0"></iframe>'


def _reading_order(note: Note) -> tuple[object, ...]:
    return note.file, note.line, note.kind != "choice", note.topic != "layout"
