#include "ir/text.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <random>

#include "ir/number.h"
#include "ir/verify.h"
#include "ir/visit.h"
#include "layout/draw.h"

namespace tw {
namespace {

constexpr std::string_view kTileProgram =
    R"(function `two words`<M, ld: int64, n>(A: float16[M, 64] strides [ld, int64(1)] read, 输出: float32[n] may_alias write, n: int32, p: int64[4] pointer) {
  scratch W: float32[M, 4]
  require 0 < M
  kernel main(bx < (M + 63) // 64, by < 2) threads(tid < 32, 4, 1) min_blocks 2 panel -8 {
    import "// \"quoted\"\n\x09"
    place A safe float16(-inf)
    place W map (i < M, j < 4) -> j * M + i size M * 4
    shared S: float16[2, 64, 64] always
    shared bars: uint64[2] scheduled arrivals [1, 128]
    fragment acc: float32[64, 64] table 0..128 columns 32 digits [4096:1]
    fragment row: float32[64]
    fragment few: float32[3] table 4..6 columns 2 cells [0, 2, 1, -1]
    local copy: int32[]
    global G: uint8[n] at pointer(p[0])
    comment "say why"
    for k in 0..n pipelined 3 {
      copy A[bx * 64 +: 64, :] -> S[k % 2, :, :] no_bulk
      copy A[k +: 64, :] -> S[0, :, :] async
      copy A[k +: 64, :] -> S[1, :, :] bulk barrier &bars[0]
      gemm S[0, :, :], S[1, :, :] -> acc transpose_a transpose_b clear k == 0 full_row async wgmma warps [4, 1]
      wgmma_wait(0)
    }
    reduce abs_max acc -> row axis 1 accumulate
    scan sum row -> row axis 0 reverse
    parallel (i < 64, j < 2) table 0..128 columns 1 digits [2:64, 64:1] {
      let i.1 = i * 2 + j
      if i.1 < n and not(bool(j)) {
        输出[i.1] = exp2(row[i]) * 0.1
      } else {
        continue
      }
    }
    while copy[] < 10 {
      view V: uint32[4096] of S
      copy[] = copy[] + int32(V[tid] >> uint32(3)) - extern(int32, "f<1>", &read G[0]) * pure_extern(int32, "g")
      break
    }
    for k: int64 in int64(0)..ld unrolled 4 {
      atomic_add(&W[k, 0], select(by < 1, 1.0, nan), 0)
    }
  }
}
)";

constexpr std::string_view kThreadProgram =
    R"(function f<n>(A: float16[n] read, B: float32[1024] write) aligned disjoint {
  assume n % 8 == 0
  kernel f_kernel(bx < min(n, sm_count())) threads(tid < 128) shared_bytes 1024 cooperative {
    buffers A, B
    tensor_map m: float16[64, n // 64] byte_strides [128] of A box [64, 8] swizzle 128
    scalars n
    shared S: float16[512] offset 0
    tma_prefetch_map(m)
    let v = S[tid * 4]x4
    B[tid * 4] = float32x4(v)
    B[bx] = bitcast(float32, pack(lane(v, 1), lane(v, 0)))
    exit
  }
}
)";

std::string in_kernel(std::string_view body) {
  return format(
      "function f(A: float32[64], I: int32[8, 8], x: int32, y: int32) {\n  kernel k() threads(tid < 32) {\n{}\n  "
      "}\n}\n",
      body);
}

std::string body_text(std::string_view body) { return print(parse_function(in_kernel(body)).kernels[0].body); }

/// "LINE: message", or nothing if `action` succeeds.
template <class Action>
std::string failure_of(const Action& action) {
  try {
    action();
  } catch (const KernelError& error) {
    return format("{}: {}", error.loc.line, error.what());
  }
  return "";
}

TEST(Text, PrintsWhatItParsed) {
  EXPECT_EQ(print(parse_function(kTileProgram)), kTileProgram);
  EXPECT_EQ(print(parse_function(kThreadProgram)), kThreadProgram);
}

