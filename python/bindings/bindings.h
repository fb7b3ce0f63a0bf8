// One function for each area of the core. Bindings only convert and forward.
#pragma once

#include <nanobind/nanobind.h>

namespace tw::sim {
struct Options;
}  // namespace tw::sim

namespace tw::python {

namespace nb = nanobind;

void bind_ir(nb::module_& core);
void bind_ir_expressions(nb::module_& m);  ///< Part of `bind_ir`.
void bind_simulator(nb::module_& core);    ///< After `bind_ir`, whose translation of errors it refines.

/// For one call, from the present `tilewright.simulate`. Takes the GIL when it needs it.
sim::Options simulation_options();
void bind_compiler(nb::module_& m);
void bind_explain(nb::module_& m);
void bind_runtime(nb::module_& m);
void bind_launcher(nb::module_& m);  ///< Part of `bind_runtime`.

}  // namespace tw::python
