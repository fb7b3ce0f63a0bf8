"""Writes random programs, a step at a time. A step is kept if the model finds that the program still has one answer.

Races that the model cannot see are avoided by construction: each block and iteration has its own part of any
tensor that is written, a barrier follows a write that is read back, and a loop reads the tile that it writes only at
the element being written.
"""

import contextlib
import math
import random

from . import model
from .program import BYTES, MOST_TRIPS, NoRoomError, Program, as_tuple, listed, plus

SPACES = ("fragment", "fragment", "shared")
WIDE = ("float32", "int32")
ACCUMULATORS = {
    "float16": ("float32", "float32", "float32", "float16"),
    "bfloat16": ("float32",),
    "float32": ("float32",),
    "int8": ("int32",),
    "float8_e4m3fn": ("float32",),
}


# Operands.


def some_shape(p, rank=None):
    return tuple(p.pick(*p.extents) for _ in range(rank or p.pick(1, 2, 2, 2, 2)))


def some_tile(p, shape=None, dtype=None, space=None, rank=None):
    """One in scope that fits, or else a new one."""
    wanted = {"shape": shape, "dtype": dtype, "space": space}
    fitting = [t for t in p.tiles if rank in (None, len(t.shape))]
    fitting = [t for t in fitting if all(value in (None, getattr(t, field)) for field, value in wanted.items())]
    if fitting and p.chance(0.85):
        return p.pick(*fitting[-4:])
    return load(p, shape or some_shape(p, rank), dtype, space)


def new_tile(p, shape, dtype=None, space=None):
    return p.alloc(space or p.pick(*SPACES), shape, dtype or p.pick(*p.dtypes))


def window(p, tensor, leading, starts, shape):
    """Part of a tensor, as a start point or as slices."""
    if p.chance(0.5):
        starts = [f"{start}:{start} + {extent}" for start, extent in zip(starts, shape, strict=True)]
    return f"{tensor}[{listed([*leading, *starts])}]"


def ragged(p, extent):
    """The size of a tensor that ends somewhere in its last tile."""
    step = 8 if p.tidy else 1
    return extent if p.chance(0.5) else max(extent - step * p.pick(1, 2, 3, 5), min(extent, step))


@contextlib.contextmanager
def each_element(p, shape):
    indices = ["i", "j", "k"][: len(shape)]
    with p.block(f"for {listed(indices)} in T.Parallel({listed(shape)})"):
        yield indices


def load(p, shape=None, dtype=None, space=None, along=None):
    """In a loop, it usually moves `along` that axis from trip to trip."""
    tile = new_tile(p, shape or some_shape(p), dtype, space)
    movers = [("bx", p.grid[0]), ("by", p.grid[1])]
    if p.loops:
        along = along if along is not None and p.chance(0.9) else p.pick(0, 1)
        movers[along if len(tile.shape) > 1 else 0] = (p.loops[-1], p.pick(3, MOST_TRIPS))
    starts, sizes = [], []
    for (index, count), extent in zip(movers, tile.shape, strict=False):
        shift = p.pick(0, 0, 0, 0, 8) if p.tidy else p.pick(0, 0, 1, 3)
        if count > 1 and p.chance(0.08):
            index = f"{p.tensor('table', (count,), 'int32')}[{index}]"
        starts.append(plus(f"{index} * {extent}", shift))
        if p.chance(0.06):
            # A start that is provably negative would wrap, and a branch or a short loop may prove it.
            before = p.pick(-8, -2)
            starts[-1] += f" + {before if p.depth == 0 and count > 1 and extent > 8 else p.scalar(before)}"
        sizes.append(ragged(p, count * extent))
    leading = [p.pick("by", 1)] if p.chance(0.15) and not p.is_crowded else []
    tensor = p.tensor(
        "A", [2] * len(leading) + sizes, tile.dtype if p.chance(0.95 if p.tidy else 0.85) else p.pick(*p.dtypes)
    )
    if p.chance(0.03 if p.tidy else 0.1):
        p.hoisted.append(f"T.annotate_safe_value({{{tensor}: 2}})")
    if p.tidy and tile.space == "shared" and not p.loops and p.chance(0.08):
        p.say(f"T.async_copy({window(p, tensor, leading, starts, tile.shape)}, {tile})")
        p.say("T.ptx_wait_group(0)")
    elif p.chance(0.85):
        p.say(f"T.copy({window(p, tensor, leading, starts, tile.shape)}, {tile})")
    else:
        with each_element(p, tile.shape) as at:
            p.say(f"{tile}[{listed(at)}] = {tensor}[{listed([*leading, *map('{} + {}'.format, starts, at)])}]")
    p.tiles.append(tile)
    return tile


