// Stages output tiles. An accumulator's layout scatters each row over many narrow stores; instead each warp packs a box
// of its own rows into shared memory and hands it to TMA, and so meets no other warp and waits for no store.

#include <algorithm>
#include <tuple>

#include "ir/tile_ops.h"
#include "layout/fit.h"
#include "layout/swizzle.h"
#include "schedule/steps.h"
#include "target/tma.h"

namespace tw {
namespace {

constexpr int kBoxRows = 16, kBuffersPerWarp = 2;

/// A loop that stores, or atomically adds to, the element (i, j) of a tile at each iteration.
struct Output {
  Region tile;
  size_t row_axis;
  Stmts prelude;  ///< What computes the value.
  Expr value;
  bool adds;
};

/// Which warp holds each box of a tile, and in which columns of the loop's table.
struct Boxes {
  int width;                              ///< In elements.
  std::vector<std::vector<int>> columns;  ///< Of every warp's n-th box.
  std::vector<Column> first_rows;         ///< Of the n-th box, by warp.
  std::vector<Column> first_columns;
};

/// The call, if `s` is an atomic add that TMA could make instead: unordered, with its result unused.
Expr as_accumulation(const Stmt& s) {
  const Expr add = as_call(s, Op::AtomicAdd);
  if (!add || !is_zero(add->args[2])) return {};
  const Type type = add->args[1]->type.element();
  return type.is_half() || type == kFloat32 || type == kInt32 || type == kUInt32 ? add : Expr();
}

std::optional<Output> match_output(const Stmt& s, const Scope& scope) {
  const Parallel& loop = *as<Parallel>(s);
  Stmts prelude = statements_of(loop.body);
  const Store* store = as<Store>(prelude.back());
  const Expr add = as_accumulation(prelude.back());
  if (store == nullptr && !add) return std::nullopt;
  const Expr target = add ? add->args[0] : store->target, value = add ? add->args[1] : store->value;
  if (!loop.table || loop.vars.size() != 2 || !as_int(loop.extents[0]) || !as_int(loop.extents[1]) ||
      target->op != Op::Address || target->buffer->space != Space::Global || value->type.lanes != 1 ||
      effects_of(loop.body).jumps) {
    return std::nullopt;
  }
  prelude.pop_back();
  const std::optional<Region> tile = box_of(target, s, scope);
  if (!tile || is_int(tile->extents.back(), 1) || varying_extents(*tile).size() != 2) return std::nullopt;
  // TMA clips a store at the tensor's far edges only.
  for (const Expr& first : tile->start()) {
    if (!scope.facts.proves(le(0, first))) return std::nullopt;
  }
  size_t row_axis = 0;
  while (is_int(tile->extents[row_axis], 1)) ++row_axis;
  return Output{*tile, row_axis, std::move(prelude), value, store == nullptr};
}

/// Empty unless every box lies in one warp, and the warps hold their boxes in the same columns.
std::optional<Boxes> cut_into_boxes(const Table& table, int64_t rows, int64_t columns, int width) {
  if (rows % kBoxRows != 0 || columns % width != 0 || !table.team.is_made_of(kWarpSize)) return std::nullopt;
  const int64_t across = columns / width;
  const auto box_at = [&](int row, int column) {
    const int32_t cell = table.at(row, column);
    return cell == Table::kHole ? -1 : cell / columns / kBoxRows * across + cell % columns / width;
  };
  Boxes boxes{width};
  std::vector<bool> taken(rows / kBoxRows * across);
  for (int first = 0; first < table.team.count; first += kWarpSize) {
    std::vector<int64_t> own;
    std::vector<std::vector<int>> own_columns;
    for (int column = 0; column < table.columns; ++column) {
      const int64_t box = box_at(first, column);
      for (int row = first; row < first + kWarpSize; ++row) {
        if (box < 0 || box_at(row, column) != box) return std::nullopt;
      }
      const size_t n = std::find(own.begin(), own.end(), box) - own.begin();
      if (n == own.size()) {
        if (taken[box]) return std::nullopt;
        taken[box] = true;
        own.push_back(box);
        own_columns.emplace_back();
      }
      own_columns[n].push_back(column);
    }
    if (first == 0) boxes = {width, own_columns, std::vector<Column>(own.size()), std::vector<Column>(own.size())};
    if (own_columns != boxes.columns) return std::nullopt;
    for (size_t n = 0; n < own.size(); ++n) {
      boxes.first_rows[n].push_back(own[n] / across * kBoxRows);
      boxes.first_columns[n].push_back(own[n] % across * width);
    }
  }
  return boxes;
}

TableRef only_columns(const Table& table, const std::vector<int>& columns) {
  Table part{table.team, static_cast<int>(columns.size())};
  for (int row = 0; row < table.team.count; ++row) {
    for (const int column : columns) part.cells.push_back(table.at(row, column));
  }
  return std::make_shared<const Table>(std::move(part));
}

class Stager {
 public:
  Stager(Kernel& kernel, const Context& context) : kernel_(kernel), context_(context) {}