TEST(Text, PrintsElementwiseOperationsAndHostLoops) {
  constexpr std::string_view kText = R"(function f<n>(X: float32[n, 8, 8, 4], Y: float32[n, 16]) {
  for s in 1..n {
    kernel first(bx < n - s) threads(tid < 32) {
      shared S: float32[16, 4]
      shared R: float32[4, n]
      fill float32(s) -> R
      im2col X -> S tile [bx, s] taps 3 stride 2 dilation 1 padding 0
      transpose S -> R[:, 0 +: 16]
      update atomic_add from R[1, 0 +: 16] -> Y[bx, :] release
      update atomic_max with 0.5 -> Y per_thread
    }
    for t in 0..s {
      kernel second(bx < t) threads(tid < 32) used_bytes t * 4 shared_bytes 1024 {
        Y[t, s] = 0.0
      }
    }
  }
}
)";
  const Function function = parse_function(kText);
  verify(function, Level::Tile);
  EXPECT_EQ(print(function), kText);
  EXPECT_EQ(function.kernels[0].loops[0].var, function.kernels[1].loops[0].var);
}

TEST(Text, KeepsPositions) {
  Function f = parse_function(kTileProgram);
  f.loc = {};
  f.requirements[0].loc = SourceLoc::at("my \"kernels\".py", 7);
  const std::string text = print(f, {.locations = true});
  const Function back = parse_function("\n\n" + text);
  EXPECT_EQ(print(back, {.locations = true}), text);
  EXPECT_EQ(back.requirements[0].loc, f.requirements[0].loc);
  EXPECT_FALSE(back.loc.known());
}

TEST(Text, ALaunchPlanParsesWithoutBodies) {
  const Kernel kernel = parse_function(print(parse_function(kThreadProgram), {.bodies = false})).kernels.at(0);
  EXPECT_TRUE(is_empty(kernel.body));
  EXPECT_EQ(kernel.buffer_args.size(), 2);
  EXPECT_EQ(kernel.tensor_maps.at(0).box, (std::vector<int>{64, 8}));
  EXPECT_EQ(kernel.shared_bytes, 1024);
}

TEST(Text, ParenthesesFollowTheTree) {
  for (const char* e : {"?x - (?y - ?tid)", "?x - ?y - ?tid", "?x * (?y // ?tid)", "(?x | ?y) & ?tid << 2",
                        "(?x < ?y) == (?y < ?tid)", "(?x < 1 or ?y < 2) and ?tid < 3"}) {
    std::string plain = e;
    std::erase(plain, '?');
    EXPECT_EQ(body_text("let z = " + plain), format("let z = {}\n", e));
  }
  EXPECT_EQ(body_text("let z = not x > -y"), body_text("let z = not(neg(y) < x)"));
}

TEST(Text, FloatsComeBackExactly) {
  std::mt19937_64 random(1);
  Function f = parse_function(in_kernel(""));
  for (const Scalar scalar :
       {Scalar::Float8E4M3, Scalar::Float16, Scalar::BFloat16, Scalar::Float32, Scalar::Float64}) {
    const Type type{scalar};
    // 0x15ae43fd is the float32 whose shortest digits change when they are read as a double first.
    for (uint64_t bits = 0x15ae43fd, count = 0; count < 500; ++count, bits = random()) {
      const Expr value = make_float(decode_float(scalar, bits & (~uint64_t{0} >> (64 - type.bits()))), type);
      f.kernels[0].body = make_stmt({}, Let{make_var("z", type), value});
      const Expr back = as<Let>(parse_function(print(f)).kernels[0].body)->value;
      ASSERT_EQ(back->type, type);
      ASSERT_EQ(std::bit_cast<uint64_t>(back->real), std::bit_cast<uint64_t>(value->real)) << print(f);
    }
  }
}

TEST(Text, IntegersKeepTheirTypes) {
  for (const char* e :
       {"-2147483648", "int64(-9223372036854775808)", "uint64(18446744073709551615)", "int4(-8)", "-0.0"}) {
    EXPECT_EQ(body_text(format("let z = {}", e)), format("let z = {}\n", e));
  }
}

