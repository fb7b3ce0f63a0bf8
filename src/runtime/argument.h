// What a caller passes, in terms that belong to no framework.
#pragma once

#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

#include "ir/type.h"

namespace tw::runtime {

struct Device {
  enum class Kind : uint8_t { Cpu, Cuda, Other };
  Kind kind = Kind::Cpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};
std::string to_string(Device device);

/// Borrowed for the length of a call.
struct Tensor {
  void* data = nullptr;
  Device device;
  Type type;  ///< Void for one that the language lacks.
  std::span<const int64_t> shape;
  std::span<const int64_t> strides;  ///< In elements.
  bool read_only = false;
};

struct Argument {
  enum class Kind : uint8_t { None, Tensor, Bool, Integer, Real, Other };
  Kind kind = Kind::None;
  Tensor tensor;
  int64_t integer = 0;
  bool above_int64 = false;  ///< `integer` holds the bits of a value that only a uint64 can take.
  double real = 0;
  std::string_view foreign_name;  ///< What the caller calls an Other, or the type of a tensor if that is Void.
};

/// A call that cannot go ahead: a wrong argument, a missing library, or a refusal by the driver.
class CallError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace tw::runtime