def store(p, tile):
    starts = [f"{index} * {extent}" for index, extent in zip(("bx", "by"), tile.shape, strict=False)]
    sizes = [ragged(p, count * extent) for count, extent in zip(p.grid, tile.shape, strict=False)]
    leading = p.loops + ["by"] * (len(tile.shape) == 1)
    sizes = [MOST_TRIPS] * len(p.loops) + [p.grid[1]] * (len(tile.shape) == 1) + sizes
    dtype = tile.dtype if p.chance(0.7) else p.pick(*WIDE)
    tensor = p.tensor("Out", sizes, dtype)
    if tile.space == "fragment" and p.chance(0.25):
        with contextlib.suppress(NoRoomError):
            staged = p.alloc("shared", tile.shape, dtype)
            p.say(f"T.copy({tile}, {staged})")
            tile = staged
    if p.chance(0.8):
        p.say(f"T.copy({tile}, {window(p, tensor, leading, starts, tile.shape)})")
    else:
        with each_element(p, tile.shape) as at:
            p.say(f"{tensor}[{listed([*leading, *map('{} + {}'.format, starts, at)])}] = {tile}[{listed(at)}]")


# Expressions.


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


# Steps.


def retire(p):
    """Ends a tile's life early, so that its memory can be reused."""
    tile = some_tile(p)
    if p.chance(0.5):
        store(p, tile)
    p.tiles.remove(tile)


def convert(p):
    source = some_tile(p)
    tile = new_tile(p, source.shape)
    p.say(f"T.copy({source}, {tile})")
    p.tiles.append(tile)


def slice_of(p, tile, shape):
    parts = []
    for whole, part in zip(tile.shape, shape, strict=True):
        start = p.pick(0, whole - part, p.rng.randint(0, whole - part))
        start -= start % 8 * (p.tidy and p.chance(0.7))
        start = f"bx % 2 * {start}" if start and p.chance(0.2) else start
        parts.append(":" if part == whole else f"{start}:{start} + {part}")
    return f"{tile}[{listed(parts)}]"


