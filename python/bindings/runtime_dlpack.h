// The part of DLPack 1's binary interface that we read.
#pragma once

#include <cstdint>

namespace tw::python::dlpack {

inline constexpr uint32_t kMajorVersion = 1;
inline constexpr uint64_t kReadOnly = 1, kPaddedToBytes = 4;
enum DeviceType : int32_t { kCpu = 1, kCuda = 2, kCudaHost = 3, kCudaManaged = 13 };
enum TypeCode : uint8_t {
  kInt = 0,
  kUInt = 1,
  kFloat = 2,
  kBFloat = 4,
  kBool = 6,
  kE4M3 = 8,
  kE4M3Finite = 10,
  kE5M2 = 12,
  kE8M0 = 14,
  kE2M1 = 17,
};

struct Tensor {
  void* data;
  int32_t device_type;
  int32_t device_id;
  int32_t rank;
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;  ///< Before version 1.2, null for a contiguous tensor.
  uint64_t byte_offset;
};

/// In a capsule named "dltensor_versioned". One named "dltensor" starts with its Tensor.
struct VersionedTensor {
  uint32_t major;
  uint32_t minor;
  void* owner;
  void (*release)(VersionedTensor*);
  uint64_t flags;
  Tensor tensor;
};

/// A tensor class's `__dlpack_c_exchange_api__`. The functions return 0, or set a Python exception.
struct ExchangeTable {
  uint32_t major;
  uint32_t minor;
  const ExchangeTable* older;
  void* allocate;
  void* export_owned;
  void* import_owned;
  int (*view)(void* object, Tensor* out);  ///< May be null.
  int (*current_stream)(int32_t device_type, int32_t device_id, void** out);
};

}  // namespace tw::python::dlpack
