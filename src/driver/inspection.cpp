#include "driver/inspection.h"

#include <cstdio>
#include <cstdlib>
#include <sstream>

#include "ir/text.h"
#include "ir/verify.h"

namespace tw {
namespace {

Function alone(const Kernel& kernel, const Context& context) {
  Function function = context.function;
  function.kernels = {kernel};
  return function;
}

}  // namespace

void print_if_asked(std::string_view pass, const Kernel& kernel, const Context& context, const Schedule* schedule) {
  const char* wanted = std::getenv("TILEWRIGHT_PRINT_AFTER");
  if (wanted == nullptr) return;
  if (std::string_view(wanted) != "all" && format(",{},", wanted).find(format(",{},", pass)) == std::string::npos)
    return;
  std::string text = format("# after {}\n", pass);
  std::istringstream lines(schedule != nullptr ? to_string(*schedule) : "");
  for (std::string line; std::getline(lines, line);) text += format("# schedule: {}\n", line);
  std::fputs((text + print(alone(kernel, context)) + "\n").c_str(), stderr);
}

void verify_if_asked(std::string_view pass, const Kernel& kernel, const Context& context) {
  const char* wanted = std::getenv("TILEWRIGHT_VERIFY");
  if (wanted == nullptr || std::string_view(wanted) != "1") return;
  const Function function = alone(kernel, context);
  try {
    verify(function, Level::Tile);
    const std::string text = print(function);
    if (print(parse_function(text)) != text) throw KernelError(kernel.loc, "its text parses to another program");
  } catch (const KernelError& error) {
    throw InternalError(format("pass {} left, at {}: {}", pass, error.loc, error.what()));
  }
}

}  // namespace tw
