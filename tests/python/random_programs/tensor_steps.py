"""Steps about global tensors: halos, short slices, updates in place, and offsets beyond 32 bits."""

from .expressions import condition
from .model import FAR, FAR_PITCH, FAR_WINDOW
from .operands import WIDE, each_element, load, new_tile, ragged, some_shape, some_tile
from .program import NoRoomError, listed, plus


def halo(p):
    """A stencil. The first block's tile starts before the tensor, and the last one's ends after it."""
    shape, dtype = some_shape(p), p.pick(*WIDE)
    reaches = [p.pick(1, 2, 3), p.pick(0, 1)][: len(shape)]
    tensor = p.tensor("A", [ragged(p, count * n) for count, n in zip(p.grid, shape, strict=False)], dtype)
    starts = [plus(f"{b} * {n}", -reach) for b, n, reach in zip(("bx", "by"), shape, reaches, strict=False)]
    if p.chance(0.3):
        names = [p.name("first") for _ in starts]
        p.say(f"{listed(names)} = {listed(starts)}")
        starts = names
    source = tensor
    if p.chance(0.7):
        source = new_tile(p, [n + 2 * reach for n, reach in zip(shape, reaches, strict=True)], dtype, "shared")
        slices = [f"{start}:{start} + {n}" for start, n in zip(starts, source.shape, strict=True)]
        p.say(f"T.copy({tensor}[{listed(p.pick(starts, slices))}], {source})")
        starts = [0] * len(shape)
    tile = new_tile(p, shape, dtype)
    with each_element(p, shape) as at:
        taps = (
            f"{source}[{listed(f'{s} + {i} + {tap * r}' for s, i, r in zip(starts, at, reaches, strict=True))}]"
            for tap in range(3)
        )
        p.say(f"{tile}[{listed(at)}] = " + "{} + 2 * {} - {}".format(*taps))
    p.tiles.append(tile)


def short_slice(p):
    """A copy to or from fewer elements than its tile has."""
    tile = some_tile(p)
    if min(tile.shape) < 3:
        raise NoRoomError
    axis = p.rng.randrange(len(tile.shape))
    n = tile.shape[axis]
    length = p.pick(p.rng.randint(2, n - 1), p.scalar(p.rng.randint(0, n + 2)), f"bx % 3 * {n // 2}")
    parts = [f"0:{length}" if position == axis else f"0:{extent}" for position, extent in enumerate(tile.shape)]
    is_store = p.chance(0.5)
    tensor = p.tensor("Out" if is_store else "A", (*p.grid, *(extent + 8 for extent in tile.shape)), tile.dtype)
    sides = [tile, f"{tensor}[bx, by, {listed(parts)}]"]
    p.say(f"T.copy({listed(sides if is_store else sides[::-1])})")


def in_place(p):
    """Several operations on the block's part of one tensor, each of which may deal out its elements differently."""
    shape, dtype = some_shape(p), p.pick(*WIDE)
    state = p.tensor("State", (*p.grid, *shape), dtype)
    whole = f"{state}[bx, by, {listed(':' * len(shape))}]"

    def at(indices):
        return f"{state}[bx, by, {listed(indices)}]"

    def update():
        with each_element(p, [p.pick(n, n, max(n // 4, 1)) for n in shape]) as indices:
            p.say(f"{at(indices)} {p.pick('= 0', '+= 1', '*= 2', f'-= {indices[-1]} % 3')}")

    def guarded_update():
        with each_element(p, shape) as indices, p.block(f"if {condition(p, indices, shape)}"):
            p.say(f"{at(indices)} += 2")

    def through_tiles():
        """Reads it all, neighbours included, before it writes any."""
        tile, staged = new_tile(p, shape, dtype), new_tile(p, shape, dtype, "shared") if p.chance(0.5) else None
        with each_element(p, shape) as indices:
            other = [
                p.pick(i, f"{n - 1} - {i}", f"({i} + {n // 2}) % {n}") for i, n in zip(indices, shape, strict=True)
            ]
            p.say(f"{tile}[{listed(indices)}] = {at(indices)} - {at(other)} + 1")
        if staged:
            p.say(f"T.copy({tile}, {staged})")
        p.say(f"T.copy({staged or tile}, {whole})")

    def read():
        tile = new_tile(p, shape, dtype)
        p.say(f"T.copy({whole}, {tile})")
        p.tiles.append(tile)

    def write():
        p.say(p.pick(f"T.copy({some_tile(p, shape, dtype)}, {whole})", f"T.fill({whole}, 3)"))

    def broadcast():
        """Every row of a tile needs the first of the tensor's, so many threads hold copies of that."""
        row, wide = new_tile(p, shape[-1:], dtype, "fragment"), load(p, (p.pick(*p.extents), shape[-1]), dtype)
        first = ["0"] * (len(shape) - 1)
        p.say(f"T.copy({at([*first, ':'])}, {row})")
        with each_element(p, wide.shape):
            p.say(f"{wide}[i, j] += {row}[j]")
        with each_element(p, row.shape):
            p.say(f"{at([*first, 'i'])} = {row}[i] + 1")

    for _ in range(p.pick(2, 2, 3, 4)):
        p.pick(update, update, guarded_update, *[through_tiles] * (not p.portable), read, write, broadcast)()
        if p.portable:
            p.say("T.sync_threads()")


def far_access(p):
    """Reads or writes a tensor of over 2**31 bytes, near the multiples of 2**30."""
    if any(FAR in param for param in p.params):
        raise NoRoomError
    name, rows, is_flat = p.name(FAR), p.pick(3, 3, 5), p.chance(0.6)
    p.params.append(f'{name}: T.Tensor({(rows * FAR_PITCH,) if is_flat else (rows, FAR_PITCH)}, "int8")')
    n = min(p.pick(*p.extents), FAR_WINDOW // (p.grid[0] * p.grid[1]))
    tile, k = some_tile(p, (n,), "int8"), p.name("k")
    is_store = p.chance(0.5)
    with p.block(f"for {k} in T.{p.pick('serial', 'unroll')}({rows})"):
        row, column = p.pick(k, f"({rows - 1} - {k})", f"(({k} + bx) % {rows})"), f"(bx * {p.grid[1]} + by) * {n}"
        start = f"{row} * {FAR_PITCH} + {column}" if is_flat else f"{row}, {column}"
        if is_flat and p.chance(0.6):
            named = p.name("start")
            p.say(f"{named} = {start}")
            start = named
        if is_store and p.chance(0.5):
            p.say(f"T.copy({tile}, {name}[{start}])")
            return
        with each_element(p, (n,)):
            far = f"{name}[{start} + i]"
            p.say(f"{far} = {tile}[i] + {k}" if is_store else f"{tile}[i] = T.clamp({far} - {tile}[i], -9, 9)")
