// The machines that we compile for.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace tw {

struct Target {
  enum class Kind : uint8_t { Cuda, C };
  Kind kind = Kind::Cuda;
  int sm = 90;  ///< Ten times the compute capability.

  static Target c() { return {Kind::C, 0}; }
  /// From "sm_80", "sm_90a" and the like; sm_90 is taken as sm_90a. Throws KernelError for one before sm_80.
  static Target cuda(std::string_view arch);

  /// What NVRTC calls it.
  std::string arch() const;
  bool has_tma() const { return sm >= 90; }  ///< And with it mbarrier transactions and stmatrix.
  bool has_wgmma() const { return sm == 90; }
  bool has_fp8_mma() const { return sm >= 89; }
  int warps_per_sm() const;
  int blocks_per_sm() const;
  int64_t shared_bytes_per_sm() const;
  /// The most that each of `blocks` resident blocks can have.
  int64_t shared_bytes_per_block(int blocks = 1) const;
  /// The most such blocks that an SM could hold, whatever registers they need; at least 1.
  int resident_blocks(int threads, int64_t shared_bytes) const;

  bool operator==(const Target&) const = default;
};

/// A thread gets its registers in steps.
inline constexpr int kRegistersPerSm = 65536, kMostRegistersPerThread = 255, kRegisterStep = 8;
inline constexpr int kNamedBarriers = 16;

}  // namespace tw
