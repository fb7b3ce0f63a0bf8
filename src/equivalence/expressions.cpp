#include <algorithm>

#include "equivalence/interpreter.h"
#include "ir/number.h"
#include "target/target.h"

namespace tw::equivalence {
namespace {

constexpr int kWarpLanes = 32;
constexpr int64_t kMostCells = 1 << 26;
/// Any number would do: no result may depend on it.
constexpr int kSmCount = 8;

Op combiner_of(Op atomic) {
  switch (atomic) {
    case Op::AtomicAdd: return Op::Add;
    case Op::AtomicMax: return Op::Max;
    case Op::AtomicMin: return Op::Min;
    case Op::AtomicAnd: return Op::BitAnd;
    case Op::AtomicOr: return Op::BitOr;
    default: return Op::BitXor;
  }
}

/// `width` bits, from bit `first` of a run of lanes of `type`.
uint64_t bits_at(int64_t first, int width, Type type, Callback<Value(int64_t)> lane) {
  const int size = type.bits();
  uint64_t bits = 0;
  for (int done = 0; done < width; done += size)
    bits |= to_bits(type, lane((first + done) / size)) >> first % size << done;
  return bits;
}

}  // namespace

std::vector<int64_t> Interpreter::integers(const Exprs& exprs) {
  std::vector<int64_t> values;
  for (const Expr& e : exprs) values.push_back(integer(e));
  return values;
}

Interpreter::View& Interpreter::view(const Buffer& buffer) {
  if (const auto known = views_.find(buffer.get()); known != views_.end()) return known->second;
  View made{&storages_[storage_of(buffer)], integers(buffer->shape), integers(buffer->strides)};
  made.count = buffer->type.lanes;
  for (size_t axis = 0; axis < made.shape.size(); ++axis)
    made.count += (made.shape[axis] - 1) * (made.strides[axis] *= buffer->type.lanes);
  if (std::any_of(made.shape.begin(), made.shape.end(), [](int64_t extent) { return extent <= 0; })) made.count = 0;
  if (buffer->base) made.count = view(buffer->base).count;
  const int64_t copies = buffer->space == Space::Local ? kernel_->thread_count() : 1;
  if (made.count > kMostCells) {
    throw CannotTell(
        buffer->loc,
        format("`{}` spans {} elements, and exact arithmetic has room for {}", buffer->name, made.count, kMostCells),
        "compare the kernels at smaller sizes");
  }
  made.cells->resize(made.count * copies, Value::unset());
  return views_[buffer.get()] = std::move(made);
}

Cells& Interpreter::cells(const Buffer& tensor) { return *view(tensor).cells; }

void Interpreter::bind(const Expr& var, const Value& value) {
  if (var) variables_[var.get()] = {value};
}

Value& Interpreter::variable(const Expr& var, int lane) {
  std::vector<Value>& values = variables_[var.get()];
  if (values.size() == 1) return values[0];
  if (values.empty()) values.resize(size_t{kMaxThreadsPerBlock} * var->type.lanes);
  return values[thread_ * var->type.lanes + lane];
}

Interpreter::Place Interpreter::place(const Expr& access, int lane) {
  const Buffer& buffer = access->buffer;
  const View& elements = view(buffer);
  Place at{buffer.get(), elements.cells->data(), lane};
  if (buffer->space == Space::Local) at.cells += thread_ * elements.count;
  for (size_t axis = 0; axis < access->args.size(); ++axis) {
    const int64_t index = integer(access->args[axis]);
    const int reach = axis + 1 == access->args.size() && lane > 0 ? lane / buffer->type.lanes : 0;
    if (index < 0 || index + reach >= elements.shape[axis]) return {buffer.get()};
    at.offset += index * elements.strides[axis];
  }
  return at;
}

Value Interpreter::read(const Place& at) {
  const BufferNode& buffer = *at.buffer;
  const Type type = buffer.type.element();
  if (at.cells == nullptr) {
    for (const auto& [tensor, placement] : kernel_->placements) {
      const Expr& safe = placement.safe_value;
      if (safe && (tensor.get() == &buffer || tensor == buffer.base))
        return convert(type, safe->type.element(), evaluate(safe, 0));
    }
    return {};
  }
  if (!buffer.base || buffer.base->type.scalar == type.scalar) {
    const Value& value = at.cells[at.offset];
    return value.is_unset() && !type.is_float() ? Value() : value;
  }
  return from_bits(type, bits_at(at.offset * type.bits(), type.bits(), buffer.base->type.element(),
                                 [&](int64_t cell) { return at.cells[cell]; }));
}

void Interpreter::write(const Place& at, const Value& value) {
  if (at.cells == nullptr) return;
  const Type type = at.buffer->type.element(), stored = at.buffer->base ? at.buffer->base->type.element() : type;
  if (stored == type) {
    at.cells[at.offset] = value;
    return;
  }
  const int size = stored.bits(), step = std::min(size, type.bits());
  for (int done = 0; done < type.bits(); done += step) {
    const int64_t bit = at.offset * type.bits() + done;
    const uint64_t field = ~uint64_t{0} >> (64 - step) << bit % size;
    Value& cell = at.cells[bit / size];
    const uint64_t rest = cell.is_unset() ? 0 : to_bits(stored, cell) & ~field;
    cell = from_bits(stored, rest | (to_bits(type, value) >> done << bit % size & field));
  }
}

Value Interpreter::literal(const Expr& e) {
  const auto [entry, is_new] = literals_.try_emplace(e.get());
  if (is_new) entry->second = e->type.element_bits() < 32 ? exactly(e->real) : from_literal(e->real);
  return entry->second;
}

Value Interpreter::reinterpret(const Expr& e, int lane) {
  const Type to = e->type.element(), from = e->args[0]->type.element();
  if (to == from) return evaluate(e->args[0], lane);
  return from_bits(to, bits_at(int64_t{lane} * to.bits(), to.bits(), from,
                               [&](int64_t part) { return evaluate(e->args[0], static_cast<int>(part)); }));
}

Value Interpreter::atomic(const Expr& e, int lane) {
  const Place at = place(e->args[0], lane);
  const Value old = read(at);
  if (e->op == Op::AtomicLoad) return old;
  const Value operand = evaluate(e->args[1], lane);
  if (e->op == Op::AtomicSwapIf && old.integer() != integer(e->args[2])) return old;
  const bool swaps = e->op == Op::AtomicStore || e->op == Op::AtomicSwap || e->op == Op::AtomicSwapIf;
  write(at, swaps ? operand : operate(combiner_of(e->op), e->type.element(), old, operand));
  return old;
}

Value Interpreter::in_thread(int thread, const Expr& e, int lane) {
  if (e->purity == Purity::Effectful) throw CannotTell(loc_, "a warp operation has an operand with an effect");
  const int own = std::exchange(thread_, thread);
  const Value value = evaluate(e, lane);
  thread_ = own;
  return value;
}

Value Interpreter::across_threads(const Expr& e, int lane) {
  if (team_ == nullptr) throw CannotTell(loc_, format("`{}` stands in a T.Parallel loop", info(e->op).name));
  const int own = thread_ % kWarpLanes, first = thread_ - own;
  if (e->op == Op::Ballot || e->op == Op::MatchAny || e->op == Op::ActiveMask || e->op == Op::SyncCount) {
    const int64_t mask = e->args.size() == 2 ? integer(e->args[1]) : -1;
    int64_t result = 0;
    for (const int thread : *team_) {
      if (e->op != Op::SyncCount && (thread / kWarpLanes * kWarpLanes != first || (mask >> (thread - first) & 1) == 0))
        continue;
      const Value vote = e->args.empty() ? Value::of(1) : in_thread(thread, e->args[0], 0);
      const Value agrees =
          e->op == Op::MatchAny ? operate(Op::Eq, e->args[0]->type, vote, evaluate(e->args[0], 0)) : vote;
      if (agrees.integer() != 0) result += e->op == Op::SyncCount ? 1 : int64_t{1} << (thread - first);
    }
    return Value::of(result);
  }
  const int operand = static_cast<int>(integer(e->args[1])) & (kWarpLanes - 1),
            width = static_cast<int>(integer(e->args[2]));
  const int start = own & -width;
  const int source = e->op == Op::Shuffle       ? start + (operand & (width - 1))
                     : e->op == Op::ShuffleUp   ? own - operand
                     : e->op == Op::ShuffleDown ? own + operand
                                                : own ^ operand;
  const bool is_inside = source < start + width && (source >= start || e->op == Op::ShuffleXor);
  return in_thread(std::min(first + (is_inside ? source : own), kernel_->thread_count() - 1), e->args[0], lane);
}

Value Interpreter::evaluate(const Expr& e, int lane) {
  const Exprs& args = e->args;
  const auto operand = [&](size_t i) {
    return i < args.size() ? evaluate(args[i], args[i]->type.lanes > 1 ? lane : 0) : Value();
  };
  switch (e->op) {
    case Op::Int: return Value::of(e->integer);
    case Op::Float: return literal(e);
    case Op::Var:
      if (kernel_ == nullptr || e != kernel_->thread) return variable(e, lane);
      if (team_ == nullptr) throw CannotTell(loc_, "a T.Parallel loop reads the index of the thread that runs it");
      return Value::of(thread_);
    case Op::Load: return read(place(e, lane));
    case Op::Cast: return convert(e->type.element(), args[0]->type.element(), operand(0));
    case Op::Bitcast: return reinterpret(e, lane);
    case Op::Select: return operand(operand(0).integer() != 0 ? 1 : 2);
    case Op::And: return operand(0).integer() != 0 ? operand(1) : Value::of(0);
    case Op::Or: return operand(0).integer() != 0 ? Value::of(1) : operand(1);
    case Op::Lane: return evaluate(args[0], static_cast<int>(args[1]->integer));
    case Op::Pack: return evaluate(args[lane / args[0]->type.lanes], lane % args[0]->type.lanes);
    case Op::Lookup: return operand(1 + operand(0).integer());
    case Op::Math: return apply(*find_math_function(e->text), operand(0), operand(1), operand(2));
    case Op::SmCount: return Value::of(kSmCount);
    case Op::GridSize: return Value::of(grid_.at(args[0]->integer));
    case Op::TeamLeader: return Value::of(team_ == nullptr || thread_ == team_->front());
    case Op::Shuffle:
    case Op::ShuffleXor:
    case Op::ShuffleUp:
    case Op::ShuffleDown:
    case Op::Ballot:
    case Op::MatchAny:
    case Op::ActiveMask:
    case Op::SyncCount: return across_threads(e, lane);
    case Op::Extern: throw CannotTell(loc_, format("`{}` is extern code", e->text));
    case Op::Address: throw CannotTell(loc_, format("the address of `{}` is taken", e->buffer->name));
    default: break;
  }
  if (is_atomic(e->op)) return atomic(e, lane);
  if (e->op < Op::Add || e->op > Op::Not) throw CannotTell(loc_, format("`{}` has no exact meaning", info(e->op).name));
  const Value a = operand(0), b = operand(1);
  return operate(e->op, args[0]->type.element(), a, b, operand(2));
}

}  // namespace tw::equivalence
