"""Rewrites a function so that its assignments and control flow go through an `Activation`.

Python has no hooks for either, so the kernel's

    if i < n:                       _tw_1 = _tw_.branch(_tw_.read("i", i) < n)
        x = A[i]                    if _tw_1.then():
                                        x = _tw_.assign("x", A[_tw_.read("i", i)])
                                    _tw_1.end()

becomes what is on the right. Every new node has the position of the one it replaces, so the running frame's line
number is always the author's.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable
from typing import Any

from tilewright.errors import UnsupportedError

HOOKS = "_tw_"
_LOAD, _STORE = ast.Load(), ast.Store()
_NO_ARGUMENTS = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
_IN_PLACE = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.MatMult: "matmul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.BitAnd: "and",
}

#: The names that a target binds: a name, a tuple of patterns, or "_" for an element.
Pattern = str | tuple["Pattern", ...]


def parameters_of(arguments: ast.arguments) -> list[ast.arg]:
    every = [*arguments.posonlyargs, *arguments.args, arguments.vararg, *arguments.kwonlyargs, arguments.kwarg]
    return [parameter for parameter in every if parameter is not None]


class _Builder:
    """Makes nodes at the first line of `source`."""

    def __init__(self, source: Any) -> None:
        end = source.end_col_offset if source.end_lineno == source.lineno else source.col_offset
        self.place: dict[str, Any] = {
            "lineno": source.lineno,
            "end_lineno": source.lineno,
            "col_offset": source.col_offset,
            "end_col_offset": end,
        }

    def name(self, name: str, context: ast.expr_context = _LOAD) -> ast.Name:
        return ast.Name(name, context, **self.place)

    def call(self, owner: str, method: str, *args: Any) -> ast.Call:
        function = ast.Attribute(self.name(owner), method, _LOAD, **self.place)
        values = [arg if isinstance(arg, ast.expr) else ast.Constant(arg, **self.place) for arg in args]
        return ast.Call(function, values, [], **self.place)

    def hook(self, method: str, *args: Any) -> ast.Call:
        return self.call(HOOKS, method, *args)

    def delayed(self, value: ast.expr) -> ast.Lambda:
        return ast.Lambda(_NO_ARGUMENTS, value, **self.place)

    def assign(self, name: str, value: ast.expr) -> ast.Assign:
        return ast.Assign([self.name(name, _STORE)], value, **self.place)

    def run(self, value: ast.expr) -> ast.Expr:
        return ast.Expr(value, **self.place)

    def when(self, test: ast.expr, body: list[ast.stmt]) -> ast.If:
        return ast.If(test, body, [], **self.place)


class Rewriter(ast.NodeTransformer):
    def __init__(self, file: str, local_names: Iterable[str]) -> None:
        self._file = file
        self._tracked = set(local_names)
        self._loops: list[str] = []
        self._temporaries = 0

    def rewrite(self, function: ast.FunctionDef) -> ast.FunctionDef:
        """`function` without decorators, annotations or defaults, and with the hooks as its first parameter."""
        at = _Builder(function)
        body: list[ast.stmt] = [at.run(at.hook("begin"))]
        for parameter in parameters_of(function.args):
            parameter.annotation = None
            body.append(at.assign(parameter.arg, at.hook("parameter", parameter.arg, at.name(parameter.arg))))
        function.body = body + self._block(function.body)
        function.decorator_list, function.returns = [], None
        function.args.posonlyargs.insert(0, ast.arg(HOOKS, **at.place))
        function.args.defaults, function.args.kw_defaults = [], [None] * len(function.args.kwonlyargs)
        return function

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for statement in statements:
            rewritten = self.visit(statement)
            result += rewritten if isinstance(rewritten, list) else [rewritten]
        return result

    def _temporary(self) -> str:
        self._temporaries += 1
        return f"{HOOKS}{self._temporaries}"

    def _refuse(self, node: Any, message: str, remedy: str) -> UnsupportedError:
        return UnsupportedError(message, remedy, self._file, node.lineno)

    # Names and expressions.

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        return node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self._tracked and isinstance(node.ctx, ast.Load):
            return _Builder(node).hook("read", node.id, node)
        return node

    def _visit_shadowing(self, node: ast.expr, names: Iterable[str]) -> Any:
        outer = self._tracked
        self._tracked = outer.difference(names)
        self.generic_visit(node)
        self._tracked = outer
        return node

    def visit_Lambda(self, node: ast.Lambda) -> ast.expr:
        return self._visit_shadowing(node, [parameter.arg for parameter in parameters_of(node.args)])

    def _visit_comprehension(self, node: Any) -> ast.expr:
        names = [n.id for clause in node.generators for n in ast.walk(clause.target) if isinstance(n, ast.Name)]
        self._visit_shadowing(node, names)
        for clause in node.generators:
            clause.ifs = [_Builder(test).hook("static_filter", test) for test in clause.ifs]
        return node

    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = _visit_comprehension

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return self._chain(node, "both" if isinstance(node.op, ast.And) else "either", map(self.visit, node.values))

    def _chain(self, node: ast.expr, hook: str, operands: Iterable[ast.expr]) -> ast.expr:
        at = _Builder(node)
        *others, result = operands
        for left in reversed(others):
            result = at.hook(hook, left, at.delayed(result))
        return result

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        if len(node.ops) == 1:
            return node
        place = _Builder(node).place
        links = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
        return self._chain(node, "both", [ast.Compare(left, [op], [right], **place) for left, op, right in links])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return _Builder(node).hook("negate", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        self.generic_visit(node)
        at = _Builder(node)
        return at.hook("choose", node.test, at.delayed(node.body), at.delayed(node.orelse))

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        node.value = _Builder(node).hook("assign", node.target.id, self.visit(node.value))
        return node

    def _visit_yield(self, node: ast.expr) -> ast.expr:
        raise self._refuse(node, "a kernel or macro cannot be a generator", "return a list instead")

    visit_Yield = visit_YieldFrom = _visit_yield

    # Assignment.

    def _pattern(self, target: ast.expr, leaves: list[ast.expr]) -> Pattern:
        if isinstance(target, (ast.Tuple, ast.List)):
            return tuple(self._pattern(item, leaves) for item in target.elts)
        if not isinstance(target, (ast.Name, ast.Subscript)):
            raise self._refuse(
                target, f"a kernel cannot assign to `{ast.unparse(target)}`", "assign to names or to elements"
            )
        leaves.append(target)
        return target.id if isinstance(target, ast.Name) else "_"

    def _subscript(self, target: ast.Subscript) -> tuple[ast.expr, ast.expr]:
        """The container and the key. A slice is legal only in a subscript, so the key is made in one."""
        at = _Builder(target)
        keys = ast.Attribute(at.name(HOOKS), "keys", _LOAD, **at.place)
        return self.visit(target.value), ast.Subscript(keys, self.visit(target.slice), _LOAD, **at.place)

    def _bind(self, target: ast.expr, value: ast.expr, hook: str = "assign") -> list[ast.stmt]:
        at = _Builder(target)
        leaves: list[ast.expr] = []
        pattern = self._pattern(target, leaves)
        if isinstance(target, ast.Name):
            return [at.assign(target.id, at.hook(hook, target.id, value))]
        if isinstance(target, ast.Subscript):
            return [at.run(at.hook("store", value, *self._subscript(target)))]
        temporaries = [self._temporary() for _ in leaves]
        receivers = ast.Tuple([at.name(name, _STORE) for name in temporaries], _STORE, **at.place)
        statements: list[ast.stmt] = [ast.Assign([receivers], at.hook("unpack", pattern, value), **at.place)]
        for leaf, name in zip(leaves, temporaries, strict=True):
            statements += self._bind(leaf, at.name(name), hook)
        return statements

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        value = self.visit(node.value)
        if len(node.targets) == 1:
            return self._bind(node.targets[0], value)
        at, shared = _Builder(node), self._temporary()
        statements: list[ast.stmt] = [at.assign(shared, at.hook("settle", "value", value))]
        for target in node.targets:
            statements += self._bind(target, at.name(shared))
        return statements

    def visit_AnnAssign(self, node: ast.AnnAssign) -> list[ast.stmt]:
        at = _Builder(node)
        if node.value is not None:
            return self._bind(node.target, self.visit(node.value))
        if not isinstance(node.target, ast.Name):
            return [ast.Pass(**at.place)]
        name = node.target.id
        declared = at.hook("declare", name, self.visit(node.annotation))
        return [at.when(at.hook("is_parameter", name), [at.assign(name, declared)])]

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        at, target, op = _Builder(node), node.target, _IN_PLACE[type(node.op)]
        self._pattern(target, [])
        if isinstance(target, ast.Subscript):
            return at.run(at.hook("update_item", op, *self._subscript(target), self.visit(node.value)))
        assert isinstance(target, ast.Name)
        old = at.hook("read", target.id, at.name(target.id))
        return at.assign(target.id, at.hook("update", op, target.id, old, self.visit(node.value)))

    def visit_Delete(self, node: ast.Delete) -> list[ast.stmt]:
        at = _Builder(node)
        names = [part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Del)]
        return [node, *(at.run(at.hook("bind", name, None)) for name in names)]

    # Control flow.

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        at = _Builder(node)
        return at.run(at.hook("evaluate", self.visit(node.value)))

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        at, branch = _Builder(node), self._temporary()
        statements: list[ast.stmt] = [
            at.assign(branch, at.hook("branch", self.visit(node.test))),
            at.when(at.call(branch, "then"), self._block(node.body)),
        ]
        if node.orelse:
            statements.append(at.when(at.call(branch, "otherwise"), self._block(node.orelse)))
        return [*statements, at.run(at.call(branch, "end"))]

    def _loop(self, node: ast.For | ast.While, start: ast.expr, target: ast.expr | None) -> list[ast.stmt]:
        if node.orelse:
            raise self._refuse(node, "a loop in a kernel cannot have an `else`", "move that code after the loop")
        at, loop, item = _Builder(node), self._temporary(), self._temporary()
        self._loops.append(loop)
        body = ([] if target is None else self._bind(target, at.name(item), "bind")) + self._block(node.body)
        self._loops.pop()
        return [at.assign(loop, start), ast.For(at.name(item, _STORE), at.name(loop), body, [], **at.place)]

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        at, iterable = _Builder(node), self.visit(node.iter)
        if isinstance(node.iter, ast.Call):
            iterable.func = at.hook("device_range", iterable.func)
        return self._loop(node, at.hook("loop", self._pattern(node.target, []), iterable), node.target)

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        at = _Builder(node)
        return self._loop(node, at.hook("repeat", at.delayed(self.visit(node.test))), None)

    def visit_Break(self, node: ast.Break) -> ast.stmt:
        at = _Builder(node)
        return at.when(at.call(self._loops[-1], "jump", "Break"), [node])

    def visit_Continue(self, node: ast.Continue) -> ast.stmt:
        at = _Builder(node)
        return at.when(at.call(self._loops[-1], "jump", "Continue"), [node])

    def visit_With(self, node: ast.With) -> ast.stmt:
        body = self._block(node.body)
        for item in reversed(node.items):
            at, target, value = _Builder(node), item.optional_vars, self._temporary()
            pattern = () if target is None else self._pattern(target, [])
            context = ast.withitem(at.hook("context", pattern, self.visit(item.context_expr)), at.name(value, _STORE))
            bindings = [] if target is None else self._bind(target, at.name(value), "bind")
            body = [ast.With([context], bindings + body, **at.place)]
        return body[0]

    def visit_Try(self, node: ast.Try) -> list[ast.stmt]:
        self.generic_visit(node)
        at, depth = _Builder(node), self._temporary()
        for handler in node.handlers:
            handler.body.insert(0, at.run(at.hook("recover", at.name(depth))))
        return [at.assign(depth, at.hook("depth")), node]

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        at = _Builder(node)
        message = None if node.msg is None else at.delayed(self.visit(node.msg))
        return at.run(at.hook("check", self.visit(node.test), message))

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        at = _Builder(node)
        return ast.Return(at.hook("leave", node.value and self.visit(node.value)), **at.place)

    def _visit_definition(self, node: Any) -> ast.stmt:
        raise self._refuse(node, f"`{node.name}` cannot be defined inside a kernel", "define it outside, as a T.macro")

    visit_FunctionDef = visit_AsyncFunctionDef = visit_ClassDef = _visit_definition

    def visit_Match(self, node: ast.Match) -> ast.stmt:
        raise self._refuse(node, "`match` is not supported in a kernel", "use `if` and `elif`")
