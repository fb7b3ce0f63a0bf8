#include "ir/lexer.h"

#include <charconv>
#include <cmath>
#include <cstdlib>

#include "ir/expr.h"
#include "ir/syntax.h"

namespace tw::syntax {
namespace {

using Kind = Token::Kind;

/// An expression of the greatest depth may take two levels for each of its own.
constexpr int kMaxNesting = 3 * kMaxExprDepth;

class Lexer {
 public:
  Lexer(std::string_view text, const std::string* file) : text_(text), file_(file) {}

  std::vector<Token> run() {
    if (text_.starts_with("\xEF\xBB\xBF")) at_ = 3;
    while (at_ < text_.size()) step();
    add(Kind::End, "");
    return std::move(tokens_);
  }

 private:
  char ahead(size_t distance = 0) const { return at_ + distance < text_.size() ? text_[at_ + distance] : '\0'; }
  void add(Kind kind, std::string_view text) { tokens_.push_back({kind, std::string(text), {}, line_}); }
  [[noreturn]] void fail(const std::string& message) const { throw KernelError({file_, line_}, message); }

  std::string_view take_while(bool (*belongs)(char)) {
    const size_t start = at_;
    while (at_ < text_.size() && belongs(text_[at_])) ++at_;
    return text_.substr(start, at_ - start);
  }

  /// The digits after a point, if both follow.
  std::string_view take_fraction() {
    if (ahead() != '.' || !is_digit(ahead(1))) return {};
    ++at_;
    return take_while(is_digit);
  }

  void step() {
    const char c = ahead();
    if (c == ' ' || c == '\t' || c == '\r') {
      ++at_;
    } else if (c == '#') {
      take_while([](char next) { return next != '\n'; });
    } else if (c == '\n' || c == ';') {
      if (open_brackets_ == 0 || c == ';') add(Kind::LineEnd, "");
      line_ += c == '\n' ? 1 : 0;
      ++at_;
    } else if (is_digit(c)) {
      number();
    } else if (c == '"') {
      add(Kind::String, quoted());
    } else if (c == '`') {
      add(Kind::QuotedName, quoted());
      tokens_.back().suffix = take_fraction();
    } else if (is_letter(c)) {
      add(Kind::Word, take_while([](char next) { return is_letter(next) || is_digit(next); }));
      tokens_.back().suffix = take_fraction();
    } else {
      symbol();
    }
  }

  void number() {
    const size_t start = at_;
    take_while(is_digit);
    bool is_real = !take_fraction().empty();
    const size_t sign = ahead(1) == '+' || ahead(1) == '-' ? 1 : 0;
    if (ahead() == 'e' && is_digit(ahead(1 + sign))) {
      at_ += 1 + sign;
      take_while(is_digit);
      is_real = true;
    }
    add(is_real ? Kind::Real : Kind::Integer, text_.substr(start, at_ - start));
  }

  std::string quoted() {
    const char mark = text_[at_++];
    std::string contents;
    while (ahead() != mark) {
      if (at_ >= text_.size() || ahead() == '\n') fail(format("a {} is never closed", std::string(1, mark)));
      const char c = text_[at_++];
      contents += c == '\\' ? escape(mark) : c;
    }
    ++at_;
    return contents;
  }

  char escape(char mark) {
    const char c = ahead();
    if (c == mark || c == '\\' || c == 'n') {
      ++at_;
      return c == 'n' ? '\n' : c;
    }
    const std::array<char, 2> digits = {ahead(1), ahead(2)};
    unsigned char byte = 0;
    if (c != 'x' || std::from_chars(digits.begin(), digits.end(), byte, 16).ptr != digits.end()) {
      fail("a backslash must come before a quote, a backslash, `n`, or `x` and two hexadecimal digits");
    }
    at_ += 3;
    return static_cast<char>(byte);
  }

