// Runs passes on a kernel written as text.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <sstream>

#include "ir/text.h"
#include "ir/verify.h"
#include "target/context.h"

namespace tw {

using Pass = void (*)(Kernel&, const Context&);

struct PassSetup {
  std::string params = "A: float32[4096], B: float32[4096], I: int32[4096], n: int32";
  std::string grid = "4";
  int threads = 128;
  const char* arch = "sm_90a";
  Options options;
};

/// A function of one kernel, after `passes`. The first line of `body` is line 1.
struct Passed {
  Passed(const std::string& body, std::initializer_list<Pass> passes, const PassSetup& setup = {})
      : function(parse_function(format("function f({}) aligned disjoint { kernel k(bx < {}) threads(tid < {}) { {} } }",
                                       setup.params, setup.grid, setup.threads, body))) {
    const Context context{function, Target::cuda(setup.arch), setup.options, report};
    Kernel changed = kernel();
    for (const Pass pass : passes) pass(changed, context);
    function.kernels[0] = changed;
    verify(function, Level::Tile);
  }

  const Kernel& kernel() const { return function.kernels[0]; }

  /// The kernel's statements, but for declarations, on one line.
  std::string text() const {
    std::istringstream lines(print(function));
    std::string result;
    for (std::string line; std::getline(lines, line);) {
      if (!line.starts_with("    ")) continue;
      line.erase(0, line.find_first_not_of(' '));
      if (line.starts_with("shared ") || line.starts_with("fragment ") || line.starts_with("local ")) continue;
      const bool opens = result.empty() || result.ends_with('{') || line.starts_with('}');
      result += (result.empty() ? "" : opens ? " " : "; ") + line;
    }
    return result;
  }

  int64_t warnings() const {
    return std::count_if(report.remarks.begin(), report.remarks.end(),
                         [](const Remark& remark) { return remark.kind == Remark::Kind::Warning; });
  }

  Function function;
  Report report;
};

/// `body` as Passed::text spells it.
inline std::string spelled(const std::string& body, const PassSetup& setup = {}) {
  return Passed(body, {}, setup).text();
}

}  // namespace tw
