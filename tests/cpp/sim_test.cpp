// What the simulator computes.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "sim/formats.h"
#include "simulation.h"

namespace tw::sim {
namespace {

const std::string kAll = "uint32(4294967295)";

/// Runs `out[tid] = expression` in one warp.
void expect_values(const std::string& type, const std::string& expression, Callback<double(int)> value) {
  SCOPED_TRACE(expression);
  Simulation s(kernel(format("out: {}[32]", type), format("let x = tid - 16; out[tid] = {}", expression)));
  s.run();
  s.expect("out", value);
}

TEST(Simulator, IntegersFollowTheirTypes) {
  expect_values("int32", "x // 3", [](int t) { return std::floor((t - 16) / 3.0); });
  expect_values("int32", "x // 4 * 4 + x % 4", [](int t) { return t - 16; });
  expect_values("int32", "x % -5", [](int t) { return t - 16 + 5 * std::floor((t - 16) / -5.0); });
  expect_values("int32", "trunc_div(x, 3) * 100 + trunc_mod(x, 3)",
                [](int t) { return (t - 16) / 3 * 100 + (t - 16) % 3; });
  expect_values("int32", "int32(int8(x * 20))", [](int t) { return static_cast<int8_t>((t - 16) * 20); });
  expect_values("uint32", "uint32(x) >> uint32(28)", [](int t) { return t < 16 ? 15 : 0; });
  expect_values("int32", "-64 >> tid * 2", [](int t) { return t < 3 ? -64 >> 2 * t : -1; });
  expect_values("int32", "1 << tid + 16", [](int t) { return t < 16 ? static_cast<int>(1U << (t + 16)) : 0; });
  expect_values("int32", "popcount(x) * 100 + leading_zeros(x)", [](int t) {
    return std::popcount(static_cast<unsigned>(t - 16)) * 100 + std::countl_zero(static_cast<unsigned>(t - 16));
  });
  expect_values("int32", "int32(uint64(x) < uint64(5))", [](int t) { return t >= 16 && t < 21; });
  expect_values("int64", "int64(x) * int64(4294967296)", [](int t) { return (t - 16) * 0x1p32; });
  expect_values("int32", "lookup(tid % 3, 7, -8, 9)", [](int t) { return std::array{7, -8, 9}[t % 3]; });
}

TEST(Simulator, FloatsRoundAsAGpuDoes) {
  // (1 + 2^-12)^2 needs 25 bits, so only a fused product keeps its last.
  const std::string near_one = "(float32(tid * 0 + min(tid + 1, 1)) + 0.000244140625)";
  expect_values("float32", format("{} * {} - 1.0", near_one, near_one), [](int) { return 0x1p-11 + 0x1p-24; });
  expect_values("float32", "float32(float16(2048 + tid))", [](int t) { return round_to(Scalar::Float16, 2048 + t); });
  expect_values("float32", "float32(float8_e4m3fn(float32(x) * 1000.0))", [](int t) {
    return t == 16 ? 0 : t < 16 ? -448 : 448;
  });
  expect_values("int32", "int32(float32(x) * 1e9)",
                [](int t) { return std::clamp((t - 16) * 1e9, -0x1p31, 0x1p31 - 1); });
  expect_values("float32", "max(sqrt(float32(x)), 1.0)",
                [](int t) { return t < 17 ? 1 : std::sqrt(static_cast<float>(t - 16)); });
  expect_values("float64", "float64(x) / float64(3.0)", [](int t) { return (t - 16) / 3.0; });
}

TEST(Simulator, HalfConversionsAgreeWithTheReference) {
  for (uint32_t bits = 0; bits < 0x10000; ++bits) {
    const double exact = decode_float(Scalar::Float16, bits);
    if (std::isnan(exact)) {
      ASSERT_TRUE(std::isnan(from_float16(bits)));
      continue;
    }
    ASSERT_EQ(from_float16(bits), exact);
    // Around each tie of either format.
    for (const uint32_t low : {0U, 0xfffU, 0x1000U, 0x1001U, 0x3000U, 0x7fffU, 0x8000U, 0x8001U, 0xf000U}) {
      const float value = as_float(bits << 16 | low);
      if (std::isnan(value)) continue;
      ASSERT_EQ(to_float16(value), encode_float(Scalar::Float16, value)) << value;
      ASSERT_EQ(to_bfloat16(value), encode_float(Scalar::BFloat16, value)) << value;
    }
  }
}

TEST(Simulator, LanesPartAndMeetAgain) {
  Simulation s(kernel("out: int32[40]", R"(
    local sum: int32[]; sum[] = 0
    for i in 0..tid { if i % 3 == 0 { continue }; if i == 20 { break }; sum[] = sum[] + i }
    while sum[] % 7 != 0 { sum[] = sum[] + 1 }
    if tid == 5 { exit }
    out[tid] = sum[] * 100 + int32(popcount(active_mask())))",
                      40));
  s.run();
  s.expect("out", [](int t) {
    int sum = 0;
    for (int i = 0; i < std::min(t, 20); ++i) sum += i % 3 == 0 ? 0 : i;
    return t == 5 ? 5 : (sum + 6) / 7 * 700 + (t < 32 ? 31 : 8);
  });
}

TEST(Simulator, UntakenArmsAreNotEvaluated) {
  Simulation s(kernel(
      "in: int32[8], out: int32[32]",
      "out[tid] = select(tid < 8, in[tid], -1) + int32(tid < 8 and in[tid] > 3) + int32(tid >= 8 or in[tid] == 0)"));
  s.run();
  s.expect("out", [](int t) { return t < 8 ? t + (t > 3) + (t == 0) : 0; });
}

TEST(Simulator, VectorsViewsAndRunTimeIndices) {
  Simulation s(kernel("in: float16[256], out: float16[256], nibbles: uint8[32], wide: int32[64]", R"(
    local r: float16[8]; view words: uint32[4] of r; view packed: int4[64] of nibbles
    r[0] = in[tid * 8]x8
    words[tid % 4] = bitcast(uint32, bitcast(float16x2, words[tid % 4]) * float16x2(float16(2.0)))
    out[tid * 8] = r[0]x8
    wide[tid * 2] = pack(int32(packed[tid * 2]), int32(packed[tid * 2 + 1])))"));
  s.fill("nibbles", [](int i) { return i * 8; });
  s.run();
  s.expect("out", [](int i) { return i % 251 * (i % 8 / 2 == i / 8 % 4 ? 2 : 1); });
  s.expect("wide", [](int i) { return ((i / 2 * 8 >> i % 2 * 4 & 15) ^ 8) - 8; });
}

TEST(Simulator, WarpOperations) {
  expect_values("int32", "shuffle(tid, 3, 8, " + kAll + ")", [](int t) { return t / 8 * 8 + 3; });
  expect_values("int32", "shuffle_xor(tid, 5, 32, " + kAll + ")", [](int t) { return t ^ 5; });
  expect_values("int32", "shuffle_up(tid, 3, 16, " + kAll + ")", [](int t) { return t % 16 < 3 ? t : t - 3; });
  expect_values("int32", "shuffle_down(tid, 3, 16, " + kAll + ")", [](int t) { return t % 16 > 12 ? t : t + 3; });
  expect_values("uint32", "ballot(tid % 2 == 0, " + kAll + ")", [](int) { return 0x55555555; });
  expect_values("uint32", "match_any(tid // 8, " + kAll + ")", [](int t) { return 0xffU << t / 8 * 8; });
  expect_values("int32", "sync_count(tid < 11)", [](int) { return 11; });
}

TEST(Simulator, AtomicsAndTheGrid) {
  Simulation s(R"(function f(sums: float32[4], top: int32[1], n: int32) {
    kernel k(bx < min(sm_count(), n), by < 2) threads(tid < 64) {
      eval atomic_add(&sums[0], pack(1.0, float32(grid_size(0)), float32(by), 0.5), 0)
      eval atomic_max(&top[0], bx * 100 + tid, 0)
    } })");
  s.set(2, 1000);
  s.options.sm_count = 3;
  s.run();
  s.expect("sums", [](int i) { return i + std::array{384, 1152, 192, 192}[i]; });
  EXPECT_EQ(s.at("top", 0), 263);
}

TEST(Simulator, BlocksCanWaitForLaterOnes) {
  Simulation chain(kernel("flags: int32[10]", R"(
    if tid == 0 {
      if bx < 9 { while atomic_load(&flags[bx + 1], 1) == 0 { } }
      eval atomic_store(&flags[bx], select(bx < 9, flags[min(bx + 1, 9)], 0) + 1, 2)
    })",
                          64, 10));
  chain.fill("flags", [](int) { return 0; });
  chain.run();
  chain.expect("flags", [](int i) { return 10 - i; });

