#include <algorithm>

#include "ir/effects.h"
#include "ir/tile_ops.h"
#include "layout/indices.h"
#include "rewrite/rewrite.h"

namespace tw {
namespace {

bool is_on_chip(const Expr& e) { return e->op == Op::Address && e->buffer->space != Space::Global; }

/// A number of bytes into a buffer on the chip.
struct Place {
  Buffer storage;
  Expr bytes;
};

class ChipPointers {
 public:
  explicit ChipPointers(const Kernel& kernel) : kernel_(kernel) {}

  Stmt visit(const Stmt& s, const Scope& scope) {
    Stmts loads;
    if (const Let* let = as<Let>(s)) {
      if (const std::optional<Place> place = place_of(let->value, s->loc, loads)) places_.emplace(let->var, *place);
      if (may_point_to_chip(let->value)) suspects_.insert(let->var);
      if (places_.contains(let->var)) return seq({seq(loads), redirected(s)});
    }
    if (const Store* write = as<Store>(s); write != nullptr && may_point_to_chip(write->value))
      holders_.insert(storage_of(write->target->buffer));
    if (const Alloc* alloc = as<Alloc>(s); alloc != nullptr && alloc->pointer && may_point_to_chip(alloc->pointer)) {
      const std::optional<Place> place = place_of(alloc->pointer, s->loc, loads);
      if (!place) refuse(s->loc, alloc->buffer, "which element it starts at cannot be followed");
      tensors_.emplace(alloc->buffer, *place);
      return seq(loads);
    }
    facts_ = scope.facts;
    for (const Region* region : regions_of(s)) {
      if (!tensors_.contains(storage_of(region->buffer())) || rows_of(region->buffer())) continue;
      if (is_elementwise(s)) return visit(expand_elementwise(s), scope);
      if (!as<Copy>(s) || as<Copy>(s)->mode == Copy::Mode::Bulk)
        refuse(s->loc, region->buffer(), "it does not start at a multiple of its rows' length");
      return visit(as_loops(s->loc, *as<Copy>(s)), scope);
    }
    return map_bodies(redirected(s), scope, [&](const Stmt& body, const Scope& inner) { return visit(body, inner); });
  }

 private:
  [[noreturn]] static void refuse(SourceLoc loc, const Buffer& tensor, std::string_view why) {
    throw KernelError(loc, format("`{}` is made from a pointer into the chip's memory, but {}", tensor->name, why),
                      "use a slice or T.view of the buffer");
  }

  bool may_point_to_chip(const Expr& e) const {
    if (e->op == Op::Load) return holders_.contains(storage_of(e->buffer));
    if (is_on_chip(e) || (e->op == Op::Var && suspects_.contains(e))) return true;
    return !is_atomic(e->op) && e->type.bits() >= 32 &&
           std::any_of(e->args.begin(), e->args.end(), [&](const Expr& arg) { return may_point_to_chip(arg); });
  }

  /// What the place reads from memory is named, by statements added to `loads`.
  std::optional<Place> place_of(const Expr& e, SourceLoc loc, Stmts& loads) const {
    const auto settled = [&](const Expr& value) {
      if (is_timeless(value)) return cast(kInt32, value);
      const Expr var = make_var("start", value->type);
      loads.push_back(make_stmt(loc, Let{var, value}));
      return cast(kInt32, var);
    };
    if (e->op == Op::Var) return places_.contains(e) ? std::optional(places_.at(e)) : std::nullopt;
    if (e->purity != Purity::Pure || e->type.bits() != 64) return std::nullopt;
    if (is_on_chip(e)) {
      Exprs indices;
      for (const Expr& index : e->args) indices.push_back(settled(index));
      return Place{storage_of(e->buffer), linearize(indices, e->buffer->shape) * e->buffer->type.bits() / 8};
    }
    if (e->op == Op::Cast || e->op == Op::Bitcast) return place_of(e->args[0], loc, loads);
    if (e->op != Op::Add && e->op != Op::Sub) return std::nullopt;
    const size_t base = e->op == Op::Add && may_point_to_chip(e->args[1]) ? 1 : 0;
    std::optional<Place> place =
        may_point_to_chip(e->args[1 - base]) ? std::nullopt : place_of(e->args[base], loc, loads);
    if (place) place->bytes = call(e->op, {place->bytes, settled(e->args[1 - base])});
    return place;
  }

  /// The storage as rows of `tensor`'s, if that starts at one; else null.
  Buffer rows_of(const Buffer& tensor) {
    const Place& place = tensors_.at(storage_of(tensor));
    if (!as_int(product(place.storage->shape))) return {};
    int64_t row = 1;
    for (size_t d = tensor->rank(); d-- > 0;) {
      if (!is_int(tensor->strides[d], row) || (d > 0 && !as_int(tensor->shape[d]))) return {};
      if (d > 0) row *= tensor->shape[d]->integer;
    }
    const int64_t bits = row * tensor->type.bits(), all = element_count(place.storage) * place.storage->type.bits();
    if (tensor->rank() == 0 || bits == 0 || all % bits != 0 || !facts_.divides(bits, place.bytes * 8)) return {};
    Exprs shape = tensor->shape;
    shape[0] = all / bits;
    return view(rows_, tensor, shape);
  }

  Buffer view(std::map<Buffer, Buffer, ByAge>& views, const Buffer& tensor, const Exprs& shape) const {
    const Buffer& storage = tensors_.at(storage_of(tensor)).storage;
    const Placement& placement = kernel_.placement(storage);
    if (storage->space == Space::Fragment || placement.map)
      refuse(tensor->loc, tensor, format("the elements of `{}` do not lie in order there", storage->name));
    Buffer& made = views[tensor];
    if (!made) made = make_view(tensor->name, storage, tensor->type, shape, tensor->loc);
    return made;
  }

  Stmt redirected(const Stmt& s) {
    if (tensors_.empty()) return s;
    return map_own_exprs(s, [&](const Expr& own) {
      return rewrite(own, [&](const Expr& e) {
        if (!is_access(e) || !tensors_.contains(storage_of(e->buffer))) return e;
        const Buffer& tensor = e->buffer;
        const Place& place = tensors_.at(storage_of(tensor));
        const Expr first = facts_.simplify(place.bytes * 8 / tensor->type.bits());
        if (const Buffer rows = rows_of(tensor)) {
          Exprs indices = e->args;
          indices[0] = indices[0] + facts_.simplify(first / tensor->strides[0]);
          return redirect(e, rows, indices);
        }
        const Expr count = product(place.storage->shape) * place.storage->type.bits() / tensor->type.bits();
        return redirect(e, view(flat_, tensor, {count}),
                        {first + cast(kInt32, physical_offset(tensor, e->args, std::nullopt))});
      });
    });
  }

  const Kernel& kernel_;
  Facts facts_;  ///< At the statement being visited.
  std::map<Expr, Place, ByAge> places_;
  VarSet suspects_;    ///< Variables that may hold an address on the chip,
  BufferSet holders_;  ///< and buffers that may.
  std::map<Buffer, Place, ByAge> tensors_;
  std::map<Buffer, Buffer, ByAge> rows_, flat_;  ///< The views that stand for them.
};

}  // namespace

void follow_chip_pointers(Kernel& kernel, const Context& context) {
  const auto is_made_up = [](const Stmt& s) { return as<Alloc>(s) != nullptr && as<Alloc>(s)->pointer; };
  if (any_stmt(kernel.body, is_made_up)) kernel.body = ChipPointers(kernel).visit(kernel.body, context.scope(kernel));
}

}  // namespace tw
