"""From a tree of TVM's statements to a program, through the IR's own constructors and its verifier."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tilewright._core import ir
from tilewright.errors import KernelError, KernelTypeError, KernelValueError, UnsupportedError
from tilewright.tracing.buffers import Buffer
from tilewright.tracing.dtypes import HANDLE
from tilewright.tracing.expressions import Expr, Var, convert, node_of, nodes_of, require_int, static_int
from tilewright.tracing.prim_func import NAME, PrimFunc
from tilewright.upstream.tvm import _reading as names
from tilewright.upstream.tvm import _tile_ops
from tilewright.upstream.tvm._expressions import Call, StringImm, Sub
from tilewright.upstream.tvm._statements import (
    AllocBuffer,
    AssertStmt,
    AttrStmt,
    Bind,
    BufferStore,
    Evaluate,
    For,
    ForKind,
    IfThenElse,
    SBlock,
    SBlockRealize,
    SeqStmt,
    Stmt,
    While,
    as_stmt,
    stmt_list,
)

_JUMP_KINDS = {name: kind for kind, name in names.JUMPS.items()}


def build_program(
    params: Sequence[Any], body: Stmt, buffer_map: Mapping[Var, Buffer] | None, attrs: Mapping[str, Any] | None
) -> PrimFunc:
    host = _Host()
    host.statement(as_stmt(body), [])
    origin, buffers = host.origin, dict(buffer_map or {})
    handles = [Var(param.name, HANDLE) if isinstance(param, Buffer) else param for param in params]
    buffers.update({handle: param for handle, param in zip(handles, params, strict=True) if handle is not param})
    earlier = {} if origin is None else dict(zip(origin.params, origin.function.params, strict=True))
    nodes = [_parameter(handle, buffers.get(handle), earlier.get(handle)) for handle in handles]
    name, loc = ("main", ir.SourceLoc()) if origin is None else (origin.name, origin.function.loc)
    _name_kernels(host.kernels, name)
    function = ir.Function(name, loc, nodes, host.scratch, host.requirements, host.kernels)
    function.verify()
    parts = {"function": function, "params": handles, "buffer_map": buffers, "attrs": {NAME: name}}
    parts["unsized_kernels"] = tuple(host.unsized)
    program = PrimFunc(**parts) if origin is None else dataclasses.replace(origin, **parts)
    return program.with_attr(dict(attrs or {}))


def _parameter(handle: Var, buffer: Buffer | None, earlier: ir.Param | None) -> ir.Param:
    if not isinstance(handle, Var):
        raise KernelTypeError(f"a parameter must be a Var or a Buffer, but is `{handle}`")
    if buffer is not None:
        return ir.Param.of_tensor(buffer.node, False, earlier is not None and earlier.may_alias)
    if handle.dtype is not HANDLE:
        return ir.Param.of_scalar(handle.node)
    if earlier is None or not earlier.is_pointer:
        raise KernelValueError(f"the parameter `{handle}` has no buffer", "give it one in `buffer_map`")
    return earlier


def _name_kernels(kernels: list[ir.Kernel], program: str) -> None:
    taken: set[str] = set()
    for index, kernel in enumerate(kernels):
        if not kernel.name or kernel.name in taken:
            kernel.name = f"{program}_kernel_{index}"
        taken.add(kernel.name)


@contextmanager
def _blaming(loc: ir.SourceLoc) -> Iterator[None]:
    try:
        yield
    except KernelError as error:
        if error.file is None:
            error.file, error.line = loc.file, loc.line
        raise


def _text(value: Any) -> str:
    return value.value if isinstance(value, StringImm) else str(value)


def _stop(loop: For) -> Expr:
    """Where the extent is just a difference from the start, the end is the author's own expression."""
    extent = loop.extent
    is_difference = isinstance(extent, Sub) and extent.b.node.equals(loop.min.node)
    return convert(extent.a if is_difference else loop.min + extent, loop.loop_var.dtype)


