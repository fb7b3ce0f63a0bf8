// The author's names and text, made safe for C.
#pragma once

#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

namespace tw::cpu {

std::string string_literal(std::string_view text);
std::string comment(std::string_view text);

/// Gives each variable and buffer in scope a distinct identifier, as near to its name as C allows.
class Identifiers {
 public:
  std::string declare(const void* node, std::string_view name);
  const std::string& of(const void* node) const { return by_node_.at(node); }

  size_t open_scope() const { return declared_.size(); }
  void close_scope(size_t scope);

 private:
  std::unordered_map<const void*, std::string> by_node_;
  std::unordered_set<std::string> taken_;
  std::unordered_map<std::string, int> last_suffix_;
  std::vector<std::string> declared_;
};

}  // namespace tw::cpu
