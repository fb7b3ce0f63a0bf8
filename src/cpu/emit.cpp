#include "cpu/emit.h"

#include <span>

#include "arith/scope.h"
#include "cpu/expressions.h"
#include "cpu/passes.h"
#include "cpu/prelude.h"
#include "ir/effects.h"
#include "ir/number.h"

namespace tw::cpu {
namespace {

/// Up to this size a buffer is on the stack, where the C compiler can turn it into registers.
constexpr int64_t kLargestOnStack = 256;

/// Writes one kernel: a function that runs a block, and the entry that runs a range of them.
class KernelWriter {
 public:
  KernelWriter(Kernel& kernel, const FlatBody& flat, const Options& options)
      : kernel_(kernel), flat_(flat), options_(options), effects_(effects_of(flat.body)) {
    walk_exprs(flat.body, [&](const Expr& e) {
      if (e->op == Op::Load) loaded_.insert(storage_of(e->buffer));
      if (is_access(e)) mentioned_.insert(storage_of(e->buffer));
    });
  }

  /// Makes `tensor` an argument if the kernel touches it, and says how it does.
  Access take_buffer(const Buffer& tensor) {
    const auto found = flat_.buffers.find(tensor);
    if (found == flat_.buffers.end() || !mentioned_.contains(found->second)) return Access::None;
    const Buffer& flat = found->second;
    const bool is_written = effects_.writes.contains(flat);
    const std::string type = format("{}{}*", is_written ? "" : "const ", c_type(flat->type));
    add_parameter(type, flat.get(), flat->name, format("tw_args[{}]", kernel_.buffer_args.size()));
    kernel_.buffer_args.push_back(tensor);
    return !is_written ? Access::Read : effects_.reads.contains(flat) ? Access::ReadWrite : Access::Write;
  }

  /// After all the buffers.
  void take_scalar(const Expr& var) {
    if (!effects_.uses.contains(var)) return;
    const size_t position = kernel_.buffer_args.size() + kernel_.scalar_args.size();
    add_parameter(c_type(var->type), var.get(), var->text, format("*({}*)tw_args[{}]", c_type(var->type), position));
    kernel_.scalar_args.push_back(var);
  }

  std::string write() {
    using Indices = std::array<const char*, 3>;
    constexpr Indices kXFastest = {"tw_block % tw_grid[0]", "tw_block / tw_grid[0] % tw_grid[1]",
                                   "tw_block / tw_grid[0] / tw_grid[1]"};
    constexpr Indices kXOutermost = {"tw_block / tw_grid[2] / tw_grid[1]", "tw_block / tw_grid[2] % tw_grid[1]",
                                     "tw_block % tw_grid[2]"};
    const Indices& indices = kernel_.cooperative ? kXOutermost : kXFastest;
    for (size_t d = 0; d < indices.size(); ++d) {
      const Expr& index = kernel_.block[d];
      if (effects_.uses.contains(index)) add_parameter(c_type(index->type), index.get(), index->text, indices[d]);
    }
    if (kernel_.cooperative) text_ += "  " + comment("Blocks may depend on one another: run them in order.") + "\n";
    body(flat_.body);
    if (kernel_.shared_bytes > 0) {
      parameters_.emplace_back("char* restrict tw_workspace");
      arguments_.emplace_back("tw_workspace");
    }
    return format(R"(
static const char* tw_block_of_{}({}) {
  tw_align_stack;
{}  return 0;
}

const char* {}(void* const* tw_args, const int64_t* tw_grid, int64_t tw_first, int64_t tw_last, void* tw_workspace) {
  (void)tw_args, (void)tw_grid, (void)tw_workspace;
  const char* tw_failure = 0;
  for (int64_t tw_block = tw_first; tw_block < tw_last && !tw_failure; ++tw_block) {
    tw_failure = tw_block_of_{}({});
  }
  return tw_failure;
}
)",
                  kernel_.name, parameters_.empty() ? "void" : join(parameters_), text_, kernel_.name, kernel_.name,
                  join(arguments_));
  }

 private:
  void add_parameter(const std::string& type, const void* node, const std::string& name, std::string argument) {
    parameters_.push_back(type + " " + names_.declare(node, name));
    arguments_.push_back(std::move(argument));
  }

  std::string expr(const Expr& e) const { return c_expr(e, names_); }
  void line(const std::string& text) { text_.append(2 * depth_, ' ').append(text) += '\n'; }

  void body(const Stmt& s) {
    const size_t scope = names_.open_scope();
    const int64_t workspace = workspace_used_;
    ++depth_;
    for (const Stmt& member : statements_of(s)) {
      if (options_.line_directives && member->loc.known() && member->loc.line > 0) {
        text_ += format("#line {} {}\n", member->loc.line, string_literal(*member->loc.file));
      }
      std::visit([&](const auto& op) { statement(member->loc, op); }, member->op);
    }
    --depth_;
    workspace_used_ = workspace;
    names_.close_scope(scope);
  }

  template <class TileOperation>
  void statement(SourceLoc /*loc*/, const TileOperation& /*op*/) {
    TW_UNREACHABLE();
  }

  void statement(SourceLoc /*loc*/, const Let& op) {
    const std::string value = expr(op.value);
    line(format("{} {} = {};", c_type(op.var->type), names_.declare(op.var.get(), op.var->text), value));
  }

