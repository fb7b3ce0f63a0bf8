#include "passes.h"
#include "rewrite/rewrite.h"

namespace tw {
namespace {

const std::string kTiles =
    "shared a: float16[64, 64]; fragment acc: float32[64, 64]; fragment row: float32[64]; local x: float32[8]; ";
const PassSetup kMatrix{.params = "C: float16[64, 64], D: float32[64, 64], I: int32[64], n: int32"};

std::string each(const std::string& body) { return "parallel (i < 64, j < 64) { " + body + " }"; }
const std::string kClear = each("acc[i, j] = 0.0"), kUse = each("D[i, j] = acc[i, j]");

void expect_rewrite(Pass pass, const std::string& from, const std::string& to, const PassSetup& setup = kMatrix) {
  EXPECT_EQ(Passed(kTiles + from, {pass}, setup).text(), spelled(kTiles + to, setup));
}

void expect_unchanged(Pass pass, const std::string& body, const PassSetup& setup = kMatrix) {
  expect_rewrite(pass, body, body, setup);
}

TEST(Masks, ACausalMaskIsSkippedBelowTheDiagonal) {
  const std::string mask = each("acc[i, j] = select(bx * 64 + i >= k * 64 + j, 0.0, -inf)");
  expect_rewrite(split_masks, "for k in 0..n { " + mask + " }",
                 "for k in 0..n { if k * 64 < bx * 64 { " + kClear + " } else { " + mask + " } }");
}

TEST(Masks, AnIdentityVanishes) {
  for (const char* body : {"let key = k * 64 + j; acc[i, j] = select(key >= n, -inf, acc[i, j])",
                           "if k * 64 + j >= n { acc[i, j] = -inf }"}) {
    expect_rewrite(split_masks, "for k in 0..8 { " + each(body) + " }",
                   "for k in 0..8 { if n <= k * 64 + 63 { " + each(body) + " } }");
  }
}

TEST(Masks, OneThatNeverBitesIsDropped) {
  expect_rewrite(split_masks, "for k in 0..8 { " + each("acc[i, j] = select(k * 64 + j < 512, row[i], -inf)") + " }",
                 "for k in 0..8 { " + each("acc[i, j] = row[i]") + " }");
}

TEST(Masks, ThoseThatNoCornerDecidesStay) {
  for (const char* condition : {"I[j] < k", "j < I[k]", "i == j + k", "j < tid", "i * k < j"}) {
    expect_unchanged(split_masks,
                     "for k in 0..n { " + each(format("acc[i, j] = select({}, 0.0, -inf)", condition)) + " }");
  }
}

TEST(Masks, NoTestMakesADivisionThatTheLoopGuards) {
  const std::string guarded = each("if n > 0 { acc[i, j] = select(j + k < 400 // n, acc[i, j], 0.0) }");
  expect_unchanged(split_masks, "for k in 0..8 { " + guarded + " }");
}

TEST(Clears, TheNextProductMakesThem) {
  expect_rewrite(fold_clears, kClear + "; row[0] = 1.0; gemm a, a -> acc", "row[0] = 1.0; gemm a, a -> acc clear true");
  expect_rewrite(fold_clears, "if n > 0 { " + kClear + " } else { " + each("acc[i, j] = 1.0") + " }; gemm a, a -> acc",
                 "if n <= 0 { " + each("acc[i, j] = 1.0") + " }; gemm a, a -> acc clear n > 0");
}

TEST(Clears, ALoopMakesThemInItsFirstIteration) {
  expect_rewrite(fold_clears, kClear + "; for k in 2..8 { gemm a, a -> acc }",
                 "for k in 2..8 { gemm a, a -> acc clear k == 2 }");
  expect_rewrite(fold_clears, kClear + "; for k in 0..n { gemm a, a -> acc }",
                 "if n <= 0 { " + kClear + " }; for k in 0..n { gemm a, a -> acc clear k == 0 }");
}

TEST(Clears, TheyStayUnlessAWholeProductIsSureToComeFirst) {
  for (const std::string& rest :
       {kUse + "; gemm a, a -> acc", std::string("for k in 0..8 { if k > n { gemm a, a -> acc } }"),
        std::string("for k in 0..8 { if k > n { continue }; gemm a, a -> acc }"),
        std::string("gemm a[0 +: 32, :], a -> acc[0 +: 32, :]"), std::string("gemm acc, a -> acc")}) {
    expect_unchanged(fold_clears, kClear + "; " + rest);
  }
  expect_unchanged(fold_clears, "parallel (i < 64) { acc[i, i] = 0.0 }; gemm a, a -> acc");
  expect_unchanged(fold_clears, each("acc[i, j] = -0.0") + "; gemm a, a -> acc");
  expect_unchanged(fold_clears, kClear + "; gemm a, a -> acc", {.params = kMatrix.params, .arch = "sm_80"});
}

TEST(Outputs, ATileThatOnlyCarriesAFragmentIsBypassed) {
  expect_rewrite(forward_outputs, "copy acc -> a; copy a -> C", "copy acc -> C");
  expect_rewrite(forward_outputs, "copy acc -> a; copy a -> D", each("D[i, j] = float16(acc[i, j])"));
  expect_unchanged(forward_outputs, "copy acc -> a; " + kClear + "; copy a -> C");
  expect_unchanged(forward_outputs, "copy acc -> a; copy a -> C; D[0, 0] = a[0, 0]");
  expect_unchanged(forward_outputs, "copy acc -> a; copy a -> C", {.params = kMatrix.params, .arch = "sm_80"});
}

TEST(UnsetRegisters, ThoseReadFirstStartAsZeroWithAWarning) {
  const std::string body = "for k in 0..n { gemm a, a -> acc }";
  expect_rewrite(zero_unset_registers, body, kClear + "; " + body);
  EXPECT_EQ(Passed(kTiles + body, {zero_unset_registers}).warnings(), 1);
  expect_rewrite(zero_unset_registers, "if tid >= 64 { " + kUse + " }",
                 "if tid >= 64 { " + kClear + " }; if tid >= 64 { " + kUse + " }");
}

TEST(UnsetRegisters, ThoseInDoubtStartAsZeroInSilence) {
  for (const std::string& first :
       {"if n > 0 { " + kClear + " }", "for k in 0..n { " + kClear + " }",
        "for k in 0..4 { if k == n { break }; " + kClear + " }", std::string("gemm a, a -> acc clear n > 0"),
        std::string("parallel (i < 64, j < 32) { acc[i, j * 2] = 1.0 }")}) {
    expect_rewrite(zero_unset_registers, first + "; " + kUse, kClear + "; " + first + "; " + kUse);
    EXPECT_EQ(Passed(kTiles + first + "; " + kUse, {zero_unset_registers}, kMatrix).warnings(), 0) << first;
  }
  const std::string local = "x[n] = 1.0; D[0, 0] = x[0]";
  expect_rewrite(zero_unset_registers, local, "for i in 0..8 unrolled { x[i] = 0.0 }; " + local);
}

TEST(UnsetRegisters, ThoseWrittenFirstAreLeftAlone) {
  for (const std::string& body :
       {"for k in 0..4 { gemm a, a -> acc clear k == 0 }; " + kUse,
        "for k in 0..n { gemm a, a -> acc clear true; " + kUse + " }",
        "if I[0] > 0 { " + kClear + " } else { copy a -> acc }; " + kUse,
        "if tid < 64 { " + kClear + " }; if tid < 64 { " + kUse + " }",
        "for h in 0..2 { parallel (i < 32, j < 64) { acc[h * 32 + i, j] = 1.0 } }; " + kUse,
        "copy a[32 +: 32, :] -> acc[32 +: 32, :]; copy a[0 +: 32, :] -> acc[0 +: 32, :]; " + kUse,
        kClear + "; reduce max acc -> row axis 1; D[0, 0] = row[0]", each("acc[i, j] = 1.0; D[i, j] = acc[i, j]"),
        std::string("for i in 0..4 { x[i * 2] = 1.0; x[i * 2 + 1] = 2.0 }; D[0, 0] = x[n]")}) {
    expect_unchanged(zero_unset_registers, body);
  }
}

}  // namespace
}  // namespace tw
