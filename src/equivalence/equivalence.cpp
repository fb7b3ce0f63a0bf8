#include "equivalence/equivalence.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <random>

#include "equivalence/interpreter.h"
#include "ir/effects.h"

namespace tw::equivalence {
namespace {

/// What a program does with one of its tensors.
struct Role {
  bool is_written = false;
  bool is_accumulated = false;  ///< Only by atomics, so the caller is expected to clear it.
  bool is_workspace = false;    ///< One kernel writes it only for a later one to read.
};

Role role_of(const Buffer& tensor, const Function& function) {
  Role role;
  bool is_updated = false, is_stored = false;
  for (const Kernel& kernel : function.kernels) {
    const Effects effects = effects_of(kernel.body);
    if (effects.touches(tensor)) role.is_workspace = role.is_written && !effects.writes.contains(tensor);
    role.is_written |= effects.writes.contains(tensor);
    walk_exprs(kernel.body, [&](const Expr& e) {
      if (e->op != Op::Address || storage_of(e->buffer) != tensor) return;
      is_updated |= e->access == Access::ReadWrite;
      is_stored |= e->access == Access::Write;
    });
  }
  role.is_accumulated = is_updated && !is_stored;
  return role;
}

/// Calls `visit(offset)` for each lane of each element, in row-major order.
void for_each_offset(std::span<const int64_t> shape, std::span<const int64_t> strides, int lanes, int64_t offset,
                     Callback<void(int64_t)> visit) {
  for (int64_t i = 0; i < (shape.empty() ? lanes : shape[0]); ++i) {
    if (shape.empty()) {
      visit(offset * lanes + i);
    } else {
      for_each_offset(shape.subspan(1), strides.subspan(1), lanes, offset + i * strides[0], visit);
    }
  }
}

/// One program, with its arguments.
class Side {
 public:
  Side(const Call& call, const std::function<void()>& poll)
      : function(call.function), call_(call), interpreter_(call.function, poll) {
    for (int i = 0; i < std::ssize(function.params); ++i) {
      if (std::find(call.outputs.begin(), call.outputs.end(), i) == call.outputs.end())
        inputs.push_back(&function.params[i]);
    }
    for (const int position : call.outputs) outputs.push_back(&function.params.at(position));
    bind_scalars();
  }

  std::vector<int64_t> shape(const Buffer& tensor) { return interpreter_.integers(tensor->shape); }

  bool is_given(const Buffer& tensor) const { return call_.tensors.contains(tensor->name); }

  /// `as_zero` is for a tensor that was not given.
  void fill(const Buffer& tensor, uint64_t seed, bool as_zero) {
    const Type type = tensor->type.element();
    Cells& cells = interpreter_.cells(tensor);
    if (const auto given = call_.tensors.find(tensor->name); given != call_.tensors.end()) {
      check_given(tensor, given->second);
      for_each_cell(tensor, [&](int64_t offset) {
        uint64_t bits = 0;
        std::memcpy(&bits, static_cast<const uint8_t*>(given->second.data) + offset * type.bits() / 8, type.bytes());
        cells[offset] = from_bits(type, bits >> offset * type.bits() % 8);
      });
      return;
    }
    if (!as_zero && !type.is_float() && type.bits() >= 32 && is_read(tensor)) {
      throw KernelError(tensor->loc,
                        format("`{}` may hold indices or lengths, so it is not drawn at random", tensor->name),
                        format("pass it, as in `{}=...`", tensor->name));
    }
    std::mt19937_64 random(seed);
    for_each_cell(tensor, [&](int64_t offset) {
      const uint64_t bits = random();
      cells[offset] = as_zero           ? Value()
                      : type.is_float() ? Value(exactly(static_cast<int32_t>(bits) * 0x1p-30))
                                        : from_bits(type, type.is_bool() ? bits % 2 : bits);
    });
  }

  void run() { interpreter_.run(); }

  std::vector<Value> contents(const Buffer& tensor) {
    const Cells& cells = interpreter_.cells(tensor);
    std::vector<Value> values;
    for_each_cell(tensor, [&](int64_t offset) {
      const Value& value = cells[offset];
      values.push_back(value.is_unset() ? value : convert(kFloat64, tensor->type.element(), value));
    });
    return values;
  }

  /// The literals that may have been rounded.
  std::set<double> rounded_literals() const {
    std::set<double> literals;
    for (const Kernel& kernel : function.kernels) {
      walk_exprs(kernel.body, [&](const Expr& e) {
        if (e->op == Op::Float && !is_plain(e->real)) literals.insert(e->real);
      });
    }
    return literals;
  }

