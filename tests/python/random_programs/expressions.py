"""Indices, conditions and values for the body of a loop."""

from .operands import WIDE, ragged
from .program import listed


def odd_index(p, at, shape, extent):
    """Any index below `extent`, from the indices `at` of a loop over `shape`."""
    axis = p.rng.randrange(len(at))
    i, n = at[axis], shape[axis]
    options = [f"({i} + {p.pick(1, 5, 'bx')}) % {extent}", f"({i} * 3 + {at[0]}) % {extent}", p.rng.randrange(extent)]
    options += [f"T.min({i}, {extent - 1})", f"({i} - 7) // 2 % {extent}", f"({i} ^ 1) % {extent}"]
    if n <= extent:
        options += [i, f"{n - 1} - {i}", f"{i} // 2", f"{i} + {extent - n}"] * 2
    if p.chance(0.1):
        return f"({p.tensor('table', (n,), 'int32')}[{i}] + {i}) % {extent}"
    return p.pick(*options)


def element(p, at, shape, readable):
    """A read of one of the `readable` tiles, or of a tensor, and its type."""
    if not readable or p.chance(0.1):
        dtype = p.pick(*p.dtypes)
        index = p.pick(at[-1], f"{at[-1]} * 2 + bx", f"{at[0]} + {p.tensor('table', (shape[-1],), 'int32')}[{at[-1]}]")
        return f"{p.tensor('A', (ragged(p, shape[-1]),), dtype)}[{index}]", dtype
    plain = {tuple(shape[::-1]): at[::-1]} | {(n,): [i] for n, i in zip(shape, at, strict=True)} | {tuple(shape): at}
    matching = [t for t in readable if t.shape in plain]
    if matching and p.chance(0.75):
        tile = p.pick(*matching[-4:])
        return f"{tile}[{listed(plain[tile.shape])}]", tile.dtype
    tile = p.pick(*readable)
    return f"{tile}[{listed(odd_index(p, at, shape, extent) for extent in tile.shape)}]", tile.dtype


def condition(p, at, shape):
    i, j = at[0], at[-1]
    if p.chance(0.2):
        form = p.pick("({} and {})", "({} or {})", "(not ({} or {}))", "(not ({} and {}))")
        return form.format(condition(p, at, shape), condition(p, at, shape))
    return p.pick(f"{i} < {shape[0] // 2 + 1}", f"({i} + {j}) % 3 == 1", f"{j} <= {i} + bx", f"{j} % 2 == 0")


def value(p, at, shape, readable, dtype, depth=2):
    """An expression of the wide type `dtype`."""
    if depth == 0 or p.chance(0.25):
        if p.chance(0.15):
            return f'T.cast(({at[0]} * 5 - {at[-1]} + by) % 7, "{dtype}")'
        text, own = element(p, at, shape, readable)
        return text if own == dtype else f'T.cast({text}, "{dtype}")'
    forms = ["({} + {})", "({} - {})", "T.max({}, {})", "T.min({}, {})", "{} * T.clamp({}, -2, 3)", "T.abs({})"]
    forms += [f"T.if_then_else({condition(p, at, shape)}, {{}}, {{}})"]
    forms += ["({} // 3)", "({} % 5)", "({} ^ {})"] * (dtype == "int32")
    form = p.pick(*forms)
    return form.format(*(value(p, at, shape, readable, dtype, depth - 1) for _ in range(form.count("{}"))))


def value_for(p, tile, at, readable):
    text = value(p, at, tile.shape, readable, p.pick(*WIDE))
    return text if tile.dtype in WIDE and p.chance(0.6) else f"T.clamp({text}, -9, 9)"
