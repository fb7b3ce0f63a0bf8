// The disk cache. It never gives a wrong entry and never stops a run: damage is a miss, and a failed write is dropped.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tw::runtime {

using Sections = std::vector<std::string>;

/// An entry's file: a versioned tag, a checksum of the rest, then the whole key and each section, behind their lengths.
std::string encode_entry(std::string_view key, const Sections& sections);
/// Empty unless `file` is an intact entry for exactly `key`.
std::optional<Sections> decode_entry(std::string_view key, std::string_view file);

/// A flat folder of entries, which only its owner can enter. One that others could write to is not used.
class DiskCache {
 public:
  struct Entry {
    std::string start_of_key;
    int64_t bytes = 0;
    int64_t last_used = 0;  ///< In seconds since 1970.
  };

  /// Tells other processes that an entry is being made. The system drops it if the process dies.
  class Claim {
   public:
    Claim(int file, std::string path) : file_(file), path_(std::move(path)) {}
    Claim(Claim&& other) noexcept : file_(other.file_), path_(std::move(other.path_)) { other.file_ = -1; }
    Claim& operator=(Claim&&) = delete;
    ~Claim() { release(); }
    void release();

   private:
    int file_;
    std::string path_;
  };

  /// An entry whose key starts with `precious`, unless that is empty, is never evicted and may exceed the cap.
  DiskCache(std::string folder, int64_t max_bytes, std::string precious = {})
      : folder_(std::move(folder)), max_bytes_(max_bytes), precious_(std::move(precious)) {}
  /// A copy of another machine's cache, which the user vouches for whoever owns it. It is only read.
  static std::optional<Sections> read_prebuilt(const std::string& folder, std::string_view key);

  /// The intact entries there whose keys have one of these short prefixes, each with its key as its first section.
  static std::vector<Sections> search_prebuilt(const std::string& folder, const std::vector<std::string>& prefixes);

  std::optional<Sections> read(std::string_view key) const;
  std::vector<Sections> search(const std::vector<std::string>& prefixes) const;
  /// Publishes by renaming, so an entry is whole or absent. Past the size cap, the least recently used ones go.
  bool write(std::string_view key, const Sections& sections) const;
  /// Empty while someone else holds the claim. Where claims cannot be made, everyone gets one.
  std::optional<Claim> try_claim(std::string_view key) const;

  std::vector<Entry> list() const;
  void clear() const { DiskCache(folder_, 0).shrink(); }

 private:
  std::string path_of(std::string_view key) const;
  bool is_private() const;
  std::optional<Sections> read_file(std::string_view key, bool counts_as_use) const;
  bool prepare() const;
  bool is_precious(std::string_view key) const { return !precious_.empty() && key.starts_with(precious_); }
  int64_t largest_entry(std::string_view key) const;
  void shrink() const;

  std::string folder_;
  int64_t max_bytes_;
  std::string precious_;
};

}  // namespace tw::runtime
