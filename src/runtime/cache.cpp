#include "runtime/cache.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cinttypes>
#include <cstdio>
#include <cstring>
#include <ctime>
#include <memory>

namespace tw::runtime {
namespace {

constexpr std::string_view kTag = "tilewright cache 1\n";
constexpr std::string_view kEntry = ".entry", kLock = ".lock", kDraft = ".draft-";
constexpr time_t kAbandonedAfterSeconds = 3600;
constexpr int64_t kLargestEntry = int64_t{1} << 30;
/// Listing a large folder costs more than a write, so it is done once for about this share of the cap written.
constexpr int64_t kListingsPerCap = 64;

/// FNV-1a. It only has to notice accidents: the folder is private, and keys are compared in full.
uint64_t checksum(std::string_view bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001b3;
  return hash;
}

void put_number(std::string& out, uint64_t number) {
  out.append(reinterpret_cast<const char*>(&number), sizeof number);
}

std::optional<uint64_t> take_number(std::string_view& in) {
  uint64_t number = 0;
  if (in.size() < sizeof number) return std::nullopt;
  std::memcpy(&number, in.data(), sizeof number);
  in.remove_prefix(sizeof number);
  return number;
}

struct CloseFile {
  void operator()(FILE* file) const { std::fclose(file); }
};

struct Listed {
  std::string path;
  int64_t bytes;
  timespec used;
  bool is_entry;
  bool is_regular;
};

timespec last_written(const struct stat& status) {
#ifdef __APPLE__
  return status.st_mtimespec;
#else
  return status.st_mtim;
#endif
}

/// Entries, and what killed processes left behind. Files of other names are not ours.
std::vector<Listed> list_files(const std::string& folder) {
  std::vector<Listed> files;
  DIR* listing = opendir(folder.c_str());
  if (listing == nullptr) return files;
  while (const dirent* item = readdir(listing)) {
    const std::string_view name = item->d_name;
    const std::string path = folder + "/" + item->d_name;
    struct stat status {};
    if (name.find(kEntry) == std::string_view::npos || lstat(path.c_str(), &status) != 0) continue;
    files.push_back({path, status.st_size, last_written(status), name.ends_with(kEntry), S_ISREG(status.st_mode)});
  }
  closedir(listing);
  return files;
}

/// The key, then the sections.
std::optional<Sections> decode(std::string_view file) {
  if (!file.starts_with(kTag)) return std::nullopt;
  file.remove_prefix(kTag.size());
  const std::optional<uint64_t> recorded = take_number(file);
  if (recorded != checksum(file)) return std::nullopt;
  Sections sections;
  while (!file.empty()) {
    const std::optional<uint64_t> size = take_number(file);
    if (!size || *size > file.size()) return std::nullopt;
    sections.emplace_back(file.substr(0, *size));
    file.remove_prefix(*size);
  }
  return sections.empty() ? std::nullopt : std::optional(std::move(sections));
}

/// Empty if it cannot be read.
std::string first_bytes(const std::string& path, size_t count) {
  const std::unique_ptr<FILE, CloseFile> file(std::fopen(path.c_str(), "rbe"));
  std::string bytes(count, '\0');
  bytes.resize(file ? std::fread(bytes.data(), 1, bytes.size(), file.get()) : 0);
  return bytes;
}

/// Unchecked, so it only tells which entries are worth reading.
std::string start_of_key(const std::string& path) {
  constexpr size_t kKeyStart = kTag.size() + 2 * sizeof(uint64_t), kLength = 512;
  return first_bytes(path, kKeyStart + kLength).erase(0, kKeyStart);
}

}  // namespace

std::string encode_entry(std::string_view key, const Sections& sections) {
  std::string body;
  auto put = [&](std::string_view bytes) {
    put_number(body, bytes.size());
    body.append(bytes);
  };
  put(key);
  for (const std::string& section : sections) put(section);
  std::string file(kTag);
  put_number(file, checksum(body));
  return file + body;
}

std::optional<Sections> decode_entry(std::string_view key, std::string_view file) {
  std::optional<Sections> sections = decode(file);
  if (!sections || sections->front() != key) return std::nullopt;
  sections->erase(sections->begin());
  return sections;
}

int64_t DiskCache::largest_entry(std::string_view key) const { return is_precious(key) ? kLargestEntry : max_bytes_; }

std::string DiskCache::path_of(std::string_view key) const {
  char name[17];
  std::snprintf(name, sizeof name, "%016" PRIx64, checksum(key));
  return folder_ + "/" + name + std::string(kEntry);
}

bool DiskCache::is_private() const {
  struct stat status {};
  return stat(folder_.c_str(), &status) == 0 && S_ISDIR(status.st_mode) &&
         (status.st_uid == geteuid() || status.st_uid == 0) && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

bool DiskCache::prepare() const {
  if (is_private()) return true;
  for (size_t slash = folder_.find('/', 1); slash != std::string::npos; slash = folder_.find('/', slash + 1)) {
    mkdir(folder_.substr(0, slash).c_str(), 0777);
  }
  mkdir(folder_.c_str(), 0700);
  return is_private();
}

std::optional<Sections> DiskCache::read(std::string_view key) const {
  return is_private() ? read_file(key, true) : std::nullopt;
}

std::optional<Sections> DiskCache::read_prebuilt(const std::string& folder, std::string_view key) {
  return DiskCache(folder, kLargestEntry).read_file(key, false);
}

std::vector<Sections> DiskCache::search(const std::vector<std::string>& prefixes) const {
  return is_private() ? search_prebuilt(folder_, prefixes) : std::vector<Sections>{};
}

std::vector<Sections> DiskCache::search_prebuilt(const std::string& folder, const std::vector<std::string>& prefixes) {
  std::vector<Sections> found;
  for (const Listed& file : list_files(folder)) {
    if (!file.is_entry || !file.is_regular || file.bytes > kLargestEntry) continue;
    const std::string start = start_of_key(file.path);
    if (std::none_of(prefixes.begin(), prefixes.end(), [&](const std::string& it) { return start.starts_with(it); }))
      continue;
    if (std::optional<Sections> entry = decode(first_bytes(file.path, file.bytes))) found.push_back(std::move(*entry));
  }
  return found;
}

std::optional<Sections> DiskCache::read_file(std::string_view key, bool counts_as_use) const {
  const std::string path = path_of(key);
  struct stat status {};
  if (stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode) || status.st_size > largest_entry(key))
    return std::nullopt;
  std::optional<Sections> sections = decode_entry(key, first_bytes(path, status.st_size));
  if (sections && counts_as_use) utimensat(AT_FDCWD, path.c_str(), nullptr, 0);
  return sections;
}

bool DiskCache::write(std::string_view key, const Sections& sections) const {
  const std::string bytes = encode_entry(key, sections), path = path_of(key);
  const auto size = static_cast<int64_t>(bytes.size());
  if (size > largest_entry(key) || !prepare()) return false;
  std::string draft = path + std::string(kDraft) + "XXXXXX";
  const int file = mkostemp(draft.data(), O_CLOEXEC);
  if (file < 0) return false;
  const bool is_whole = ::write(file, bytes.data(), bytes.size()) == size;
  if (close(file) != 0 || !is_whole || std::rename(draft.c_str(), path.c_str()) != 0) {
    unlink(draft.c_str());
    return false;
  }
  // The key's hash draws the lot, so that processes need share no counter.
  const auto interval = static_cast<uint64_t>(max_bytes_ / kListingsPerCap + 1);
  if (checksum(key) % interval < bytes.size()) shrink();
  return true;
}

std::optional<DiskCache::Claim> DiskCache::try_claim(std::string_view key) const {
  const std::string path = path_of(key) + std::string(kLock);
  const int file = prepare() ? open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600) : -1;
  if (file < 0) return Claim(-1, path);
  bool is_taken = flock(file, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  // The last holder unlinks the file, and a lock on an unlinked file excludes nobody.
  struct stat held {};
  is_taken = is_taken || (fstat(file, &held) == 0 && held.st_nlink == 0);
  if (!is_taken) return Claim(file, path);
  close(file);
  return std::nullopt;
}

void DiskCache::Claim::release() {
  if (file_ < 0) return;
  unlink(path_.c_str());
  flock(file_, LOCK_UN);  // Closing is not enough if a forked child has the file open.
  close(file_);
  file_ = -1;
}

std::vector<DiskCache::Entry> DiskCache::list() const {
  std::vector<Entry> entries;
  for (const Listed& file : list_files(folder_)) {
    if (file.is_entry && file.is_regular) entries.push_back({start_of_key(file.path), file.bytes, file.used.tv_sec});
  }
  return entries;
}

void DiskCache::shrink() const {
  std::vector<Listed> files = list_files(folder_);
  std::sort(files.begin(), files.end(), [](const Listed& a, const Listed& b) {
    return std::pair(a.used.tv_sec, a.used.tv_nsec) > std::pair(b.used.tv_sec, b.used.tv_nsec);
  });
  const time_t now = std::time(nullptr);
  int64_t total = 0;
  for (const Listed& file : files) {
    if (file.is_entry) total += std::max<int64_t>(file.bytes, 1);
    const bool is_stale = file.is_entry ? total > max_bytes_ : now - file.used.tv_sec > kAbandonedAfterSeconds;
    if (is_stale && !(file.is_entry && file.is_regular && is_precious(start_of_key(file.path))))
      unlink(file.path.c_str());
  }
}

}  // namespace tw::runtime
