"""Steps that hold other steps: branches, loops and pipelines."""

import contextlib

from .operands import WIDE, each_element, load, new_tile, some_element, some_shape, some_tile, store
from .product_steps import accumulator, product, product_type
from .program import MOST_TRIPS, NoRoomError, listed
from .tile_steps import add_bias, atomics, compute, convert, poke, reduce, scan, slices, update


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
