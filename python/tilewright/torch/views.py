"""Works around what torch.compile gets wrong when any custom operator writes to a view."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tilewright.simulation.imports import when_imported

_for_ever = contextlib.ExitStack()


@functools.cache
def _mend_inductor() -> None:
    """As soon as the program loads it, which takes seconds."""
    _for_ever.enter_context(when_imported("torch._inductor.lowering", _lower_storage_offsets))
    _for_ever.enter_context(when_imported("torch._inductor.fx_passes.post_grad", _keep_written_clones))


def _keep_written_clones() -> None:
    """It drops a slice's clone as needless, and then gives the operator a copy of the start of the base."""
    post_grad = sys.modules["torch._inductor.fx_passes.post_grad"]
    same_meta = post_grad.same_meta

    def is_replaceable(node: Any, source: Any) -> bool:
        if not same_meta(node, source):
            return False
        if not any("auto_functionalized" in str(user.target) for user in node.users):
            return True
        return statically_known_true(node.meta["val"].storage_offset() == source.meta["val"].storage_offset())

    post_grad.same_meta = is_replaceable  # type: ignore[attr-defined]


def _lower_storage_offsets() -> None:
    """It has no rule for a view's symbolic offset, so it copies the view and takes the copy's offset, which is 0."""
    lowering = sys.modules["torch._inductor.lowering"]

    def traced_value(_: object) -> Any:
        value = lowering.V.graph.current_node.meta["val"]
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
        _mend_inductor()
        with mode:
            copies = {position: _opaque_copy(it) for position, it in tensors.items() if _is_misplaced(it)}
        outputs = mode.__torch_dispatch__(function, types, tuple(copies.get(*it) for it in enumerate(args)), kwargs)
        with mode:
            for position, copy in copies.items():
                tensors[position].copy_(copy)
        return outputs

    operator.register_torch_dispatch(FunctionalTensorMode, functionalize)
