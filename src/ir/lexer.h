// The tokens of the IR's text form, and a cursor over them.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "ir/diagnostics.h"

namespace tw::syntax {

struct Token {
  enum class Kind : uint8_t { Word, QuotedName, Integer, Real, String, Symbol, LineEnd, End };
  Kind kind = Kind::End;
  std::string text;    ///< With escapes resolved.
  std::string suffix;  ///< Of a name: the digits of the `.2` that tells it from others of that name.
  int line = 1;

  bool is(std::string_view spelling) const {
    return (kind == Kind::Word || kind == Kind::Symbol) && text == spelling && suffix.empty();
  }
  bool is_name() const { return kind == Kind::Word || kind == Kind::QuotedName; }
};

/// The nearest double to the digits of a Real or an Integer, perhaps with a sign; empty if they are out of range.
std::optional<double> read_real(std::string_view digits);

/// Every failure is a KernelError at the line of the next token.
class Tokens {
 public:
  explicit Tokens(std::string_view text);

  const Token& peek(size_t ahead = 0) const { return tokens_[std::min(next_ + ahead, tokens_.size() - 1)]; }
  const Token& take();
  const Token& take(Token::Kind kind, std::string_view what);
  const Token& take_name();
  bool accept(std::string_view spelling);
  void expect(std::string_view spelling);
  void skip_line_ends();
  /// Possibly negative.
  int64_t integer(int64_t lowest, int64_t highest);

  /// The enumerator that the next word names, if it is among `words`.
  template <class Enum, size_t N>
  std::optional<Enum> accept(const std::array<std::string_view, N>& words) {
    for (size_t i = 0; i < N; ++i) {
      if (accept(words[i])) return static_cast<Enum>(i);
    }
    return std::nullopt;
  }

  /// Calls `item` for each of a list, which may be empty, between two brackets.
  template <class Item>
  void list(std::string_view open, std::string_view close, const Item& item) {
    expect(open);
    if (accept(close)) return;
    do {
      item();
    } while (accept(","));
    expect(close);
  }

  SourceLoc here() const { return {file_, peek().line}; }
  [[noreturn]] void fail(const std::string& message) const;
  [[noreturn]] void fail_expecting(std::string_view what) const;

  /// One level of recursion, of which there may be only so many.
  class Nesting {
   public:
    explicit Nesting(Tokens& tokens);
    Nesting(const Nesting&) = delete;
    Nesting& operator=(const Nesting&) = delete;
    ~Nesting() { --tokens_.depth_; }

   private:
    Tokens& tokens_;
  };

 private:
  const std::string* file_;
  std::vector<Token> tokens_;
  size_t next_ = 0;
  int depth_ = 0;
};

}  // namespace tw::syntax
