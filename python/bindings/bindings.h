// One function for each area of the core. Bindings only convert and forward.
#pragma once

#include <nanobind/nanobind.h>

namespace tw::python {

namespace nb = nanobind;

}  // namespace tw::python
