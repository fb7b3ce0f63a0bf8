"""Makes a failing program small. The model says which smaller programs are still valid."""

import ast
import copy
import re

from . import model

# Keywords that a call can do without.
OPTIONAL = ("policy", "reverse", "clear")


def is_valid(source):
    try:
        model.evaluate(source)
    except (model.InvalidProgramError, NameError, SyntaxError):
        return False
    return True


def names_in(*nodes):
    return {name.id for node in nodes for name in ast.walk(node) if isinstance(name, ast.Name)}


def tidy(module):
    """The source, without the parameters, symbols and allocations that nothing uses."""
    *head, main = module.body
    (launch,) = main.body
    reads = {n.id for n in ast.walk(launch) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}

    def is_needed(statement):
        target = statement.targets[0] if isinstance(statement, ast.Assign) else None
        if isinstance(statement, ast.FunctionDef):
            return statement.name in reads
        return not isinstance(target, ast.Name) or target.id in reads or target.id == "VALUES"

    for node in ast.walk(launch):
        if isinstance(node, ast.With | ast.For | ast.While | ast.If):
            node.body = list(filter(is_needed, node.body)) or [ast.Pass()]
            node.orelse = list(filter(is_needed, getattr(node, "orelse", [])))
    main.args.args = [param for param in main.args.args if param.arg in reads]
    reads |= names_in(main.args)
    values = head[1].value
    kept = [(key, value) for key, value in zip(values.keys, values.values, strict=True) if key.value in reads]
    values.keys, values.values = [key for key, _ in kept], [value for _, value in kept]
    module.body = [*filter(is_needed, head), main]
    return ast.unparse(ast.fix_missing_locations(module)) + "\n"


def simpler_statements(statement):
    """Lists of statements that might stand for it."""
    if not re.match(r"T\.(sync_threads|mbarrier|fence|annotate_pass)", ast.unparse(statement)):
        yield []  # The model cannot tell that a program without those would race.
    if isinstance(statement, ast.If) and not names_in(statement.test) & {"tx"}:
        yield statement.body
        yield statement.orelse
    if isinstance(statement, ast.While):
        yield statement.body
    if isinstance(statement, ast.For) and getattr(statement.iter.func, "attr", "") != "Parallel":
        yield [ast.Assign([statement.target], ast.Constant(0)), *statement.body]
    if isinstance(statement, ast.Assign | ast.AugAssign) and not isinstance(
        next(ast.iter_child_nodes(statement)), ast.Name | ast.Tuple
    ):
        reads = [
            node
            for node in ast.walk(statement.value)
            if isinstance(node, ast.Subscript) and node is not statement.value
        ]
        for value in [ast.Constant(1)] * (not isinstance(statement.value, ast.Constant)) + reads:
            yield [ast.Assign([statement.target] if isinstance(statement, ast.AugAssign) else statement.targets, value)]
    if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
        # What an operation sets can be set more simply, which frees all that led up to it.
        results = [arg for arg in call.args[1:] if isinstance(arg, ast.Name)][-1:]
        for result in results:
            yield ast.parse(f"T.fill({result.id}, 1)").body
        for hint in (keyword for keyword in call.keywords if keyword.arg in OPTIONAL):
            yield [ast.Expr(ast.Call(call.func, call.args, [k for k in call.keywords if k is not hint]))]


def positions(module):
    """Each statement of the kernel, as its list and its place there, in the order of the source."""

    def within(body):
        for index, statement in enumerate(body):
            yield body, index
            yield from within(getattr(statement, "body", []))
            yield from within(getattr(statement, "orelse", []))

    return list(within(module.body[-1].body[0].body))


def candidates(source, position):
    module = ast.parse(source)
    for body, index in positions(module)[position : position + 1]:
        original = body.copy()
        for replacement in simpler_statements(original[index]):
            body[:] = [*original[:index], *replacement, *original[index + 1 :]]
            yield tidy(copy.deepcopy(module))


def shrink(source, still_fails):
    tried = {source}
    before = None
    while source != before:
        before = source
        # Last first, as a statement can go only after those that use it.
        for position in reversed(range(len(positions(ast.parse(source))))):
            for candidate in candidates(source, position):
                is_new = candidate not in tried
                tried.add(candidate)
                if is_new and is_valid(candidate) and still_fails(candidate):
                    source = candidate
                    break
    return source
