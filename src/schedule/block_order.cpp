// Maps the hardware's blocks to the program's.

#include <algorithm>

#include "ir/evaluate.h"
#include "schedule/steps.h"

namespace tw {
namespace {

/// The grid's first two axes, walked `size` steps along `axis` before each step along the other.
struct Bands {
  int axis;
  int size;
};

/// If each of the first two axes selects its own operand of a product, blocks in a square share the most through L2.
std::optional<Bands> choose_bands(const Kernel& kernel, const Context& context) {
  if (is_int(kernel.grid[0], 1) || is_int(kernel.grid[1], 1)) return std::nullopt;
  if (kernel.block_panel != 0) return Bands{kernel.block_panel > 0 ? 1 : 0, std::abs(kernel.block_panel)};
  // A grid this small runs all at once.
  constexpr int64_t kFewBlocks = 64;
  if (as_int(kernel.grid[0] * kernel.grid[1]).value_or(Range::kHighest) <= kFewBlocks) return std::nullopt;

  // For each buffer, a bit for each of the two axes on which its contents depend.
  std::map<Buffer, unsigned, ByAge> axes;
  std::optional<Bands> bands;
  walk(kernel.body, context.scope(kernel), [&](const Stmt& s, const Scope& scope) {
    if (const Gemm* gemm = as<Gemm>(s)) {
      const unsigned a = axes[storage_of(gemm->a.buffer())], b = axes[storage_of(gemm->b.buffer())];
      if (a * b != 2 || bands) return;
      const bool wide = gemm->acc.extents.back()->integer > gemm->acc.extents.end()[-2]->integer;
      bands = Bands{a == 1 ? 0 : 1, wide ? 16 : 8};
    } else if (as<Copy>(s) != nullptr || as<Store>(s) != nullptr) {
      const Effects effects = effects_of(s);
      unsigned found = 0;
      for (const Buffer& buffer : effects.reads) found |= axes[buffer];
      for (const Expr& var : effects.uses) {
        const Expr value = scope.facts.expand(var);
        found |= (uses(value, kernel.block[0]) ? 1U : 0U) | (uses(value, kernel.block[1]) ? 2U : 0U);
      }
      for (const Buffer& buffer : effects.writes) axes[buffer] |= found;
    }
  });
  return bands;
}

class Remapper {
 public:
  explicit Remapper(Kernel& kernel) : kernel_(kernel), grid_(kernel.grid), program_(kernel.block) {
    for (Expr& index : kernel.block) index = make_var("hardware_" + index->text, index->type);
    indices_ = kernel.block;
  }

  void reverse(int axis) {
    comment(format("Longest blocks first: `{}` counts down.", program_[axis]));
    indices_[axis] = grid_[axis] - 1 - indices_[axis];
  }

  /// Each hardware block runs every n-th of the program's, or every n-th pair from the two ends of the first axis.
  void persist(int resident, bool in_pairs) {
    comment("Persistent blocks: each runs several of the program's, so that loads run on into the next.");
    Exprs extents;
    for (const Expr& extent : grid_) extents.push_back(maximum(extent, 0));
    const int group = in_pairs ? 2 : 1;
    const Expr tiles = product(extents), groups = ceil_div(tiles, group);
    // The fewest blocks that need no more waves than a full machine would.
    const Expr waves = maximum(ceil_div(groups, call(Op::SmCount) * resident), 1);
    kernel_.grid = {ceil_div(groups, waves), 1, 1};

    const Expr stride = call(Op::GridSize, {0});
    wave_ = make_var("wave");
    waves_ = ceil_div(groups - kernel_.block[0], stride);
    if (in_pairs) waves_ = waves_ + ceil_div(tiles / 2 - kernel_.block[0], stride);
    const Expr tile = bind("tile", (wave_ / group * stride + kernel_.block[0]) * group + wave_ % group);
    members_.push_back(eval(kernel_.loc, Op::Assume, {le(0, tile) && lt(tile, tiles)}));
    const Expr plane = grid_[0] * grid_[1];
    in_plane_ = is_int(grid_[2], 1) ? tile : tile % plane;
    indices_ = {tile % grid_[0], in_plane_ / grid_[0], tile / plane};
    if (!in_pairs) return;
    comment(format("`{}` alternates between its two ends, so that pairs of blocks are equally long.", program_[0]));
    const Expr turn = bind("turn", indices_[0]);
    indices_[0] = select(eq(turn % 2, 0), grid_[0] - 1 - turn / 2, turn / 2);
  }

