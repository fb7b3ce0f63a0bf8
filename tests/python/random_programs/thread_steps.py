"""Steps that name the thread index."""

import math

from . import model
from .control_steps import scope
from .expressions import value_for
from .operands import WIDE, new_tile, some_shape, some_tile
from .product_steps import product
from .program import NoRoomError, listed
from .tile_steps import compute, convert, reduce, slices, update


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
    uses_outer_fragments = p.chance(0.5)
    steps = [update, compute, convert, *([slices] if uses_outer_fragments else [reduce, product])]
    everything, p.tiles = p.tiles, [t for t in p.tiles if t.space == "shared" or uses_outer_fragments]
    with scope(p, f"if {test}"):
        for _ in range(p.pick(1, 2)):
            p.pick(*steps)(p)
    p.tiles, p.team = everything, 0
