// Where in a kernel each buffer is used. Asking about one buffer in its span alone keeps a pass linear in the kernel.
#pragma once

#include "arith/scope.h"

namespace tw {

/// The shortest run of neighbouring statements, outside any Parallel loop, that holds every mention of some storage.
struct Span {
  Stmt stmts;
  Scope scope;  ///< Before the first.
};
using Spans = std::map<Buffer, Span, ByAge>;

/// Of the storage on the chip that `body` mentions.
Spans spans_in(const Stmt& body, const Scope& scope);

}  // namespace tw
