// One variant of a program, ready to run in one place.
#pragma once

#include <functional>
#include <memory>

#include "runtime/plan.h"
#include "sim/simulator.h"

namespace tw::runtime {

/// Any number of threads may run it at once.
class Executable {
 public:
  Executable(Plan plan, Device device, int sm_count) : plan_(std::move(plan)), device_(device), sm_count_(sm_count) {}
  Executable(const Executable&) = delete;
  Executable& operator=(const Executable&) = delete;
  virtual ~Executable() = default;

  const Plan& plan() const { return plan_; }
  /// Where its tensors must be.
  Device device() const { return device_; }
  int sm_count() const { return sm_count_; }

  /// `frame` is fully bound. On a GPU the kernels are only put on `stream`; anywhere else they have finished on return.
  virtual void run(const Frame& frame, void* stream) const = 0;

 private:
  Plan plan_;
  Device device_;
  int sm_count_;
};
using ExecutableRef = std::shared_ptr<Executable>;

ExecutableRef load_on_gpu(Plan plan, std::string_view cubin, int device);
/// Takes host tensors, and runs `on_gpu` on copies that are aligned and overlap as the originals do.
ExecutableRef offloaded(ExecutableRef on_gpu);
/// `library` is the path of what a C compiler made of the `c` target's source.
ExecutableRef load_on_cpu(Plan plan, const std::string& library);
/// `plan` must still have its kernels' bodies.
ExecutableRef load_in_simulator(Plan plan, const Target& target, sim::Options options);

}  // namespace tw::runtime
