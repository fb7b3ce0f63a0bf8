// A line is cut into segments. If there are several, a first loop sums each, and the scan of a segment starts from the
// sums before it. Within a segment, each of a few lanes takes a run of adjacent elements in every round.
#include <algorithm>
#include <bit>

#include "ir/effects.h"
#include "ir/number.h"
#include "ir/tile_ops.h"
#include "layout/indices.h"
#include "layout/tables.h"
#include "rewrite/rewrite.h"

namespace tw {
namespace {

struct Sharing {
  int64_t run = 1;       ///< Adjacent elements that a thread scans alone.
  int64_t lanes = 1;     ///< Neighbours that pass their totals on by shuffles.
  int64_t segments = 1;  ///< Groups of such lanes to a line, which pass theirs through shared memory.
};

int64_t floor_power(int64_t n) { return static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(n))); }
int64_t ceil_power(int64_t n) { return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(n))); }

Sharing choose_sharing(const Scan& scan, int threads) {
  constexpr int64_t kVectorsPerLine = 8, kFewestSteps = 8, kMostSegments = 32;
  const std::vector<int64_t> shape = as_ints(scan.from.extents);
  const int64_t length = shape[scan.axis], threads_per_line = threads * length / product(shape);
  const int64_t stride = product(std::vector(shape.begin() + scan.axis + 1, shape.end()));
  Sharing sharing;
  // Where many lines lie side by side, neighbouring threads take neighbouring lines.
  if (stride >= kVectorsPerLine) {
    sharing.segments = std::clamp<int64_t>(std::min(threads_per_line, length / kFewestSteps), 1, kMostSegments);
    return sharing;
  }
  if (stride == 1)
    sharing.run = kVectorBits / std::max({scan.from.buffer()->type.bits(), scan.to.buffer()->type.bits(), 16});
  while (length % sharing.run != 0) sharing.run /= 2;
  const int64_t runs = length / sharing.run;
  sharing.lanes =
      std::min(std::clamp<int64_t>(floor_power(threads_per_line), kVectorsPerLine, kWarpSize), ceil_power(runs));
  // A barrier costs about as much as two more rounds.
  if (const int64_t rounds = ceil_div(runs, sharing.lanes); sharing.lanes == kWarpSize && rounds > 2)
    sharing.segments = ceil_div(rounds, ceil_div(rounds, threads_per_line / kWarpSize));
  return sharing;
}

class SharedScan {
 public:
  SharedScan(SourceLoc loc, const Scan& scan, const Sharing& sharing, int threads)
      : loc_(loc), scan_(scan), sharing_(sharing), threads_(threads), lines_(scan.from.extents) {
    length_ = std::exchange(lines_[scan.axis], 1)->integer;
    rounds_ = ceil_div(length_, sharing.run * sharing.lanes * sharing.segments);
    const Expr group = thread_ / sharing.lanes;
    lane_ = thread_ % sharing.lanes;
    if (sharing.lanes > 1) {
      line_ = group / sharing.segments;
      segment_ = group % sharing.segments;
    } else {
      line_ = group % product(lines_);
      segment_ = group / product(lines_);
    }
    first_ = ((segment_ * rounds_ + round_) * sharing.lanes + lane_) * sharing.run;
  }

  /// Shared memory for the sum of each segment.
  Buffer make_totals() const {
    return make_buffer("segment_totals", type_, Space::Shared, {product(lines_) * sharing_.segments}, loc_);
  }

  Stmt sum_segments(const Buffer& totals) const {
    const Buffer total = cell("total"), terms = registers();
    Stmts steps = {start(total), each_round(seq({read(terms), in_order(0, add(total, load(terms, {place_})))}))};
    for (int flip = 1; flip < sharing_.lanes; flip *= 2) {
      const Expr other = make_var("other", type_);
      steps.push_back(make_stmt(loc_, Let{other, shuffle(Op::ShuffleXor, load(total, {}), flip)}));
      steps.push_back(add(total, other));
    }
    steps.push_back(when(loc_, is_at_work() && eq(lane_, 0), store(loc_, totals, {slot(segment_)}, load(total, {}))));
    return in_each_thread(seq(steps));
  }

