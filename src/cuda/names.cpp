#include "cuda/names.h"

#include <algorithm>
#include <array>

#include "ir/diagnostics.h"
#include "ir/math_functions.h"

namespace tw::cuda {
namespace {

constexpr std::string_view kKeywords = R"(
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class compl
    concept const consteval constexpr constinit const_cast continue co_await co_return co_yield decltype default delete
    do double dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable
    namespace new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast
    requires restrict return short signed sizeof static static_assert static_cast struct switch template this
    thread_local throw true try typedef typeid typename typeof union unsigned using virtual void volatile wchar_t while
    xor xor_eq)";

constexpr std::string_view kMentionedByKernels = R"(
    tw threadIdx blockIdx blockDim gridDim warpSize printf min max abs llabs fmin fminf fmax fmaxf fabs fabsf fma fmaf
    int8_t int16_t int64_t uint8_t uint16_t uint32_t uint64_t half_t bfloat16_t fp4_e2_t fp8_e4_t fp8_e5_t fp8_e8_t
    int2 int4 uint2 uint4 long2 ulong2 float2 float4 double2)";

// nvcc includes the host's C library in every file.
constexpr std::string_view kHostMacros = R"(
    linux unix errno stdin stdout stderr math_errhandling NULL EOF BUFSIZ NAN INFINITY MAXFLOAT NZERO M_E M_LOG2E
    M_LOG10E M_LN2 M_LN10 M_PI M_PI_2 M_PI_4 M_1_PI M_2_PI M_2_SQRTPI M_SQRT2 M_SQRT1_2 BIG_ENDIAN LITTLE_ENDIAN
    BYTE_ORDER MAX_INPUT MAX_CANON)";
constexpr std::array<std::string_view, 5> kHostMacroSuffixes = {"_MAX", "_MIN", "_WIDTH", "_BIT", "_VAL"};

std::string legal_identifier(std::string_view wanted) {
  std::vector<std::string_view> words;
  for_each_word(wanted, [&](size_t, std::string_view word) { words.push_back(word); });
  std::string name = join(words, "_");
  // The implementation owns the names that start with underscores.
  name.erase(0, name.find_first_not_of('_'));
  if (name.empty() || name.front() <= '9') name.insert(0, "v");
  const bool is_upper_case = std::none_of(name.begin(), name.end(), [](char c) { return c >= 'a'; });
  const auto has_suffix = [&](std::string_view suffix) { return name.ends_with(suffix); };
  if (is_upper_case && std::any_of(kHostMacroSuffixes.begin(), kHostMacroSuffixes.end(), has_suffix)) name += '_';
  return name;
}

}  // namespace

Names::Names() {
  for (const std::string_view words : {kKeywords, kMentionedByKernels, kHostMacros}) reserve(words);
  for (const MathFunction& function : math_functions()) reserve(format("{} {}f", function.name, function.name));
}

void Names::reserve(std::string_view text) {
  for_each_word(text, [&](size_t, std::string_view word) { taken_.emplace(word); });
}

void Names::reserve_macros(std::string_view source) {
  std::string_view previous;
  for_each_word(source, [&](size_t, std::string_view word) {
    if (previous == "define") taken_.emplace(word);
    previous = word;
  });
}

std::string Names::claim(std::string_view wanted) {
  const std::string stem = legal_identifier(wanted);
  int suffix = in_scope_[stem]++;
  std::string name = suffix == 0 ? stem : format("{}_{}", stem, suffix);
  while (!taken_.insert(name).second) name = format("{}_{}", stem, ++suffix);
  claimed_.emplace_back(name, stem);
  return name;
}

void Names::close_scope(size_t scope) {
  for (; claimed_.size() > scope; claimed_.pop_back()) {
    taken_.erase(claimed_.back().first);
    --in_scope_[claimed_.back().second];
  }
}

}  // namespace tw::cuda
