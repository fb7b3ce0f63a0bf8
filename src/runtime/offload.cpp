// Running on a GPU with no framework: host tensors are copied there and back.
#include <algorithm>

#include "runtime/driver.h"
#include "runtime/executable.h"

namespace tw::runtime {
namespace {

constexpr uintptr_t kDeviceAlignment = 256;

/// The device's copy of a range of host memory, at the same offset from an aligned address.
class Mirror {
 public:
  Mirror(const Driver& driver, uintptr_t begin, uintptr_t end) : driver_(driver), begin_(begin), end_(end) {
    driver_.check(driver_.allocate(&allocation_, end - begin + kDeviceAlignment), "allocating GPU memory");
  }
  Mirror(const Mirror&) = delete;
  Mirror& operator=(const Mirror&) = delete;
  ~Mirror() { driver_.release(allocation_); }

  bool holds(const Slot& slot) const { return begin_ <= slot.begin && slot.begin < slot.end && slot.end <= end_; }
  Driver::Address address_of(uintptr_t host) const { return allocation_ + begin_ % kDeviceAlignment + (host - begin_); }
  void upload() const {
    driver_.check(driver_.upload(address_of(begin_), reinterpret_cast<void*>(begin_), end_ - begin_),
                  "copying to the GPU");
  }
  void download(const Slot& slot) const {
    driver_.check(driver_.download(reinterpret_cast<void*>(slot.begin), address_of(slot.begin), slot.end - slot.begin),
                  "copying from the GPU");
  }

 private:
  const Driver& driver_;
  uintptr_t begin_, end_;
  Driver::Address allocation_ = 0;
};

std::vector<std::pair<uintptr_t, uintptr_t>> merged_ranges(const Frame& frame) {
  std::vector<std::pair<uintptr_t, uintptr_t>> ranges, merged;
  for (const Slot& slot : frame.slots) {
    if (slot.begin < slot.end) ranges.emplace_back(slot.begin, slot.end);
  }
  std::sort(ranges.begin(), ranges.end());
  for (const auto& [begin, end] : ranges) {
    if (merged.empty() || merged.back().second <= begin) merged.emplace_back(begin, end);
    merged.back().second = std::max(merged.back().second, end);
  }
  return merged;
}

class OffloadedExecutable final : public Executable {
 public:
  explicit OffloadedExecutable(ExecutableRef on_gpu)
      : Executable(on_gpu->plan(), Device{}, on_gpu->sm_count()),
        context_(primary_context(on_gpu->device().index)),
        on_gpu_(std::move(on_gpu)) {}

  void run(const Frame& host, void* /*stream*/) const override {
    const Driver& driver = Driver::get();
    const ContextScope scope(driver, context_);
    std::vector<std::unique_ptr<Mirror>> mirrors;
    Frame device = host;
    for (const auto& [begin, end] : merged_ranges(host)) {
      const Mirror& mirror = *mirrors.emplace_back(std::make_unique<Mirror>(driver, begin, end));
      mirror.upload();
      for (Slot& slot : device.slots) {
        if (mirror.holds(slot)) slot.value = static_cast<int64_t>(mirror.address_of(slot.value));
      }
    }
    on_gpu_->run(device, nullptr);
    driver.check(driver.synchronize(), format("running kernel {}", plan().function().name));
    for (const Plan::Operand& param : plan().params()) {
      for (const auto& mirror : mirrors) {
        if (writes(param.access) && mirror->holds(host.slots[param.slot])) mirror->download(host.slots[param.slot]);
      }
    }
  }

 private:
  Driver::Handle context_;
  ExecutableRef on_gpu_;
};

}  // namespace

ExecutableRef offloaded(ExecutableRef on_gpu) { return std::make_shared<OffloadedExecutable>(std::move(on_gpu)); }

}  // namespace tw::runtime
