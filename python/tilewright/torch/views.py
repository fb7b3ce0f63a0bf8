"""Works around what torch.compile gets wrong when any custom operator writes to a view."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode


@functools.cache
def _teach_inductor_storage_offsets() -> None:
    """It has no rule for a view's symbolic offset, so it copies the view and takes the copy's offset, which is 0."""
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    def traced_value(_: object) -> Any:
        value = V.graph.current_node.meta["val"]
        return value.node.expr if isinstance(value, torch.SymInt) else value

    if torch.ops.aten.sym_storage_offset.default not in lowering.lowerings:
        lowering.register_lowering(torch.ops.aten.sym_storage_offset.default)(traced_value)


@torch.library.custom_op("tilewright::opaque_copy", mutates_args=())
def _opaque_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Inductor would see through any other copy, and put the view back in its place."""
    return _alike(tensor).copy_(tensor)


def _alike(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


_opaque_copy.register_fake(_alike)


def _is_misplaced(tensor: Any) -> bool:
    """A view is rebuilt from its base as if that started its storage, which an input of the graph need not."""
    base = tensor._base if tensor._base is not None else getattr(tensor, "_inference_mode_base", None)
    return base is not None and bool(base.storage_offset() != 0)


def protect(operator: Any, written: Sequence[int]) -> None:
    """`written` are the positions of the inputs that `operator` writes."""

    def functionalize(mode: Any, function: Any, types: Any, args: Sequence[Any], kwargs: Any) -> Any:
        tensors = {position: args[position] for position in written if args[position] is not None}
        if any(isinstance(tensor.storage_offset(), torch.SymInt) for tensor in tensors.values()):
            _teach_inductor_storage_offsets()
        with mode:
            copies = {position: _opaque_copy(it) for position, it in tensors.items() if _is_misplaced(it)}
        outputs = mode.__torch_dispatch__(function, types, tuple(copies.get(*it) for it in enumerate(args)), kwargs)
        with mode:
            for position, copy in copies.items():
                tensors[position].copy_(copy)
        return outputs

    operator.register_torch_dispatch(FunctionalTensorMode, functionalize)
