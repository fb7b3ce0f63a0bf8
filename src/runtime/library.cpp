#include "runtime/library.h"

#include <dlfcn.h>

#include "runtime/argument.h"

namespace tw::runtime {

Library::Library(const std::string& path) : handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) throw CallError(dlerror());
}

void Library::unload() const { dlclose(handle_); }

void* Library::address_of(const std::string& name) const {
  void* address = dlsym(handle_, name.c_str());
  if (address == nullptr) throw CallError(dlerror());
  return address;
}

}  // namespace tw::runtime
