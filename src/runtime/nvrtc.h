// NVIDIA's compiler library: CUDA C++ to machine code, with no GPU, driver or host compiler.
#pragma once

#include <string>
#include <vector>

namespace tw::runtime {

struct NvrtcResult {
  bool succeeded = false;
  std::string log;
  std::string cubin;
  std::string ptx;
};

/// `libraries` are loaded in order, and the last is NVRTC itself. Any number of threads may compile at once.
NvrtcResult run_nvrtc(const std::vector<std::string>& libraries, const std::string& source,
                      const std::string& file_name, const std::vector<std::string>& options);

}  // namespace tw::runtime
