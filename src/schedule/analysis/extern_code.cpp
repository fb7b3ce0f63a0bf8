#include "schedule/analysis/extern_code.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "ir/visit.h"

namespace tw {
namespace {

/// The ways in which CUDA C++, and PTX within it, name the grid, meet other threads, or wait for them.
constexpr auto kTelltales = std::to_array<std::string_view>({"blockIdx", "blockDim", "gridDim",  "cooperative_groups",
                                                             "while",    "goto",     "volatile", "ctaid",
                                                             "nctaid",   "ntid",     "bar",      "barrier",
                                                             "mbarrier", "membar",   "fence",    "setmaxnreg",
                                                             "exit",     "atom",     "red",      "griddepcontrol",
                                                             "smid"});
constexpr auto kTelltalePrefixes = std::to_array<std::string_view>(
    {"__syncthreads", "__barrier", "__mbarrier", "__threadfence", "__cluster", "__nv_atomic", "__nv_cluster", "atomic",
     "cluster_", "clusterid", "ncluster", "cudaGridDependency", "cudaTriggerProgrammatic"});

bool is_telltale(std::string_view word) {
  return std::find(kTelltales.begin(), kTelltales.end(), word) != kTelltales.end() ||
         std::any_of(kTelltalePrefixes.begin(), kTelltalePrefixes.end(),
                     [&](std::string_view prefix) { return word.starts_with(prefix); });
}

bool is_in_word(char c) { return c == '_' || std::isalnum(static_cast<unsigned char>(c)) != 0; }

/// What a piece of source says, outside its comments.
struct Reading {
  std::set<std::string, std::less<>> words;
  std::string telltale;      ///< The first.
  bool hides_words = false;  ///< It may paste or escape them.
  bool includes = false;     ///< A header that is not the toolkit's or the C library's.

  explicit Reading(std::string source) {
    for (size_t at = 0; (at = source.find("\\\n", at)) != std::string::npos;) source.erase(at, 2);
    char quote = 0;
    std::string_view previous;
    for (std::string_view rest = source; !rest.empty();) {
      size_t length = 1;
      if (is_in_word(rest.front())) {
        length = std::find_if_not(rest.begin(), rest.end(), is_in_word) - rest.begin();
        const std::string_view word = rest.substr(0, length);
        // `asm volatile` and `__asm__ volatile` read no memory that another thread writes.
        const bool marks_asm = word == "volatile" && previous.find("asm") != std::string_view::npos;
        if (telltale.empty() && is_telltale(word) && !marks_asm) telltale = word;
        if (word == "include") includes |= !is_standard(rest.substr(length));
        words.emplace(previous = word);
      } else if (quote != 0 && rest.front() == '\\') {
        length = 2;
        hides_words |= rest.size() > 1 && (rest[1] == 'x' || std::isdigit(static_cast<unsigned char>(rest[1])) != 0);
      } else if (rest.front() == '"' && previous != "R") {
        quote = quote == 0 ? '"' : '\0';
      } else if (quote == 0 && (rest.starts_with("//") || rest.starts_with("/*"))) {
        length = rest[1] == '/' ? rest.find('\n') : std::min(rest.find("*/", 2), rest.size()) + 2;
      } else {
        hides_words |= rest.starts_with("##") || rest.front() == '"';
      }
      rest.remove_prefix(std::min(length, rest.size()));
    }
  }

  static bool is_standard(std::string_view rest) {
    constexpr auto kHeaders = std::to_array<std::string_view>(
        {"<cuda_", "<cuda.h", "<cuda/std/", "<math", "<cmath", "<std", "<cstd", "<cfloat", "<float", "<climits"});
    rest.remove_prefix(std::min(rest.find_first_not_of(" \t"), rest.size()));
    return std::any_of(kHeaders.begin(), kHeaders.end(),
                       [&](std::string_view start) { return rest.starts_with(start); });
  }
};

std::string why_opaque(const Expr& call, const Reading& source) {
  const std::string name = format("`{}`", call->text);
  const Reading called(call->text);
  if (!called.telltale.empty()) return format("{} may see the hardware's blocks and threads", name);
  const bool is_pure = call->purity == Purity::Pure;
  const auto leaves_block = [](const Expr& e) {
    return e->op == Op::Address ? e->buffer->space == Space::Global : e->type.bits() == 64;
  };
  if (!is_pure && std::any_of(call->args.begin(), call->args.end(), leaves_block))
    return format("{} gets a way into global memory", name);
  if (source.includes) return format("{} may run code from a header", name);
  if (source.hides_words) return "the imported source builds words from parts";
  const auto is_spelt = [&](const std::string& word) { return source.words.contains(word); };
  // One that the source does not spell is CUDA's own.
  if (std::none_of(called.words.begin(), called.words.end(), is_spelt))
    return is_pure ? "" : format("{} is not in the imported source", name);
  return source.telltale.empty() ? "" : format("the imported source spells `{}`", source.telltale);
}

}  // namespace

std::string why_opaque(const Kernel& kernel) {
  if (!contains_op(kernel.body, {Op::Extern})) return {};
  const Reading source(kernel.imported_source);
  std::string why;
  walk_exprs(kernel.body, [&](const Expr& e) {
    if (e->op == Op::Extern && why.empty()) why = why_opaque(e, source);
  });
  return why;
}

}  // namespace tw
