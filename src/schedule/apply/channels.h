// Between a schedule's channels and roles, and the operations that stand for them in the IR.
#pragma once

#include "ir/stmt.h"
#include "schedule/schedule.h"

namespace tw {

/// Of the array that a channel's operations take as their first operand.
std::string handle_name(const Channel& channel);

/// The call, if `s` is an acquire, a commit, a wait or a release; else null.
Expr channel_operation(const Stmt& s);
const Channel& channel_of(const Expr& operation, const Schedule& schedule);

/// Roles take their warps in order.
Team team_of(std::string_view role, const Schedule& schedule);
/// If not, one thread does all of a producer's work.
bool uses_cp_async(std::string_view role, const Schedule& schedule);

}  // namespace tw
