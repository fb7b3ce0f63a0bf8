// What the simulator reports, and what it lets pass. Most tests break a sound program by one edit.
#include "simulation.h"

namespace tw::sim {
namespace {

const std::string kSyncWarp = "sync_warp(uint32(4294967295))";
const std::string kTensors = "in: int32[128], out: int32[128]";

std::string fault_of(const std::string& text) {
  Simulation s(text);
  return s.fault();
}

/// The kind and the lines of the parties, as "race@3/2".
std::string summary_of(const std::string& text) {
  const std::string fault = fault_of(text);
  const size_t note = fault.find('\n');
  const std::string other = note == fault.npos ? "" : "/" + std::to_string(std::stoi(fault.substr(note + 1)));
  return fault.substr(0, fault.find(':')) + other;
}

/// With 64 threads and a shared array `s`.
std::string on_shared(const std::string& body) {
  return kernel(kTensors, "shared s: int32[128] offset 0;" + body.substr(1), 64);
}

TEST(SimulatorRaces, ReadAgainstWriteWhicheverRunsFirst) {
  const std::string sound = on_shared(R"(
    s[tid] = in[tid]
    sync_block()
    out[tid] = s[OTHER])");
  for (const char* other : {"63 - tid", "tid % 32"}) EXPECT_EQ(fault_of(edited(sound, "OTHER", other)), "");
  const std::string faulty = edited(sound, "sync_block()");
  EXPECT_EQ(fault_of(edited(faulty, "OTHER", "select(tid == 40, 3, tid)")),
            "race@3: thread 40 of block 0 reads `s[3]` in a race with thread 3\n1: thread 3 writes `s[3]` here");
  EXPECT_EQ(fault_of(edited(faulty, "OTHER", "select(tid == 3, 40, tid)")),
            "race@3: thread 3 of block 0 reads `s[40]` in a race with thread 40\n1: thread 40 writes `s[40]` here");
}

TEST(SimulatorRaces, OverwritingWhatIsStillBeingRead) {
  const std::string sound = on_shared(R"(
    s[tid] = in[tid]; sync_block()
    out[tid] = s[min(tid + 32, 63)]
    sync_block(); s[tid] = -1)");
  EXPECT_EQ(fault_of(sound), "");
  EXPECT_EQ(summary_of(edited(sound, "sync_block(); s", "s")), "race@2/3");
}

TEST(SimulatorRaces, LockstepOrdersNothing) {
  const std::string sound = on_shared("\ns[tid] = in[tid]\n" + kSyncWarp + "\nout[tid] = s[tid ^ 1]");
  EXPECT_EQ(fault_of(sound), "");
  EXPECT_EQ(summary_of(edited(sound, kSyncWarp)), "race@3/1");
  EXPECT_EQ(summary_of(edited(sound, "^ 1", "^ 32")), "race@3/1");
}

TEST(SimulatorRaces, EqualWritesAreOrdinary) {
  EXPECT_EQ(fault_of(on_shared("\ns[0] = in[7]; out[tid] = s[0]")), "");
  EXPECT_EQ(fault_of(on_shared("\ns[0] = in[tid // 32]")),
            "race@1: thread 32 of block 0 writes `s[0]` in a race with thread 0\n1: thread 0 writes `s[0]` here");
}

TEST(SimulatorRaces, SoAreWritesOfPaddingThatNobodyUses) {
  EXPECT_EQ(fault_of(on_shared("\nlocal r: int32[]; s[0] = r[] + tid")), "");
}

TEST(SimulatorRaces, ARacingReadCountsOnlyIfUsed) {
  for (const char* other : {"min(tid + 32, 63)", "tid % 32"}) {
    const std::string sound = edited(on_shared(R"(
      s[tid] = 0; sync_block()
      let early = s[OTHER]
      s[tid] = in[tid] + 1
      out[tid] = select(in[0] == 0, 5, early))"),
                                     "OTHER", other);
    EXPECT_EQ(fault_of(sound), "");
    EXPECT_EQ(summary_of(edited(sound, "== 0", "== 1")), "race@2/3");
  }
}

TEST(SimulatorRaces, AtomicsRaceOnlyWithPlainAccesses) {
  const std::string sound = on_shared(R"(
    if tid == 0 { s[0] = 0 }
    sync_block(); eval atomic_add(&s[0], 1, 0)
    sync_block(); out[tid] = s[0])");
  EXPECT_EQ(fault_of(sound), "");
  EXPECT_EQ(summary_of(edited(sound, "sync_block(); eval", "eval")), "race@2/1");
  EXPECT_EQ(summary_of(edited(sound, "sync_block(); out", "out")), "race@3/2");
}

TEST(SimulatorRaces, OrderedAtomicsPublish) {
  const std::string sound = on_shared(R"(
    if tid == 0 { s[0] = 0 }; sync_block()
    if tid == 40 { s[1] = 9; eval atomic_store(&s[0], 1, 2) }
    if tid == 0 { while atomic_load(&s[0], 1) == 0 { }; out[0] = s[1] })");
  EXPECT_EQ(fault_of(sound), "");
  EXPECT_EQ(summary_of(edited(sound, "(&s[0], 1) ==", "(&s[0], 0) ==")), "race@3/2");
}

TEST(SimulatorRaces, AnArrivalSpeaksOnlyForLanesThatItHasMet) {
  const std::string sound = on_shared(R"(
    shared bar: uint64[1] offset 512; if tid == 0 { mbar_init(&bar[0], 1) }; s[tid] = 1; sync_block()
    if tid < 32 { out[tid] = s[tid]; MEET; if tid == 0 { mbar_arrive(&bar[0]) } } else {
      mbar_wait(&bar[0], 0); s[tid - 32] = 2 })");
  EXPECT_EQ(fault_of(edited(sound, "MEET", kSyncWarp)), "");
  EXPECT_EQ(summary_of(edited(sound, "MEET;")), "race@2/3");
}

TEST(SimulatorRaces, NamedBarriersOrderThoseWhoWait) {
  const std::string sound = on_shared(R"(
    if tid >= 32 { s[tid] = tid; named_arrive(3, 64) } else {
      named_sync(3, 64); out[tid] = s[tid + 32] })");
  EXPECT_EQ(fault_of(sound), "");
  EXPECT_EQ(summary_of(edited(sound, "named_sync", "named_arrive")), "race@2/1");
}

TEST(SimulatorRaces, CanBeWarnings) {
  Simulation s(on_shared("\ns[tid] = in[tid]\nout[tid] = s[tid ^ 1]"));
  int warnings = 0;
  s.options.on_warning = [&](const SimulationError& error) { warnings += error.kind == "race" ? 1 : 100; };
  EXPECT_EQ(s.fault(), "");
  EXPECT_EQ(warnings, 1);
  EXPECT_EQ(s.at("out", 62), 63);
}

TEST(SimulatorAsync, CopiesNeedTheirWaitAndABarrier) {
  const std::string sound = on_shared(R"(
    for i in 0..2 { cp_async(&s[i * 64 + tid], &in[tid], 4, true); cp_async_commit() }
    cp_async_wait(1); sync_block()
    out[tid] = s[63 - tid])");
  EXPECT_EQ(fault_of(sound), "");
  EXPECT_EQ(fault_of(edited(edited(sound, "sync_block()"), "63 - tid", "tid")), "");
  EXPECT_EQ(fault_of(edited(sound, "63 - tid", "select(tid == 0, 64, tid)")),
            "async@3: thread 0 of block 0 reads `s[64]` while a copy that uses it may still be in flight\n"
            "1: thread 0 starts an asynchronous copy to `s[64]` here");
  EXPECT_EQ(summary_of(edited(sound, "cp_async_commit()")), "async@3/1");
  EXPECT_EQ(summary_of(edited(sound, "sync_block()")), "race@3/1");
}

TEST(SimulatorAsync, CopiesCanSignalAnMbarrier) {
  const std::string sound = on_shared(R"(
    shared bar: uint64[1] offset 512; if tid == 0 { mbar_init(&bar[0], 32) }; sync_block()
    if tid < 32 { cp_async(&s[tid], &in[tid], 4, true); cp_async_arrive(&bar[0]) } else {
      mbar_wait(&bar[0], 0); out[tid] = s[tid - 32] })");
  EXPECT_EQ(fault_of(sound), "");
  EXPECT_EQ(summary_of(edited(sound, "cp_async_arrive", "mbar_arrive")), "async@3/2");
}

TEST(SimulatorAsync, EveryStepOfTheRingIsNeeded) {
  struct Edit {
    const char* from;
    const char* to;
    const char* summary;
  };
  EXPECT_EQ(fault_of(ring_product()), "");
  for (const auto& [from, to, summary] : {
           Edit{"}; fence_proxy_async() }", "} }", "fence@12/6"},
           {"sync_block()", "", "race@19/6"},
           {"mbar_wait(&empty[k % 2], k // 2 + 1)", "", "async@12/12"},
           {"mbar_wait(&full[k % 2], k // 2)", "", "async@22/13"},
           {"16384)", "8192)", "async@22/13"},
           {"16384)", "16400)", "deadlock@10/10"},
           {"wgmma_fence()", "", "fence@22"},
           {"wgmma_wait(1)", "", "async@12/22"},
           {"wgmma_wait(0)", "", "async@30/22"},
           {"fence_proxy_async(); sync_warp", "sync_warp", "fence@34/32"},
           {"sync_warp(uint32(4294967295))", "", "race@34/32"},
           {"tma_wait(0)", "", "async@34"},
           {"tma_commit();", "", "async@34"},
       }) {
    EXPECT_EQ(summary_of(edited(ring_product(), from, to)), summary) << from << '\n'
                                                                     << fault_of(edited(ring_product(), from, to));
  }
}

TEST(SimulatorAsync, AFenceMayFollowTheBarrier) {
  EXPECT_EQ(fault_of(edited(ring_product(), "fence_proxy_async(); " + kSyncWarp, kSyncWarp + "; fence_proxy_async()")),
            "");
}

TEST(SimulatorUnset, MarksTravelThroughArithmeticAndMemory) {
  const std::string faulty = on_shared(R"(
    local r: int32[2]; r[0] = 1
    s[tid] = r[tid // 63] * in[0]
    sync_block(); let x = s[63 - tid]
    out[tid] = x + 1)");
  EXPECT_EQ(fault_of(faulty),
            "unset@2: thread 63 of block 0 reads `r[1]`, which nothing has set, and the result is stored to `out`\n"
            "4: it is stored to `out` here, in thread 0");
  EXPECT_EQ(summary_of(edited(faulty, "out[tid] = x + 1", "out[x] = 1")), "unset@2/4");
  EXPECT_EQ(summary_of(edited(faulty, "out[tid] = x + 1", "if x > 0 { out[0] = 1 }")), "unset@2/4");
  EXPECT_EQ(summary_of(edited(faulty, "out[tid] = x + 1", "eval atomic_add(&out[0], x, 0)")), "unset@2/4");
  EXPECT_EQ(fault_of(edited(faulty, "out[tid] = x + 1", "if tid > 0 { out[tid] = x }")), "");
  EXPECT_EQ(fault_of(edited(faulty, "x + 1", "select(tid == 0, 0, x)")), "");
}

TEST(SimulatorUnset, EachBlockAndEachDeclarationStartsAfresh) {
  EXPECT_EQ(
      summary_of(kernel(kTensors, "shared s: int32[32] offset 0; if bx == 0 { s[tid] = 1 }; out[tid] = s[tid]", 32, 2)),
      "unset@1/1");
  EXPECT_EQ(summary_of(kernel(kTensors, "for i in 0..2 { local r: int32[]; if i == 0 { r[] = 1 }; out[tid] = r[] }")),
            "unset@1/1");
}

TEST(SimulatorUnset, OverlappingBuffersClobberEachOther) {
  const std::string faulty = on_shared("\nshared t: int32[64] offset 0; s[tid] = 1; t[tid] = 2; out[tid] = s[tid]");
  EXPECT_NE(fault_of(faulty).find("reads `s[0]`, whose bytes were last set as `t[0]`"), std::string::npos);
  EXPECT_EQ(fault_of(edited(faulty, "= s[tid]", "= t[tid]")), "");
}

TEST(SimulatorUnset, AProductSpoilsOnlyTheRowsAndColumnsConcerned) {
  const std::string sound = kernel("C: float32[32]", R"(
    local a: float32[4]; local b: float32[2]; local c: float32[4]
    a[0] = 1.0; a[2] = 1.0; b[0] = float32x2((1.0)); c[0] = float32x4((0.0))
    mma(&c[0], &a[0], &b[0])
    C[tid] = c[1])");
  EXPECT_EQ(fault_of(sound), "");
  EXPECT_EQ(summary_of(edited(sound, "= c[1]", "= c[2]")), "unset@3/4");
}

TEST(SimulatorUnset, UndefinedResults) {
  EXPECT_EQ(summary_of(kernel(kTensors, "out[tid] = 7 // in[tid]")), "unset@1/1");
  EXPECT_EQ(fault_of(kernel(kTensors, "out[tid] = select(tid == 0, 0, 7 // tid)")), "");
  const std::string half = kernel(kTensors, "if tid < 16 { out[tid] = shuffle_down(tid, 1, 16, uint32(65535)) }");
  EXPECT_EQ(fault_of(half), "");
  EXPECT_EQ(summary_of(edited(half, "1, 16,", "1, 32,")), "unset@1/1");
}

TEST(SimulatorAddresses, OverrunsAndMisalignment) {
  EXPECT_EQ(fault_of(kernel(kTensors, "out[tid * 4] = in[tid * 4]x4")), "");
  EXPECT_EQ(fault_of(kernel(kTensors, "out[tid * 4 + 4] = in[0]x4")),
            "overrun@1: thread 31 of block 0 writes elements 128 to 131 of `out`, which has 128");
  EXPECT_EQ(fault_of(kernel(kTensors, "out[0] = in[tid + 1]x4")),
            "misaligned@1: thread 0 of block 0 reads `in` at element 1, which is not aligned to the 16 bytes that the "
            "access needs");
  EXPECT_EQ(summary_of(on_shared("\ns[tid - 1] = 0")), "overrun@1");
  EXPECT_EQ(summary_of(kernel(kTensors, "local r: int32[4]; r[tid] = 0")), "overrun@1");
  EXPECT_EQ(summary_of(edited(ring_product(), "k * 64, 0)", "k * 64 + 4, 0)")), "misaligned@12");
  EXPECT_EQ(summary_of(edited(ring_product(), "s * 2048,", "s * 2048 + 16384,")), "overrun@22");
}

TEST(SimulatorBarriers, Divergence) {
  EXPECT_EQ(fault_of(on_shared("\nif tid >= 40 { exit }; sync_block()")), "");
  EXPECT_EQ(summary_of(on_shared("\nif tid < 32 { sync_block() }\nsync_block()")), "divergence@2/1");
  EXPECT_EQ(fault_of(on_shared("\nif tid < 5 { sync_block() }\nsync_block()")),
            "divergence@1: thread 0 of block 0 waits for ever at sync_block for the rest of the warp\n"
            "1: threads 0-4 wait here at sync_block for the rest of the warp\n"
            "2: threads 32-63 wait here at a block barrier, which 32 of 64 threads have reached\n"
            "2: threads 5-31 wait here at sync_block for the rest of the warp");
  EXPECT_EQ(fault_of(on_shared("\nif tid % 2 == 0 { " + kSyncWarp + " } else { out[tid] = 1; " + kSyncWarp + " }")),
            "");
}

TEST(SimulatorBarriers, DeadlocksSayWhoWaitsForWhat) {
  EXPECT_EQ(fault_of(on_shared(R"(
    shared bar: uint64[2] offset 512; if tid == 0 { mbar_init(&bar[1], 2); mbar_arrive(&bar[1]) }; sync_block()
    if tid < 32 { mbar_wait(&bar[1], 0) })")),
            "deadlock@2: thread 0 of block 0 waits for ever for phase 0 of the mbarrier `bar[1]`, which has had 1 of "
            "its 2 arrivals\n"
            "2: threads 0-31 wait here for phase 0 of the mbarrier `bar[1]`, which has had 1 of its 2 arrivals\n"
            "0: threads 32-63 had already finished");
  EXPECT_EQ(summary_of(on_shared("\nnamed_sync(1, 96)")), "deadlock@1/1");
  EXPECT_EQ(summary_of(kernel(kTensors, "while atomic_load(&in[0], 1) == 0 { sync_block() }", 64, 3)), "deadlock@1/1");
  const std::string roles = kernel(kTensors, "if tid < 128 { shrink_registers(24) } else { grow_registers(240) }", 384);
  EXPECT_EQ(fault_of(roles), "");
  EXPECT_EQ(summary_of(edited(roles, "(24)", "(40)")), "deadlock@1/1");
}

TEST(SimulatorBarriers, AWarpArrivesOnceEachTime) {
  const std::string sound = on_shared("\nif tid < 32 { named_arrive(1, 64); named_arrive(2, 64) }");
  EXPECT_EQ(fault_of(sound), "");
  EXPECT_EQ(summary_of(edited(sound, "(2, 64)", "(1, 64)")), "divergence@1");
}

TEST(SimulatorBarriers, OnlyResidentBlocksCanBeAwaited) {
  Simulation s(kernel("flag: int32[1]",
                      "if bx == 9 { eval atomic_store(&flag[0], 1, 2) }; while atomic_load(&flag[0], 1) == 0 { }", 1024,
                      10));
  s.options.sm_count = 2;
  EXPECT_NE(s.fault().find("only 4 of the 10 blocks fit"), std::string::npos);
  s.options.sm_count = 5;
  EXPECT_EQ(s.fault(), "");
}

TEST(SimulatorRefusals, WhatCannotRunIsRefusedFirst) {
  Simulation s(kernel(kTensors, "out[0] = 5\nout[1] = extern(int32, \"mine\", tid)"));
  EXPECT_EQ(s.fault(), "unsupported@2: the simulator cannot run the extern function `mine`");
  EXPECT_EQ(s.at("out", 0), 0);
  EXPECT_EQ(Simulation(ring_product()).fault("sm_80"),
            "illegal@11: mbar_arrive_expect needs sm_90a, but the target is sm_80");
  for (const auto& [from, to] :
       {std::pair{"[512]", "[520]"}, {"box [64, 16]", "box [64, 300]"}, {"16] swizzle 128", "16] swizzle 64"}}) {
    EXPECT_NE(fault_of(edited(ring_product(), from, to)).find("the driver would refuse the tensor map"),
              std::string::npos)
        << to;
  }
}

TEST(SimulatorRefusals, Assertions) {
  EXPECT_EQ(fault_of(kernel(kTensors, R"(assert(in[tid] < 32, "too big"))")), "");
  EXPECT_EQ(fault_of(kernel(kTensors, R"(assert(in[tid] < 9, "too big"))")),
            "assert@1: thread 9 of block 0 fails an assertion: too big");
}

}  // namespace
}  // namespace tw::sim
