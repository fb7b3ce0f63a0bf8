"""Checks the tables of layers in docs/architecture.md: that of `src/` against its includes, and that of the Python
package against the contract that import-linter enforces.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from pathlib import Path


def rows(manual: str, heading: str) -> Iterator[list[str]]:
    """The cells of each row of the table whose first column has this heading."""
    table = manual.partition(f"| {heading} |")[2].partition("\n\n")[0]
    return (line.strip("|").split("|") for line in table.splitlines()[2:])


def names(cell: str) -> list[str]:
    return re.findall(r"`(\w+)`", cell)


def allowed_folders(manual: str) -> dict[str, set[str]]:
    allowed: dict[str, set[str]] = {}
    for folders, _, uses in rows(manual, "In `src/`"):
        reachable = {name for used in (allowed if "all above" in uses else names(uses)) for name in allowed[used]}
        allowed |= {folder: {folder, *reachable} for folder in names(folders)}
    return allowed


def faults(root: Path) -> Iterator[str]:
    manual = (root / "docs/architecture.md").read_text(encoding="utf-8")
    allowed = allowed_folders(manual)
    for file in sorted(path for path in (root / "src").rglob("*") if path.is_file()):
        name = file.relative_to(root)
        if name.parts[1] not in allowed:
            yield f"{name}: its folder is not in the table"
            continue
        for used in re.findall(r'(?m)^\s*#\s*include "([^"/]+)/', file.read_text(encoding="utf-8")):
            if used not in allowed[name.parts[1]]:
                yield f"{name}: `{name.parts[1]}` may not use `{used}`"

    contract = (root / "pyproject.toml").read_text(encoding="utf-8").partition("\nlayers = [")[2].partition("]")[0]
    enforced = [layer.split(" | ") for layer in re.findall(r'"(.*)"', contract)]
    if enforced != [names(cells[0]) for cells in rows(manual, "In `python/tilewright/`")]:
        yield "pyproject.toml: the layers differ from the table's"


if __name__ == "__main__":
    found = list(faults(Path(__file__).resolve().parents[1]))
    sys.exit("\n".join([*found, "See the tables in docs/architecture.md."]) if found else 0)
