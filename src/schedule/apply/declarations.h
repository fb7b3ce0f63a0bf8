// Buffers on the chip are declared at the top of a kernel. These keep them there.
#pragma once

#include "ir/function.h"

namespace tw {

/// Declares each buffer on the chip that the body mentions and nothing declares.
void declare_new_buffers(Kernel& kernel);

/// Takes the declarations out of the body, for a pass that wraps the rest.
Stmt take_declarations(Kernel& kernel);

}  // namespace tw
