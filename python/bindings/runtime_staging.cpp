// Calls that are prepared now and made by another program: XLA's, or the C that an export writes.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "export/export.h"
#include "runtime/xla.h"
#include "runtime_arguments.h"

namespace tw::python {
namespace {

using namespace tw::runtime;

void bind_xla(nb::module_& m) {
  nb::class_<StagedCall>(m, "StagedCall")
      .def("__init__",
           [](StagedCall* self, ExecutableRef executable, const nb::tuple& inputs) {
             ArgumentReader reader;
             std::vector<Argument> arguments;
             for (nb::handle input : inputs) arguments.push_back(reader.read(input));
             new (self) StagedCall(std::move(executable), std::move(arguments));
           })
      .def_prop_ro("breaches", &StagedCall::breaches)
      .def_prop_ro("results", [](const StagedCall& call) {
        nb::list results;
        for (const auto& [type, shape] : call.results()) results.append(nb::make_tuple(shape, to_string(type)));
        return results;
      });
  m.def("enrol_with_xla", &xla::enrol);
  m.def("xla_handler", [](bool on_gpu) {
    return nb::steal(PyCapsule_New(xla::handler(on_gpu ? Device::Kind::Cuda : Device::Kind::Cpu), nullptr, nullptr));
  });
}

void bind_export(nb::module_& m) {
  using namespace tw::exporting;
  nb::class_<Image>(m, "ExportedImage").def("__init__", [](Image* self, const Function& plan, const nb::bytes& cubin) {
    new (self) Image{plan, {cubin.c_str(), cubin.size()}};
  });
  nb::class_<Build>(m, "ExportedBuild").def(nb::init<Target, std::vector<Image>>());
  m.def("export_as_c", [](const std::string& name, const std::string& version, std::vector<Build> builds) {
    const Files files = write_c(name, version, std::move(builds));
    return nb::make_tuple(files.header, files.source);
  });
}

}  // namespace

void bind_staging(nb::module_& m) {
  bind_xla(m);
  bind_export(m);
}

}  // namespace tw::python