  void statement(SourceLoc /*loc*/, const Alloc& op) {
    const Buffer& buffer = op.buffer;
    if (!mentioned_.contains(buffer)) return;
    const std::string type = c_type(buffer->type);
    const std::string name = names_.declare(buffer.get(), buffer->name);
    if (op.pointer) return line(format("{}* {} = ({}*)({});", type, name, type, expr(op.pointer)));

    const int64_t bytes = ceil_div(element_count(buffer) * buffer->type.bits(), 8);
    const char* const unread = loaded_.contains(buffer) ? "" : " __attribute__((unused))";
    if (buffer->rank() == 0) return line(format("{} {}{} = 0;", type, name, unread));
    if (bytes <= kLargestOnStack) {
      return line(format("{} {}[{}]{} = {0};", type, name, std::max<int64_t>(bytes / buffer->type.bytes(), 1), unread));
    }
    line(format("{}* {} = ({}*)(tw_workspace + {});", type, name, type, workspace_used_));
    if (buffer->space != Space::Shared) line(format("__builtin_memset({}, 0, {});", name, bytes));
    workspace_used_ += round_up(bytes, kWorkspaceAlignment);
    kernel_.shared_bytes = std::max(kernel_.shared_bytes, workspace_used_);
  }

  void statement(SourceLoc /*loc*/, const Store& op) { line(c_store(op.target, op.value, names_) + ";"); }

  void statement(SourceLoc loc, const Eval& op) {
    const Expr& e = op.value;
    if (e->op == Op::Assert) {
      const std::string message = format("{}: {}", loc, e->args[1]->text);
      return line(format("if (!({})) return {};", expr(e->args[0]), string_literal(message)));
    }
    line(format(e->type == kVoid || is_atomic(e->op) ? "{};" : "(void)({});", expr(e)));
  }

  void statement(SourceLoc /*loc*/, const If& op) {
    line(format("if ({}) {", expr(op.condition)));
    body(op.then_body);
    if (!is_empty(op.else_body)) {
      line("} else {");
      body(op.else_body);
    }
    line("}");
  }

  void statement(SourceLoc /*loc*/, const For& op) {
    std::string start = expr(op.start);
    std::string stop = expr(op.stop);
    const size_t scope = names_.open_scope();
    const std::string var = names_.declare(op.var.get(), op.var->text);
    if (!op.stop->args.empty() || op.stop->op == Op::Load) {
      const std::string end = names_.declare(&op, var + "_end");
      start += format(", {} = {}", end, std::exchange(stop, end));
    }
    if (op.kind == For::Kind::Rolled) line("#pragma GCC unroll 1");
    line(format("for ({} {} = {}; {} < {}; ++{}) {", c_type(op.var->type), var, start, var, stop, var));
    body(op.body);
    line("}");
    names_.close_scope(scope);
  }

  void statement(SourceLoc /*loc*/, const While& op) {
    line(format("while ({}) {", expr(op.condition)));
    body(op.body);
    line("}");
  }

  void statement(SourceLoc /*loc*/, const Jump& op) {
    line(op.kind == Jump::Kind::Break ? "break;" : op.kind == Jump::Kind::Continue ? "continue;" : "return 0;");
  }

  void statement(SourceLoc /*loc*/, const Comment& op) { line(comment(op.text)); }

  Kernel& kernel_;
  const FlatBody& flat_;
  const Options& options_;
  Effects effects_;
  BufferSet loaded_;
  BufferSet mentioned_;
  Identifiers names_;
  std::vector<std::string> parameters_;
  std::vector<std::string> arguments_;
  std::string text_;
  size_t depth_ = 0;
  int64_t workspace_used_ = 0;
};

/// GCC before 14 may give all of a group of masked loads the mask of the first. It can move any load under a condition,
/// so no way of writing one is safe, and the pass that masks them must go. Before 12, the pragma resets other flags.
std::string without_masked_loads() {
  return format(R"(#if !defined(__clang__) && __GNUC__ < 14 /* It vectorises conditional loads wrongly. */
#pragma GCC optimize("{}", "-fno-tree-loop-if-convert")
#endif
)",
                join(std::span(kCompilerFlags).subspan(1), "\", \""));
}

FlatBody lower(const Function& function, Kernel& kernel) {
  const Scope top = Scope::of(function, kernel);
  // Tiles first, as a copy between buffers of vectors must meet the same refusal as a load.
  const Stmt body = split_vectors(expand_tile_ops(run_on_one_thread(kernel)));
  kernel.cooperative = !has_independent_blocks(body, kernel, top);
  return flatten_accesses(body, kernel, top.facts);
}

}  // namespace

Program emit(const Function& function, const Options& options) {
  Function plan = function;
  for (Param& param : plan.params) param.access = Access::None;
  Identifiers symbols;
  std::string kernels;
  for (Kernel& kernel : plan.kernels) {
    const FlatBody flat = lower(function, kernel);
    kernel.name = symbols.declare(&kernel, function.name + "_kernel");
    kernel.body = nothing();
    kernel.placements.clear();
    KernelWriter writer(kernel, flat, options);
    for (Param& param : plan.params) {
      if (!param.tensor) continue;
      const Access access = writer.take_buffer(param.tensor);
      param.access = static_cast<Access>(static_cast<unsigned>(param.access) | static_cast<unsigned>(access));
    }
    for (const Buffer& scratch : plan.scratch) writer.take_buffer(scratch);
    for (const Param& param : plan.params) {
      if (param.scalar) writer.take_scalar(param.scalar);
    }
    for (const Expr& symbol : symbols_of(plan)) writer.take_scalar(symbol);
    for (const HostLoop& loop : kernel.loops) writer.take_scalar(loop.var);
    kernels += writer.write();
  }
  const std::string heading =
      comment(format("Generated by Tilewright. Compile with {} -march=native", join(kCompilerFlags, " ")));
  return {std::move(plan), heading + "\n" + without_masked_loads() + prelude_for(kernels) + kernels};
}

}  // namespace tw::cpu
