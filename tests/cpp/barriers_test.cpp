#include <random>

#include "lower/lower.h"
#include "passes.h"
#include "simulation.h"
#include "text_edits.h"

namespace tw {
namespace {

const std::string kTiles =
    "shared S: float32[128]; shared T: float32[128]; shared a: float16[64, 64]; shared b: float16[64, 64]; "
    "shared full: uint64[2] arrivals [1, 1]; fragment acc: float32[64, 64]; local x: float32[]; ";
const PassSetup kMatrices{.params = "A: float16[64, 4096], B: float32[4096], I: int32[4096], n: int32"};

/// In `marked`, SYNC and FENCE stand where the pass should add a barrier and a proxy fence, and it should add no other.
void expect_barriers(const std::string& marked, const PassSetup& setup = kMatrices) {
  const std::string input = replaced(replaced(marked, "SYNC;", ""), "FENCE;", "");
  const std::string output = replaced(replaced(marked, "SYNC", "sync_team()"), "FENCE", "fence_proxy_async()");
  EXPECT_EQ(Passed(kTiles + input, {plan_shared_memory, place_barriers}, setup).text(),
            spelled(kTiles + output, setup));
}

std::string with_barriers(const std::string& body) {
  return Passed(kTiles + body, {plan_shared_memory, place_barriers}, kMatrices).text();
}

TEST(Barriers, ALoopOfCopiesAndProductsNeedsTwo) {
  expect_barriers(
      "for k in 0..n { SYNC; copy A[:, k * 64 +: 64] -> a; copy A[:, 0 +: 64] -> b; SYNC; gemm a, b -> acc }");
}

TEST(Barriers, AHazardFromOutsideALoopIsMetBeforeIt) {
  expect_barriers("copy A[:, 0 +: 64] -> a; x[] = 1.0; SYNC; for k in 0..n { gemm a, a -> acc }");
}

TEST(Barriers, OneInsideALoopServesWhatCameBefore) {
  expect_barriers("copy A[:, 0 +: 64] -> a; for k in 0..n { SYNC; copy A[:, k +: 64] -> b; SYNC; gemm a, b -> acc }");
}

TEST(Barriers, ALoopThatMayNotRunOrdersNothing) {
  expect_barriers("S[tid] = 1.0; for k in 0..n { sync_team() }; SYNC; B[tid] = S[127 - tid]");
  expect_barriers("S[tid] = 1.0; for k in 0..4 { sync_team() }; B[tid] = S[127 - tid]");
  expect_barriers("S[tid] = 1.0; for k in 0..4 { if n == k { break }; sync_team() }; SYNC; B[tid] = S[127 - tid]");
}

TEST(Barriers, NoneWhereThreadsCannotMeet) {
  expect_barriers("S[tid] = 1.0; B[tid] = S[tid]; S[tid] = S[tid] + 1.0");
  expect_barriers("for k in 0..n { for i in 0..32 { a[tid // 2, tid % 2 * 32 + i] = float16(k) } }");
  expect_barriers("if tid == 0 { for k in 0..n { S[I[k]] = S[k] } }");
  expect_barriers("copy A[:, 0 +: 32] -> a[:, 0 +: 32]; copy A[:, 0 +: 32] -> a[:, 32 +: 32]");
  expect_barriers("atomic_add(&S[I[tid]], 1.0, 0); atomic_max(&S[0], 1.0, 0); SYNC; B[tid] = S[0]");
}

TEST(Barriers, AWarpBarrierOrdersItsLanesOnly) {
  expect_barriers("S[tid] = 1.0; sync_warp(uint32(4294967295)); B[tid] = S[tid ^ 1]");
  expect_barriers("S[tid] = 1.0; sync_warp(uint32(4294967295)); SYNC; B[tid] = S[tid ^ 32]");
  EXPECT_EQ(with_barriers("S[tid] = 1.0; B[tid] = S[tid ^ 1]"),
            spelled(kTiles + "S[tid] = 1.0; sync_warp(uint32(4294967295)); B[tid] = S[tid ^ 1]"));
}

TEST(Barriers, ViewsMeetAtTheirBytes) {
  expect_barriers("view V: uint8[512] of S; S[tid] = 1.0; SYNC; B[tid] = V[tid]");
  expect_barriers("view V: uint8[512] of S; S[32 + tid % 32] = 1.0; B[tid] = V[tid]");
}

TEST(Barriers, OneComesBetweenALoadAndItsStore) {
  EXPECT_EQ(with_barriers("S[0] = S[0] + 1.0"),
            spelled(kTiles + "let loaded = S[0] + 1.0; sync_team(); S[0] = loaded"));
}

TEST(Barriers, AsynchronousAccessesCountAgainAtTheirWait) {
  expect_barriers(
      "copy A[:, 0 +: 64] -> a async; cp_async_commit(); sync_team(); cp_async_wait(0); SYNC; gemm a, a -> acc");
  expect_barriers("gemm a, b -> acc async wgmma; sync_team(); wgmma_wait(0); SYNC; copy A[:, 0 +: 64] -> a; FENCE;");
  expect_barriers(
      "if team_leader() { copy a -> A[:, 0 +: 64] bulk; tma_commit() }; sync_team(); if team_leader() { tma_wait(0) }; "
      "SYNC; copy A[:, 64 +: 64] -> a; FENCE;");
}

TEST(Barriers, ABulkLoadWaitsForEarlierReadsAndIsOrderedByItsMbarrier) {
  expect_barriers(
      "for k in 0..n { SYNC; if team_leader() { copy A[:, k +: 64] -> a bulk barrier &full[0] }; "
      "mbar_wait(&full[0], k); gemm a, a -> acc wgmma }");
}

TEST(Barriers, OneFenceFollowsTheWritesThatWgmmaReads) {
  expect_barriers("copy A[:, 0 +: 64] -> a; copy A[:, 0 +: 64] -> b; FENCE; SYNC; gemm a, b -> acc wgmma");
  expect_barriers("copy A[:, 0 +: 64] -> a async; cp_async_wait(0); FENCE; SYNC; gemm a, a -> acc wgmma");
}

TEST(Barriers, AReaderFencesBeforeItFreesWhatTmaRefills) {
  const std::string load = "copy A[:, 0 +: 64] -> a bulk barrier &full[0]";
  expect_barriers("if tid == 0 { for k in 0..n { mbar_wait(&full[1], k); " + load +
                  " } } else { for k in 0..n { mbar_wait(&full[0], k); x[] = a[0, 1]; mbar_wait(&full[0], k); "
                  "x[] = x[] + a[1, 0]; FENCE; mbar_arrive(&full[1]) } }");
  expect_barriers("if tid == 0 { " + load + " } else { mbar_wait(&full[0], 0); x[] = a[0, 1]; mbar_arrive(&full[1]) }");
}

TEST(Barriers, ReadersFenceCopiesThatSignalAnMbarrier) {
  expect_barriers(
      "if tid < 64 { copy A[:, 0 +: 64] -> a async; cp_async_arrive(&full[0]) } "
      "else { mbar_wait(&full[0], 0); FENCE; gemm a, a -> acc wgmma }");
}

TEST(Barriers, TurnedOffTheyRemainOnlyForOurOwnChoices) {
  PassSetup by_hand = kMatrices;
  by_hand.options.automatic_barriers = false;
  expect_barriers("S[tid] = 1.0; B[tid] = S[0]", by_hand);
  expect_barriers("copy A[:, 0 +: 64] -> a; FENCE; SYNC; gemm a, a -> acc wgmma", by_hand);
  expect_barriers("shared U: float32[128] always; U[tid] = 1.0; SYNC; B[tid] = U[0]", by_hand);
  expect_barriers("shared U: float32[128] scheduled; U[tid] = 1.0; B[tid] = U[0]");
}

TEST(Barriers, ArrivingAtAnMbarrierAndAwaitingItIsOne) {
  const std::string write = "shared all: uint64[2] arrivals [128, 128]; S[tid] = 1.0; ", read = "B[tid] = S[0]";
  expect_barriers(write + "mbar_arrive(&all[0]); mbar_wait(&all[0], 0); " + read);
  expect_barriers(write + "mbar_arrive(&all[0]); mbar_wait(&all[1], 0); SYNC; " + read);
  expect_barriers(write + "mbar_wait(&all[0], 0); mbar_arrive(&all[0]); SYNC; " + read);
  expect_barriers(write + "mbar_arrive(&full[0]); mbar_wait(&full[0], 0); SYNC; " + read);
}

TEST(Barriers, WholeWarpsGetTheirOwn) {
  expect_barriers("if tid < 64 { S[tid] = 1.0; SYNC; B[tid] = S[63 - tid] }");
  expect_barriers("if tid < 64 { S[tid] = 1.0 }; if tid < 64 { SYNC; B[tid] = S[63 - tid] }");
  expect_barriers("if tid < 64 { S[tid] = 1.0; sync_team() }; SYNC; if tid >= 64 { B[tid] = S[0] }");
}

TEST(Barriers, NoneStandsBetweenRoles) {
  expect_barriers(
      "T[tid] = 1.0; SYNC; if tid < 64 { mbar_wait(&full[0], 0); B[tid] = S[tid + 64] }; "
      "if tid >= 64 { S[tid] = T[0]; mbar_arrive(&full[0]) }");
}

TEST(Barriers, TheyAreLiftedOutOfADivergentBranch) {
  EXPECT_EQ(with_barriers("if I[tid] > 0 { let v = B[tid]; S[tid] = v; B[tid] = S[0] + v }"),
            spelled(kTiles + "let taken = I[tid] > 0; let v = select(taken, B[tid], 0.0); if taken { S[tid] = v }; "
                             "sync_team(); if taken { B[tid] = S[0] + v }",
                    kMatrices));
  EXPECT_EQ(with_barriers("if tid < 48 { for k in 0..n { S[tid] = 1.0; B[tid] = S[0] } }"),
            spelled(kTiles + "for k in 0..n { sync_team(); if tid < 48 { S[tid] = 1.0 }; sync_team(); "
                             "if tid < 48 { B[tid] = S[0] } }",
                    kMatrices));
  expect_barriers("x[] = B[bx]; if x[] > 0.0 { S[tid] = 1.0; SYNC; B[tid] = S[0] }");
}

TEST(Barriers, OneThatCannotBePlacedIsAnError) {
  try {
    with_barriers("for k in 0..tid {\n S[tid] = 1.0\n B[tid] = S[127 - tid] }");
    ADD_FAILURE();
  } catch (const KernelError& error) {
    EXPECT_EQ(error.loc.line, 3);
    EXPECT_EQ(error.notes.size(), 2);
  }
  EXPECT_THROW(with_barriers("for k in 0..tid % 3 { for i in 0..tid % 2 { S[tid] = 1.0; B[0] = S[1] } }"), KernelError);
  const std::string unknown = kTiles + "for k in 0..tid { S[I[k]] = 1.0; B[tid] = S[tid] }";
  EXPECT_EQ(Passed(unknown, {plan_shared_memory, place_barriers}).warnings(), 1);
  expect_barriers("for k in 0..(227 - tid) // 128 { S[k * 128 + tid] = S[k * 128 + tid] + 1.0 }; SYNC; B[tid] = S[0]");
}

std::string resolved(const std::string& body) { return Passed(body, {resolve_teams}).text(); }

TEST(Teams, EachGetsABarrierThatTheHardwareHas) {
  EXPECT_EQ(resolved("if bx > 0 { sync_team() }"), spelled("if bx > 0 { sync_block() }"));
  EXPECT_EQ(
      resolved("named_sync(1, 128); if tid < 64 { sync_team(); sync_team() } else { sync_team() }"),
      spelled("named_sync(1, 128); if tid < 64 { named_sync(2, 64); named_sync(2, 64) } else { named_sync(3, 64) }"));
  EXPECT_EQ(resolved("if tid // 32 % 2 == 1 { sync_team() }"), spelled("if tid // 32 % 2 == 1 { named_sync(1, 64) }"));
  EXPECT_EQ(resolved("if tid // 8 == 5 { sync_team() }"), spelled("if tid // 8 == 5 { sync_warp(uint32(65280)) }"));
  EXPECT_EQ(resolved("if tid >= 96 { exit }; if tid >= 32 { sync_team() }"),
            spelled("if tid >= 96 { exit }; if tid >= 32 { named_sync(1, 64) }"));
  EXPECT_EQ(resolved("if tid >= 32 { if team_leader() { B[0] = 1.0 } }"),
            spelled("if tid >= 32 { if tid == 32 { B[0] = 1.0 } }"));
  EXPECT_THROW(resolved("if tid < 48 { sync_team() }"), KernelError);
  EXPECT_THROW(resolved("named_sync(n, 128); if tid < 64 { sync_team() }"), OutOfRoom);
}

TEST(Mbarriers, OneThreadInitialisesThemFirst) {
  const std::string arrays = "shared p: uint64[2] arrivals [1, 128]; shared idle: uint64[1] arrivals [1]; ";
  EXPECT_EQ(
      Passed(arrays + "mbar_arrive(&p[1])", {initialize_mbarriers}).text(),
      spelled(arrays + "if tid == 0 { mbar_init(&write p[0], 1); mbar_init(&write p[1], 128); fence_proxy_async() }; "
                       "sync_block(); mbar_arrive(&p[1])"));
  EXPECT_THROW(Passed(arrays + "mbar_arrive(&p[1])", {initialize_mbarriers}, {.arch = "sm_80"}), KernelError);
}

/// Two tiles of 128 KiB, which fit only if they share.
const std::string kLarge =
    "shared P: float16[256, 256]; shared Q: float16[256, 256]; shared full: uint64[1] arrivals [1]; "
    "fragment acc: float32[256, 256]; ";
const PassSetup kSquare{.params = "A: float16[256, 256], n: int32", .threads = 256};

bool shares(const std::string& body, const std::string& tiles = kLarge) {
  try {
    return Passed(tiles + body, {plan_shared_memory}, kSquare).kernel().shared_bytes < 132 * 1024;
  } catch (const OutOfRoom&) {
    return false;
  }
}

TEST(SharedMemory, BuffersWithDisjointLifetimesShareBytes) {
  EXPECT_TRUE(shares("copy A -> P; copy P -> A; copy A -> Q; copy Q -> A"));
  EXPECT_FALSE(shares("copy A -> P; copy A -> Q; copy P -> A; copy Q -> A"));
  EXPECT_FALSE(shares("copy A -> P; copy P -> Q; copy Q -> A"));
  expect_barriers(kLarge + "copy A -> P; SYNC; copy P -> A; SYNC; copy A -> Q", kSquare);
}

TEST(SharedMemory, ALoopKeepsWhatItMayCarry) {
  EXPECT_TRUE(shares("for k in 0..n { copy A -> P; copy P -> A; copy A -> Q; copy Q -> A }"));
  EXPECT_FALSE(shares("for k in 0..n { if k == 0 { copy A -> P }; copy P -> A; copy A -> Q; copy Q -> A }"));
  EXPECT_FALSE(shares("for k in 0..n { copy A[0, :] -> P[0, :]; copy P -> A; copy A -> Q; copy Q -> A }"));
  EXPECT_FALSE(shares("copy A -> P; for k in 0..n { copy P -> A; copy A -> Q; copy Q -> A }"));
}

TEST(SharedMemory, AnAsynchronousAccessLastsToItsWait) {
  EXPECT_TRUE(shares("gemm P, P -> acc async wgmma; wgmma_wait(0); copy A -> Q"));
  EXPECT_FALSE(shares("gemm P, P -> acc async wgmma; wgmma_wait(1); copy A -> Q; wgmma_wait(0)"));
  EXPECT_FALSE(shares("gemm P, P -> acc async wgmma; if n > 0 { wgmma_wait(0) }; copy A -> Q"));
  EXPECT_FALSE(shares("if tid == 0 { copy P -> A bulk }; copy A -> Q"));
}

TEST(SharedMemory, RolesShareNothingButARingThatHasBeenRead) {
  EXPECT_FALSE(shares("if tid < 128 { copy A -> P } else { copy A -> Q }"));
  EXPECT_TRUE(shares("if n < 128 { copy A -> P } else { copy A -> Q }"));
  const std::string ring = edited(kLarge, "; shared Q", " scheduled; shared Q");
  const std::string producer = "if tid >= 128 { if team_leader() { copy A -> P bulk barrier &full[0] } } else ";
  EXPECT_TRUE(shares(producer + "{ mbar_wait(&full[0], 0); gemm P, P -> acc; copy A -> Q }", ring));
  EXPECT_FALSE(shares(producer + "{ copy A -> Q; mbar_wait(&full[0], 0); gemm P, P -> acc }", ring));
}

TEST(SharedMemory, SmallBuffersStayApartAndNothingIsWasted) {
  const Passed planned(
      "shared p: uint64[1] arrivals [1]; shared s: float32[3]; shared unused: float32[64]; "
      "shared t: float32[256] map (i < 256) -> i ^ 1 size 256; mbar_arrive(&p[0]); s[0] = 1.0; t[0] = 1.0",
      {plan_shared_memory});
  std::map<std::string, int64_t> offsets;
  for (const auto& [buffer, placement] : planned.kernel().placements) offsets[buffer->name] = placement.offset;
  EXPECT_EQ(offsets, (std::map<std::string, int64_t>{{"t", 0}, {"s", 1024}, {"p", 1040}}));
  EXPECT_EQ(planned.kernel().shared_bytes, 1048);
}

/// Thread-level programs in which any two threads that store to one place in one statement store the same value.
class RandomProgram {
 public:
  explicit RandomProgram(int seed) : random_(seed) {}

