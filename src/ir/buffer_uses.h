// Which buffers a piece of code concerns.
#pragma once

#include "ir/visit.h"

namespace tw {

/// The storage that `s` writes and does not itself declare.
BufferSet outer_writes(const Stmt& s);

/// Does `s` name `storage`, or a view of it? Its declaration does not count.
bool mentions(const Stmt& s, const Buffer& storage);

/// All the storage of which that is so.
BufferSet mentioned_in(const Stmt& s);

/// Does `s` name an element of a fragment? A Parallel loop that does needs a table.
bool touches_fragment(const Stmt& s);

}  // namespace tw