  const Function& function;
  std::vector<const Param*> inputs;
  std::vector<const Param*> outputs;

 private:
  bool is_read(const Buffer& tensor) const {
    return std::any_of(function.kernels.begin(), function.kernels.end(),
                       [&](const Kernel& kernel) { return effects_of(kernel.body).reads.contains(tensor); }) &&
           !role_of(tensor, function).is_workspace;
  }

  void for_each_cell(const Buffer& tensor, Callback<void(int64_t)> visit) {
    for_each_offset(shape(tensor), interpreter_.integers(tensor->strides), tensor->type.lanes, 0, visit);
  }

  void check_given(const Buffer& tensor, const Tensor& given) {
    std::vector<int64_t> extents = shape(tensor), strides = interpreter_.integers(tensor->strides);
    // A framework spreads vectors out and pairs 4-bit values, along the last axis.
    const int bits = tensor->type.bits(), stored = std::max(tensor->type.element_bits(), 8);
    bool fits = given.shape.size() == extents.size();
    for (size_t axis = 0; axis < extents.size() && fits; ++axis) {
      const bool is_last = axis + 1 == extents.size();
      fits = is_last ? given.shape[axis] * stored == extents[axis] * bits : given.shape[axis] == extents[axis];
      fits =
          fits && (given.shape[axis] <= 1 || given.strides[axis] * stored == strides[axis] * (is_last ? stored : bits));
    }
    if (fits) return;
    throw KernelError(tensor->loc,
                      format("`{}` must have the shape ({}) and the strides ({}), not ({}) and ({})", tensor->name,
                             join(extents), join(strides), join(given.shape), join(given.strides)));
  }

  void bind_scalars() {
    std::map<std::string, double> known = call_.scalars;
    Exprs wanted = symbols_of(function);
    for (const Param& param : function.params) {
      if (param.scalar) wanted.push_back(param.scalar);
      const auto given = param.tensor ? call_.tensors.find(param.name()) : call_.tensors.end();
      if (given == call_.tensors.end() || given->second.shape.size() != param.tensor->rank()) continue;
      for (size_t axis = 0; axis < param.tensor->rank(); ++axis) {
        const Expr &extent = param.tensor->shape[axis], &stride = param.tensor->strides[axis];
        if (extent->op == Op::Var) known.emplace(extent->text, given->second.shape[axis]);
        if (stride->op == Op::Var) known.emplace(stride->text, given->second.strides[axis]);
      }
    }
    for (const Expr& var : wanted) {
      const auto given = known.find(var->text);
      if (given == known.end()) {
        throw KernelError(function.loc, format("`{}` needs a value for `{}`", function.name, var->text),
                          format("pass it, as in `{}=...`", var->text));
      }
      interpreter_.bind(var, convert(var->type, kFloat64, from_literal(given->second)));
    }
  }

  const Call& call_;
  Interpreter interpreter_;
};

std::string number(const Value& value) {
  std::array<char, 32> text;
  std::snprintf(text.data(), text.size(), "%.12g", std::isnan(value.real) ? std::abs(value.real) : value.real);
  return value.is_unset() ? "not written" : text.data();
}

/// The elements of one tensor on which the programs are at odds in one way.
struct Tally {
  int64_t count = 0;
  int64_t first = 0;

