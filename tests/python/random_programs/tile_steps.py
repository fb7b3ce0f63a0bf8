"""Steps that move, compute, reduce and lay out whole tiles."""

import contextlib
import math

from .expressions import condition, odd_index, value, value_for
from .operands import WIDE, each_element, new_tile, ragged, slice_of, some_element, some_shape, some_tile, store, window
from .program import BYTES, MOST_TRIPS, NoRoomError, as_tuple, listed, plus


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


def slices(p):
    source = some_tile(p)
    target = some_tile(p, rank=len(source.shape))
    shape = [p.pick(n, max(n // 2, 1), p.rng.randint(1, n)) for n in map(min, source.shape, target.shape)]
    if source == target and (p.portable or p.chance(0.5)):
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
