// The text form of the IR. What is printed parses back to a program that prints the same.
#pragma once

#include "ir/function.h"

namespace tw {

struct PrintOptions {
  bool locations = false;  ///< Follow each statement with its source position.
  bool bodies = true;      ///< Without the kernels' bodies, a lowered function is just its launch plan.
};

/// Names are made unique in order of appearance, so the text does not depend on what else the process has built.
std::string print(const Function& function, const PrintOptions& options = {});
std::string print(const Stmt& s);

/// Throws KernelError, with a position in `text`, for anything that is not a well-formed function.
Function parse_function(std::string_view text);

}  // namespace tw