  void add(int64_t element) { first = count++ == 0 ? element : first; }
};

/// Where residues differ, the doubles say whether that is for want of an identity that residues do not obey.
Verdict compare_tensors(const std::string& name, const std::vector<int64_t>& shape, const std::vector<Value>& a,
                        const std::vector<Value>& b, double tolerance) {
  double squares = 0;
  for (const Value& value : a) squares += value.is_finite() ? value.real * value.real : 0;
  const double typical = std::sqrt(squares / static_cast<double>(a.size()));
  Tally different, close, undefined;
  for (int64_t i = 0; i < std::ssize(a); ++i) {
    if (is_same(a[i], b[i]) || (a[i].is_unset() && b[i].is_unset())) continue;
    const bool are_nan = std::isnan(a[i].real) && std::isnan(b[i].real) && a[i].is_unset() == b[i].is_unset();
    const bool are_close =
        a[i].is_finite() && std::abs(a[i].real - b[i].real) <= tolerance * (std::abs(a[i].real) + typical);
    (are_nan ? undefined : are_close ? close : different).add(i);
  }
  const Tally& worst = different.count > 0 ? different : close.count > 0 ? close : undefined;
  if (worst.count == 0) return {};
  std::vector<int64_t> indices(shape.size());
  int64_t elements = 1;
  for (const int64_t extent : shape) elements *= extent;
  int64_t rest = worst.first / (std::ssize(a) / elements);
  for (size_t axis = shape.size(); axis-- > 0; rest /= shape[axis]) indices[axis] = rest % shape[axis];
  const std::string where = format("{} of the {} elements of `{}`", worst.count, a.size(), name);
  const std::string example = format("The first is `{}[{}]`: {} against {}", name, join(indices),
                                     number(a[worst.first]), number(b[worst.first]));
  if (&worst == &different) return {Verdict::Kind::Different, format("they differ in {}. {}", where, example)};
  return {
      Verdict::Kind::CannotTell,
      format(&worst == &close ? "{} are close but not provably equal, as when constants are rounded differently or an "
                                "exponential is taken of another. {}"
                              : "{} are NaN in both: pass inputs that lie in the function's domain. {}",
             where, example)};
}

using Pairs = std::vector<std::pair<Buffer, Buffer>>;

/// Fills the inputs, and returns the tensors to compare. Workspace is left out, so the two need not agree on it.
Pairs prepare(Side& a, Side& b, uint64_t seed) {
  std::array<std::vector<Buffer>, 2> inputs, results;
  for (const int i : {0, 1}) {
    Side& side = i == 0 ? a : b;
    for (const Param* param : side.inputs) {
      if (!param->tensor) continue;
      const Role role = role_of(param->tensor, side.function);
      if (role.is_workspace) side.fill(param->tensor, 0, true);
      if (!role.is_workspace) inputs[i].push_back(param->tensor);
    }
    for (const Param* param : side.outputs) results[i].push_back(param->tensor);
  }
  if (inputs[0].size() != inputs[1].size() || results[0].size() != results[1].size()) {
    throw KernelError(
        {}, format("`{}` takes {} tensors and returns {}, but `{}` takes {} and returns {}", a.function.name,
                   inputs[0].size(), results[0].size(), b.function.name, inputs[1].size(), results[1].size()));
  }
  const auto check_alike = [&](const Buffer& x, const Buffer& y) {
    if (a.shape(x) == b.shape(y) && x->type.lanes == y->type.lanes) return;
    throw KernelError(y->loc, format("`{}` has the shape ({}), but its counterpart `{}` has ({})", y->name,
                                     join(b.shape(y)), x->name, join(a.shape(x))));
  };
  Pairs compared;
  for (size_t i = 0; i < results[0].size(); ++i) compared.emplace_back(results[0][i], results[1][i]);
  for (size_t i = 0; i < inputs[0].size(); ++i) {
    const Buffer &x = inputs[0][i], &y = inputs[1][i];
    const Role in_a = role_of(x, a.function), in_b = role_of(y, b.function);
    if (!a.is_given(x) || !b.is_given(y)) check_alike(x, y);
    a.fill(x, seed * 1024 + i, in_a.is_accumulated || in_b.is_accumulated);
    b.fill(y, seed * 1024 + i, in_a.is_accumulated || in_b.is_accumulated);
    if (in_a.is_written || in_b.is_written) compared.emplace_back(x, y);
  }
  for (const auto& [x, y] : compared) check_alike(x, y);
  return compared;
}

}  // namespace

Verdict compare(const Call& first, const Call& second, uint64_t seed, const std::function<void()>& poll) {
  Side a(first, poll), b(second, poll);
  const Pairs compared = prepare(a, b, seed);
  for (Side* side : {&a, &b}) {
    try {
      side->run();
    } catch (const CannotTell& reason) {
      return {Verdict::Kind::CannotTell, format("in `{}`, {}", side->function.name, reason.what()), reason.loc};
    }
  }
  // The error of a double's arithmetic, or else of a float32's literals, with room for cancellation.
  const double tolerance = a.rounded_literals() == b.rounded_literals() ? 1e-9 : 1e-6;
  Verdict verdict;
  bool has_results = false;
  for (const auto& [x, y] : compared) {
    const std::vector<Value> ours = a.contents(x);
    has_results |= std::any_of(ours.begin(), ours.end(), [](const Value& value) { return !value.is_unset(); });
    const Verdict one = compare_tensors(x->name, a.shape(x), ours, b.contents(y), tolerance);
    if (one.kind == Verdict::Kind::Different) return one;
    if (verdict.kind == Verdict::Kind::Same) verdict = one;
  }
  return has_results ? verdict : Verdict{Verdict::Kind::CannotTell, "neither writes anything"};
}

}  // namespace tw::equivalence
