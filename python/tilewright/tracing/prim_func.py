"""A traced program."""

from __future__ import annotations

import dataclasses
from typing import Any

from tilewright._core import ir
from tilewright.tracing.buffers import Buffer
from tilewright.tracing.expressions import Var


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PrimFunc:
    """What `T.prim_func` yields and `tilelang.compile` takes."""

    function: ir.Function
    params: list[Var]  #: The outputs of T.empty come last.
    buffer_map: dict[Var, Buffer]
    out_idx: list[int]  #: The positions of T.empty's outputs, in the order in which they are returned.
    returns_tuple: bool
    pass_configs: dict[Any, Any]
    compile_flags: list[str]
    attrs: dict[str, Any]

    @property
    def name(self) -> str:
        return self.function.name

    def with_attr(self, key: Any, value: Any = None) -> PrimFunc:
        """A copy with one more attribute, or with a dict of them. `global_symbol` is the program's name."""
        attrs = {**self.attrs, **(key if isinstance(key, dict) else {key: value})}
        return dataclasses.replace(self, function=self.function.renamed(str(attrs["global_symbol"])), attrs=attrs)

    def script(self, **options: Any) -> str:
        """The program in the IR's text form."""
        return self.function.text()

    def show(self, **options: Any) -> None:
        print(self.script())

    def __repr__(self) -> str:
        return self.script()