def _is_plain(loop: For) -> bool:
    return loop.step is None or static_int(loop.step) == 1


def _binds_blocks(statement: Stmt) -> bool:
    return isinstance(statement, For) and statement.thread_binding is not None


def _check_plain(block: SBlock) -> None:
    if block.iter_vars or block.match_buffers or block.init is not None:
        raise UnsupportedError(f"the block `{block.name_hint}` has `iter_vars`, `match_buffers` or an `init`")


class _Host:
    """Gathers what stands outside the kernels."""

    def __init__(self) -> None:
        self.origin: PrimFunc | None = None
        self.scratch: list[ir.Buffer] = []
        self.requirements: list[ir.Requirement] = []
        self.kernels: list[ir.Kernel] = []
        self.unsized: list[int] = []

    def statement(self, statement: Stmt, loops: list[ir.HostLoop]) -> None:
        loc = statement.span if isinstance(statement.span, ir.SourceLoc) else ir.SourceLoc()
        match statement:
            case SeqStmt():
                for member in statement.seq:
                    self.statement(member, loops)
            case SBlockRealize() if static_int(statement.predicate) == 1:
                _check_plain(block := statement.block)
                self.origin = block.annotations.get(names.PROGRAM, self.origin)
                self.scratch += [buffer.node for buffer in block.alloc_buffers]
                self.statement(block.body, loops)
            case For() if _binds_blocks(statement):
                builder = _Device(loc)
                self.kernels.append(builder.launch(statement, loops))
                if builder.is_unsized:
                    self.unsized.append(len(self.kernels) - 1)
            case For(kind=ForKind.SERIAL | ForKind.UNROLLED) if _is_plain(statement):
                var = statement.loop_var
                if any(loop.var.is_same(var.node) for kernel in self.kernels[-1:] for loop in kernel.loops):
                    raise UnsupportedError(f"two neighbouring loops around kernels both count in `{var}`")
                loop = ir.HostLoop(var.node, convert(statement.min, var.dtype).node, _stop(statement).node)
                self.statement(statement.body, [*loops, loop])
            case AttrStmt():
                self.statement(statement.body, loops)
            case AssertStmt() if not loops:
                self.requirements.append(ir.Requirement(convert(statement.condition, "bool").node, loc))
            case Evaluate(value=Call() as check) if check.op.name == "tirx.assume" and not loops:
                self.requirements.append(ir.Requirement(convert(check.args[0], "bool").node, loc))
            case Evaluate() if static_int(statement.value) is not None:
                pass
            case _:
                raise UnsupportedError(
                    f"`{statement.script().splitlines()[0]}` stands outside every kernel",
                    'put it in the body of a block named "tilelang_root"',
                    loc.file,
                    loc.line,
                )


