#include <algorithm>
#include <bit>

#include "ir/effects.h"
#include "ir/tile_ops.h"
#include "layout/indices.h"
#include "layout/tables.h"
#include "rewrite/rewrite.h"

namespace tw {
namespace {

/// Each line goes to `lanes` neighbours, which scan that many elements at a time by shuffles, and carry the total on.
Stmt scan_by_shuffles(SourceLoc loc, const Scan& scan, int lanes, const Team& team) {
  const Type type = scan.to.buffer()->type;
  const Expr length = scan.from.extents[scan.axis], identity = identity_of(scan.combiner, type);
  Exprs lines = scan.from.extents;
  lines[scan.axis] = 1;

  const Expr thread = make_var("t"), round = make_var("round");
  const Expr line = thread / lanes, lane = thread % lanes, step = round * lanes + lane;
  const Expr exists = lt(line, product(lines)) && lt(step, length);
  Exprs offsets = delinearize(line, lines), position;
  offsets[scan.axis] = scan.reverse ? length - 1 - step : step;
  for (size_t d = 0; d < offsets.size(); ++d) {
    if (!is_int(scan.from.extents[d], 1)) position.push_back(offsets[d]);
  }

  const Buffer carried = make_buffer("carried", type, Space::Local, {}, loc);
  const Buffer running = make_buffer("running", type, Space::Local, {}, loc);
  const Expr carry = load(carried, {}), value = load(running, {}), all = make_int(-1, kUInt32);
  const Expr term = term_of(scan.combiner, type, load(scan.from.buffer(), element_at(scan.from, position)));
  Stmts steps = {make_stmt(loc, Alloc{running}), store(loc, running, {}, identity),
                 when(loc, exists, store(loc, running, {}, term))};
  for (int distance = 1; distance < lanes; distance *= 2) {
    const Expr earlier = make_var("earlier", type);
    steps.push_back(make_stmt(loc, Let{earlier, call(Op::ShuffleUp, {value, distance, lanes, all})}));
    steps.push_back(when(loc, le(distance, lane), store(loc, running, {}, combine(scan.combiner, earlier, value))));
  }
  steps.push_back(store(loc, running, {}, combine(scan.combiner, carry, value)));
  steps.push_back(when(loc, exists, store(loc, scan.to.buffer(), element_at(scan.to, position), value)));
  if (length->integer > lanes)
    steps.push_back(store(loc, carried, {}, call(Op::Shuffle, {value, lanes - 1, lanes, all})));

  const Stmt body = seq({make_stmt(loc, Alloc{carried}), store(loc, carried, {}, identity),
                         loop(loc, round, ceil_div(length, Expr(lanes)), seq(std::move(steps)))});
  // Whole warps run it, as the shuffles need, but only those that have a line.
  const int threads = static_cast<int>(ceil_div(product(lines) * lanes, Expr(kWarpSize))->integer) * kWarpSize;
  const TableRef table = share(tabulate({0, threads}, 1, [](int row, int /*column*/) { return row; }));
  TW_CHECK(threads <= team.count);
  return make_stmt(loc, Parallel{{thread}, {threads}, body, table});
}

}  // namespace

void spread_scans(Kernel& kernel, const Context& context) {
  kernel.body = rewrite(kernel.body, context.scope(kernel), [&](const Stmt& s, const Scope& scope) -> Stmt {
    const Scan* scan = as<Scan>(s);
    if (scan == nullptr || !is_collective(s) || !scope.team.is_made_of(kWarpSize)) return {};
    const auto length = static_cast<uint64_t>(scan->from.extents[scan->axis]->integer);
    const uint64_t threads_per_line = scope.team.count * length / product(scan->from.extents)->integer;
    const int lanes =
        static_cast<int>(std::min({std::bit_floor(threads_per_line), std::bit_ceil(length), uint64_t{kWarpSize}}));
    // A round of shuffles takes as long as several steps of one thread.
    constexpr int kFewestLanes = 8;
    if (lanes < kFewestLanes || scan->to.buffer()->space == Space::Local) return {};
    context.report.chose(s->loc, "scan", format("{} lanes share each line, by shuffles", lanes));
    return scan_by_shuffles(s->loc, *scan, lanes, scope.team);
  });
}

}  // namespace tw
