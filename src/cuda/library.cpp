#include "cuda/library.h"

#include <algorithm>

#include "cuda/names.h"
#include "ir/diagnostics.h"

namespace tw::cuda {
namespace {

constexpr std::string_view kNamespace = "tw::", kInline = "__device__ __forceinline__ ";
constexpr size_t kTableColumns = 16;

struct Helper {
  std::string_view name;
  int first_sm;
  std::string_view text;
};

constexpr Helper kHelpers[] = {
#define TW_HELPER(name, first_sm, text) {#name, first_sm, text},
#include "cuda/helpers.def"
#undef TW_HELPER
};

struct TypeName {
  std::string_view name;
  std::string_view meaning;  ///< If `is_struct`, the type of its bits.
  bool is_struct = false;
  std::string_view toolkit_type;
  std::string_view header;
};

// NVRTC has no <stdint.h>. The integers agree with it, so that nvcc takes them as repeats.
constexpr TypeName kTypeNames[] = {
    {"int8_t", "signed char"},
    {"uint8_t", "unsigned char"},
    {"int16_t", "short"},
    {"uint16_t", "unsigned short"},
    {"int32_t", "int"},
    {"uint32_t", "unsigned"},
    {"int64_t", "long"},
    {"uint64_t", "unsigned long"},
    {"uchar", "unsigned char"},
    {"ushort", "unsigned short"},
    {"uint", "unsigned"},
    {"half_t", "unsigned short", true, "__half", "cuda_fp16.h"},
    {"bfloat16_t", "unsigned short", true, "__nv_bfloat16", "cuda_bf16.h"},
    {"fp8_e4_t", "unsigned char", true, "__nv_fp8_e4m3", "cuda_fp8.h"},
    {"fp8_e5_t", "unsigned char", true, "__nv_fp8_e5m2", "cuda_fp8.h"},
    {"fp8_e8_t", "unsigned char", true},
    {"fp4_e2_t", "unsigned char", true},
    {"CUtensorMap", "struct CUtensorMap_st"},
};

// NVRTC declares these by itself, but nvcc does not.
constexpr std::pair<std::string_view, std::string_view> kSystemCalls[] = {
    {"printf", R"(extern "C" __host__ __device__ int printf(const char*, ...);)"},
    {"__assertfail",
     R"(extern "C" __device__ void __assertfail(const char*, const char*, unsigned, const char*, size_t);)"},
};

// TileLang's headers define these, and imported source is written to follow those.
constexpr std::pair<std::string_view, std::string_view> kMacros[] = {
    {"TL_DEVICE", "__device__ __forceinline__"},
    {"TL_DEVICE_NOINLINE", "__device__ __noinline__"},
};

struct Mentions {
  std::set<std::string_view> helpers;
  std::set<std::string_view> others;

  void add(std::string_view text) {
    for_each_word(text, [&](size_t position, std::string_view word) {
      (text.substr(0, position).ends_with(kNamespace) ? helpers : others).insert(word);
    });
  }
};

std::string replace_all(std::string text, std::string_view old_text, std::string_view new_text) {
  for (size_t at = text.find(old_text); at != std::string::npos; at = text.find(old_text, at + new_text.size())) {
    text.replace(at, old_text.size(), new_text);
  }
  return text;
}

/// The helpers that `mentions` asks for, which it extends with what those mention.
std::string needed_helpers(Mentions& mentions, const Target& target) {
  std::string text;
  for (auto helper = std::rbegin(kHelpers); helper != std::rend(kHelpers); ++helper) {
    if (helper->first_sm > target.sm() || mentions.helpers.erase(helper->name) == 0) continue;
    mentions.add(helper->text);
    text.insert(0, replace_all(std::string(helper->text), "INLINE ", kInline) + "\n");
  }
  return text;
}

}  // namespace

void Library::define(const std::string& definition) {
  if (defined_.insert(definition).second) definitions_ += "\n" + definition + "\n";
}

std::string Library::function(std::string_view result, std::string_view name, std::string_view parameters,
                              const std::vector<std::string>& statements, std::string_view head) {
  define(format("{}{}{} {}({}) {\n  {}\n}", head, kInline, result, name, parameters, join(statements, "\n  ")));
  return format("{}{}", kNamespace, name);
}

std::string Library::table(const std::vector<int64_t>& values) {
  const auto found = std::find(tables_.begin(), tables_.end(), values);
  const std::string name = format("table_{}", found - tables_.begin());
  if (found == tables_.end()) {
    tables_.push_back(values);
    std::string rows;
    for (size_t i = 0; i < values.size(); ++i)
      rows += format("{}{},", i % kTableColumns == 0 ? "\n    " : " ", values[i]);
    define(format("static __device__ constexpr int {}[] = {{}\n};", name, rows));
  }
  return format("{}{}", kNamespace, name);
}

std::string Library::preamble(std::string_view code) const {
  Mentions mentions;
  mentions.add(code);
  mentions.add(definitions_);
  const std::string helpers = needed_helpers(mentions, target_) + definitions_;

  std::set<std::string_view> headers;
  std::string types;
  for (const TypeName& type : kTypeNames) {
    const bool is_toolkits = toolkit_types_ && !type.header.empty();
    if (is_toolkits) headers.insert(type.header);
    if (!mentions.others.contains(type.name)) continue;
    types += type.is_struct && !is_toolkits
                 ? format("struct {} { {} bits; };\n", type.name, type.meaning)
                 : format("using {} = {};\n", type.name, is_toolkits ? type.toolkit_type : type.meaning);
  }

  for (const auto& [name, declaration] : kSystemCalls) {
    if (mentions.others.contains(name)) types += format("#ifndef __CUDACC_RTC__\n{}\n#endif\n", declaration);
  }

  for (const auto& [name, meaning] : kMacros) {
    if (mentions.others.contains(name)) types += format("#ifndef {}\n#define {} {}\n#endif\n", name, name, meaning);
  }

  std::string text;
  for (const std::string_view header : headers) text += format("#include <{}>\n", header);
  if (!headers.empty()) text += "\n";
  if (!types.empty()) text += types + "\n";
  if (!helpers.empty())
    text += format("namespace tw {\n{}\n}  // namespace tw\n\n", replace_all(helpers, kNamespace, ""));
  return text;
}

}  // namespace tw::cuda
