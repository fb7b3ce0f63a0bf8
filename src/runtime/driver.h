// The few entry points of the CUDA driver that we call, resolved on first use.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "ir/type.h"

namespace tw::runtime {

struct alignas(128) EncodedTensorMap {
  uint64_t opaque[16];
};

/// The CUtensorMapDataType. It decides how TMA adds; a plain copy needs only the size.
int map_data_type(Type type);
/// The CUtensorMapSwizzle.
inline int map_swizzle(int bytes) { return bytes == 128 ? 3 : bytes / 32; }

/// Larger clusters have to be asked for.
inline constexpr int kPortableClusterSize = 8;

struct LaunchAttribute {
  enum Id { kCooperative = 2, kDependent = 6 } id;
  alignas(8) int value[16] = {1};
};

struct LaunchConfig {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct Driver {
  using Status = int;
  using Handle = void*;
  using Address = unsigned long long;

  /// Throws a CallError that says what is missing.
  static const Driver& get();
  /// Throws a CallError, with the driver's explanation, unless `status` is success.
  void check(Status status, std::string_view doing) const {
    if (status != 0) fail(status, doing);
  }
  [[noreturn]] void fail(Status status, std::string_view doing) const;

  Status (*init)(unsigned flags);
  Status (*version)(int* version);
  Status (*error_name)(Status, const char** text);
  Status (*error_text)(Status, const char** text);
  Status (*device_count)(int* count);
  Status (*device_at)(int* device, int index);
  Status (*device_name)(char* name, int capacity, int device);
  Status (*device_attribute)(int* value, int attribute, int device);
  Status (*retain_primary_context)(Handle* context, int device);
  Status (*current_context)(Handle* context);
  Status (*context_device)(int* device);
  Status (*push_context)(Handle context);
  Status (*pop_context)(Handle* context);
  Status (*synchronize)();
  Status (*load_module)(Handle* module, const void* image);
  Status (*find_function)(Handle* function, Handle module, const char* name);
  Status (*set_function_attribute)(Handle function, int attribute, int value);
  Status (*launch)(const LaunchConfig* config, Handle function, void** params, void** extra);
  Status (*encode_tensor_map)(EncodedTensorMap* map, int type, unsigned rank, void* base, const uint64_t* extents,
                              const uint64_t* byte_strides, const unsigned* box, const unsigned* element_strides,
                              int interleave, int swizzle, int l2_promotion, int out_of_bounds_fill);
  Status (*allocate)(Address* address, size_t bytes);
  Status (*release)(Address address);
  Status (*upload)(Address to, const void* from, size_t bytes);
  Status (*download)(void* to, Address from, size_t bytes);
};

struct Gpu {
  std::string name;
  int sm = 0;  ///< Ten times the compute capability.
  int sm_count = 0;
  int shared_bytes_per_block = 0;
};

/// Every visible GPU, in the driver's order. Creates no context.
std::vector<Gpu> list_gpus();
/// The newest CUDA that the driver runs, as 1000 * major + 10 * minor.
int driver_version();
/// The GPU of this thread's context, or 0 if it has none.
int current_gpu();
/// The context that every framework shares for a GPU.
Driver::Handle primary_context(int device);
/// Where a GPU sees `host`, or null if that is not pinned memory.
void* mapped_address(void* host, int device);

/// Makes a context current, and afterwards leaves the thread as it was.
class ContextScope {
 public:
  ContextScope(const Driver& driver, Driver::Handle context);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  const Driver& driver_;
  bool pushed_ = false;
};

}  // namespace tw::runtime
