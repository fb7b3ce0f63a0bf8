// What lowering took for granted about a call, one fact at a time. A call that breaks some gets a variant without
// those.
#pragma once

#include "ir/function.h"

namespace tw {

struct Assumption {
  enum class Kind : uint8_t {
    Aligned,   ///< The tensor starts on 16 bytes.
    Disjoint,  ///< The tensor overlaps no other, unless both are only read.
    Holds,     ///< A condition on the sizes.
  };

  Kind kind;
  int param = -1;  ///< The tensor's position.
  Expr condition;

  /// Words for a call that breaks it, such as "A unaligned". Options::waived knows it by these.
  std::string breach(const Function& function) const;
};

/// What a caller waives who cannot lend memory for the length of a call. Only repacked operands then go.
inline constexpr const char* kNoWorkspace = "no workspace";
/// How the names of their scratch buffers end.
inline constexpr const char* kRepacked = "_repacked";

/// In an order that the function's text form keeps.
std::vector<Assumption> assumptions_of(const Function& lowered);

}  // namespace tw