  /// `loops` are those around `s`.
  Stmt visit(const Stmt& s, const Scope& scope, Stmts loops) {
    if (as<Parallel>(s) != nullptr) return stage(s, scope, loops);
    if (as<For>(s) != nullptr || as<While>(s) != nullptr) loops.push_back(s);
    return map_bodies(s, scope, [&](const Stmt& body, const Scope& inner) { return visit(body, inner, loops); });
  }

 private:
  Stmt stage(const Stmt& s, const Scope& scope, const Stmts& loops) {
    const std::optional<Output> output = match_output(s, scope);
    if (!output) return s;
    const Parallel& loop = *as<Parallel>(s);
    const Buffer& tensor = output->tile.buffer();
    const auto refuse = [&](const std::string& why) {
      context_.report.refused(s->loc, "output", format("`{}` is stored from registers, as {}", tensor->name, why));
      return s;
    };
    if (output->adds ? !is_only_added_to(tensor)
                     : count_accesses(tensor) > 1 || !is_new_each_time(output->tile, loops, scope.facts)) {
      return refuse("the kernel may touch the same elements again");
    }
    std::optional<Boxes> boxes;
    for (int bytes = 128; bytes >= 32 && !boxes; bytes /= 2) {
      boxes = cut_into_boxes(*loop.table, loop.extents[0]->integer, loop.extents[1]->integer,
                             bytes * 8 / tensor->type.bits());
    }
    if (!boxes) return refuse("its warps do not hold whole boxes of the tile");

    const int count = static_cast<int>(boxes->columns.size()), buffers = std::min(count, kBuffersPerWarp);
    const Team team = loop.table->team;
    const std::vector<int64_t> shape = {team.count / kWarpSize, buffers, kBoxRows, boxes->width};
    const Buffer staging = staging_for(tensor, shape, team, count % buffers == 0);
    const Expr warp = (kernel_.thread - team.first) / kWarpSize, any_warp = make_var("warp");
    const auto of_this_warp = [&](const Column& values) {
      return substitute(fit(values, {{any_warp, shape[0]}}), {{any_warp, warp}});
    };

    const SourceLoc loc = s->loc;
    Stmts members;
    for (int n = 0; n < count; ++n) {
      Exprs start = output->tile.start(), extents(start.size(), 1);
      start[output->row_axis] = start[output->row_axis] + of_this_warp(boxes->first_rows[n]);
      start.back() = start.back() + of_this_warp(boxes->first_columns[n]);
      extents[output->row_axis] = kBoxRows;
      extents.back() = boxes->width;
      const Copy send{
          .from = {address(staging, {warp, n % buffers, 0, 0}, Access::Read), {1, 1, kBoxRows, boxes->width}},
          .to = {address(tensor, start, Access::Write), extents},
          .mode = Copy::Mode::Bulk,
          .adds = output->adds};
      if (const std::string why = plan_bulk_copy(send, scope.facts, kernel_, context_).refusal; !why.empty()) {
        return refuse(why);
      }
      const Exprs place = {warp, n % buffers, loop.vars[0] % kBoxRows, loop.vars[1] % boxes->width};
      const Parallel pack{loop.vars, loop.extents,
                          seq({seq(output->prelude), store(loc, staging, place, output->value)}),
                          only_columns(*loop.table, boxes->columns[n])};
      // If the buffers do not go evenly into the boxes, a tile's first box takes the buffer of the last tile's last.
      const int in_flight = n == 0 && count % buffers != 0 ? 0 : buffers - 1;
      members.insert(members.end(),
                     {when(loc, is_first_lane(kernel_), eval(loc, Op::TmaWait, {in_flight})), sync_warp(loc),
                      with_fresh_vars(make_stmt(loc, pack)), eval(loc, Op::FenceProxyAsync), sync_warp(loc),
                      when(loc, is_first_lane(kernel_), seq({make_stmt(loc, send), eval(loc, Op::TmaCommit)}))});
    }
    context_.report.chose(
        loc, "output",
        format("each warp stores `{}` by TMA, in {} box(es) of {}x{}", tensor->name, count, kBoxRows, boxes->width));
    // A small tile leaves some warps without a box.
    const Expr holds_boxes = le(team.first, kernel_.thread) && lt(kernel_.thread, team.end());
    return when(loc, scope.facts.simplify(holds_boxes), seq(std::move(members)));
  }

