#include "arith/spans.h"

#include "ir/buffer_uses.h"

namespace tw {
namespace {

Spans spans_in_member(const Stmt& s, const Scope& scope) {
  Spans spans;
  const auto take_all_of_it = [&](const Buffer& storage) {
    if (storage->space != Space::Global) spans.insert_or_assign(storage, Span{s, scope});
  };
  if (as<Parallel>(s)) {
    for (const Buffer& storage : mentioned_in(s)) take_all_of_it(storage);
    return spans;
  }
  map_bodies(s, scope, [&](const Stmt& body, const Scope& inner) {
    Spans found = spans_in(body, inner);
    spans.merge(found);
    for (const auto& in_both_arms : found) take_all_of_it(in_both_arms.first);
    return body;
  });
  for_own_exprs(s, [&](const Expr& own) {
    walk(own, [&](const Expr& e) {
      if (is_access(e)) take_all_of_it(storage_of(e->buffer));
    });
  });
  return spans;
}

}  // namespace

Spans spans_in(const Stmt& body, const Scope& scope) {
  struct Run {
    Stmts::const_iterator first;
    Stmts::const_iterator last;
    Scope scope;
  };
  const Stmts members = statements_of(body);
  std::map<Buffer, Run, ByAge> runs;
  Spans spans;
  Scope running = scope;
  for (auto member = members.begin(); member != members.end(); running.pass(*member++)) {
    Spans found = spans_in_member(*member, running);
    for (const auto& entry : found)
      runs.try_emplace(entry.first, Run{member, member, running}).first->second.last = member;
    spans.merge(found);
  }
  for (const auto& [storage, run] : runs) {
    if (run.first != run.last) spans.at(storage) = {seq({run.first, run.last + 1}), run.scope};
  }
  return spans;
}

}  // namespace tw
