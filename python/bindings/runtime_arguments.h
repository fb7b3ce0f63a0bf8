// Python objects as the runtime's arguments.
#pragma once

#include <list>
#include <vector>

#include "bindings.h"
#include "runtime/argument.h"

namespace tw::python {

/// Keeps alive whatever the arguments that it has read point into.
class ArgumentReader {
 public:
  runtime::Argument read(nb::handle object);
  /// For a tensor that was just allocated, and so is no lazy view.
  runtime::Argument read_new(nb::handle object);

 private:
  runtime::Argument read_described(nb::handle object);
  runtime::Argument read_capsule(nb::handle object, nb::handle capsule);
  runtime::Argument from_dlpack(nb::handle object, const void* dlpack_tensor);
  std::string_view keep_text(nb::object text);

  std::vector<nb::object> objects_;
  std::list<std::vector<int64_t>> sizes_;
};

/// The stream on which the framework that owns `tensor` is now working.
void* current_stream(nb::handle tensor, int device);

/// Tells its framework that a kernel has written to `tensor`.
void note_write(nb::handle tensor);

/// Might `object` stand for a tensor in a program that its framework is tracing? Cheap, as it goes by the class.
bool may_be_traced(nb::handle object);

// Parts of `bind_runtime`.
void bind_staging(nb::module_& m);
void bind_guards(nb::module_& m);

/// tilewright.frameworks, which knows what only Python can.
nb::module_ frameworks();

}  // namespace tw::python