  Simulation grid(kernel("a: int32[7], b: int32[7]", "a[bx] = bx * bx; sync_grid(); b[bx] = a[6 - bx]", 64, 7));
  grid.run();
  grid.expect("b", [](int i) { return (6 - i) * (6 - i); });
}

TEST(Simulator, LanesOfOneWarpCanTakeALockInTurn) {
  Simulation s(kernel("lock: int32[1], count: int32[1]", R"(
    while atomic_or(&lock[0], 1, 1) != 0 { }
    count[0] = count[0] + 1
    eval atomic_store(&lock[0], 0, 2))",
                      64));
  s.run();
  EXPECT_EQ(s.at("count", 0), 64);
}

TEST(Simulator, PointersLeadToOtherTensors) {
  Simulation s(kernel("table: int64[1], in: int32[32], out: int32[32]",
                      "global g: int32[32] at bitcast(pointer, table[0]); out[tid] = g[31 - tid]"));
  const uint8_t* pointer = s.data("in");
  std::memcpy(s.data("table"), static_cast<const void*>(&pointer), sizeof pointer);
  s.run();
  s.expect("out", [](int i) { return 31 - i; });
  std::memset(s.data("table"), 0, sizeof pointer);
  EXPECT_EQ(s.fault(), "overrun@1: thread 0 of block 0 reads element 31 of `g`, whose pointer leads to no memory");
}

