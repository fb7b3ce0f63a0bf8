"""Compiling ahead of time, for GPUs that need not be here."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping
from pathlib import Path

from tilewright import _core, target
from tilewright.compilation.build import Build, Variant


def precompile(build: Build, archs: Mapping[str, str]) -> None:
    """`archs` maps each GPU to the architecture that the program is lowered as for it."""
    for (machine, arch), *assumed in itertools.product(archs.items(), (True, False), (True, False)):
        build.prepare(Variant(arch, *assumed), machine)


def export(build: Build, archs: Mapping[str, str], path: str | os.PathLike[str]) -> tuple[Path, Path]:
    stem = Path(path).with_suffix("") if Path(path).suffix in (".c", ".h") else Path(path)

    def image(variant: Variant, machine: str) -> _core.ExportedImage:
        build.prepare(variant, machine)
        return _core.ExportedImage(build.lowering(variant).plan, build.binary(variant, machine).code)

    builds = [
        _core.ExportedBuild(target.machine(gpu), image(Variant(arch), gpu), image(Variant(arch, False, False), gpu))
        for gpu, arch in archs.items()
    ]
    texts = _core.export_as_c(stem.name, builds)
    files = (stem.with_suffix(".h"), stem.with_suffix(".c"))
    stem.parent.mkdir(parents=True, exist_ok=True)
    for file, text in zip(files, texts, strict=True):
        file.write_text(text, encoding="utf-8")
    return files