TEST(Text, TellsApartVariablesOfOneName) {
  EXPECT_EQ(body_text("let a = x; let b = a; let a = y; I[a, b] = 0"),
            "let a = ?x\nlet b = a\nlet a.1 = ?y\n?I[a.1, b] = 0\n");
  const Expr first = make_var("i");
  const Expr second = make_var("i");
  EXPECT_EQ(print(make_stmt({}, Let{make_var("nan"), first * second - first})), "let `nan` = ?i * ?i.1 - ?i\n");
}

TEST(Text, MistakesHaveTheirLine) {
  const auto failure = [](std::string_view body) { return failure_of([&] { parse_function(in_kernel(body)); }); };
  EXPECT_EQ(failure("if x < 1 { let z = 1 }\nA[z] = 1"), "4: expected a variable that is in scope, but found `z`");
  EXPECT_EQ(failure("\nA[0] = min(1)"), "4: `min` takes 2 operands, not 1");
  EXPECT_EQ(failure("let z = uint8(256)"), "3: uint8 cannot hold this number");
  EXPECT_EQ(failure("let z = x < y < 3"), "3: comparisons do not chain; join them with `and`");
  EXPECT_EQ(failure("comment \"open"), "3: a \" is never closed");
  EXPECT_TRUE(failure("\n\nA[0, 1] = 1").starts_with("5: "));
  EXPECT_EQ(failure("let z = " + std::string(100000, '(')), "3: the text is nested too deeply");
}

TEST(Text, DamagedTextIsRefusedOrRoundTrips) {
  std::mt19937 random(2);
  int accepted = 0;
  for (int trial = 0; trial < 4000; ++trial) {
    const std::string_view original = trial % 2 == 0 ? kTileProgram : kThreadProgram;
    std::string text(original);
    const std::string_view splice = original.substr(random() % original.size(), random() % 8);
    const size_t at = random() % text.size();
    text.replace(at, random() % 8, trial % 16 < 2 ? std::string(1, static_cast<char>(random())) : splice);
    std::string printed;
    if (!failure_of([&] { printed = print(parse_function(text)); }).empty()) continue;
    ++accepted;
    ASSERT_EQ(print(parse_function(printed)), printed) << text;
  }
  EXPECT_GT(accepted, 100);
}

TEST(Text, NoHeapOfDamageBreaksAnInvariant) {
  const std::vector<std::string> extremes = {"0", "-1", "2147483648", "9223372036854775807", "1e999", "[]", "()", "{}"};
  std::mt19937 random(3);
  int accepted = 0;
  for (int trial = 0; trial < 4000; ++trial) {
    std::string text(trial % 2 == 0 ? kTileProgram : kThreadProgram);
    for (int blows = 1 + trial % 3; blows > 0; --blows) {
      const size_t at = std::min(text.find_first_of("0123456789", random() % text.size()), text.size());
      const std::string_view donor = random() % 2 == 0 ? kTileProgram : kThreadProgram;
      const std::string_view line = donor.substr(donor.find('\n', random() % (donor.size() - 1)));
      if (random() % 4 == 0) {
        text.insert(std::min(text.find('\n', at), text.size()), line.substr(0, line.find('\n', 1)));
      } else {
        text.replace(at, text.find_first_not_of("0123456789", at) - at, extremes[random() % extremes.size()]);
      }
    }
    // Any exception but a KernelError fails the test.
    accepted += failure_of([&] { verify(parse_function(text), Level::Tile); }).empty() ? 1 : 0;
  }
  EXPECT_GT(accepted, 100);
}

std::string verdict(const Function& f, Level level) {
  return failure_of([&] { verify(f, level); });
}

TEST(Verify, AcceptsEachLevelsOwn) {
  EXPECT_EQ(verdict(parse_function(kTileProgram), Level::Tile), "");
  EXPECT_EQ(verdict(parse_function(kThreadProgram), Level::Thread), "");
}

