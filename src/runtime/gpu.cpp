// Launching on a GPU. Nothing here allocates on the device or synchronises, so a call can be captured in a graph.
#include <algorithm>
#include <array>
#include <mutex>

#include "runtime/driver.h"
#include "runtime/executable.h"
#include "target/grid.h"

namespace tw::runtime {
namespace {

constexpr int kMaxDynamicSharedBytes = 8, kLargeClusters = 14;  // CUfunction_attribute
constexpr int kPromoteTo128Bytes = 2;                           // CUtensorMapL2promotion
constexpr Driver::Status kCooperativeLaunchTooLarge = 720;
constexpr size_t kMaxMapRank = 5;

/// Encodes one of a kernel's tensor maps, and remembers the latest few by every field that a call can change.
class MapEncoder {
 public:
  EncodedTensorMap encode(const Driver& driver, const TensorMap& map, const Plan::Map& sizes, const Frame& frame) {
    const size_t rank = sizes.extents.size();
    TW_CHECK(rank >= 1 && rank <= kMaxMapRank && sizes.byte_strides.size() == rank - 1 && map.box.size() == rank);
    Fields fields{frame.slots[sizes.slot].pointer()};
    for (size_t axis = 0; axis < rank; ++axis) {
      const int64_t extent = sizes.extents[axis].value(frame);
      if (extent <= 0) return {};  // There is no element to copy, and no such map.
      fields.extents[axis] = extent;
      if (axis > 0) fields.byte_strides[axis - 1] = sizes.byte_strides[axis - 1].value(frame);
    }

    const std::lock_guard lock(mutex_);
    for (const Entry& entry : recent_) {
      if (entry.fields == fields) return entry.map;
    }
    std::array<unsigned, kMaxMapRank> box{}, element_strides = {1, 1, 1, 1, 1};
    std::copy(map.box.begin(), map.box.end(), box.begin());
    Entry entry{{}, fields};
    const Driver::Status status = driver.encode_tensor_map(
        &entry.map, map_data_type(map.type), rank, fields.base, fields.extents.data(), fields.byte_strides.data(),
        box.data(), element_strides.data(), 0, map_swizzle(map.swizzle_bytes), kPromoteTo128Bytes, 0);
    if (status != 0) {
      driver.fail(status, format("`{}` is copied by TMA, so its address and strides must be multiples of 16 bytes. "
                                 "Describing it (address {} mod 16, extents ({}), byte strides ({}), box ({}))",
                                 map.tensor->name, reinterpret_cast<uintptr_t>(fields.base) % 16,
                                 join(std::span(fields.extents).first(rank)),
                                 join(std::span(fields.byte_strides).first(rank - 1)), join(map.box)));
    }
    recent_[encoded_++ % recent_.size()] = entry;
    return entry.map;
  }

 private:
  struct Fields {
    void* base = nullptr;
    std::array<uint64_t, kMaxMapRank> extents{};
    std::array<uint64_t, kMaxMapRank - 1> byte_strides{};

    bool operator==(const Fields&) const = default;
  };
  struct Entry {
    EncodedTensorMap map{};
    Fields fields;
  };

  std::mutex mutex_;
  std::array<Entry, 4> recent_;
  size_t encoded_ = 0;
};

/// A module is never unloaded, as a captured graph may launch its kernels after we are gone. So it is loaded only once.
/// The context of `device` is current.
Driver::Handle module_of(const Function& function, std::string_view cubin, int device, const Gpu& gpu) {
  using Key = std::tuple<int, std::vector<int64_t>, std::string>;
  static std::mutex mutex;
  static std::map<Key, Driver::Handle> modules;
  std::vector<int64_t> shared_bytes;  // These become attributes of the module's functions.
  for (const Kernel& kernel : function.kernels) shared_bytes.push_back(kernel.shared_bytes);
  Key key{device, std::move(shared_bytes), cubin};

  const std::lock_guard lock(mutex);
  if (const auto found = modules.find(key); found != modules.end()) return found->second;
  const Driver& driver = Driver::get();
  Driver::Handle module = nullptr;
  driver.check(driver.load_module(&module, std::get<std::string>(key).data()),
               format("loading kernel {} on {}", function.name, gpu.name));
  return modules[std::move(key)] = module;
}

class GpuExecutable final : public Executable {
 public:
  GpuExecutable(Plan launch_plan, std::string_view cubin, int device, const Gpu& gpu)
      : Executable(std::move(launch_plan), {Device::Kind::Cuda, device}, gpu.sm_count),
        driver_(Driver::get()),
        context_(primary_context(device)) {
    const ContextScope scope(driver_, context_);
    const Driver::Handle module = module_of(plan().function(), cubin, device, gpu);
    for (const Kernel& kernel : plan().function().kernels) {
      if (kernel.shared_bytes > gpu.shared_bytes_per_block) {
        throw CallError(format("kernel {} needs {} bytes of shared memory, but {} has {}: compile it for this GPU",
                               kernel.name, kernel.shared_bytes, gpu.name, gpu.shared_bytes_per_block));
      }
      Loaded& loaded = kernels_.emplace_back();
      driver_.check(driver_.find_function(&loaded.function, module, kernel.name.c_str()),
                    format("finding the entry point {}", kernel.name));
      if (kernel.shared_bytes > 0) {
        driver_.check(driver_.set_function_attribute(loaded.function, kMaxDynamicSharedBytes,
                                                     static_cast<int>(kernel.shared_bytes)),
                      format("reserving {} bytes of shared memory for {}", kernel.shared_bytes, kernel.name));
      }
      if (kernel.cluster_size() > kPortableClusterSize) {
        driver_.check(driver_.set_function_attribute(loaded.function, kLargeClusters, 1),
                      format("allowing {} clusters of {} blocks", kernel.name, kernel.cluster_size()));
      }
      if (kernel.cooperative) loaded.attributes.push_back({LaunchAttribute::kCooperative});
      if (kernel.dependent) loaded.attributes.push_back({LaunchAttribute::kDependent});
      loaded.encoders = std::make_unique<MapEncoder[]>(kernel.tensor_maps.size());
    }
  }

