// Source positions, the two kinds of failure, and the report in which passes record their choices.
#pragma once

#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace tw {

/// A line of the author's Python. The default is "unknown".
struct SourceLoc {
  const std::string* file = nullptr;  ///< Interned, so positions are cheap to copy and compare.
  int line = 0;

  static SourceLoc at(std::string_view file, int line);
  bool known() const { return file != nullptr; }
  bool operator==(const SourceLoc&) const = default;
};
std::string to_string(const SourceLoc& loc);

namespace detail {
std::string fill_in(std::string_view pattern, std::initializer_list<std::string> values);

template <class T>
std::string as_text(const T& value) {
  if constexpr (std::is_convertible_v<T, std::string_view>) {
    return std::string(std::string_view(value));
  } else {
    using std::to_string;
    return to_string(value);
  }
}
}  // namespace detail

/// Replaces each `{}` in `pattern` by the next value: a string, or anything with a `to_string`.
template <class... Values>
std::string format(std::string_view pattern, const Values&... values) {
  return detail::fill_in(pattern, {detail::as_text(values)...});
}

/// The values of `items`, as `format` prints them, with `separator` between.
template <class Items>
std::string join(const Items& items, std::string_view separator = ", ") {
  std::string text;
  std::string_view gap;
  for (const auto& item : items) {
    text.append(gap).append(detail::as_text(item));
    gap = separator;
  }
  return text;
}

/// The author's mistake. `what()` states the rule in the author's names; the position and a remedy go beside it.
class KernelError : public std::runtime_error {
 public:
  struct Note {
    SourceLoc loc;
    std::string text;
  };

  /// An expression has no position: its errors leave `where` unknown, for the tracer to supply.
  KernelError(SourceLoc where, const std::string& message, std::string way_out = {})
      : std::runtime_error(message), loc(where), remedy(std::move(way_out)) {}

  KernelError&& note(SourceLoc where, std::string text) && {
    notes.push_back({where, std::move(text)});
    return std::move(*this);
  }

  SourceLoc loc;
  std::string remedy;
  std::vector<Note> notes;
};

/// A broken invariant: our bug, whatever the program.
class InternalError : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

[[noreturn]] void fail_check(const char* condition, const char* file, int line);

#define TW_CHECK(condition) ((condition) ? void() : ::tw::fail_check(#condition, __FILE__, __LINE__))
#define TW_UNREACHABLE() ::tw::fail_check("unreachable", __FILE__, __LINE__)

/// What the compiler did with a line of the program, or why it did not do better.
struct Remark {
  enum class Kind { Choice, Refusal, Warning };
  Kind kind;
  SourceLoc loc;
  std::string topic;  ///< A stable word for tools and tests, such as "product", "exchange" or "pipeline".
  std::string text;
  std::string remedy;  ///< What the author could change to get the faster path. May be empty.
};

struct Report {
  std::vector<Remark> remarks;

  void chose(SourceLoc loc, std::string topic, std::string text);
  void refused(SourceLoc loc, std::string topic, std::string text, std::string remedy = {});
  void warn(SourceLoc loc, std::string topic, std::string text);
};

}  // namespace tw