TEST(Verify, ChecksScopes) {
  Function f = parse_function(in_kernel("local a: int32[]\nlet z = a[]\nA[z] = 1"));
  const Stmts s = statements_of(f.kernels[0].body);
  const auto with_body = [&](Stmts body) {
    f.kernels[0].body = seq(std::move(body));
    return verdict(f, Level::Tile);
  };
  const Expr sometimes = lt(f.kernels[0].thread, 1);
  EXPECT_EQ(with_body({s[1], s[2]}), "4: `a` is used outside the scope that defines it");
  EXPECT_EQ(with_body({s[0], when({}, sometimes, seq({s[1], s[2]}), s[2])}),
            "5: `z` is used outside the scope that defines it");
  EXPECT_EQ(with_body({s[0], s[1], s[1]}), "4: `z` is bound again where it is already bound");
  EXPECT_EQ(with_body({s[0], when({}, sometimes, seq({s[1], s[2]})), s[1], s[2]}), "");
}

TEST(Verify, ChecksWhatEnclosesAStatement) {
  const auto tile = [](std::string_view body) { return verdict(parse_function(in_kernel(body)), Level::Tile); };
  EXPECT_EQ(tile("if x < 1 { break }"), "3: `break` is outside any loop");
  EXPECT_EQ(tile("parallel (i < 4) { for j in 0..x { break }; continue }"), "");
  EXPECT_TRUE(tile("while x < 1 { parallel (i < 4) { break } }").starts_with("3: `break` cannot leave"));
  EXPECT_TRUE(tile("parallel (i < 4) {\nsync_team() }").starts_with("4: this needs all its threads"));
}

TEST(Verify, RefusesTileIrAsThreadIr) {
  for (const char* body :
       {"parallel (i < 4) { A[i] = 0 }", "fragment f: float32[4]", "shared s: float32[4]", "I[0, 0] = 1", "sync_team()",
        "if team_leader() { A[0] = 0 }", "for i in 0..4 pipelined 2 { A[i] = 0 }"}) {
    const Function f = parse_function(in_kernel(body));
    EXPECT_EQ(verdict(f, Level::Tile), "") << body;
    EXPECT_TRUE(verdict(f, Level::Thread).ends_with("in thread IR")) << body;
  }
}

/// A 16x8 accumulator of mma.sync, in each of `warps` warps.
Table accumulator(int warps) {
  Table table{{0, warps * kWarpSize}, 4, {}};
  for (int thread = 0; thread < table.team.count; ++thread) {
    for (int slot = 0; slot < 4; ++slot)
      table.cells.push_back((thread % 32 / 4 + slot / 2 * 8) * 8 + thread % 4 * 2 + slot % 2);
  }
  return table;
}

TEST(Draw, FormulasNameEachCopysThreadAndSlot) {
  const Table table = accumulator(2);
  const std::string text = describe_layout("acc", {16, 8}, table);
  ASSERT_TRUE(text.starts_with("acc inferred layout:\n  Shape: [16, 8] -> [4]\n  Thread: ")) << text;
  ASSERT_TRUE(text.ends_with("]\n  Replicate:  2\n")) << text;
  const auto formula = [&](const std::string& before, char after) {
    const size_t start = text.find(before) + before.size();
    return text.substr(start, text.find(after, start) - start);
  };
  const Function f = parse_function(format("function f(_i: int32, _j: int32, _rep: int32) { assume {}; assume {} }",
                                           formula("Thread: ", '\n'), formula("Index:  [", ']')));
  for (int copy = 0; copy < 256; ++copy) {
    const Bindings at = {
        {f.params[0].scalar, copy / 16}, {f.params[1].scalar, copy / 2 % 8}, {f.params[2].scalar, copy % 2}};
    const auto value = [&](size_t i) {
      return static_cast<int>(as_int(substitute(f.assumptions[i], at)).value_or(-1));
    };
    ASSERT_EQ(value(0) / kWarpSize, copy % 2) << text;
    ASSERT_EQ(table.at(value(0), value(1)), copy / 2) << text;
  }
}

TEST(Draw, LabelsCellsAndEscapesNames) {
  const std::string svg = draw_layout("a<b & c>", {16, 8}, accumulator(1));
  EXPECT_NE(svg.find("<title>a&lt;b &amp; c&gt; [16, 8]</title>"), std::string::npos);
  EXPECT_EQ(svg.find("a<b"), std::string::npos);
  EXPECT_NE(svg.find(">T31 R2-3<"), std::string::npos);
}

}  // namespace
}  // namespace tw
