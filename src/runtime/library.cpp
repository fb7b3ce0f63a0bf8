#include "runtime/library.h"

#include <dlfcn.h>
#include <link.h>

#include <cstring>

#include "ir/diagnostics.h"
#include "ir/number.h"
#include "runtime/argument.h"

namespace tw::runtime {
namespace {

std::string find_build_id(const char* notes, size_t size) {
  for (const char* at = notes; at + sizeof(ElfW(Nhdr)) <= notes + size;) {
    ElfW(Nhdr) note;
    std::memcpy(&note, at, sizeof note);
    const char* contents = at + sizeof note + round_up(note.n_namesz, 4);
    if (note.n_type == NT_GNU_BUILD_ID) return {contents, note.n_descsz};
    at = contents + round_up(note.n_descsz, 4);
  }
  return {};
}

int search_own_notes(dl_phdr_info* object, size_t /*size*/, void* result) {
  const std::span segments(object->dlpi_phdr, object->dlpi_phnum);
  const uintptr_t here = reinterpret_cast<uintptr_t>(&search_own_notes) - object->dlpi_addr;
  bool is_ours = false;
  for (const auto& segment : segments) is_ours |= segment.p_type == PT_LOAD && here - segment.p_vaddr < segment.p_memsz;
  if (!is_ours) return 0;
  auto& id = *static_cast<std::string*>(result);
  for (const auto& segment : segments) {
    if (segment.p_type != PT_NOTE || !id.empty()) continue;
    id = find_build_id(reinterpret_cast<const char*>(object->dlpi_addr + segment.p_vaddr), segment.p_memsz);
  }
  return 1;
}

}  // namespace

Library::Library(const std::string& path) : handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) throw CallError(dlerror());
}

void* Library::address_of(const std::string& name) const {
  void* address = dlsym(handle_, name.c_str());
  if (address == nullptr) throw CallError(dlerror());
  return address;
}

std::string build_id() {
  std::string bytes, text;
  dl_iterate_phdr(search_own_notes, &bytes);
  TW_CHECK(!bytes.empty());
  for (unsigned char byte : bytes) text += {"0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
  return text;
}

}  // namespace tw::runtime
