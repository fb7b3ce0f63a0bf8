// Shared libraries that are found at run time.
#pragma once

#include <string>

namespace tw::runtime {

/// Stays loaded for the life of the process, and adds nothing to its global symbols. Failures throw CallError.
class Library {
 public:
  explicit Library(const std::string& path);

  template <class Function>
  void find(Function*& function, const std::string& name) const {
    function = reinterpret_cast<Function*>(address_of(name));
  }

 private:
  void* address_of(const std::string& name) const;

  void* handle_;
};

/// Identifies the machine code of this very library, whatever its file's name or date.
std::string build_id();

}  // namespace tw::runtime