  /// Outputs with boxes of one kind share their staging, as long as they start on the same buffer.
  Buffer staging_for(const Buffer& tensor, const std::vector<int64_t>& shape, Team team, bool even) {
    Buffer& staging = stagings_[{tensor->type.scalar, shape, team.first, even}];
    if (!staging) {
      staging = make_buffer(tensor->name + "_staged", tensor->type, Space::Shared, Exprs(shape.begin(), shape.end()),
                            tensor->loc);
      const int width = static_cast<int>(shape.back() * tensor->type.bits() / 8);
      kernel_.placements[staging] = {.map = swizzled_map(shape, tensor->type, width),
                                     .ordering = Placement::Ordering::Scheduled};
    }
    return staging;
  }

  /// Nothing orders a bulk store with another access to its destination, but additions need no order.
  bool is_only_added_to(const Buffer& tensor) const {
    int additions = 0;
    walk(kernel_.body, [&](const Stmt& s) {
      const Expr add = as_accumulation(s);
      if (add && add->args[0]->buffer == tensor) ++additions;
    });
    return additions == count_accesses(tensor);
  }

  int count_accesses(const Buffer& tensor) const {
    int accesses = 0;
    walk_exprs(kernel_.body, [&](const Expr& e) {
      if (is_access(e) && context_.may_overlap(e->buffer, tensor)) ++accesses;
    });
    return accesses;
  }

  /// Do the loops' iterations store to different elements? Each loop needs an axis of its own to step along.
  static bool is_new_each_time(const Region& tile, const Stmts& loops, const Facts& facts) {
    return std::all_of(loops.begin(), loops.end(), [&](const Stmt& s) {
      const For* loop = as<For>(s);
      if (loop == nullptr) return false;
      VarSet changing = {loop->var};
      walk(loops.front(), [&](const Stmt& node) {
        if (const Let* let = as<Let>(node)) changing.insert(let->var);
        if (const For* other = as<For>(node)) changing.insert(other->var);
      });
      for (size_t axis = 0; axis < tile.extents.size(); ++axis) {
        const Sum start = facts.sum(tile.start()[axis]);
        const bool alone = std::none_of(start.terms().begin(), start.terms().end(), [&](const Term& term) {
          return term.atom != loop->var && uses_any(term.atom, changing);
        });
        if (alone && std::abs(start.factor_of(loop->var)) >= tile.extents[axis]->integer) return true;
      }
      return false;
    });
  }

  Kernel& kernel_;
  const Context& context_;
  std::map<std::tuple<Scalar, std::vector<int64_t>, int, bool>, Buffer> stagings_;
};

/// The first boxes that a block stores find their buffers free, unless a loop brings it back to them.
Stmt without_first_waits(const Stmt& body) {
  Stmts members = statements_of(body);
  int64_t committed = 0;
  for (size_t at = 0; at + 1 < members.size(); ++at) {
    const If* guard = as<If>(members[at]);
    const Expr wait = guard != nullptr ? as_call(guard->then_body, Op::TmaWait) : Expr();
    if (wait && committed <= wait->args[0]->integer) {
      TW_CHECK(as_call(members[at + 1], Op::SyncWarp));
      members[at] = members[at + 1] = nothing();
    } else if (contains_op(members[at], {Op::TmaCommit})) {
      if (guard == nullptr || contains_op(members[at], {Op::TmaWait})) break;
      ++committed;
    }
  }
  return seq(std::move(members));
}

}  // namespace

bool stage_outputs(Kernel& kernel, const Context& context, const Survey& survey) {
  // Without a product, layouts already follow the rows of global memory.
  if (!context.target.has(Feature::Tma) || !context.options.tma || !has_product(kernel.body) || survey.communicates ||
      survey.own_bulk_copies || kernel.thread_count() % kWarpSize != 0) {
    return false;
  }
  const Stmt body = Stager(kernel, context).visit(kernel.body, context.scope(kernel), {});
  return std::exchange(kernel.body, body) != body;
}

void await_outputs(Kernel& kernel) {
  const Stmt wait = when(kernel.loc, is_first_lane(kernel), eval(kernel.loc, Op::TmaWait, {0}));
  const Stmt body = rewrite_each<Jump>(without_first_waits(kernel.body), [&](const Stmt& s, const Jump& jump) {
    return jump.kind == Jump::Kind::ExitThread ? seq({wait, s}) : s;
  });
  kernel.body = seq({body, wait});
}

}  // namespace tw
