#include "ir/diagnostics.h"

#include <mutex>
#include <set>

namespace tw {

SourceLoc SourceLoc::at(std::string_view file, int line) {
  static std::mutex mutex;
  static std::set<std::string, std::less<>> files;
  const std::lock_guard lock(mutex);
  auto found = files.find(file);
  if (found == files.end()) found = files.emplace(file).first;
  return {&*found, line};
}

std::string to_string(const SourceLoc& loc) { return loc.known() ? format("{}:{}", *loc.file, loc.line) : "<unknown>"; }

std::string detail::fill_in(std::string_view pattern, std::initializer_list<std::string> values) {
  std::string text;
  for (const std::string& value : values) {
    const size_t hole = pattern.find("{}");
    TW_CHECK(hole != std::string_view::npos);
    text.append(pattern.substr(0, hole)).append(value);
    pattern.remove_prefix(hole + 2);
  }
  return text.append(pattern);
}

void fail_check(const char* condition, const char* file, int line) {
  const std::string_view path = file;
  throw InternalError(format("check failed in {}:{}: {}", path.substr(path.rfind('/') + 1), line, condition));
}

void Report::chose(SourceLoc loc, std::string topic, std::string text) {
  remarks.push_back({Remark::Kind::Choice, loc, std::move(topic), std::move(text)});
}

void Report::refused(SourceLoc loc, std::string topic, std::string text, std::string remedy) {
  remarks.push_back({Remark::Kind::Refusal, loc, std::move(topic), std::move(text), std::move(remedy)});
}

void Report::warn(SourceLoc loc, std::string topic, std::string text) {
  remarks.push_back({Remark::Kind::Warning, loc, std::move(topic), std::move(text)});
}

}  // namespace tw
