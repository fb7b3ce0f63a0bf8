// Types, sizes and text, as the exported C writes them.
#pragma once

#include "ir/visit.h"

namespace tw::exporting {

/// Of a scalar parameter. A float that C lacks is passed as its bits.
std::string c_type(Type type);

/// An int64_t expression with the value that `evaluate` gives. Throws KernelError if that has none.
std::string c_value(const Expr& e, Callback<std::string(const Expr& var)> name_of);

/// The initialiser of an array of unsigned char.
std::string c_bytes(std::string_view bytes);

}  // namespace tw::exporting
