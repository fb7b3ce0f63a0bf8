#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <random>
#include <thread>

#include "runtime/cache.h"
#include "runtime/thread_pool.h"

namespace tw::runtime {
namespace {

const Sections kSections = {"plan", "", std::string("machine\0code", 12)};

TEST(CacheEntry, DecodesOnlyForItsOwnKey) {
  const std::string file = encode_entry("key", kSections);
  EXPECT_EQ(decode_entry("key", file), kSections);
  EXPECT_EQ(decode_entry("ke", file), std::nullopt);
  EXPECT_EQ(decode_entry("key2", file), std::nullopt);
}

TEST(CacheEntry, AnyCutOrFlippedBitIsAMiss) {
  const std::string file = encode_entry("key", kSections);
  for (size_t at = 0; at < file.size(); ++at) {
    EXPECT_EQ(decode_entry("key", file.substr(0, at)), std::nullopt) << at;
    for (int bit = 0; bit < 8; ++bit) {
      std::string altered = file;
      altered[at] = static_cast<char>(altered[at] ^ (1 << bit));
      EXPECT_EQ(decode_entry("key", altered), std::nullopt) << at;
    }
  }
  EXPECT_EQ(decode_entry("key", file + '\0'), std::nullopt);
}

TEST(CacheEntry, RandomDamageIsAMiss) {
  const std::string file = encode_entry("key", kSections);
  std::mt19937 random(1);
  for (int round = 0; round < 20000; ++round) {
    std::string altered = file;
    altered.replace(random() % file.size(), random() % 12, random() % 12, static_cast<char>(random()));
    EXPECT_EQ(decode_entry("key", altered).has_value(), altered == file);
  }
}

TEST(CacheEntry, DamageBehindATrueChecksumIsNeverReadOutOfBounds) {
  const std::string file = encode_entry("key", kSections);
  const size_t checksum_at = file.find('\n') + 1, body_at = checksum_at + sizeof(uint64_t);
  std::mt19937 random(2);
  int accepted = 0;
  for (int round = 0; round < 20000; ++round) {
    std::string body = file.substr(body_at);
    body.replace(random() % body.size(), random() % 9, random() % 9, static_cast<char>(random() % 3 - 1));
    uint64_t hash = 0xcbf29ce484222325;
    for (const unsigned char byte : body) hash = (hash ^ byte) * 0x100000001b3;
    const std::string forged =
        file.substr(0, checksum_at).append(reinterpret_cast<const char*>(&hash), sizeof hash).append(body);
    if (const std::optional<Sections> sections = decode_entry("key", forged)) {
      EXPECT_EQ(encode_entry("key", *sections), forged);
      ++accepted;
    }
  }
  EXPECT_GT(accepted, 0);
}

bool visits_each_once(int64_t count) {
  std::vector<std::atomic<int>> visits(count);
  parallel_ranges(count, [&](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) ++visits[i];
  });
  return std::all_of(visits.begin(), visits.end(), [](const std::atomic<int>& n) { return n == 1; });
}

TEST(ThreadPool, ServesManyCallersAtOnce) {
  std::vector<std::thread> callers;
  for (int64_t count : {0, 1, 2, 33, 1000, 4099}) {
    callers.emplace_back([count] {
      for (int round = 0; round < 50; ++round) EXPECT_TRUE(visits_each_once(count)) << count;
    });
  }
  for (std::thread& caller : callers) caller.join();
}

TEST(ThreadPool, WorksInAForkedChild) {
  ASSERT_TRUE(visits_each_once(1000));
  const pid_t child = fork();
  if (child == 0) _exit(visits_each_once(1000) ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace tw::runtime