  void symbol() {
    constexpr std::array<std::string_view, 10> kPairs = {"..", "->", "+:", "//", "<<", ">>", "<=", ">=", "==", "!="};
    constexpr std::string_view kSingles = "()[]{}<>,:=+-*/%&|^@?";
    const char c = ahead();
    const bool is_pair = std::find(kPairs.begin(), kPairs.end(), text_.substr(at_, 2)) != kPairs.end();
    if (!is_pair && kSingles.find(c) == std::string_view::npos) {
      fail(format("the character with code {} has no meaning here", static_cast<int>(c)));
    }
    if (c == '(' || c == '[') ++open_brackets_;
    if ((c == ')' || c == ']') && open_brackets_ > 0) --open_brackets_;
    add(Kind::Symbol, text_.substr(at_, is_pair ? 2 : 1));
    at_ += tokens_.back().text.size();
  }

  std::string_view text_;
  const std::string* file_;
  size_t at_ = 0;
  int line_ = 1;
  size_t open_brackets_ = 0;  ///< Within which a line may go on.
  std::vector<Token> tokens_;
};

}  // namespace

Tokens::Tokens(std::string_view text) : file_(SourceLoc::at("<ir>", 1).file), tokens_(Lexer(text, file_).run()) {}

const Token& Tokens::take() {
  const Token& token = peek();
  if (token.kind != Kind::End) ++next_;
  return token;
}

const Token& Tokens::take(Kind kind, std::string_view what) {
  if (peek().kind != kind) fail_expecting(what);
  return take();
}

const Token& Tokens::take_name() {
  if (!peek().is_name() || (peek().kind == Kind::Word && is_reserved(peek().text))) fail_expecting("a name");
  return take();
}

bool Tokens::accept(std::string_view spelling) {
  if (!peek().is(spelling)) return false;
  ++next_;
  return true;
}

void Tokens::expect(std::string_view spelling) {
  if (!accept(spelling)) fail_expecting(format("`{}`", spelling));
}

// libc++ has no from_chars for doubles, and strtod takes its decimal point from the locale, so it is given none.
std::optional<double> read_real(std::string_view digits) {
  std::string mantissa(digits.substr(0, digits.find_first_of("eE")));
  std::string_view power = digits.substr(std::min(mantissa.size() + 1, digits.size()));
  if (power.starts_with('+')) power.remove_prefix(1);
  int exponent = 0;
  if (!power.empty() && std::from_chars(power.data(), power.data() + power.size(), exponent).ec != std::errc())
    return std::nullopt;
  const size_t point = std::min(mantissa.find('.'), mantissa.size());
  const int64_t decimals = std::ssize(mantissa.erase(point, 1)) - static_cast<int64_t>(point);
  const double value = std::strtod(format("{}e{}", mantissa, exponent - decimals).c_str(), nullptr);
  const bool vanished = value == 0 && mantissa.find_first_of("123456789") != std::string::npos;
  return std::isinf(value) || vanished ? std::nullopt : std::optional(value);
}

void Tokens::skip_line_ends() {
  while (peek().kind == Kind::LineEnd) ++next_;
}

int64_t Tokens::integer(int64_t lowest, int64_t highest) {
  std::string digits = accept("-") ? "-" : "";
  digits += take(Kind::Integer, "an integer").text;
  int64_t value = 0;
  const std::errc error = std::from_chars(digits.data(), digits.data() + digits.size(), value).ec;
  if (error != std::errc() || value < lowest || value > highest) {
    fail(format("{} must lie from {} to {}", digits, lowest, highest));
  }
  return value;
}

void Tokens::fail(const std::string& message) const { throw KernelError(here(), message); }

void Tokens::fail_expecting(std::string_view what) const {
  const Token& token = peek();
  const std::string found = token.kind == Kind::End       ? "the end of the text"
                            : token.kind == Kind::LineEnd ? "the end of the line"
                                                          : format("`{}`", token.text);
  fail(format("expected {}, but found {}", what, found));
}

Tokens::Nesting::Nesting(Tokens& tokens) : tokens_(tokens) {
  if (tokens.depth_ >= kMaxNesting) tokens.fail("the text is nested too deeply");
  ++tokens.depth_;
}

}  // namespace tw::syntax
