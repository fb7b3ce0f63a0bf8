// Shared libraries that are found at run time.
#pragma once

#include <string>

namespace tw::runtime {

/// Stays loaded until `unload`, and adds nothing to its global symbols. Failures throw CallError.
class Library {
 public:
  explicit Library(const std::string& path);

  template <class Function>
  void find(Function*& function, const std::string& name) const {
    function = reinterpret_cast<Function*>(address_of(name));
  }

  /// Nothing that was found in it may be used afterwards.
  void unload() const;

 private:
  void* address_of(const std::string& name) const;

  void* handle_;
};

/// A digest of the sources that this library was built from. The build writes its definition.
std::string build_id();

}  // namespace tw::runtime
