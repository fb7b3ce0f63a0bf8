#include "runtime/nvrtc.h"

#include <memory>

#include "ir/diagnostics.h"
#include "runtime/argument.h"
#include "runtime/library.h"

namespace tw::runtime {
namespace {

using Program = void*;

/// NVRTC hands out each of its products through a pair of functions.
std::string fetch(const Library& nvrtc, Program program, const std::string& product) {
  int (*get_size)(Program, size_t*) = nullptr;
  int (*get)(Program, char*) = nullptr;
  nvrtc.find(get_size, "nvrtcGet" + product + "Size");
  nvrtc.find(get, "nvrtcGet" + product);
  size_t size = 0;
  const bool has_size = get_size(program, &size) == 0;
  std::string bytes(size, '\0');
  if (!has_size || (size > 0 && get(program, bytes.data()) != 0)) throw CallError(format("NVRTC gave no {}", product));
  return bytes;
}

std::string up_to_nul(const std::string& text) { return text.substr(0, text.find('\0')); }

}  // namespace

NvrtcResult run_nvrtc(const std::vector<std::string>& libraries, const std::string& source,
                      const std::string& file_name, const std::vector<std::string>& options) {
  TW_CHECK(!libraries.empty());
  std::vector<Library> loaded(libraries.begin(), libraries.end());
  const Library& nvrtc = loaded.back();
  int (*create)(Program*, const char* source, const char* name, int headers, const char* const*, const char* const*);
  int (*compile)(Program, int option_count, const char* const* options);
  int (*destroy)(Program*);
  const char* (*explain)(int status);
  nvrtc.find(create, "nvrtcCreateProgram");
  nvrtc.find(compile, "nvrtcCompileProgram");
  nvrtc.find(destroy, "nvrtcDestroyProgram");
  nvrtc.find(explain, "nvrtcGetErrorString");

  Program program = nullptr;
  if (const int status = create(&program, source.c_str(), file_name.c_str(), 0, nullptr, nullptr)) {
    throw CallError(format("NVRTC could not start: {}", explain(status)));
  }
  const std::unique_ptr<Program, int (*)(Program*)> owner(&program, destroy);

  std::vector<const char*> flags;
  for (const std::string& option : options) flags.push_back(option.c_str());
  const int status = compile(program, static_cast<int>(flags.size()), flags.data());
  const std::string log = up_to_nul(fetch(nvrtc, program, "ProgramLog"));
  if (status != 0) return {false, log.empty() ? explain(status) : log, {}, {}};
  return {true, log, fetch(nvrtc, program, "CUBIN"), up_to_nul(fetch(nvrtc, program, "PTX"))};
}

}  // namespace tw::runtime
