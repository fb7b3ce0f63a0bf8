#include "sim/outputs.h"

#include <algorithm>

namespace tw::sim {
namespace {

/// The elements of one tensor that nothing wrote.
class Gaps {
 public:
  Gaps(const Buffer& tensor, const Arguments& arguments, const Options& options, const GlobalMemory& memory)
      : memory_(memory),
        data_(static_cast<const uint8_t*>(arguments.tensors.at(tensor).data)),
        bits_(tensor->type.bits()),
        shape_(launch_values(tensor->shape, arguments, options)),
        strides_(launch_values(tensor->strides, arguments, options)) {
    visit(0);
  }

  int64_t count = 0;
  int64_t total = 0;
  std::vector<int64_t> first;
  std::vector<int64_t> last;

 private:
  void visit(int64_t offset) {
    const size_t axis = indices_.size();
    if (axis == shape_.size()) {
      ++total;
      if (memory_.is_written(data_ + offset * bits_ / 8, (bits_ + 7) / 8, true)) return;
      if (count++ == 0) first = indices_;
      last = indices_;
      return;
    }
    indices_.push_back(0);
    for (; indices_[axis] < shape_[axis]; ++indices_[axis]) visit(offset + indices_[axis] * strides_[axis]);
    indices_.pop_back();
  }

  const GlobalMemory& memory_;
  const uint8_t* data_;
  int64_t bits_;
  std::vector<int64_t> shape_;
  std::vector<int64_t> strides_;
  std::vector<int64_t> indices_;
};

}  // namespace

void check_outputs(const Function& function, const Arguments& arguments, const Options& options,
                   const GlobalMemory& memory) {
  for (const Param& param : function.params) {
    const auto given = param.tensor ? arguments.tensors.find(param.tensor) : arguments.tensors.end();
    if (given == arguments.tensors.end() || !given->second.is_unset || given->second.bytes == 0) continue;
    const auto* data = static_cast<const uint8_t*>(given->second.data);
    const auto bytes = static_cast<int64_t>(given->second.bytes);
    const SourceLoc loc = param.tensor->loc.known() ? param.tensor->loc : function.loc;
    if (!options.whole_outputs) {
      if (!options.on_doubt || memory.is_written(data, bytes, false)) continue;
      options.on_doubt({"unwritten", loc, format("`{}` never writes its output `{}`", function.name, param.name()),
                        "The caller gets whatever the memory held."});
      continue;
    }
    if (memory.is_written(data, bytes, true)) continue;
    const Gaps gaps(param.tensor, arguments, options, memory);
    if (gaps.count == 0) continue;
    SimulationError error(
        gaps.count == gaps.total ? "unwritten" : "partial", loc,
        format("`{}` leaves {} of the {} elements of its output unwritten, from `{}[{}]` to `{}[{}]`", function.name,
               gaps.count, gaps.total, param.name(), tw::join(gaps.first), param.name(), tw::join(gaps.last)),
        "Check that the grid covers the output: T.ceildiv rounds up, and // does not.");
    if (!options.on_warning) throw error;
    options.on_warning(error);
  }
}

}  // namespace tw::sim