  std::string body(int depth) {
    std::string text;
    for (int count = 1 + pick(4); count > 0; --count) text += statement(depth) + "\n";
    return text;
  }

 private:
  int pick(int choices) { return static_cast<int>(random_() % choices); }
  std::string one_of(std::initializer_list<const char*> choices) {
    return choices.begin()[pick(static_cast<int>(choices.size()))];
  }
  std::string element() {
    const std::string buffer = one_of({"S", "T", "U"});
    return format("{}[{}]", buffer, one_of({"tid", "tid", "127 - tid", "tid ^ 1", "(tid + k * 32) % 128"}));
  }

  std::string statement(int depth) {
    switch (pick(depth == 0 ? 4 : 8)) {
      case 0: return element() + " = x[]";
      case 1: return "x[] = (x[] * 3 + " + element() + ") % 1000";
      case 2: return element().append(" = 1 + ").append(element());
      case 3: return "x[] = x[] + " + one_of({"S[0]", "T[x[] % 128]", "U[k]"});
      case 4: {
        const std::string head = format("for k in 0..{} {\n", one_of({"1", "2", "bx"}));
        return head + body(depth - 1) + "}";
      }
      default: {
        std::string text = format("if {} {\n", one_of({"tid < 64", "tid < 48", "tid // 32 == 2", "bx == 1", "tid == 5",
                                                       "x[] % 2 == 0", "tid % 2 == 0", "tid >= 32 and bx > 0"}));
        return text.append(body(depth - 1)).append("}");
      }
    }
  }

  std::mt19937 random_;
};

TEST(Barriers, RandomProgramsDoNotRace) {
  const PassSetup setup{.params = "O: int32[384]", .grid = "3"};
  for (int seed = 0; seed < 300; ++seed) {
    const std::string body =
        "shared S: int32[128]; shared T: int32[128]; shared U: int32[128]; local x: int32[]; let k = 0\n"
        "x[] = tid * 7 // 3; S[tid] = tid; T[tid] = 1; U[tid] = 2\n" +
        RandomProgram(seed).body(3) + "O[bx * 128 + tid] = x[] + S[tid] + T[0]";
    const std::string lowered =
        print(Passed(body, {plan_shared_memory, place_barriers, resolve_teams}, setup).function);
    ASSERT_EQ(sim::Simulation(lowered).fault(), "") << "seed " << seed << '\n' << lowered;
  }
}

}  // namespace
}  // namespace tw
