"""From a traced program to the tree of TVM's statements that TileLang would have made of it."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from tilewright._core import ir
from tilewright.tracing.buffers import Buffer
from tilewright.tracing.expressions import StaticInt, Var
from tilewright.tracing.prim_func import PrimFunc
from tilewright.tracing.state import Operation, active
from tilewright.upstream.tvm import _tile_ops
from tilewright.upstream.tvm._expressions import Call, buffer_of, remember, view, views
from tilewright.upstream.tvm._statements import (
    AllocBuffer,
    Bind,
    BufferStore,
    Evaluate,
    For,
    ForKind,
    IfThenElse,
    IterVar,
    SBlock,
    SBlockRealize,
    Stmt,
    While,
    stmt_seq,
)

# Annotations. Those of our own carry through a rewrite what TVM's nodes have no field for.
PROGRAM, KERNEL, UNSIZED = "tilewright.program", "tilewright.kernel", "tilewright.unsized"
ROLLED, ASYNCHRONOUS = "tilewright.rolled", "tilewright.asynchronous"
THREADS, SOURCE, CLUSTER, MIN_BLOCKS = "tl.launch_threads", "pragma_import_c", "cluster_dims", "tl.min_blocks_per_sm"
STAGES, UNROLL_FACTOR = "num_stages", "pragma_unroll_factor"

BLOCK_TAGS = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
THREAD_INDEX, FLAT_THREAD_INDEX = "tl.launch_thread_idx", "tilewright.flat_thread_idx"
JUMPS = {
    ir.JumpKind.Break: "tirx.break_loop",
    ir.JumpKind.Continue: "tirx.continue_loop",
    ir.JumpKind.ExitThread: "tirx.thread_return",
}


def read_program(program: PrimFunc) -> Stmt:
    for buffer in program.buffer_map.values():
        remember(buffer)
    function = program.function
    checks = [
        Evaluate(Call("bool", "tirx.assume", [view(requirement.condition)]), requirement.loc)
        for requirement in function.requirements
    ]
    kernels = [
        (kernel.loops, _read_kernel(kernel, index in program.unsized_kernels))
        for index, kernel in enumerate(function.kernels)
    ]
    # A copy, which does not hold this tree in turn.
    annotations = {PROGRAM: dataclasses.replace(program)}
    scratch = [buffer_of(buffer) for buffer in function.scratch]
    return _block("root", stmt_seq(*checks, *_in_host_loops(kernels)), scratch, annotations, function.loc)


def read_operation(operation: Operation) -> Stmt:
    """Takes what T.copy or its like returned, for a rewrite to place."""
    if (trace := active()) is not None:
        trace.unused_operations.pop(operation, None)
    return _Reader(hoists=False).statement(ir.seq(operation.statements))


def _block(name: str, body: Stmt, buffers: list[Buffer], annotations: dict[str, Any], loc: ir.SourceLoc) -> Stmt:
    block = SBlock([], [], [], name, body, alloc_buffers=buffers, annotations=annotations, span=loc)
    return SBlockRealize([], True, block, loc)


def _in_host_loops(kernels: Sequence[tuple[list[ir.HostLoop], Stmt]]) -> list[Stmt]:
    statements: list[Stmt] = []
    for looped, neighbours in itertools.groupby(kernels, lambda kernel: kernel[0] and kernel[0][0].var.id):
        group = list(neighbours)
        if not looped:
            statements += [launch for _, launch in group]
            continue
        loop, body = group[0][0][0], stmt_seq(*_in_host_loops([(loops[1:], launch) for loops, launch in group]))
        statements.append(For(Var(loop.var), view(loop.start), _extent(loop), ForKind.SERIAL, body))
    return statements


def _extent(loop: Any) -> Any:
    distance = ir.call("-", [loop.stop, loop.start])
    constant = ir.Facts().constant(distance) if distance.is_timeless else None
    return view(distance) if constant is None else view(ir.make_int(constant, view(distance).dtype.type))


def _read_kernel(kernel: ir.Kernel, is_unsized: bool) -> Stmt:
    reader = _Reader(hoists=True)
    body = reader.statement(kernel.body)
    annotations: dict[str, Any] = {KERNEL: kernel, THREADS: [StaticInt(count) for count in kernel.threads]}
    if is_unsized:
        annotations[UNSIZED] = True
    if kernel.imported_source:
        annotations[SOURCE] = kernel.imported_source
    if kernel.cluster != [1, 1, 1]:
        annotations[CLUSTER] = [StaticInt(count) for count in kernel.cluster]
    if kernel.min_blocks_per_sm:
        annotations[MIN_BLOCKS] = StaticInt(kernel.min_blocks_per_sm)
    index = Call("int32", THREAD_INDEX, [0]) if kernel.threads[1:] == [1, 1] else Call("int32", FLAT_THREAD_INDEX, [])
    launch = stmt_seq(
        Bind(Var(kernel.thread), index), _block("tilelang_root", body, reader.buffers, annotations, kernel.loc)
    )
    axes = list(zip(BLOCK_TAGS, kernel.block, kernel.grid, strict=True))
    while len(axes) > 1 and axes[-1][2].op == "int" and axes[-1][2].integer == 1 and not kernel.body.uses(axes[-1][1]):
        axes.pop()
    for tag, var, extent in reversed(axes):
        binding = IterVar(None, tag.replace(".", "_"), IterVar.ThreadIndex, tag)
        launch = For(Var(var), 0, view(extent), ForKind.THREAD_BINDING, launch, binding, span=kernel.loc)
    return launch


class _Reader:
    """With `hoists`, it takes out the allocations that last for the whole kernel, which its root block lists."""

    def __init__(self, hoists: bool) -> None:
        self.buffers: list[Buffer] = []
        self._hoists = hoists
        self._parallel_depth = 0

    def statement(self, node: ir.Stmt) -> Stmt:
        return stmt_seq(*self._statements(node))

    def _statements(self, node: ir.Stmt) -> list[Stmt]:
        op, loc = SimpleNamespace(**node.fields()), node.loc
        match op.node:
            case "seq":
                return [statement for member in op.stmts for statement in self._statements(member)]
            case "comment":
                return []
            case "alloc":
                return self._allocation(op, loc)
            case "let":
                return [Bind(Var(op.var), view(op.value), loc)]
            case "store":
                return [BufferStore(buffer_of(op.target.buffer), view(op.value), views(op.target.args), span=loc)]
            case "eval":
                return [Evaluate(view(op.value), loc)]
            case "jump":
                return [Evaluate(Call("void", JUMPS[op.kind], []), loc)]
            case "if":
                then_case = self.statement(op.then_body)
                else_case = None if op.else_body.is_empty else self.statement(op.else_body)
                return [IfThenElse(view(op.condition), then_case, else_case, loc)]
            case "while":
                return [While(view(op.condition), self.statement(op.body), loc)]
            case "for":
                return [self._serial(op, loc)]
            case "parallel":
                return [self._parallel(op, loc)]
        return [Evaluate(_tile_ops.as_call(op), loc)]

    def _allocation(self, op: SimpleNamespace, loc: ir.SourceLoc) -> list[Stmt]:
        buffer = buffer_of(op.buffer)
        belongs_to_iteration = self._parallel_depth > 0 and buffer.space is ir.Space.Local
        if self._hoists and op.pointer is None and not belongs_to_iteration:
            self.buffers.append(buffer)
            return []
        allocation = AllocBuffer(buffer, span=loc)
        allocation.pointer = None if op.pointer is None else view(op.pointer)
        return [allocation]

    def _serial(self, op: SimpleNamespace, loc: ir.SourceLoc) -> Stmt:
        factor = StaticInt(op.factor)
        kind, annotations = {
            ir.LoopKind.Serial: (ForKind.SERIAL, {}),
            ir.LoopKind.Rolled: (ForKind.SERIAL, {ROLLED: StaticInt(1)}),
            ir.LoopKind.Pipelined: (ForKind.SERIAL, {STAGES: factor}),
            ir.LoopKind.Unrolled: (ForKind.UNROLLED, {UNROLL_FACTOR: factor} if factor else {}),
            ir.LoopKind.Vectorized: (ForKind.VECTORIZED, {}),
        }[op.kind]
        return For(Var(op.var), view(op.start), _extent(op), kind, self.statement(op.body), None, annotations, span=loc)

    def _parallel(self, op: SimpleNamespace, loc: ir.SourceLoc) -> Stmt:
        self._parallel_depth += 1
        nest = self.statement(op.body)
        self._parallel_depth -= 1
        axes: list[tuple[Var, Any]] = list(zip(map(Var, op.vars), views(op.extents), strict=True)) or [(Var("i"), 1)]
        for var, extent in reversed(axes):
            nest = loop = For(var, 0, extent, ForKind.PARALLEL, nest, span=loc)
        if op.layout is not None:
            loop.annotations[_tile_ops.LOOP_LAYOUT] = op.layout
        if op.asynchronous:
            loop.annotations[ASYNCHRONOUS] = StaticInt(1)
        return nest