class _Device:
    """Builds one kernel. A statement that a rewrite made takes the position of the one before it."""

    def __init__(self, loc: ir.SourceLoc) -> None:
        self._loc = loc
        self._thread: Var | None = None
        self._needs_one_axis = False
        self._annotations: dict[str, Any] = {}
        self._sources: list[str] = []
        self._bound: set[int] = set()

    @property
    def is_unsized(self) -> bool:
        return bool(self._annotations.get(names.UNSIZED))

    def launch(self, statement: Any, loops: list[ir.HostLoop]) -> ir.Kernel:
        loc, block, grid = self._loc, [Var(name) for name in ("bx", "by", "bz")], [1, 1, 1]
        free = list(names.BLOCK_TAGS)
        while _binds_blocks(statement):
            tag = statement.thread_binding.thread_tag
            if tag not in free or static_int(statement.min) != 0 or not _is_plain(statement):
                raise UnsupportedError(f"this loop cannot be bound to `{tag}`", "bind one from 0 to each of blockIdx")
            free.remove(tag)
            axis = names.BLOCK_TAGS.index(tag)
            block[axis], grid[axis], statement = statement.loop_var, statement.extent, statement.body
        body, said = self.body(statement), self._annotations
        if names.THREADS not in said:
            raise KernelValueError(
                f'no block of this kernel has the annotation "{names.THREADS}"',
                "keep the annotations of an SBlock that you make again",
                loc.file,
                loc.line,
            )
        kernel = ir.Kernel(said[names.KERNEL]) if names.KERNEL in said else ir.Kernel()
        kernel.threads, kernel.cluster = self._triple(names.THREADS), self._triple(names.CLUSTER)
        if self._needs_one_axis and kernel.threads[1:] != [1, 1]:
            raise UnsupportedError("a rewrite cannot give a block of threads more dimensions")
        if names.KERNEL not in said:
            kernel.loc = loc
        kernel.loops, kernel.block, kernel.grid = loops, nodes_of(block), nodes_of(grid)
        kernel.thread, kernel.body = (Var("tx") if self._thread is None else self._thread).node, body
        kernel.imported_source = "\n".join(dict.fromkeys(self._sources))
        kernel.min_blocks_per_sm = require_int(said.get(names.MIN_BLOCKS, 0), names.MIN_BLOCKS)
        return kernel

    def _triple(self, key: str) -> list[int]:
        counts = [require_int(count, f'"{key}"') for count in self._annotations.get(key, ())]
        if len(counts) > 3 or any(count < 1 for count in counts):
            raise KernelValueError(f'"{key}" takes up to three positive counts, not {counts}')
        return counts + [1] * (3 - len(counts))

    def body(self, statement: Stmt) -> ir.Stmt:
        """A rewrite may repeat a statement, but a variable is bound once: each repetition gets its own."""
        members = stmt_list(statement)
        result: list[ir.Stmt] = []
        for index, member in enumerate(members):
            if isinstance(member.span, ir.SourceLoc):
                self._loc = member.span
            repeats = isinstance(member, Bind) and member.var.node.id in self._bound
            with _blaming(self._loc):
                made = self._statement(member, self._loc)
            if repeats:
                rest = self.body(SeqStmt(members[index + 1 :]))
                return ir.seq([*result, ir.with_fresh_vars(ir.seq([made, rest]))])
            result.append(made)
        return ir.seq(result)

    def _statement(self, statement: Stmt, loc: ir.SourceLoc) -> ir.Stmt:
        match statement:
            case Bind(value=Call() as index) if index.op.name in (names.THREAD_INDEX, names.FLAT_THREAD_INDEX):
                if self._thread is not None or any(static_int(axis) != 0 for axis in index.args):
                    raise UnsupportedError("a kernel binds one index of its threads", "compute the others from it")
                self._thread, self._needs_one_axis = statement.var, bool(index.args)
                return ir.seq([])
            case Bind():
                self._bound.add(statement.var.node.id)
                return ir.let(loc, statement.var.node, statement.value.node)
            case AllocBuffer():
                pointer = statement.pointer
                return ir.alloc(loc, statement.buffer.node, None if pointer is None else pointer.node)
            case BufferStore():
                indices = statement.indices
                is_cell = not statement.buffer.shape and [static_int(index) for index in indices] == [0]
                return ir.store(loc, statement.buffer.node, [] if is_cell else nodes_of(indices), statement.value.node)
            case Evaluate(value=Call() as call) if call.op.name.startswith(_tile_ops.PREFIX):
                return _tile_ops.as_statement(loc, call)
            case Evaluate(value=Call() as call) if call.op.name in _JUMP_KINDS:
                return ir.jump(loc, _JUMP_KINDS[call.op.name])
            case Evaluate():
                return ir.evaluate(loc, statement.value.node)
            case AssertStmt():
                message = ir.make_string("".join(map(_text, statement.message_parts)) or "Assertion failed")
                return ir.evaluate(loc, ir.call("assert", [convert(statement.condition, "bool").node, message]))
            case IfThenElse():
                then_body = self.body(statement.then_case)
                else_body = ir.seq([]) if statement.else_case is None else self.body(statement.else_case)
                return ir.when(loc, statement.condition.node, then_body, else_body)
            case While():
                return ir.while_loop(loc, statement.condition.node, self.body(statement.body))
            case For() if not _binds_blocks(statement):
                repeats = statement.loop_var.node.id in self._bound
                self._bound.add(statement.loop_var.node.id)
                loop = self._loop(statement, loc)
                return ir.with_fresh_vars(loop) if repeats else loop
            case AttrStmt():
                if statement.attr_key == names.SOURCE:
                    self._sources.append(_text(statement.value))
                return self.body(statement.body)
            case SBlockRealize():
                return ir.when(loc, statement.predicate.node, self._block(statement.block), ir.seq([]))
        raise UnsupportedError(f"`{statement.script().splitlines()[0]}` cannot stand inside a kernel")

    def _block(self, block: SBlock) -> ir.Stmt:
        _check_plain(block)
        self._annotations.update(block.annotations)
        if names.SOURCE in block.annotations:
            self._sources.append(_text(block.annotations[names.SOURCE]))
        locs = [buffer.loc if buffer.loc.file else self._loc for buffer in block.alloc_buffers]
        allocations = [ir.alloc(loc, buffer.node) for loc, buffer in zip(locs, block.alloc_buffers, strict=True)]
        return ir.seq([*allocations, self.body(block.body)])

    def _loop(self, loop: For, loc: ir.SourceLoc) -> ir.Stmt:
        notes, var = loop.annotations, loop.loop_var
        if not _is_plain(loop) or (loop.kind is ForKind.PARALLEL and static_int(loop.min) != 0):
            counter, step = Var(f"{var}_count", var.dtype), 1 if loop.step is None else loop.step
            start = Var(f"{var}_start", var.dtype)
            body = SeqStmt([Bind(var, start + counter * step), loop.body])
            self._bound.discard(var.node.id)
            counted = For(counter, 0, (loop.extent + step - 1) // step, loop.kind, body, None, notes)
            return ir.seq([ir.let(loc, start.node, loop.min.node), self._loop(counted, loc)])
        if loop.kind is ForKind.PARALLEL:
            return self._parallel(loop, loc)
        kind, factor = ir.LoopKind.Rolled if notes.get(names.ROLLED) else ir.LoopKind.Serial, 0
        if loop.kind is ForKind.VECTORIZED:
            kind = ir.LoopKind.Vectorized
        elif loop.kind is ForKind.UNROLLED:
            kind, factor = ir.LoopKind.Unrolled, notes.get(names.UNROLL_FACTOR, 0)
        elif names.STAGES in notes:
            kind, factor = ir.LoopKind.Pipelined, notes[names.STAGES]
        count = require_int(factor, "a loop's stages or unrolling factor")
        if count < 0:
            raise KernelValueError(f"a loop cannot have {count} stages, or that unrolling factor")
        return ir.for_loop(loc, var.node, loop.min.node, _stop(loop).node, self.body(loop.body), kind, count)

    def _parallel(self, outer: For, loc: ir.SourceLoc) -> ir.Stmt:
        """Directly nested loops over a box are one loop."""
        nest = [outer]
        while isinstance(inner := nest[-1].body, For) and inner.kind is ForKind.PARALLEL and not inner.annotations:
            varying = {loop.loop_var.node.id for loop in nest}
            is_box = _is_plain(inner) and static_int(inner.min) == 0
            if not is_box or any(var.id in varying for var in inner.extent.node.vars()):
                break
            nest.append(inner)
        variables = [loop.loop_var.node for loop in nest]
        extents = [node_of(convert(loop.extent, loop.loop_var.dtype)) for loop in nest]
        layout, asynchronous = outer.annotations.get(_tile_ops.LOOP_LAYOUT), outer.annotations.get(names.ASYNCHRONOUS)
        return ir.parallel(loc, variables, extents, self.body(nest[-1].body), layout, bool(asynchronous))
