"""Whole kernels in the shape of real gemms: each block has its own rows and columns, and nothing ties it to a tile."""

from .operands import each_element, ragged
from .program import MOST_TRIPS, Tile


def fill(p, tile, tensor, rows, starts, gathered_axis=None, table=None):
    if gathered_axis is None and p.chance(0.85):
        return p.say(f"T.copy({tensor}[{starts[0]}, {starts[1]}], {tile})")
    at = [f"{start} + {index}" for start, index in zip(starts, "ij", strict=True)]
    if gathered_axis is not None:
        at[gathered_axis] = f"{table}[{'ij'[gathered_axis] if isinstance(table, Tile) else at[gathered_axis]}]"
    element = f"{tensor}[{at[0]}, {at[1]}]"
    if p.chance(0.4):
        element = f"T.if_then_else({at[0]} < {rows - p.pick(0, 0, 3)}, {element}, 0)"
    with each_element(p, tile.shape):
        p.say(f"{tile}[i, j] = {element}")


def indices_before_the_loop(p, table, start, extent):
    tile = Tile(p.name("rows"), p.pick("shared", "fragment"), (extent,), "int32")
    p.hoisted += [f'{tile} = T.alloc_{tile.space}(({extent},), "int32")', f"T.copy({table}[{start}], {tile})"]
    return tile


def operand(p, dtype, grid_axis, extent, depth, k, depth_first):
    """Loads a shared tile that moves with one axis of the grid, and along the sum with `k`."""
    starts, shape = [f"b{'xy'[grid_axis]} * {extent}", f"{k} * {depth}"], [extent, depth]
    sizes = [ragged(p, p.grid[grid_axis] * extent), ragged(p, MOST_TRIPS * depth) + p.pick(0, 0, 0, 0, 2, 1)]
    table = p.tensor("table", (p.grid[grid_axis] * extent,), "int32") if p.chance(0.2) else None
    if table and p.chance(0.5):
        table = indices_before_the_loop(p, table, starts[0], extent)
    flip = slice(None, None, -1 if depth_first else 1)
    tile = p.alloc("shared", shape[flip], dtype)
    tensor = p.tensor("A", sizes[flip], p.pick(dtype, dtype, dtype, dtype, "float32", "int8"))
    fill(p, tile, tensor, sizes[flip][0], starts[flip], int(depth_first) if table else None, table)
    if p.chance(0.08):
        with each_element(p, tile.shape):
            p.say(f"{tile}[i, j] = -{tile}[i, j]")
    return tile


def scale(p, m, n, k=None):
    """An element of a new tensor, for the element (i, j) of a block's tile."""
    index, size = p.pick((f"bx * {m} + i", p.grid[0] * m), (f"by * {n} + j", p.grid[1] * n))
    if k is None:
        return f"{p.tensor('A', (ragged(p, size),), 'float32')}[{index}]"
    if p.chance(0.5):
        return f"{p.tensor('A', (MOST_TRIPS, size), 'float32')}[{k}, {index}]"
    return f"{p.tensor('A', (size, MOST_TRIPS), 'float32')}[{index}, {k}]"


def main_loop(p, total, dtype):
    (m, n), depth, k = total.shape, p.pick(16, 32, 64), p.name("k")
    trips = p.pick(p.rng.randint(1, MOST_TRIPS), MOST_TRIPS, p.scalar(p.rng.randint(0, MOST_TRIPS)))
    form = p.pick("plain", "plain", "twin", "scaled", "scaled", "chained")
    with p.block(f"for {k} in T.Pipelined({trips}, num_stages={p.pick(1, 2, 3)})"):
        a, flip_b = operand(p, dtype, 0, m, depth, k, False), p.chance(0.5)
        b, options = operand(p, dtype, 1, n, depth, k, not flip_b), ", transpose_B=True" * flip_b
        if form in ("plain", "twin"):
            p.say(f"T.gemm({a}, {b}, {total}{options})")
            if form == "twin":
                p.say(f"T.gemm({a}, {operand(p, dtype, 1, n, depth, k, True)}, {total})")
            return
        part = p.alloc("fragment", (m, n), "float32")
        p.say(f"T.gemm({a}, {b}, {part}, clear_accum=True{options})")
        if form == "scaled":
            with each_element(p, (m, n)):
                p.say(f"{total}[i, j] += {part}[i, j] * {scale(p, m, n, k)}")
            return
        weights, v = p.alloc("fragment", (m, n), dtype), p.alloc("shared", (n, n), dtype)
        with each_element(p, (m, n)):
            p.say(f"{weights}[i, j] = T.clamp({part}[i, j] + {scale(p, m, n, k)}, -9, 9)")
        fill(p, v, p.tensor("A", (MOST_TRIPS * n, n), dtype), MOST_TRIPS * n, (f"{k} * {n}", 0))
        p.say(f"T.gemm({weights}, {v}, {total})")


def blocked_gemm(p):
    dtype, m, n = p.pick("float16", "bfloat16"), p.pick(64, 128, 128), p.pick(32, 64, 64)
    total = p.alloc("fragment", (m, n), "float32")
    p.say(f"T.clear({total})")
    for _ in range(p.pick(1, 1, 1, 2)):
        main_loop(p, total, dtype)
    rows, columns = ragged(p, p.grid[0] * m), ragged(p, p.grid[1] * n) + p.pick(0, 0, 0, 1)
    out, row = p.tensor("Out", (rows + p.pick(0, 0, m), columns), "float32"), f"bx * {m} + i"
    value = f"{total}[i, j]" + f" + {scale(p, m, n)}" * p.chance(0.5) if p.chance(0.7) else f"{total}[i, j]"
    element = f"{out}[{row}, by * {n} + j]"
    if p.chance(0.15):
        element = f"{p.tensor('Out', (columns, rows), 'float32')}[by * {n} + j, {row}]"
    elif p.chance(0.2):
        staged = p.alloc("shared", (m, n), "float32")
        with each_element(p, (m, n)):
            p.say(f"{staged}[i, j] = {value}")
        return p.say(f"T.copy({staged}, {out}[bx * {m}, by * {n}])")
    by_table = f"{p.tensor('table', (p.grid[0] * m,), 'int32')}[{row}] % 3 != 0"
    guard = p.pick(None, None, f"{row} < {rows}", f"{row} < {p.scalar(rows - 11)}", by_table)
    store = p.pick(
        f"{element} = {value}", f"{element} = {value}", f"{element} += {value}", f"T.atomic_add({element}, {value})"
    )
    with each_element(p, (m, n)):
        p.say(f"if {guard}: {store}" if guard else store)
