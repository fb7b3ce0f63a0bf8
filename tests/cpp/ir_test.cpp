#include <gtest/gtest.h>

#include <cmath>

#include "ir/effects.h"
#include "ir/number.h"

namespace tw {
namespace {

TEST(Types, PromoteByTheLanguagesTable) {
  EXPECT_EQ(promote(kFloat16, kBFloat16), kFloat16);
  EXPECT_EQ(promote(kInt64, kFloat16), kFloat16);
  EXPECT_EQ(promote(kInt32, kUInt32), kUInt32);
  EXPECT_EQ(promote(kUInt32, kInt64), kInt64);
  EXPECT_EQ(promote(kBool, kUInt8), kUInt8);
  EXPECT_THROW(promote({Scalar::Float8E4M3}, {Scalar::Float8E5M2}), KernelError);
}

TEST(Numbers, EveryFiniteCodeSurvivesARoundTrip) {
  for (const Scalar format : {Scalar::Float4E2M1, Scalar::Float8E4M3, Scalar::Float8E5M2, Scalar::Float8E8M0,
                              Scalar::Float16, Scalar::BFloat16}) {
    for (uint64_t code = 0; code < uint64_t{1} << Type{format}.bits(); ++code) {
      const double value = decode_float(format, code);
      if (!std::isfinite(value)) continue;
      ASSERT_EQ(encode_float(format, value), code) << to_string(Type{format});
    }
  }
}

TEST(Numbers, RoundToEvenAndSaturateOnlyTheSmallFormats) {
  EXPECT_EQ(round_to(Scalar::Float16, 2049), 2048);
  EXPECT_EQ(round_to(Scalar::Float16, 2051), 2052);
  EXPECT_TRUE(std::isinf(round_to(Scalar::Float16, 65520)));
  EXPECT_EQ(round_to(Scalar::Float8E4M3, -1e9), -448);
  EXPECT_EQ(round_to(Scalar::Float8E5M2, 1e9), 57344);
  EXPECT_EQ(round_to(Scalar::Float8E8M0, 4.1), 8);
}

TEST(Expressions, FoldAsPythonDivides) {
  EXPECT_EQ(as_int(Expr(-7) / 2), -4);
  EXPECT_EQ(as_int(Expr(-7) % 2), 1);
  EXPECT_EQ(as_int(Expr(1 << 20) * (1 << 20)), int64_t{1} << 40);
}

TEST(Expressions, KeepEffectsWhenFolding) {
  const Buffer counter = make_buffer("counter", kInt32, Space::Global, {1});
  const Expr ticket = call(Op::AtomicAdd, {address(counter, {0}, Access::Read), 1, 0});
  EXPECT_TRUE(effects_of(ticket * 0).writes.contains(counter));
}

TEST(Effects, SeeThroughViews) {
  const Buffer tile = make_buffer("tile", kFloat32, Space::Shared, {4, 4});
  const Buffer flat = make_view("flat", tile, kFloat32, {16}), other = make_buffer("other", kFloat32, Space::Local, {});
  const Effects writer = effects_of(store({}, flat, {3}, 0));
  EXPECT_TRUE(conflict(writer, effects_of(store({}, other, {}, load(tile, {0, 3})))));
  EXPECT_FALSE(conflict(writer, effects_of(store({}, other, {}, 1))));
}

}  // namespace
}  // namespace tw
