// One function for each area of the core. Bindings only convert and forward.
#pragma once

#include <nanobind/nanobind.h>

namespace tw::python {

namespace nb = nanobind;

void bind_ir(nb::module_& core);
void bind_ir_expressions(nb::module_& m);  ///< Part of `bind_ir`.

}  // namespace tw::python
