"""Warp specialization by hand: a producer and a consumer, which order their work with barriers of their own."""

from .operands import WIDE, each_element, load, new_tile, ragged
from .program import MOST_TRIPS, listed

GROUP = 128
UNORDERED = 'T.annotate_pass_configs({"tl.disable_thread_storage_sync": True})'


class Ring:
    """Slots in shared memory, and the lines by which each role takes and gives up a slot on trip `k`."""

    def __init__(self, p, sizes):
        self.slots, self.lines = p.pick(1, 2), {}
        if p.chance(0.6):
            # With automatic barriers off, the bare barriers of the two roles meet.
            p.hoisted.append(UNORDERED)
            meet, again = ["T.sync_threads()"], ["T.sync_threads()"] * (self.slots == 1)
            self.lines = {"producer": ([], meet + again), "consumer": (meet, again)}
            return
        p.hoisted += [UNORDERED] * p.chance(0.5)
        p.hoisted += [
            f"{name} = T.alloc_barrier({[n] * self.slots})" for name, n in zip(("full", "empty"), sizes, strict=True)
        ]
        p.say("T.sync_threads()")
        slot, phase = f"k % {self.slots}", f"k // {self.slots} % 2"
        for role, awaited, parity, signalled in (
            ("producer", "empty", f"1 - {phase}", "full"),
            ("consumer", "full", phase, "empty"),
        ):
            wait = f"T.mbarrier_wait_parity({awaited}[{slot}], {parity})"
            self.lines[role] = [wait], [f"T.mbarrier_arrive({signalled}[{slot}])"]

    def trips(self, p, role, count, body):
        before, after = self.lines[role]
        with p.block(f"for k in T.serial({count})"):
            for line in before:
                p.say(line)
            body()
            for line in after:
                p.say(line)


def roles(p):
    """A whole program. The consumer adds up or multiplies the producer's tiles."""
    is_producer_first, consumers = p.chance(0.5), p.threads - GROUP
    ring, multiplies = Ring(p, (GROUP, consumers)), p.chance(0.4)
    rows, columns = (64 * consumers // GROUP, 64) if multiplies else (p.pick(*p.extents), p.pick(*p.extents))
    dtype = "float16" if multiplies else p.pick(*WIDE)
    count, slot = p.pick(MOST_TRIPS, 3, "bx % 3 + 1", p.scalar(p.pick(0, 4))), f"k % {ring.slots}"
    tensor = p.tensor("A", (ragged(p, MOST_TRIPS * rows), p.grid[0] * columns), dtype)
    out = p.tensor("Out", (*p.grid, rows, columns), "float32")
    weights = load(p, (columns, columns), dtype, "shared") if multiplies else None
    stages, staged = new_tile(p, (ring.slots, rows, columns), dtype, "shared"), None
    if p.chance(0.5):
        staged = new_tile(p, (rows, columns), "float32", "shared")
    p.say("T.sync_threads()")

    def produce():
        if multiplies or p.chance(0.5):
            part = f"k * {rows}:(k + 1) * {rows}, bx * {columns}:(bx + 1) * {columns}"
            p.say(f"T.copy({tensor}[{part}], {stages}[{slot}, :, :])")
        else:
            with each_element(p, (rows, columns)):
                p.say(f"{stages}[{slot}, i, j] = {tensor}[k * {rows} + i, bx * {columns} + j] + k")
        if multiplies:
            p.say("T.fence_proxy_async()")

    def producer():
        ring.trips(p, "producer", count, produce)

    def consumer():
        p.team = consumers
        total = new_tile(p, (rows, columns), "float32", "fragment")
        p.say(f"T.clear({total})")

        def consume():
            if multiplies:
                p.say(f"T.gemm({stages}[{slot}, :, :], {weights}, {total})")
                return
            with each_element(p, total.shape):
                at = p.pick("i", f"{rows - 1} - i"), p.pick("j", f"(j + k + 1) % {columns}")
                p.say(f"{total}[i, j] += {stages}[{slot}, {listed(at)}]")

        ring.trips(p, "consumer", count, consume)
        if staged:
            p.say(f"T.copy({total}, {staged})")
            if p.portable or p.chance(0.5):  # Between two tile operations, we supply it.
                p.say(f"T.sync_threads(3, {consumers})")
        p.say(f"T.copy({staged or total}, {out}[bx, by, :, :])")

    first, second = (producer, consumer) if is_producer_first else (consumer, producer)
    with p.block(f"if tx < {GROUP if is_producer_first else consumers}"):
        first()
    with p.block("else"):
        second()
    p.tiles, p.team = [], 0