TEST(Simulator, Prints) {
  Simulation s(kernel("", R"(if tid < 2 { print("%lld%% of %5.2f %s\n", tid - 1, float16(tid), "it") })"));
  std::string text;
  s.options.on_print = [&](const std::string& piece) { text += piece; };
  s.run();
  EXPECT_EQ(text, "-1% of  0.00 it\n0% of  1.00 it\n");
}

double dot(int depth, Callback<double(int)> a, Callback<double(int)> b) {
  double sum = 0;
  for (int k = 0; k < depth; ++k) sum += a(k) * b(k);
  return sum;
}

TEST(Simulator, MmaInEveryType) {
  struct Case {
    std::string operand, acc;
    int per_register;
  };
  for (const auto& [operand, acc, per] : {Case{"float16", "float32", 2},
                                          {"float16", "float16", 2},
                                          {"bfloat16", "float32", 2},
                                          {"float32", "float32", 1},
                                          {"int8", "int32", 4},
                                          {"float8_e4m3fn", "float32", 4},
                                          {"float8_e5m2", "float32", 4}}) {
    SCOPED_TRACE(operand + " into " + acc);
    const int depth = 8 * per;
    const std::string text = kernel("A: IN[512], B: IN[256], C: ACC[128]", R"(
      local a: IN[4 * PER]; local b: IN[2 * PER]; local c: ACC[4]
      let g = tid // 4; let t = tid % 4
      for r in 0..4 { for j in 0..PER { a[r * PER + j] = A[(g + r % 2 * 8) * 8 * PER + (t + r // 2 * 4) * PER + j] } }
      for r in 0..2 { for j in 0..PER { b[r * PER + j] = B[((t + r * 4) * PER + j) * 8 + g] } }
      for i in 0..4 { c[i] = 1 }
      mma(&c[0], &a[0], &b[0])
      for i in 0..4 { C[(g + i // 2 * 8) * 8 + t * 2 + i % 2] = c[i] })");
    Simulation s(edited(edited(edited(text, "IN", operand), "ACC", acc), "PER", std::to_string(per)));
    s.fill("A", [](int i) { return scattered(i); });
    s.fill("B", [](int i) { return scattered(i + 999); });
    s.run();
    s.expect("C", [&](int i) {
      return 1 + dot(
                     depth, [&](int k) { return s.at("A", i / 8 * depth + k); },
                     [&](int k) { return s.at("B", k * 8 + i % 8); });
    });
  }
}

TEST(Simulator, ProductsReadTenBitsOfAFloat32) {
  Simulation s(kernel("C: float32[32]", R"(
    local a: float32[4]; local b: float32[2]; local c: float32[4]
    a[0] = float32x4((1.00146484375)); b[0] = float32x2((1.0)); c[0] = float32x4((0.0))
    mma(&c[0], &a[0], &b[0])
    C[tid] = c[0])"));
  s.run();
  s.expect("C", [](int) { return 8 * (1 + 0x1p-10); });
}

TEST(Simulator, CopiesAndMatrixLoadsFeedAProduct) {
  Simulation s(kernel("A: float16[256], B: float16[256], C: float32[256]", R"(
    shared sa: float16[256] offset 0; shared sb: float16[256] offset 512
    local a: float16[8]; local b: float16[8]; local c: float32[8]
    cp_async(&sa[tid * 8], &A[tid * 8], 16, true); cp_async(&sb[tid * 8], &B[tid * 8 + tid // 30 * 999], 16, tid < 30)
    cp_async_commit(); cp_async_wait(0); sync_block()
    load_matrix(&a[0], &sa[tid % 16 * 16 + tid // 16 * 8], 4, 0)
    load_matrix(&b[0], &sb[tid % 16 * 16 + tid // 16 * 8], 4, 1)
    for i in 0..8 { c[i] = 0.0 }
    for n in 0..2 { mma(&c[n * 4], &a[0], &b[n * 4]) }
    for i in 0..8 { C[(tid // 4 + i // 2 % 2 * 8) * 16 + i // 4 * 8 + tid % 4 * 2 + i % 2] = c[i] })"));
  s.fill("A", [](int i) { return scattered(i); });
  s.fill("B", [](int i) { return scattered(i + 999); });
  s.run("sm_80");
  s.expect("C", [&](int i) {
    return dot(
        15, [&](int k) { return s.at("A", i / 16 * 16 + k); }, [&](int k) { return s.at("B", k * 16 + i % 16); });
  });
}

TEST(Simulator, RingOfTmaAndWgmma) {
  Simulation s(ring_product());
  s.fill("A", [](int i) { return scattered(i); });
  s.fill("B", [](int i) { return scattered(i + 99999); });
  ASSERT_EQ(s.fault(), "");
  s.expect("C", [&](int i) {
    return dot(
        256, [&](int k) { return s.at("A", i / 64 * 256 + k); }, [&](int k) { return s.at("B", k * 64 + i % 64); });
  });
}

TEST(Simulator, WgmmaTakesRegistersAndEverySwizzle) {
  for (const int width : {32, 64, 128}) {
    // B is K-major, 16 by 64, in panels of `width` bytes.
    Simulation s(edited(kernel("A: float16[4096], B: float16[1024], C: float32[1024]", R"(
      shared b: float16[1024] offset 0; local a: float16[32]; local c: float32[8]
      let row = tid // 32 * 16 + tid % 32 // 4; let t = tid % 4
      for i in 0..32 { a[i] = A[(row + i // 2 % 2 * 8) * 64 + i // 4 * 8 + t * 2 + i % 2] }
      let byte = tid % 8 * 16 // WIDTH * 16 * WIDTH + tid // 8 * WIDTH + tid % 8 * 16 % WIDTH
      b[(byte ^ (byte >> 3 & WIDTH - 16)) // 2] = B[tid * 8]x8
      fence_proxy_async(); sync_block(); wgmma_fence()
      for s in 0..4 { wgmma(&c[0], &a[s * 8], descriptor(&b[0], s * 32 // WIDTH * 16 * WIDTH + s * 32 % WIDTH, 16, 8 * WIDTH, WIDTH), s > 0, 16, 0, 0) }
      wgmma_commit(); wgmma_wait(0)
      for i in 0..8 { C[(row + i // 2 % 2 * 8) * 16 + i // 4 * 8 + t * 2 + i % 2] = c[i] })",
                               128, 1, 2048),
                        "WIDTH", std::to_string(width)));
    s.fill("A", [](int i) { return scattered(i); });
    s.fill("B", [](int i) { return scattered(i + 9999); });
    ASSERT_EQ(s.fault(), "");
    s.expect("C", [&](int i) {
      return dot(
          64, [&](int k) { return s.at("A", i / 16 * 64 + k); }, [&](int k) { return s.at("B", i % 16 * 64 + k); });
    });
  }
}

TEST(Simulator, TmaClipsAtTheEdges) {
  const std::string text = kernel("in: float32[48], out: float32[48], tile: float32[32]", R"(
    tensor_map from: float32[6, 6] byte_strides [32] of in box [8, 4]
    tensor_map to: float32[8, 6] byte_strides [32] of out box [8, 4]
    shared s: float32[32] offset 0; shared bar: uint64[1] offset 128
    if tid == 0 {
      mbar_init(&bar[0], 1); fence_proxy_async(); mbar_arrive_expect(&bar[0], 128); tma_load(&s[0], from, &bar[0], 0, -1)
    }
    sync_block(); mbar_wait(&bar[0], 0)
    tile[tid] = s[tid]
    if tid == 0 { tma_add(&s[0], to, 4, 3); tma_commit(); tma_wait(0) })");
  Simulation s(text);
  ASSERT_EQ(s.fault(), "");
  s.expect("tile", [](int i) { return i >= 8 && i % 8 < 6 ? i - 8 : 0; });
  s.expect("out", [](int i) { return i + (i >= 32 && i % 8 >= 4 ? i - 36 : 0); });

  Simulation ragged(edited(text, "float32[8, 6]", "float32[7, 6]"));
  EXPECT_EQ(
      ragged.fault(),
      "overrun@9: thread 0 of block 0 makes a TMA store that writes past a row of `out`, up to the next 16 bytes");
}

}  // namespace
}  // namespace tw::sim
