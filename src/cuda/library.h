// What stands before the kernels: the types and helper functions that they use, and no others.
#pragma once

#include <set>

#include "cuda/code.h"
#include "target/target.h"

namespace tw::cuda {

/// The helpers of helpers.def need no asking for: code that mentions `tw::name` gets the definition. Helpers that
/// depend on the program are defined here, as they are first needed.
class Library {
 public:
  explicit Library(const Target& target) : target_(target) {}

  const Target& target() const { return target_; }

  /// Adds a definition to the namespace `tw`, unless it is there already.
  void define(const std::string& definition);
  /// Defines a function, and returns its qualified name. `head` may be a template's.
  std::string function(std::string_view result, std::string_view name, std::string_view parameters,
                       const std::vector<std::string>& statements, std::string_view head = {});
  /// The name of an array of constants.
  std::string table(const std::vector<int64_t>& values);

  /// From now on the narrow floats are the toolkit's types, which needs its headers.
  void use_toolkit_types() { toolkit_types_ = true; }

  /// All that `code` needs before it.
  std::string preamble(std::string_view code) const;

 private:
  Target target_;
  bool toolkit_types_ = false;
  std::set<std::string> defined_;
  std::vector<std::vector<int64_t>> tables_;
  std::string definitions_;
};

}  // namespace tw::cuda