  void walk_in(Bands bands) {
    const int along = bands.axis, across = 1 - along;
    comment(format("Blocks go in bands of {} values of `{}`, so that those that run together share tiles in L2.",
                   bands.size, program_[along]));
    const Expr position = in_plane_ ? in_plane_ : bind("tile", indices_[1] * grid_[0] + indices_[0]);
    const Expr per_band = grid_[across] * bands.size;
    const Expr first = bind("band_start", position / per_band * bands.size);
    const Expr size = is_int(grid_[along] % bands.size, 0)
                          ? Expr(bands.size)
                          : bind("band_size", minimum(grid_[along] - first, bands.size));
    indices_[along] = first + position % per_band % size;
    indices_[across] = position % per_band / size;
  }

  void finish() {
    const SourceLoc loc = kernel_.loc;
    for (int axis = 0; axis < 3; ++axis) {
      const Expr& index = program_[axis];
      members_.push_back(make_stmt(loc, Let{index, is_int(grid_[axis], 1) ? Expr(0) : indices_[axis]}));
      members_.push_back(eval(loc, Op::Assume, {le(0, index) && lt(index, grid_[axis])}));
    }
    members_.push_back(rewrite_exprs(kernel_.body, [&](const Expr& e) {
      return e->op == Op::GridSize && wave_ ? cast(e->type, grid_[e->args[0]->integer]) : e;
    }));
    const Stmt block = seq(std::move(members_));
    kernel_.body = seq({seq(std::move(comments_)), wave_ ? loop(loc, wave_, waves_, block, For::Kind::Rolled) : block});
  }

 private:
  void comment(std::string text) { comments_.push_back(make_stmt(kernel_.loc, Comment{std::move(text)})); }

  Expr bind(std::string name, const Expr& value) {
    Expr var = make_var(std::move(name), value->type);
    members_.push_back(make_stmt(kernel_.loc, Let{var, value}));
    return var;
  }

  Kernel& kernel_;
  std::array<Expr, 3> grid_;     ///< The program's.
  std::array<Expr, 3> program_;  ///< The program's block variables,
  std::array<Expr, 3> indices_;  ///< and their values.
  Expr wave_;                    ///< Null unless blocks persist.
  Expr waves_;
  Expr in_plane_;  ///< The position within the first two axes, where it is at hand.
  Stmts comments_;
  Stmts members_;
};

}  // namespace

std::optional<Slope> find_slope(const Kernel& kernel, const Context& context) {
  // A sample is enough, as any order is correct.
  constexpr int64_t kSampleSymbol = 1 << 14, kSampleIndex = 7;
  std::optional<Slope> found;
  walk(kernel.body, context.scope(kernel), [&](const Stmt& s, const Scope& scope) {
    if (!is_pipelined(s)) return;
    const Expr trips = scope.facts.expand(as<For>(s)->stop - as<For>(s)->start);
    const auto trips_at = [&](int axis, int64_t index) {
      return evaluate(trips, [&](const Expr& leaf) -> std::optional<int64_t> {
        if (leaf == kernel.block[axis]) return index;
        return std::count(kernel.block.begin(), kernel.block.end(), leaf) != 0 ? 0 : kSampleSymbol;
      });
    };
    for (int axis = 0; axis < 3 && !found; ++axis) {
      const std::optional<int64_t> first = trips_at(axis, 0), later = trips_at(axis, kSampleIndex);
      if (first && later && *later != *first) found = Slope{axis, *later > *first};
    }
  });
  return found;
}

void order_blocks(Kernel& kernel, const Context& context, const Survey& survey, int resident) {
  const std::optional<Slope> slope = find_slope(kernel, context);
  const bool longest = slope && slope->rises && resident == 0;
  const std::optional<Bands> bands = slope ? std::nullopt : choose_bands(kernel, context);
  if (!longest && !bands && resident == 0) return;
  Report& report = context.report;
  if (survey.communicates || survey.opaque) {
    return report.refused(kernel.loc, "blocks",
                          survey.opaque ? "blocks keep their order, as extern code may read their indices"
                                        : "blocks keep their order, as they may wait for one another");
  }

  const std::array<Expr, 3> block = kernel.block;
  Remapper remapper(kernel);
  if (longest) {
    remapper.reverse(slope->axis);
    report.chose(kernel.loc, "blocks",
                 format("the longest blocks, those with the highest `{}`, start first", block[slope->axis]));
  }
  if (resident != 0) {
    remapper.persist(resident, slope.has_value());
    report.chose(kernel.loc, "blocks",
                 format("{} persistent block(s) an SM share out the grid{}", resident,
                        slope ? ", in pairs of a long and a short block" : ""));
  }
  if (bands) {
    remapper.walk_in(*bands);
    report.chose(kernel.loc, "blocks",
                 format("blocks go in bands of {} values of `{}`", bands->size, block[bands->axis]));
  }
  remapper.finish();
}

}  // namespace tw
