// How streams are gathered into transfers between memory and registers.
#pragma once

#include "lower/streams.h"

namespace tw {

/// Registers that stand for one stream or several, and the transfer that fills or empties them.
struct Staging {
  struct Member {
    Expr element;  ///< Of a stream.
    Expr place;    ///< Its register, over the loop's lanes.
  };

  Lanes lanes;   ///< One for each register: the loop's own, or more or fewer.
  Expr element;  ///< Over those lanes.
  Transfer transfer;
  std::vector<Member> members;
  bool is_read = false;
  bool is_written = false;
  Registers registers;
};

/// For the streams that can be moved wide. With `scalar_loads`, also for other reads of global memory.
std::vector<Staging> plan_staging(const std::vector<Stream>& streams, const Lanes& lanes, const Scope& scope,
                                  const Memory& memory, bool scalar_loads);

}  // namespace tw
