// Runs a traced program as it reads: one block after another, and the threads of each in step.
#pragma once

#include <functional>
#include <unordered_map>

#include "equivalence/values.h"
#include "ir/function.h"
#include "ir/visit.h"

namespace tw::equivalence {

/// The elements of a buffer and its views, a lane in each.
using Cells = std::vector<Value>;

class Interpreter {
 public:
  /// Variables are bound with `bind` before it runs.
  Interpreter(Function traced, std::function<void()> poll);

  void bind(const Expr& var, const Value& value);
  /// Of an expression over what has been bound.
  int64_t integer(const Expr& e) { return evaluate(e, 0).integer(); }
  std::vector<int64_t> integers(const Exprs& exprs);
  /// Those of a tensor. They start unset.
  Cells& cells(const Buffer& tensor);

  /// Throws CannotTell.
  void run();

 private:
  using Threads = std::vector<int>;
  /// How a statement ended.
  enum class Flow : uint8_t { On, Break, Continue, Exit };

  struct View {
    Cells* cells = nullptr;
    std::vector<int64_t> shape;
    std::vector<int64_t> strides;  ///< In lanes.
    int64_t count = 0;             ///< Of the storage's cells; for a local buffer, of each thread's.
  };
  /// One lane of an element, counted in lanes of the view's type. Outside the buffer, it has no `cells`.
  struct Place {
    const BufferNode* buffer = nullptr;
    Value* cells = nullptr;
    int64_t offset = 0;
  };

  // expressions.cpp
  View& view(const Buffer& buffer);
  Value& variable(const Expr& var, int lane);
  Place place(const Expr& access, int lane);
  Value read(const Place& at);
  static void write(const Place& at, const Value& value);
  Value literal(const Expr& e);
  Value reinterpret(const Expr& e, int lane);
  Value atomic(const Expr& e, int lane);
  Value in_thread(int thread, const Expr& e, int lane);
  Value across_threads(const Expr& e, int lane);
  Value evaluate(const Expr& e, int lane);

  // interpreter.cpp
  void launch(const Kernel& kernel);
  void declare(const Alloc& alloc);
  Flow run_alone(const Stmt& s);
  Flow iterate(const Parallel& loop, size_t axis, Callback<void()> before_each);
  void run_together(const Stmt& s, Threads& threads);
  void store_together(const Store& store, const Threads& threads);
  void loop_together(const Stmt& s, Threads& threads);
  Threads those_where(const Expr& condition, Threads& threads);
  std::vector<Exact> matrix(const Region& region, bool transposed);
  void multiply(const Gemm& gemm);
  void poll_sometimes();

  Function function_;
  std::function<void()> poll_;
  int64_t unpolled_ = 0;
  const Kernel* kernel_ = nullptr;
  std::array<int64_t, 3> grid_ = {};
  int thread_ = 0;
  const Threads* team_ = nullptr;  ///< Those that run the present statement. Null within a Parallel loop.
  SourceLoc loc_;
  Threads broken_;     ///< That have left the innermost loop,
  Threads continued_;  ///< or its present iteration.

  /// For each thread, then each lane; or just one, which all threads have.
  std::unordered_map<const ExprNode*, std::vector<Value>> variables_;
  std::unordered_map<const ExprNode*, Value> literals_;
  std::unordered_map<const BufferNode*, View> views_;
  std::map<Buffer, Cells, ByAge> storages_;
};

}  // namespace tw::equivalence