def slices(p):
    source = some_tile(p)
    target = some_tile(p, rank=len(source.shape))
    shape = [p.pick(n, max(n // 2, 1), p.rng.randint(1, n)) for n in map(min, source.shape, target.shape)]
    if source == target and p.chance(0.5):
        p.say(f"T.fill({slice_of(p, target, shape)}, {p.pick(0, 1, -2)})")
    else:
        p.say(f"T.copy({slice_of(p, source, shape)}, {slice_of(p, target, shape)})")


def transpose(p):
    source = some_tile(p, rank=2)
    tile = new_tile(p, source.shape[::-1], source.dtype)
    p.say(f"T.transpose({source}, {tile})")
    p.tiles.append(tile)


def reshape(p):
    source = some_tile(p, rank=2)
    rows, columns = source.shape
    shape = p.pick(
        (columns, rows), (rows * columns,), (rows * 2, columns // 2) if columns % 2 == 0 else (1, rows * columns)
    )
    view, tile = p.name("view"), new_tile(p, shape, source.dtype)
    p.say(f"{view} = T.reshape({source}, {as_tuple(shape)})")
    p.say(f"T.copy({view}, {tile})")
    p.tiles.append(tile)


def compute(p, shape=None, dtype=None, space=None):
    tile = new_tile(p, shape or some_tile(p).shape, dtype, space)
    with each_element(p, tile.shape) as at:
        p.say(f"{tile}[{listed(at)}] = {value_for(p, tile, at, p.tiles)}")
    p.tiles.append(tile)
    return tile


def update(p, tile=None):
    tile = tile or some_tile(p)
    others = [t for t in p.tiles if t != tile]
    twins = [t for t in others if (t.shape, t.dtype) == (tile.shape, tile.dtype) and "float8" not in t.dtype]
    with each_element(p, tile.shape) as at, contextlib.ExitStack() as branch:
        if p.chance(0.3):
            branch.enter_context(p.block(f"if {condition(p, at, tile.shape)}"))
        own = f"{tile}[{listed(at)}]"
        if twins and p.chance(0.5):
            p.say(
                f"{own} = "
                + p.pick("{} + {}", "{} * {}", "T.max({}, {})").format(own, f"{p.pick(*twins)}[{listed(at)}]")
            )
        else:
            p.say(f"{own} {'+=' if tile.dtype in WIDE else '='} {value_for(p, tile, at, others)}")


def add_bias(p, tile=None):
    """Adds a few values from a tensor, which depend on the block and the trip."""
    tile = tile or some_tile(p, dtype=p.pick(*WIDE), rank=2)
    axis, group = p.pick(0, 1), p.pick(1, 1, 1, 16)
    index, size = f"{('bx', 'by')[axis]} * {tile.shape[axis]} + {'ij'[axis]}", p.grid[axis] * tile.shape[axis]
    shape = [*[MOST_TRIPS] * len(p.loops), ragged(p, -(-size // group))]
    tensor, at = p.tensor("A", shape, tile.dtype), [*p.loops, f"({plus(index, p.pick(0, 0, 0, 3, 8))}) // {group}"]
    if p.chance(0.1):
        p.hoisted.append(f"T.annotate_safe_value({{{tensor}: 2}})")
    with each_element(p, tile.shape):
        p.say(f"{tile}[i, j] += {tensor}[{listed(at)}]")


def serial_sum(p):
    source = some_tile(p, rank=2)
    axis = p.pick(0, 1)
    tile = new_tile(p, (source.shape[1 - axis],), p.pick(*WIDE))
    p.say(f"T.clear({tile})")
    with each_element(p, tile.shape), p.block(f"for r in T.serial({min(source.shape[axis], 6)})"):
        p.say(f'{tile}[i] += T.cast({source}[{"i, r" if axis else "r, i"}], "{tile.dtype}")')
    p.tiles.append(tile)


def nested_loops(p):
    """The outer loop reads what the inner one may write."""
    tile = some_tile(p, dtype=p.pick(*WIDE), rank=2)
    source, name = p.pick(tile, some_tile(p, tile.shape)), p.name("e")
    with p.block(f"for i in T.Parallel({tile.shape[0]})"):
        p.say(f'{name} = T.cast({source}[i, {p.rng.randrange(tile.shape[1])}], "{tile.dtype}")')
        with p.block(f"for j in T.Parallel({tile.shape[1]})"):
            p.say(f"{tile}[i, j] -= {name}")


def last_write_wins(p):
    source, tile = some_tile(p, rank=2), some_tile(p, dtype=p.pick(*WIDE), space="fragment", rank=1)
    if math.prod(source.shape) > 2048:  # A few threads may have to run it all, unrolled, which compiles slowly.
        raise NoRoomError
    with each_element(p, source.shape) as at:
        columns = p.pick("j", f"{source.shape[1] - 1} - j")
        p.say(f"{tile}[{odd_index(p, at, source.shape, tile.shape[0])}] = {source}[i, {columns}]")


def uneven_loop(p):
    """Longer than its tile and guarded, or of a length that only the call tells."""
    tile = some_tile(p, dtype=p.pick(*WIDE))
    rows, rest = tile.shape[0], tile.shape[1:]
    extent = p.pick(rows + p.pick(1, 5, rows), p.scalar(p.pick(0, rows // 2, rows, rows + 3)), f"bx * 5 + {rows // 2}")
    with each_element(p, (extent, *rest)) as at:
        inside = p.pick(f"i < {rows}", f"not (i >= {rows} or {p.scalar(1)} < 0)", f"i < {p.scalar(rows - 1)}")
        with p.block(f"if {inside}"):
            p.say(
                f"{tile}[{listed(at)}] += {value(p, at, tile.shape, [t for t in p.tiles if t != tile], tile.dtype, 1)}"
            )
        if p.chance(0.5):
            p.say(f"T.atomic_add({p.tensor('Sum', (rows + 5,), 'int32')}[i], 1)")


def some_element(p, tile):
    return f"{tile}[{listed(p.pick(p.rng.randrange(n), f'(bx + by) % {n}', p.scalar(n - 1)) for n in tile.shape)}]"


def poke(p):
    """Every thread sets one element alike."""
    p.say(f"{some_element(p, some_tile(p))} = {p.pick(0, 2, 'bx')}")


def reducer(p):
    source, axis, name = some_tile(p, rank=2), p.pick(0, 1), p.name("reducer")
    tile = new_tile(p, (source.shape[axis],), p.pick(*WIDE))
    p.say(f'{name} = T.alloc_reducer({tile.shape}, "{tile.dtype}", replication="all")')
    p.say(f"T.clear({name})")
    with each_element(p, source.shape) as at:
        p.say(f'{name}[{at[axis]}] += T.cast({source}[i, j], "{tile.dtype}")')
    p.say(f"T.finalize_reducer({name})")
    p.say(f"T.copy({name}, {tile})")
    p.tiles.append(tile)


def annotate(p):
    tile = some_tile(p, rank=2)
    if any(f"T.annotate_layout({{{tile}:" in line for line in p.lines):
        raise NoRoomError
    rows, columns = tile.shape
    if tile.space == "shared":
        rotated = f"[i, (j + i * {p.pick(1, 8)}) % {columns}]"
        layout = (
            f"T.Layout({tile.shape}, lambda i, j: {p.pick('[j, i]', f'i * {columns + p.pick(1, 8)} + j', rotated)})"
        )
    else:
        flat, run = p.pick(f"(i * {columns} + j)", f"(j * {rows} + i)"), p.pick(1, 2, 4)
        owner = f"{flat} // {run} % {p.threads}, {flat} // {run * p.threads} * {run} + {flat} % {run}"
        layout = f"T.Fragment({tile.shape}, forward_fn=lambda i, j: ({owner}))"
    p.say(f"T.annotate_layout({{{tile}: {layout}}})")


def accumulator(p, dtype, shape):
    acc = new_tile(p, shape, p.pick(*ACCUMULATORS[dtype]), "fragment")
    p.say(f"T.clear({acc})" if p.chance(0.8) else f"T.fill({acc}, 1)")
    p.tiles.append(acc)
    return acc


def product_type(p):
    return p.pick(*(t for t in p.dtypes if t in ACCUMULATORS), "float16", "bfloat16")


def product_operand(p, shape, dtype, space, staged, depth_axis):
    if staged:
        return load(p, shape, dtype, space, depth_axis)
    if any(t.shape == shape and t.dtype != dtype for t in p.tiles) and p.chance(0.6):
        return compute(p, shape, dtype, space)
    if space == "shared" and p.chance(0.15):
        pair, slot = new_tile(p, (2, *shape), dtype, space), p.pick(1, "bx % 2")
        p.say(f"T.copy({some_tile(p, shape)}, {pair}[{slot}, :, :])")
        return f"{pair}[{slot}, :, :]"
    if p.chance(0.12):
        wide = some_tile(p, p.pick((shape[0] * 2, shape[1]), (shape[0], shape[1] + 16)), dtype, space)
        return slice_of(p, wide, shape)
    return some_tile(p, shape, dtype, space)


def product(p, dtype=None, acc=None):
    """With `acc`, the body of a pipeline: it loads its own operands."""
    dtype, staged, options = dtype or product_type(p), acc is not None, []
    (m, n), k = acc.shape if acc else some_shape(p, 2), p.pick(*p.extents)
    flip_a, flip_b = p.chance(0.2), p.chance(0.5)
    a_space = "shared" if p.chance(0.9 if staged else 0.6) else "fragment"
    a = product_operand(p, (k, m) if flip_a else (m, k), dtype, a_space, staged, int(not flip_a))
    b = product_operand(
        p, (n, k) if flip_b else (k, n), dtype, "shared" if p.chance(0.9) else "fragment", staged, int(flip_b)
    )
    if not staged and p.chance(0.1):
        both = some_tile(p, (max(m, n, k) + p.pick(0, 64),) * 2, dtype, "shared")
        a, b = slice_of(p, both, (k, m) if flip_a else (m, k)), slice_of(p, both, (n, k) if flip_b else (k, n))
    if not staged and p.chance(0.4):
        acc = new_tile(p, (m, n), p.pick(*ACCUMULATORS[dtype]), "fragment")
        p.tiles.append(acc)
        options.append("clear_accum=True")
    elif staged and p.chance(0.15):
        options.append(f"clear_accum={p.loops[-1]} == 0")
    elif (
        not staged
        and n == k
        and not flip_a
        and getattr(a, "dtype", None) in ACCUMULATORS[dtype]
        and a.space == "fragment"
    ):
        acc = a
    elif p.chance(0.1):
        acc = acc or accumulator(p, dtype, (m, n))
        options.append(f"clear_accum={some_element(p, acc)} > 0")
    acc = acc or accumulator(p, dtype, (m, n))
    options += ["transpose_A=True"] * flip_a + ["transpose_B=True"] * flip_b
    options += [f"policy=T.GemmWarpPolicy.{p.pick('FullRow', 'FullCol')}"] * p.chance(0.4)
    p.say(f"T.gemm({listed([a, b, acc, *options])})")


def reduce(p):
    source = some_tile(p)
    dim = p.rng.randrange(len(source.shape))
    shape = source.shape[:dim] + source.shape[dim + 1 :] or (1,)
    dtype = source.dtype if BYTES[source.dtype] > 1 and p.chance(0.6) else p.pick(*WIDE)
    kinds = ["sum", "sum", "max", "max", "min", "absmax", "abssum"]
    kind = p.pick(*kinds, *["bitand", "bitor", "bitxor"] * (dtype == source.dtype == "int32"))
    if kind != "abssum" and p.chance(0.3):
        tile = some_tile(p, shape, dtype)
        if tile != source:
            p.say(f"T.reduce_{kind}({source}, {tile}, dim={dim}, clear=False)")
        return
    tile = new_tile(p, shape, dtype)
    p.say(f"T.reduce_{kind}({source}, {tile}, dim={dim})")
    p.tiles.append(tile)


def scan(p):
    source = some_tile(p, dtype=p.pick(*WIDE, "float16"))
    tiles = [source] if p.chance(0.5) else [source, new_tile(p, source.shape, source.dtype, source.space)]
    options = [f"dim={p.rng.randrange(len(source.shape))}"] + ["reverse=True"] * p.chance(0.3)
    p.say(f"T.{p.pick('cumsum', 'cumsum', 'cummax')}({listed(tiles + options)})")
    p.tiles += tiles[1:]


def atomics(p):
    source = some_tile(p)
    kind = p.pick("add", "add", "add", "max", "min")
    dtype = p.pick(*WIDE, *["float16", "bfloat16"] * (kind == "add"))
    if p.chance(0.5):
        tensor = p.tensor("Sum", [ragged(p, extent) for extent in source.shape], dtype)
        p.say(f"T.atomic_{kind}({window(p, tensor, [], [0] * len(source.shape), source.shape)}, {source})")
        return
    count = p.pick(1, 7, 32)
    if on_chip := p.chance(0.5):
        bins = new_tile(p, (count,), dtype, "shared")
        p.say(f"T.clear({bins})")
    else:
        bins = p.tensor("Sum", (count,), dtype)
    with each_element(p, source.shape) as at:
        p.say(f"T.atomic_{kind}({bins}[{odd_index(p, at, source.shape, count)}], {source}[{listed(at)}])")
    p.tiles += [bins] * on_chip


@contextlib.contextmanager
def scope(p, head):
    """Most tiles that a scope sets are stored before it ends."""
    outer, start = len(p.tiles), len(p.lines)
    with p.block(head):
        yield
        for tile in p.tiles[outer:]:
            if p.chance(0.15 if p.loops else 0.8):
                store(p, tile)
        if len(p.lines) == start + 1:
            raise NoRoomError
    del p.tiles[outer:]


def inner_steps(p, count):
    for _ in range(count):
        steps = [update, update, compute, slices, reduce, product, atomics, convert, scan, poke]
        p.pick(*steps, *[branch] * (p.depth < 2))(p)


def branch(p):
    options = ["bx % 2 == 0", "bx + by > 0", *(f"{k} % 2 == 0" for k in p.loops), *(f"{k} > 0" for k in p.loops)]
    test = p.pick(*options)
    if p.chance(0.2):
        test = f"{p.scalar(1)} > bx"
    elif p.chance(0.25):
        tile = some_tile(p, rank=1)
        test = f'T.cast({tile}[{p.rng.randrange(tile.shape[0])}], "float32") > 0'
    for head in [f"if {test}", "else"][: p.pick(1, 2)]:
        with scope(p, head):
            inner_steps(p, p.pick(1, 2))


def early_return(p):
    store(p, some_tile(p))
    with p.block(f"if {p.pick('bx == 1', '(bx + by) % 2 == 0', f'bx >= {p.scalar(1)}')}"):
        p.say("T.thread_return()")


def while_loop(p):
    """It counts in a cell of each thread, or in an element of a tile."""
    tile = some_tile(p, dtype=p.pick(*WIDE))
    counter = p.alloc("local", (1,), "int32") if p.chance(0.5) else None
    if counter:
        p.say(f"{counter}[0] = bx % 3")
    with p.block(f"while {f'{counter}[0]' if counter else some_element(p, tile)} < 3"):
        for _ in range(p.pick(0, 1)):
            outer = list(p.tiles)
            p.pick(update, slices, atomics)(p)
            p.tiles = outer
        with each_element(p, tile.shape) as at:
            p.say(f"{tile}[{listed(at)}] += 1")
        if counter:
            p.say(f"{counter}[0] += 1")


def jump(p, k):
    with p.block(f"if {k} == {p.pick(1, 2, 'bx')}"):
        if p.tiles and p.chance(0.5):
            p.say(f"{some_element(p, p.pick(*p.tiles))} = 1")
        p.say(p.pick("break", "continue"))


def pipeline(p):
    dtype = product_type(p)
    multiplies = p.chance(0.85 if p.tidy else 0.4)
    acc = accumulator(p, dtype, some_shape(p, 2)) if multiplies else some_tile(p, dtype=p.pick(*WIDE))
    trips = p.rng.randint(1, MOST_TRIPS)
    if p.chance(0.1 if p.is_crowded else 0.6):
        trips = p.pick(p.scalar(p.rng.randint(0, MOST_TRIPS)), "(bx + by) % 4 + 1", "bx % 3 * 2")
    k = p.name("k")
    loop = f"T.Pipelined({trips}, num_stages={p.pick(0, 1, 2, 2, 3, 3, 4)})" if p.chance(0.9) else f"T.serial({trips})"
    with scope(p, f"for {k} in {loop}"):
        p.loops.append(k)
        if p.chance(0.08):
            jump(p, k)
        inner_steps(p, p.pick(0, 0, 0, 1))
        if multiplies:
            product(p, dtype, acc)
            if p.chance(0.2):
                add_bias(p, acc)
        else:
            load(p, acc.shape, space="shared")
            update(p, acc)
        if p.chance(0.05):
            jump(p, k)
        inner_steps(p, p.pick(0, 0, 1, 2))
    p.loops.pop()


def attention(p):
    """Two products in a pipeline, with the first's result scaled by its rows and fed to the second."""
    dtype, (m, n), d = p.pick("float16", "bfloat16"), some_shape(p, 2), p.pick(*p.extents)
    policy = ", policy=T.GemmWarpPolicy.FullRow" * p.chance(0.7)
    q, out, k = load(p, (m, d), dtype, "shared"), new_tile(p, (m, d), "float32", "fragment"), p.name("k")
    top = new_tile(p, (m,), "float32", "fragment")
    p.say(f"T.clear({out})")
    p.say(f"T.fill({top}, -9)")
    p.tiles += [out, top]
    trips = 2 if p.is_crowded else p.pick(3, "bx % 4 + 1", "bx % 3 * 2")
    with scope(p, f"for {k} in T.Pipelined({trips}, num_stages={p.pick(1, 2, 3)})"):
        p.loops.append(k)
        keys, scores = load(p, (n, d), dtype, "shared", along=0), new_tile(p, (m, n), "float32", "fragment")
        mask = p.pick(None, f"bx * {m} + i >= {k} * {n} + j", f"{k} * {n} + j < {p.scalar(n + 5)}")
        if mask:
            with each_element(p, (m, n)):
                p.say(f"{scores}[i, j] = T.if_then_else({mask}, 0, -50)")
        p.say(f"T.gemm({q}, {keys}, {scores}, transpose_B=True{', clear_accum=True' * (not mask)}{policy})")
        p.say(f"T.reduce_max({scores}, {top}, dim=1, clear=False)")
        weights = new_tile(p, (m, n), dtype, "fragment")
        with each_element(p, (m, n)):
            p.say(f"{weights}[i, j] = T.max({scores}[i, j] - {top}[i], -40) + 40")
        with each_element(p, (m, d)):
            p.say(f"{out}[i, j] *= T.if_then_else({top}[i] > 30, -1, 1)")
        p.say(f"T.gemm({weights}, {load(p, (n, d), dtype, 'shared', along=0)}, {out}{policy})")
    p.loops.pop()


def nested_pipelines(p):
    outer = p.name("k")
    with scope(p, f"for {outer} in T.{p.pick('serial', 'Pipelined')}({p.pick(2, 'bx % 3')})"):
        p.loops.append(outer)
        pipeline(p)
        store(p, p.tiles[-1])
    p.loops.pop()


def recurrence(p):
    """A pipeline whose loads depend on its own work: through a cursor, or through global memory."""
    acc, k = some_tile(p, dtype=p.pick(*WIDE), rank=2), p.name("k")
    tile, (rows, columns) = new_tile(p, acc.shape, acc.dtype, "shared"), acc.shape
    state = p.tensor("State", (*p.grid, (MOST_TRIPS + 1) * rows, columns), acc.dtype)
    cursor = p.alloc("local", (1,), "int32") if p.chance(0.5) else None
    if cursor:
        p.say(f"{cursor}[0] = bx % 2")
    with p.block(f"for {k} in T.Pipelined({p.pick(2, 4, '(bx + by) % 4')}, num_stages={p.pick(1, 2, 3)})"):
        p.say(f"T.copy({state}[bx, by, {f'{cursor}[0]' if cursor else k} * {rows}, 0], {tile})")
        with each_element(p, acc.shape):
            p.say(f"{acc}[i, j] += {tile}[i, j]")
        if cursor:
            p.say(f"{cursor}[0] += " + p.pick("1", f"{k} % 2", f'T.cast({tile}[0, 0], "int32") % 2'))
        else:
            p.say(f"T.copy({acc}, {state}[bx, by, ({k} + 1) * {rows}, 0])")
            p.say("T.sync_threads()")


def stream(p):
    """Straight from tensors to a tensor."""
    shape = (*some_shape(p, 2)[: p.pick(0, 1)], p.pick(*p.extents, 256, 1000))
    starts = [f"bx * {shape[0]}", *[f"by * {shape[-1]}"] * (len(shape) - 1)]
    sizes = [ragged(p, count * extent) for count, extent in zip(p.grid, shape, strict=False)]
    dtype, leading = p.pick(*p.dtypes), ["by"] * (len(shape) == 1)
    source, out = p.tensor("A", sizes, dtype), p.tensor("Out", [p.grid[1]] * len(leading) + sizes, dtype)
    with each_element(p, shape) as at:
        where = [f"{start} + {i}" for start, i in zip(starts, at, strict=True)]
        result, given = f"{out}[{listed(leading + where)}]", f"{source}[{listed(where)}]"
        other = p.pick(result, given, f'T.cast(T.clamp({value(p, at, shape, [], "int32")}, -2, 2), "{dtype}")')
        p.say(f"{result} = " + p.pick("{} + {}", "{} * {}", "T.max({}, {})").format(given, other))
        if p.chance(0.3):
            whole = [count * extent for count, extent in zip(p.grid, shape, strict=False)]
            p.say(f"{p.tensor('Out', [p.grid[1]] * len(leading) + whole, dtype)}[{listed(leading + where)}] = {result}")


def thread_loop(p):
    """The threads deal out a shared tile by hand."""
    readable = [t for t in p.tiles if t.space == "shared" or math.prod(t.shape) <= 16]
    tile = new_tile(p, some_shape(p, 2), space="shared")
    count, e = math.prod(tile.shape), p.name("e")
    with p.block(f"for r in T.serial({-(-count // p.threads)})"):
        p.say(f"{e} = r * {p.threads} + {p.pick('tx', f'{p.threads - 1} - tx')}")
        with p.block(f"if {e} < {count}"):
            at = [f"({e} // {tile.shape[1]})", f"({e} % {tile.shape[1]})"]
            p.say(f"{tile}[{listed(at)}] = {value_for(p, tile, at, readable)}")
    p.tiles.append(tile)


def warp_code(p):
    source, dtype = some_tile(p, space="shared"), p.pick(*WIDE)
    own, tile = p.alloc("local", (4,), dtype), new_tile(p, (p.threads,), dtype, "shared")
    with p.block(f"for r in T.{p.pick('serial', 'unroll', 'vectorized')}(4)"):
        p.say(f"{own}[r] = {source}[{listed(f'(tx * 4 + r) % {extent}' for extent in source.shape)}]")
    p.say(
        f"{own}[0] += "
        + p.pick("T.shfl_xor({}, 5)", "T.warp_reduce_sum({})", "T.warp_reduce_max({})").format(f"{own}[1]")
    )
    p.say(f"{tile}[tx] = {own}[0]")
    if p.chance(0.3):
        p.say("T.sync_threads()")
    p.say(f"{own}[2] += {tile}[(tx + 33) % {p.threads}]")
    with p.block(f"if tx % 3 != {p.pick(0, 1)}"):
        p.say(f"{tile}[tx] = {own}[2] - {own}[3]")
    p.tiles.append(tile)


def team(p):
    """Tile operations on some of the warps. They may multiply or reduce no fragment that others hold."""
    if p.threads == model.WARP:
        raise NoRoomError
    split = 128 if p.threads > 128 and p.chance(0.7) else p.rng.randrange(model.WARP, p.threads, model.WARP)
    test, p.team = p.pick((f"tx < {split}", split), (f"tx >= {split}", p.threads - split))
    steps = [update, compute, convert, slices] if p.chance(0.5) else [update, compute, reduce, product, convert]
    everything, p.tiles = p.tiles, [t for t in p.tiles if t.space == "shared" or product not in steps]
    with scope(p, f"if {test}"):
        for _ in range(p.pick(1, 2)):
            p.pick(*steps)(p)
    p.tiles, p.team = everything, 0


STEPS = {
    retire: 4,
    convert: 2,
    slices: 4,
    transpose: 1,
    reshape: 1,
    compute: 4,
    update: 3,
    add_bias: 2,
    serial_sum: 1,
    reducer: 1,
    annotate: 1,
    product: 3,
    reduce: 4,
    scan: 3,
    atomics: 3,
    branch: 2,
    pipeline: 4,
    attention: 1,
    nested_pipelines: 1,
    recurrence: 1,
    stream: 1,
    thread_loop: 1,
    warp_code: 2,
    team: 2,
    nested_loops: 1,
    last_write_wins: 1,
    uneven_loop: 1,
    poke: 1,
    while_loop: 1,
    early_return: 1,
}


def start(rng):
    tidy = rng.random() < 0.55
    if tidy:
        threads = rng.choice([128, 128, 128, 256, 256, 384, 512])
        extents = [64, rng.choice([64, 128, 128, 192 if threads == 384 else 256]), rng.choice([16, 32, 48, 64])]
        dtypes = [rng.choice(["float16", "float16", "bfloat16", "bfloat16", "int8", "float8_e4m3fn"]), "float32"]
    else:
        threads = rng.choice([32, 64, 96, 128, 128, 160, 256, 384, 512])
        extents = [rng.choice([3, 8, 16, 32, 48]), *rng.sample([1, 3, 7, 14, 16, 24, 32, 40, 48, 64, 104, 229], 2)]
        dtypes = [*rng.sample(sorted(BYTES), 2), rng.choice(WIDE)]
    grid = rng.choice([1, 2, 2, 3, 3, 6]), rng.choice([1, 1, 2])
    if tidy and rng.random() < 0.04:
        grid, threads, extents = rng.choice([(134, 1), (68, 2), (2, 68), (12, 12)]), 128, [64]
        dtypes[0] = "float16"  # The simulator would take minutes over so many products in plain arithmetic.
    p = Program(rng, threads, grid, extents, dtypes, tidy)
    if p.chance(0.1):
        p.hoisted.append(f"T.use_swizzle({p.pick(2, 4)})")
    if p.chance(0.1):
        switch = p.pick("tl.disable_warp_specialized", "tl.disable_tma_lower", "tl.disable_wgmma")
        p.hoisted.append(f'T.annotate_pass_configs({{"{switch}": True}})')
    return p


def extended(p, step):
    """`p` with the step, or else unchanged."""
    trial = p.fork()
    try:
        step(trial)
        model.evaluate(trial.source())
    except (NoRoomError, model.InvalidProgramError):
        return p
    return trial


def generate(seed):
    """The source of a valid program, the same for the same seed."""
    rng = random.Random(seed)
    p = start(rng)
    if p.chance(0.04):
        return extended(p, stream).source()
    if p.tidy and p.chance(0.85):
        p = extended(p, rng.choice([pipeline, pipeline, pipeline, attention, attention, nested_pipelines]))
    length = max(len(p.lines) + rng.choice([0, 1] if p.is_crowded else [0, 1, 4, 8, 12, 16]), 2)
    while len(p.lines) < length:
        p = extended(p, rng.choices(list(STEPS), list(STEPS.values()))[0])
    for tile in p.tiles:
        store(p, tile)
    return p.source()
