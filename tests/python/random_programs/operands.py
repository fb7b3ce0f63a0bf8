"""Tiles for a step to work on, and their ways in from tensors and out again."""

import contextlib

from .program import MOST_TRIPS, NoRoomError, listed, plus

SPACES = ("fragment", "fragment", "shared")
WIDE = ("float32", "int32")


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


def load(p, shape=None, dtype=None, space=None, along=None, by_axis=None):
    """In a loop, it usually moves `along` that axis from trip to trip. `by_axis` is the grid's that moves the other."""
    tile = new_tile(p, shape or some_shape(p), dtype, space)
    movers = [("bx", p.grid[0]), ("by", p.grid[1])]
    if by_axis is not None:
        movers = [movers[by_axis]] * 2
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
            starts[-1] += f" + {p.pick(-8, -2, p.scalar(-8), p.scalar(-2))}"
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


def slice_of(p, tile, shape):
    parts = []
    for whole, part in zip(tile.shape, shape, strict=True):
        start = p.pick(0, whole - part, p.rng.randint(0, whole - part))
        start -= start % 8 * (p.tidy and p.chance(0.7))
        start = f"bx % 2 * {start}" if start and p.chance(0.2) else start
        parts.append(":" if part == whole else f"{start}:{start} + {part}")
    return f"{tile}[{listed(parts)}]"


def some_element(p, tile):
    return f"{tile}[{listed(p.pick(p.rng.randrange(n), f'(bx + by) % {n}', p.scalar(n - 1)) for n in tile.shape)}]"
