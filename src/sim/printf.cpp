#include "sim/printf.h"

#include <cstdio>

namespace tw::sim {
namespace {

template <class Value>
std::string with_spec(const std::string& spec, Value value) {
  std::string text(std::snprintf(nullptr, 0, spec.c_str(), value), '\0');
  std::snprintf(text.data(), text.size() + 1, spec.c_str(), value);
  return text;
}

std::string print_one(const std::string& flags, char letter, const Printed& value) {
  const auto among = [&](std::string_view letters) {
    return letters.find(letter) != letters.npos ? letter : letters[0];
  };
  if (const auto* text = std::get_if<std::string>(&value)) return with_spec(flags + 's', text->c_str());
  if (const auto* real = std::get_if<double>(&value)) return with_spec(flags + among("fFeEgGaA"), *real);
  const auto integer = static_cast<long long>(std::get<int64_t>(value));
  if (letter == 'c') return with_spec(flags + 'c', static_cast<int>(integer));
  if (letter == 'p') return with_spec("0x%llx", integer);
  return with_spec(flags + "ll" + among("diuxXo"), integer);
}

}  // namespace

std::string print_formatted(std::string_view pattern, const std::vector<Printed>& values) {
  std::string text;
  auto value = values.begin();
  while (true) {
    const size_t start = pattern.find('%');
    const size_t flags_end = pattern.find_first_not_of("-+ #.0123456789", start + 1);
    const size_t letter = pattern.find_first_not_of("hlzL", flags_end);
    if (start == pattern.npos || letter == pattern.npos) return text.append(pattern);
    text += pattern.substr(0, start);
    if (pattern[letter] == '%') {
      text += '%';
    } else if (value != values.end()) {
      text += print_one(std::string(pattern.substr(start, flags_end - start)), pattern[letter], *value++);
    }
    pattern.remove_prefix(letter + 1);
  }
}

}  // namespace tw::sim