  /// `totals` is null if a line is one segment.
  Stmt scan_segments(const Buffer& totals) const {
    const Buffer carry = cell("carry"), terms = registers();
    Stmts steps = {start(carry)};
    if (totals) {
      const Expr earlier = make_var("earlier");
      const Stmt gather = when(loc_, is_at_work() && lt(earlier, segment_), add(carry, load(totals, {slot(earlier)})));
      steps.push_back(loop(loc_, earlier, sharing_.segments - 1, gather, For::Kind::Unrolled));
    }
    const Expr term = load(terms, {place_});
    const Stmt own = in_order(1, store(loc_, terms, {place_}, combined(load(terms, {place_ - 1}), term)));
    const Expr before = make_var("before", type_);
    const Stmt write = each_element([&](const Exprs& position, const Expr& place) {
      return store(loc_, scan_.to.buffer(), element_at(scan_.to, position), combined(before, load(terms, {place})));
    });
    steps.push_back(
        each_round(seq({read(terms), own, across_lanes(load(terms, {sharing_.run - 1}), carry, before), write})));
    return in_each_thread(seq(steps));
  }

 private:
  /// Binds `before` to all that precedes the thread's run, whose sum is `own`, and moves `carry` past the round.
  Stmt across_lanes(const Expr& own, const Buffer& carry, const Expr& before) const {
    const Expr carried = load(carry, {});
    if (sharing_.lanes == 1) return seq({make_stmt(loc_, Let{before, carried}), add(carry, own)});
    const Buffer running = cell("running");
    const Expr value = load(running, {});
    Stmts steps = {make_stmt(loc_, Alloc{running}), store(loc_, running, {}, own)};
    const auto shuffled = [&](Op op, int64_t operand) {
      const Expr other = make_var("other", type_);
      steps.push_back(make_stmt(loc_, Let{other, shuffle(op, value, operand)}));
      return other;
    };
    for (int distance = 1; distance < sharing_.lanes; distance *= 2) {
      const Expr earlier = shuffled(Op::ShuffleUp, distance);
      steps.push_back(when(loc_, le(distance, lane_), store(loc_, running, {}, combined(earlier, value))));
    }
    const Expr earlier = shuffled(Op::ShuffleUp, 1);
    steps.push_back(make_stmt(loc_, Let{before, select(eq(lane_, 0), carried, combined(carried, earlier))}));
    if (rounds_ > 1) {
      const Expr all = shuffled(Op::Shuffle, sharing_.lanes - 1);
      steps.push_back(add(carry, all));
    }
    return seq(std::move(steps));
  }

  Stmt read(const Buffer& terms) const {
    const Stmt fetch = each_element([&](const Exprs& position, const Expr& place) {
      const Expr element = load(scan_.from.buffer(), element_at(scan_.from, position));
      return store(loc_, terms, {place}, term_of(scan_.combiner, type_, element));
    });
    return seq({make_stmt(loc_, Alloc{terms}), in_order(0, store(loc_, terms, {place_}, identity())), fetch});
  }

  /// Goes up through memory, whichever way the scan runs. `body` gets an element's position, and its place in the run.
  Stmt each_element(Callback<Stmt(const Exprs&, const Expr&)> body) const {
    const Expr v = make_var("v");
    Exprs offsets = delinearize(line_, lines_), position;
    offsets[scan_.axis] = (scan_.reverse ? length_ - sharing_.run - first_ : first_) + v;
    for (size_t d = 0; d < offsets.size(); ++d) {
      if (!is_int(scan_.from.extents[d], 1)) position.push_back(offsets[d]);
    }
    const Stmt step = body(position, scan_.reverse ? sharing_.run - 1 - v : v);
    return when(loc_, is_at_work() && lt(first_, length_), loop(loc_, v, sharing_.run, step, For::Kind::Vectorized));
  }

