// Devices, the device compiler, the disk cache and the loaders.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "runtime/cache.h"
#include "runtime/driver.h"
#include "runtime/executable.h"
#include "runtime/library.h"
#include "runtime/nvrtc.h"
#include "runtime/thread_pool.h"
#include "runtime_arguments.h"

namespace tw::python {
namespace {

using namespace tw::runtime;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
nb::bytes to_bytes(const std::string& bytes) { return nb::bytes(bytes.data(), bytes.size()); }

nb::object to_list(const std::optional<Sections>& sections) {
  if (!sections) return nb::none();
  nb::list list;
  for (const std::string& section : *sections) list.append(to_bytes(section));
  return list;
}

nb::list to_lists(const std::vector<Sections>& entries) {
  nb::list lists;
  for (const Sections& entry : entries) lists.append(to_list(entry));
  return lists;
}

void bind_devices(nb::module_& m) {
  nb::class_<Gpu>(m, "Gpu")
      .def_ro("name", &Gpu::name)
      .def_ro("sm", &Gpu::sm)
      .def_ro("sm_count", &Gpu::sm_count)
      .def_ro("shared_bytes_per_block", &Gpu::shared_bytes_per_block);
  m.def("list_gpus", &list_gpus);
  m.def("current_gpu", &current_gpu);
  m.def("driver_version", &driver_version);

  nb::class_<NvrtcResult>(m, "NvrtcResult")
      .def_ro("succeeded", &NvrtcResult::succeeded)
      .def_prop_ro("log", [](const NvrtcResult& result) { return to_bytes(result.log); })
      .def_prop_ro("ptx", [](const NvrtcResult& result) { return to_bytes(result.ptx); })
      .def_prop_ro("cubin", [](const NvrtcResult& result) { return to_bytes(result.cubin); });
  m.def("run_nvrtc", &run_nvrtc, WithoutGil());
}

void bind_cache(nb::module_& m) {
  m.def("build_id", &build_id);
  m.def("usable_cores", &usable_cores);
  nb::class_<DiskCache::Claim>(m, "Claim").def("release", &DiskCache::Claim::release);
  nb::class_<DiskCache>(m, "DiskCache")
      .def(
          "__init__",
          [](DiskCache* self, const nb::bytes& folder, int64_t max_bytes, const std::string& precious) {
            new (self) DiskCache(std::string(view_of(folder)), max_bytes, precious);
          },
          nb::arg("folder"), nb::arg("max_bytes"), nb::arg("precious") = "")
      .def("search", [](const DiskCache& cache, const Sections& prefixes) { return to_lists(cache.search(prefixes)); })
      .def_static("search_prebuilt",
                  [](const nb::bytes& folder, const Sections& prefixes) {
                    return to_lists(DiskCache::search_prebuilt(std::string(view_of(folder)), prefixes));
                  })
      .def("read", [](const DiskCache& cache, const nb::bytes& key) { return to_list(cache.read(view_of(key))); })
      .def_static("read_prebuilt",
                  [](const nb::bytes& folder, const nb::bytes& key) {
                    return to_list(DiskCache::read_prebuilt(std::string(view_of(folder)), view_of(key)));
                  })
      .def("write",
           [](const DiskCache& cache, const nb::bytes& key, const std::vector<nb::bytes>& parts) {
             Sections sections;
             for (const nb::bytes& part : parts) sections.emplace_back(view_of(part));
             return cache.write(view_of(key), sections);
           })
      .def("try_claim", [](const DiskCache& cache, const nb::bytes& key) { return cache.try_claim(view_of(key)); })
      .def("list",
           [](const DiskCache& cache) {
             nb::list entries;
             for (const DiskCache::Entry& entry : cache.list())
               entries.append(nb::make_tuple(to_bytes(entry.start_of_key), entry.bytes, entry.last_used));
             return entries;
           })
      .def("clear", &DiskCache::clear);
}

void bind_loaders(nb::module_& m) {
  using Outputs = std::vector<int>;
  const nb::class_<Executable> executable(m, "Executable");
  m.def("load_on_gpu", [](const Function& plan, const Outputs& outputs, const nb::bytes& cubin, int device) {
    const std::string_view image = view_of(cubin);
    const nb::gil_scoped_release unlocked;
    return load_on_gpu(Plan(plan, outputs), image, device);
  });
  m.def("offloaded", &offloaded);
  m.def("load_on_cpu", [](const Function& plan, const Outputs& outputs, const nb::bytes& path) {
    return load_on_cpu(Plan(plan, outputs), std::string(view_of(path)));
  });
}

}  // namespace

void bind_runtime(nb::module_& m) {
  bind_devices(m);
  bind_cache(m);
  bind_loaders(m);
  bind_launcher(m);
  bind_staging(m);
  bind_guards(m);
}

}  // namespace tw::python
