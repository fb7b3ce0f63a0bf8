// Calls that a framework compiles into a program of its own: shapes and scalars come first, and memory at each run.
#pragma once

#include "runtime/executable.h"

namespace tw::runtime {

class StagedCall {
 public:
  struct Result {
    Type type;
    std::vector<int64_t> shape;
  };

  /// Checks `inputs` as any call does. Their addresses are ignored.
  StagedCall(ExecutableRef executable, std::vector<Argument> inputs);

  Device device() const { return executable_->device(); }
  /// If there are any, the sizes need another variant.
  Breaches breaches() const { return executable_->plan().breaches(frame_); }
  /// The dense arrays that the framework must allocate for each run: the outputs, then scratch memory.
  const std::vector<Result>& results() const { return results_; }

  /// `addresses` are those of the tensors among the inputs, then of the results. Any further ones are ignored.
  void run(std::span<void* const> addresses, void* stream) const;

 private:
  void add_result(int slot, Type type, std::vector<int64_t> shape);

  ExecutableRef executable_;
  Frame frame_;
  std::vector<int> tensor_slots_;
  std::vector<Result> results_;
};

}  // namespace tw::runtime
