#include "cpu/spelling.h"

#include <algorithm>

#include "ir/diagnostics.h"

namespace tw::cpu {
namespace {

bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }
bool is_digit(char c) { return c >= '0' && c <= '9'; }

/// Keywords, what GNU C and our two headers define, and the prelude's own.
bool is_reserved(const std::string& name) {
  constexpr std::string_view kWords =
      " alignas alignof asm auto bool break case char const constexpr continue default do double dprintf else enum"
      " extern false float for goto if inline int linux long main nullptr register restrict return short signed sizeof"
      " static static_assert struct switch thread_local true typedef typeof union unix unsigned void volatile while ";
  const auto is_limit = [&](std::string_view start) {
    return name.starts_with(start) && (name.ends_with("_MIN") || name.ends_with("_MAX") || name.ends_with("_C"));
  };
  return kWords.find(" " + name + " ") != std::string_view::npos || name.starts_with("tw_") ||
         (name.ends_with("_t") && name.find("int") <= 1) || is_limit("INT") || is_limit("UINT") || is_limit("SIZE") ||
         is_limit("PTRDIFF") || is_limit("SIG_ATOMIC") || is_limit("WCHAR") || is_limit("WINT");
}

}  // namespace

std::string string_literal(std::string_view text) {
  std::string literal = "\"";
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    if (c == '"' || c == '\\' || c == '?') {  // Question marks could spell a trigraph.
      literal += {'\\', c};
    } else if (c == '\n') {
      literal += "\\n";
    } else if (byte < ' ' || byte > '~') {
      literal += format("\\{}{}{}", byte / 64, byte / 8 % 8, byte % 8);
    } else {
      literal += c;
    }
  }
  return literal + '"';
}

std::string comment(std::string_view text) {
  std::string result = "/* ";
  for (const char c : text) {
    if ((c == '/' && result.back() == '*') || (c == '*' && result.back() == '/')) result += ' ';
    result += static_cast<unsigned char>(c) < ' ' ? ' ' : c;
  }
  return result + " */";
}

std::string Identifiers::declare(const void* node, std::string_view name) {
  std::string stem;
  for (const char c : name) {
    if (is_letter(c) || is_digit(c) || c == '_') stem += c;
  }
  if (stem.empty() || !is_letter(stem[0])) stem.insert(0, "v");
  if (is_reserved(stem)) stem.insert(0, "v_");
  std::string identifier = stem;
  while (!taken_.insert(identifier).second) identifier = format("{}_{}", stem, ++last_suffix_[stem]);
  declared_.push_back(identifier);
  return by_node_[node] = identifier;
}

void Identifiers::close_scope(size_t scope) {
  for (; declared_.size() > scope; declared_.pop_back()) taken_.erase(declared_.back());
  last_suffix_.clear();
}

}  // namespace tw::cpu
