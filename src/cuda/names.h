// C++ identifiers for the author's names.
#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace tw::cuda {

/// Calls `visitor` with the position and text of each run of letters, digits and underscores.
template <class Visitor>
void for_each_word(std::string_view text, const Visitor& visitor) {
  const auto in_word = [](char c) {
    return c == '_' || (c >= '0' && c <= '9') || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
  };
  for (size_t start = 0; start < text.size(); ++start) {
    size_t end = start;
    while (end < text.size() && in_word(text[end])) ++end;
    if (end > start) visitor(start, text.substr(start, end - start));
    start = end;
  }
}

/// Hands out identifiers that hide nothing in scope. A name is free again once its scope closes.
class Names {
 public:
  Names();

  /// Keeps every identifier in `text` from being handed out.
  void reserve(std::string_view text);
  /// Likewise for the macros that `source` defines.
  void reserve_macros(std::string_view source);

  /// As near to `wanted` as C++ allows.
  std::string claim(std::string_view wanted);

  size_t open_scope() const { return claimed_.size(); }
  void close_scope(size_t scope);

 private:
  std::set<std::string, std::less<>> taken_;
  std::vector<std::pair<std::string, std::string>> claimed_;  ///< Each name, and its stem.
  std::map<std::string, int> in_scope_;                       ///< How many of them have each stem.
};

}  // namespace tw::cuda
