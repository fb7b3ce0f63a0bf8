// Searching and editing the text of programs.
#pragma once

#include <gtest/gtest.h>

#include <string>
#include <string_view>

namespace tw {

inline testing::AssertionResult has(const std::string& source, std::string_view part) {
  if (source.find(part) != std::string::npos) return testing::AssertionSuccess() << source;
  return testing::AssertionFailure() << "no `" << part << "` in:\n" << source;
}

/// `text` with every `from` replaced.
inline std::string replaced(std::string text, const std::string& from, const std::string& to) {
  for (size_t at = text.find(from); at != text.npos; at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
  return text;
}

/// Likewise, and the test fails if there is none.
inline std::string edited(std::string text, const std::string& from, const std::string& to = "") {
  EXPECT_TRUE(has(text, from));
  return replaced(std::move(text), from, to);
}

}  // namespace tw
