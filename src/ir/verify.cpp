#include "ir/verify.h"

#include <unordered_set>

#include "ir/effects.h"
#include "ir/tile_ops.h"

namespace tw {
namespace {

bool is_tile_only(const Expr& e) {
  return has_trait(e->op, Trait::TileOnly) || (e->op == Op::WgmmaWait && e->args.size() > 1);
}

bool is_tile_only(const Stmt& s) {
  const For* loop = as<For>(s);
  if (loop != nullptr) return loop->kind == For::Kind::Vectorized || loop->kind == For::Kind::Pipelined;
  return as<Parallel>(s) != nullptr || !regions_of(s).empty();
}

class Verifier {
 public:
  explicit Verifier(Level level) : level_(level) {}

  void function(const Function& f) {
    loc_ = f.loc;
    for (const Param& param : f.params) {
      if (!param.tensor == !param.scalar) fail("a parameter must be either a tensor or a scalar");
      if (param.scalar) bind(param.scalar);
    }
    for (const Expr& symbol : symbols_of(f)) bind(symbol);
    for (const Param& param : f.params) {
      if (param.tensor) declare(param.tensor);
    }
    for (const Buffer& buffer : f.scratch) declare(buffer);
    for (const Expr& assumption : f.assumptions) check(assumption);
    for (const Requirement& requirement : f.requirements) {
      loc_ = requirement.loc;
      check(requirement.condition);
    }
    for (const Kernel& k : f.kernels) kernel(k);
  }

 private:
  /// What encloses a statement.
  struct Context {
    bool may_break = false;
    bool may_continue = false;
    const StmtNode* parallel = nullptr;
  };

  [[noreturn]] void fail(const std::string& message, std::string remedy = {}) const {
    throw KernelError(loc_, message, std::move(remedy));
  }

  void bind(const void* node, const std::string& name) {
    if (!in_scope_.insert(node).second) fail(format("`{}` is bound again where it is already bound", name));
    bound_.push_back(node);
  }

  void bind(const Expr& var) {
    if (!var || var->op != Op::Var) fail("only a variable can be bound");
    bind(var.get(), var->text);
  }

  void declare(const Buffer& buffer) {
    if (buffer->base) fail(format("`{}` is a view, which has no storage to declare", buffer->name));
    check_extents(buffer);
    bind(buffer.get(), buffer->name);
  }

  void close_scope(size_t scope) {
    for (; bound_.size() > scope; bound_.pop_back()) in_scope_.erase(bound_.back());
  }

  void check_bound(const void* node, const std::string& name) const {
    if (in_scope_.contains(node)) return;
    fail(format("`{}` is used outside the scope that defines it", name),
         "define it earlier, in a scope that encloses this use");
  }

  void check_extents(const Buffer& buffer) {
    for (const Expr& extent : buffer->shape) check(extent);
    for (const Expr& stride : buffer->strides) check(stride);
  }

  void check(const Buffer& buffer) {
    check_bound(storage_of(buffer).get(), storage_of(buffer)->name);
    if (buffer->base) check_extents(buffer);
  }

  void check(const Expr& root) {
    if (!root) fail("an expression is missing");
    walk(root, [&](const Expr& e) {
      if (e->op == Op::Var) check_bound(e.get(), e->text);
      if (is_access(e)) check(e->buffer);
      if (kernel_ == nullptr) return;
      if (e->op == Op::SmCount) fail("`sm_count` is known only in a kernel's grid");
      if (level_ != Level::Thread) return;
      if (is_tile_only(e)) fail(format("`{}` is left in thread IR", e));
      if (is_access(e) && e->buffer->rank() > 1) fail(format("`{}` is not flat in thread IR", e->buffer->name));
    });
  }

  void kernel(const Kernel& k) {
    loc_ = k.loc;
    const size_t scope = bound_.size();
    for (const HostLoop& loop : k.loops) {
      check(loop.start);
      check(loop.stop);
      bind(loop.var);
    }
    for (const Expr& extent : k.grid) check(extent);
    if (k.used_shared_bytes) check(k.used_shared_bytes);
    for (const Buffer& buffer : k.buffer_args) check(buffer);
    for (const Expr& scalar : k.scalar_args) check(scalar);
    for (const TensorMap& map : k.tensor_maps) {
      check(map.tensor);
      for (const Expr& extent : map.extents) check(extent);
      for (const Expr& stride : map.byte_strides) check(stride);
      bind(map.var);
    }
    for (const Expr& index : k.block) bind(index);
    bind(k.thread);
    if (!k.body) fail(format("kernel `{}` has no body", k.name));
    kernel_ = &k;
    statement(k.body, {});
    kernel_ = nullptr;
    close_scope(scope);
  }

  void alloc(const Buffer& buffer) {
    declare(buffer);
    if (level_ != Level::Thread) return;
    if (buffer->space == Space::Fragment) fail(format("fragment `{}` is left in thread IR", buffer->name));
    if (buffer->space == Space::Shared && kernel_->placement(buffer).offset < 0) {
      fail(format("shared buffer `{}` has no offset in thread IR", buffer->name));
    }
  }

  void jump(Jump::Kind kind, const Context& context) const {
    if (kind == Jump::Kind::Continue && !context.may_continue) fail("`continue` is outside any loop");
    if (kind != Jump::Kind::Break || context.may_break) return;
    if (!context.may_continue) fail("`break` is outside any loop");
    fail("`break` cannot leave a T.Parallel loop, whose iterations have no order", "use `continue`, or a serial loop");
  }

  void statement(const Stmt& s, Context context) {
    if (const Seq* sequence = as<Seq>(s)) {
      for (const Stmt& member : sequence->stmts) statement(member, context);
      return;
    }
    loc_ = s->loc;
    if (level_ == Level::Thread && is_tile_only(s))
      fail("a tile operation, or a loop of tile IR, is left in thread IR");
    if (context.parallel != nullptr && is_collective(s) && !is_elementwise(s)) {
      throw KernelError(loc_, "this needs all its threads together, so it cannot be inside a T.Parallel loop",
                        "move it out of the loop, or make the loop serial")
          .note(context.parallel->loc, "the loop starts here");
    }
    for_own_exprs(s, [&](const Expr& e) { check(e); });
    if (const Let* let = as<Let>(s)) return bind(let->var);
    if (const Alloc* allocation = as<Alloc>(s)) return alloc(allocation->buffer);
    if (const Jump* leave = as<Jump>(s)) return jump(leave->kind, context);

    const size_t scope = bound_.size();
    if (const For* loop = as<For>(s)) bind(loop->var);
    if (as<For>(s) != nullptr || as<While>(s) != nullptr) context = {true, true, context.parallel};
    if (const Parallel* loop = as<Parallel>(s)) {
      for (const Expr& var : loop->vars) bind(var);
      context = level_ == Level::Scoped ? Context{true, true} : Context{false, true, s.get()};
    }
    for_bodies(s, [&](const Stmt& body) {
      statement(body, context);
      close_scope(scope);
    });
  }

  Level level_;
  SourceLoc loc_;
  const Kernel* kernel_ = nullptr;  ///< Null outside a kernel's body.
  std::unordered_set<const void*> in_scope_;
  std::vector<const void*> bound_;
};

}  // namespace

void verify(const Function& function, Level level) { Verifier(level).function(function); }

}  // namespace tw
