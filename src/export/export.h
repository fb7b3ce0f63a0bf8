// A compiled program as a C header and source, which need only the CUDA driver.
#pragma once

#include "ir/function.h"
#include "target/target.h"

namespace tw::exporting {

/// One variant of the program.
struct Image {
  Function plan;
  std::string cubin;
};

/// The program for one kind of GPU.
struct Build {
  Target gpu;
  std::vector<Image> variants;  ///< A call takes the first whose assumptions it keeps. The last has none.
};

struct Files {
  std::string header;
  std::string source;  ///< Includes the header as "<name>.h". Both are valid C11 and C++11.
};

/// The C function `name` makes the checks, the choice of a variant and the launches that the runtime would.
/// Throws std::invalid_argument if C cannot have a function of that name.
Files write_c(const std::string& name, const std::string& version, std::vector<Build> builds);

}  // namespace tw::exporting