  void run(const Frame& frame, void* stream) const override {
    const ContextScope scope(driver_, context_);
    // A call is refused whole, before its first kernel starts.
    bool is_first = true;
    plan().for_each_launch(frame, [&](size_t index, const Frame& now) {
      if (std::exchange(is_first, false) || !checked_grid(index, now)) return;
      encode_maps(index, now);
      plan().shared_bytes(index, now);
    });
    plan().for_each_launch(frame, [&](size_t index, const Frame& now) {
      if (const auto grid = checked_grid(index, now)) launch(index, *grid, now, stream);
    });
  }

 private:
  struct Loaded {
    Driver::Handle function = nullptr;
    std::vector<LaunchAttribute> attributes;
    std::unique_ptr<MapEncoder[]> encoders;
  };

  std::optional<std::array<int64_t, 3>> checked_grid(size_t index, const Frame& frame) const {
    const auto grid = plan().grid(index, frame);
    for (size_t axis = 0; grid && axis < grid->size(); ++axis) {
      if ((*grid)[axis] <= kMaxGrid[axis]) continue;
      throw CallError(
          format("kernel {} has a grid of ({}) blocks, but a GPU allows ({}): use larger tiles, or give "
                 "T.Kernel its largest extent first",
                 plan().function().kernels[index].name, join(*grid), join(kMaxGrid)));
    }
    return grid;
  }

  std::vector<EncodedTensorMap> encode_maps(size_t index, const Frame& frame) const {
    const std::vector<TensorMap>& declared = plan().function().kernels[index].tensor_maps;
    std::vector<EncodedTensorMap> maps;
    maps.reserve(declared.size());
    for (size_t i = 0; i < declared.size(); ++i) {
      maps.push_back(kernels_[index].encoders[i].encode(driver_, declared[i], plan().launches()[index].maps[i], frame));
    }
    return maps;
  }

  void launch(size_t index, const std::array<int64_t, 3>& grid, const Frame& frame, void* stream) const {
    const Kernel& kernel = plan().function().kernels[index];
    const Plan::Launch& slots = plan().launches()[index];
    std::vector<EncodedTensorMap> maps = encode_maps(index, frame);
    std::vector<void*> params;
    params.reserve(slots.buffer_slots.size() + maps.size() + slots.scalar_slots.size());
    for (int slot : slots.buffer_slots) params.push_back(const_cast<int64_t*>(&frame.slots[slot].value));
    for (EncodedTensorMap& map : maps) params.push_back(&map);
    for (int slot : slots.scalar_slots) params.push_back(const_cast<int64_t*>(&frame.slots[slot].value));

    const std::vector<LaunchAttribute>& attributes = kernels_[index].attributes;
    LaunchConfig config{.shared_bytes = static_cast<unsigned>(plan().shared_bytes(index, frame)),
                        .stream = stream,
                        .attributes = attributes.data(),
                        .attribute_count = static_cast<unsigned>(attributes.size())};
    std::copy(grid.begin(), grid.end(), config.grid.begin());
    std::copy(kernel.threads.begin(), kernel.threads.end(), config.block.begin());
    const Driver::Status status = driver_.launch(&config, kernels_[index].function, params.data(), nullptr);
    if (status == kCooperativeLaunchTooLarge) {
      throw CallError(
          format("kernel {} calls T.sync_grid, so all its ({}) blocks must be resident at once, and this GPU "
                 "of {} multiprocessors cannot hold them: use a smaller grid",
                 kernel.name, join(grid), sm_count()));
    }
    if (status != 0 && kernel.cluster_size() > kPortableClusterSize) {
      driver_.fail(status,
                   format("launching {} in clusters of {} blocks, where some GPUs and MIG slices allow only {},",
                          kernel.name, kernel.cluster_size(), kPortableClusterSize));
    }
    if (status != 0) driver_.fail(status, format("launching {}", kernel.name));
  }

  const Driver& driver_;
  Driver::Handle context_;
  std::vector<Loaded> kernels_;
};

}  // namespace

ExecutableRef load_on_gpu(Plan plan, std::string_view cubin, int device) {
  return std::make_shared<GpuExecutable>(std::move(plan), cubin, device, list_gpus().at(device));
}

}  // namespace tw::runtime
