// Runs hand-written thread IR in the simulator.
#pragma once

#include <gtest/gtest.h>

#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "ir/number.h"
#include "ir/text.h"
#include "ir/visit.h"
#include "sim/simulator.h"
#include "text_edits.h"

namespace tw::sim {

/// A function with memory for its tensors. Element `i` starts as `i % 251`.
class Simulation {
 public:
  explicit Simulation(const std::string& text) : Simulation(parse_function(text)) {}
  explicit Simulation(Function function, int symbol_value = 0) : function_(std::move(function)) {
    Bindings symbols;
    for (const Expr& symbol : symbols_of(function_)) {
      symbols[symbol] = symbol_value;
      arguments_.scalars[symbol] = symbol_value;
    }
    for (const Param& param : function_.params) {
      if (!param.tensor) continue;
      const int64_t count = as_int(substitute(product(param.tensor->shape), symbols)).value_or(0);
      const auto bytes = static_cast<size_t>(ceil_div(count * param.tensor->type.bits(), 8));
      Tensor& tensor = tensors_[param.name()] = {param.tensor->type, count, std::vector<uint8_t>(bytes)};
      arguments_.tensors[param.tensor] = {tensor.bytes.data(), bytes};
      fill(param.name(), [](int i) { return i % 251; });
    }
  }

  void fill(const std::string& name, Callback<double(int)> value) {
    Tensor& tensor = tensors_.at(name);
    const int size = tensor.type.bytes();
    for (int i = 0; i < std::ssize(tensor.bytes) / size; ++i) {
      const uint64_t bits =
          tensor.type.is_float() ? encode_float(tensor.type.scalar, value(i)) : static_cast<int64_t>(value(i));
      std::memcpy(&tensor.bytes[static_cast<size_t>(i) * size], &bits, size);
    }
  }

  void set(size_t param, uint64_t bits) { arguments_.scalars[function_.params[param].scalar] = bits; }
  uint8_t* data(const std::string& name) { return tensors_.at(name).bytes.data(); }

  double at(const std::string& name, int index) const {
    const Tensor& tensor = tensors_.at(name);
    uint64_t bits = 0;
    std::memcpy(&bits, &tensor.bytes.at(static_cast<size_t>(index) * tensor.type.bytes()), tensor.type.bytes());
    if (tensor.type.is_float()) return decode_float(tensor.type.scalar, bits);
    return static_cast<double>(wrap_integer(tensor.type.scalar, static_cast<int64_t>(bits)));
  }

  void run(const char* arch = "sm_90a") { sim::run(function_, Target::cuda(arch), arguments_, options); }

  /// The fault, as "kind@line: message" and a line "line: text" for each note; empty if there is none.
  std::string fault(const char* arch = "sm_90a") {
    try {
      run(arch);
    } catch (const SimulationError& error) {
      std::string text = format("{}@{}: {}", error.kind, error.loc.line, error.what());
      for (const KernelError::Note& note : error.notes) text += format("\n{}: {}", note.loc.line, note.text);
      return text;
    }
    return "";
  }

  void expect(const std::string& name, Callback<double(int)> value) const {
    for (int i = 0; i < tensors_.at(name).count; ++i) ASSERT_EQ(at(name, i), value(i)) << name << '[' << i << ']';
  }

  Options options;

 private:
  struct Tensor {
    Type type;
    int64_t count;
    std::vector<uint8_t> bytes;
  };

  Function function_;
  std::map<std::string, Tensor> tensors_;
  Arguments arguments_;
};

/// A function of one kernel, in which the first line of `body` is line 1.
inline std::string kernel(const std::string& params, const std::string& body, int threads = 32, int blocks = 1,
                          int shared_bytes = 1024) {
  return format("function f({}) { kernel k(bx < {}) threads(tid < {}) shared_bytes {} { {} } }", params, blocks,
                threads, shared_bytes, body.substr(body.starts_with('\n') ? 1 : 0));
}

/// C[64, 64] = A[64, 256] @ B[256, 64], as an expert writes it for sm_90a: a producer warp, a ring of two stages, one
/// product left in flight, and a TMA store. A is K-major and B is MN-major.
inline std::string ring_product() {
  return kernel("A: float16[16384], B: float16[16384], C: float16[4096]", R"(
    tensor_map a_map: float16[256, 64] byte_strides [512] of A box [64, 64] swizzle 128
    tensor_map b_map: float16[64, 256] byte_strides [128] of B box [64, 64] swizzle 128
    tensor_map c_map: float16[64, 64] byte_strides [128] of C box [64, 16] swizzle 128
    shared a: float16[8192] offset 0; shared b: float16[8192] offset 16384; shared c: float16[4096] offset 32768
    shared full: uint64[2] offset 40960; shared empty: uint64[2] offset 40976
    if tid == 0 { for s in 0..2 { mbar_init(&full[s], 1); mbar_init(&empty[s], 4) }; fence_proxy_async() }
    sync_block()
    if tid == 128 {
      for k in 0..4 {
        mbar_wait(&empty[k % 2], k // 2 + 1)
        mbar_arrive_expect(&full[k % 2], 16384)
        tma_load(&a[k % 2 * 4096], a_map, &full[k % 2], k * 64, 0)
        tma_load(&b[k % 2 * 4096], b_map, &full[k % 2], 0, k * 64)
      }
    }
    if tid < 128 {
      local acc: float32[32]; local half: float16[32]
      for k in 0..4 {
        mbar_wait(&full[k % 2], k // 2)
        wgmma_fence()
        for s in 0..4 {
          wgmma(&acc[0], descriptor(&a[k % 2 * 4096], s * 32, 16, 1024, 128),
                descriptor(&b[k % 2 * 4096], s * 2048, 8192, 1024, 128), k + s > 0, 64, 0, 1)
        }
        wgmma_commit()
        wgmma_wait(1)
        if k > 0 and tid % 32 == 0 { mbar_arrive(&empty[(k + 1) % 2]) }
      }
      wgmma_wait(0)
      for i in 0..32 { half[i] = float16(acc[i]) }
      let row = tid // 32 * 16 + tid % 16
      for j in 0..4 { store_matrix(&c[row * 64 + ((j * 2 + tid % 32 // 16) ^ row % 8) * 8], &half[j * 8], 4, 0) }
      fence_proxy_async(); sync_warp(uint32(4294967295))
      if tid % 32 == 0 { tma_store(&c[tid * 32], c_map, 0, tid // 2); tma_commit(); tma_wait(0) }
    })",
                160, 1, 41984);
}

/// Small integers without a pattern, whose products are exact in every format.
inline double scattered(int i) { return static_cast<int>((i * 2654435761U >> 13) % 5) - 2; }

}  // namespace tw::sim
