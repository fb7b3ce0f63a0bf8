// The names by which a schedule refers to a kernel's buffers and pipelined loops.
#pragma once

#include "ir/function.h"
#include "ir/visit.h"

namespace tw {

/// The author's, with `.1`, `.2` and so on after each but the oldest of its name. What a pass adds is younger, so no
/// name changes while a schedule is applied.
class Names {
 public:
  explicit Names(const Kernel& kernel);

  const std::string& of(const Buffer& buffer) const { return buffer_names_.at(storage_of(buffer)); }
  const std::string& of(const For& loop) const { return loop_names_.at(loop.var); }

  /// Null if there is none.
  Buffer buffer(const std::string& name) const;
  BufferSet buffers(const std::vector<std::string>& names) const;
  Stmt loop(const std::string& name) const;

 private:
  std::map<Buffer, std::string, ByAge> buffer_names_;
  std::map<Expr, std::string, ByAge> loop_names_;
  std::map<std::string, Buffer> buffers_;
  std::map<std::string, Stmt> loops_;
};

}  // namespace tw