  Stmt in_order(int from, const Stmt& body) const {
    return with_fresh_vars(make_stmt(loc_, For{place_, from, sharing_.run, body, For::Kind::Unrolled}));
  }

  Stmt each_round(const Stmt& body) const {
    constexpr int kMostUnrolled = 16;
    return loop(loc_, round_, rounds_, body, rounds_ <= kMostUnrolled ? For::Kind::Unrolled : For::Kind::Serial);
  }

  /// Whole warps run it, as the shuffles need, but only those that have a line.
  Stmt in_each_thread(const Stmt& body) const {
    const int64_t count = ceil_div(workers(), int64_t{kWarpSize}) * kWarpSize;
    const int rows = static_cast<int>(std::min<int64_t>(count, threads_));
    const Table table = tabulate({0, rows}, static_cast<int>(ceil_div(count, int64_t{rows})), [&](int row, int column) {
      return column * rows + row < count ? column * rows + row : Table::kHole;
    });
    return with_fresh_vars(make_stmt(loc_, Parallel{{thread_}, {count}, body, share(table)}));
  }

  int64_t workers() const { return product(lines_)->integer * sharing_.segments * sharing_.lanes; }
  Expr is_at_work() const { return lt(thread_, workers()); }
  Expr slot(const Expr& segment) const { return segment * product(lines_) + line_; }
  Expr identity() const { return identity_of(scan_.combiner, type_); }
  Expr combined(const Expr& a, const Expr& b) const { return combine(scan_.combiner, a, b); }
  Buffer cell(std::string name) const { return make_buffer(std::move(name), type_, Space::Local, {}, loc_); }
  Buffer registers() const { return make_buffer("terms", type_, Space::Local, {sharing_.run}, loc_); }
  Stmt start(const Buffer& sum) const { return seq({make_stmt(loc_, Alloc{sum}), store(loc_, sum, {}, identity())}); }
  Stmt add(const Buffer& sum, const Expr& term) const { return store(loc_, sum, {}, combined(load(sum, {}), term)); }
  Expr shuffle(Op op, const Expr& value, int64_t operand) const {
    return call(op, {value, operand, sharing_.lanes, make_int(-1, kUInt32)});
  }

  SourceLoc loc_;
  const Scan& scan_;
  Sharing sharing_;
  int threads_;
  Exprs lines_;
  Type type_ = accumulator_type(scan_);
  int64_t length_ = 0;
  int64_t rounds_ = 0;
  Expr thread_ = make_var("t"), round_ = make_var("round"), place_ = make_var("v");
  Expr line_, segment_, lane_;
  Expr first_;  ///< Where the thread's run starts in this round, in the scan's order.
};

}  // namespace

void spread_scans(Kernel& kernel, const Context& context) {
  Stmts statements;
  const Stmt body = rewrite(kernel.body, context.scope(kernel), [&](const Stmt& s, const Scope& scope) -> Stmt {
    const Scan* scan = as<Scan>(s);
    if (scan == nullptr || !is_collective(s) || !scope.team.is_made_of(kWarpSize)) return {};
    const Sharing sharing = choose_sharing(*scan, scope.team.count);
    const int64_t sharers = sharing.lanes * sharing.segments;
    if (sharers == 1 || scan->to.buffer()->space == Space::Local) return {};
    context.report.chose(s->loc, "scan", format("{} threads share each line", sharers));
    const SharedScan shared(s->loc, *scan, sharing, scope.team.count);
    if (sharing.segments == 1) return shared.scan_segments({});
    const Buffer totals = shared.make_totals();
    kernel.placements[totals].ordering = Placement::Ordering::Always;
    statements.push_back(make_stmt(s->loc, Alloc{totals}));
    return seq({shared.sum_segments(totals), shared.scan_segments(totals)});
  });
  statements.push_back(body);
  kernel.body = seq(std::move(statements));
}

}  // namespace tw
