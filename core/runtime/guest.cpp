#include "core/runtime/guest.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>
#include <span>

#include "core/runtime/backends.h"
#include "core/runtime/capture.h"
#include "core/tensor/checks.h"
#include "core/tensor/copy.h"
#include "core/tensor/layout.h"
#include "core/tensor/tensor_impl.h"
#include "core/util/override.h"

namespace backreel {
namespace detail {
namespace {

constexpr Checks check("run_in_framework");

// A framework takes a microsecond to allocate, so the small blocks of a call share one of its allocations.
constexpr size_t kArenaBytes = size_t{1} << 20U;
constexpr size_t kMaxArenaBlock = kArenaBytes / 4;
constexpr int64_t kArenaAlignment = 256;

// Not external, so that an op may overwrite it as it would a buffer of its own.
struct OfferedStorage : Storage {
  explicit OfferedStorage(const Tensor& output)
      : Storage(output.device(), byte_count(output), output.raw_data(), 0), output(output) {}

  Tensor output;
};

// The shape of the dense tensor that this one is a permutation of, if any.
std::optional<Shape> dense_shape_of(const Tensor& tensor) {
  if (tensor.is_contiguous()) return tensor.shape();
  std::array<size_t, Shape::kMaxRank> all_axes{};
  std::iota(all_axes.begin(), all_axes.end(), 0);
  const std::span axes(all_axes.data(), tensor.shape().size());
  std::ranges::stable_sort(axes, std::greater{}, [&](size_t axis) { return tensor.strides()[axis]; });
  Shape shape;
  Shape strides;
  for (const size_t axis : axes) {
    shape.push_back(tensor.shape()[axis]);
    strides.push_back(tensor.strides()[axis]);
  }
  return is_dense(shape, strides) ? std::optional(shape) : std::nullopt;
}

bool lies_in(const Tensor& result, const Tensor& output) {
  const bool same_layout =
      result.strides() == output.strides() || (result.is_contiguous() && output.is_contiguous());
  return result.raw_data() == output.raw_data() && same_layout;
}

void deliver(Tensors results, const Tensors& outputs) {
  check.that(results.size() == outputs.size(), "there are ", outputs.size(), " outputs, but ", results.size(),
             " results");
  std::vector<size_t> misplaced;
  for (size_t i = 0; i < outputs.size(); ++i) {
    Tensor& result = results[i];
    if (!outputs[i].defined()) continue;
    if (result.defined()) {
      check.like("a result", result, outputs[i].shape(), outputs[i].dtype(), outputs[i].device());
      if (lies_in(result, outputs[i])) continue;
      // It may have taken the memory that another result is about to be copied to.
      const auto overlaps = [&](const Tensor& output) { return may_overlap(result, output); };
      if (std::ranges::any_of(outputs, overlaps)) result = copy_of(result);
    }
    misplaced.push_back(i);
  }
  for (const size_t i : misplaced) {
    results[i].defined() ? copy_into(outputs[i], results[i]) : fill(outputs[i], 0);
  }
}

}  // namespace

Guest::Guest(const Framework& framework, const Tensors& outputs)
    : framework_(framework), allocator_(runtime(framework.device).allocator()) {
  for (const Tensor& output : outputs) {
    if (!output.defined()) continue;
    check.that(output.device() == framework.device && !repeats_elements(output), "an output must be on ",
               framework.device, ", with an element for each position, but one is ", about(output),
               " with strides ", output.strides());
    mark_written(output);
    const std::optional<Shape> shape = dense_shape_of(output);
    if (shape && output.numel() > 0 && reinterpret_cast<uintptr_t>(output.raw_data()) % 64 == 0) {
      offers_.push_back({output, *shape, {}});
    }
  }
}

std::shared_ptr<void> Guest::allocate(size_t bytes) {
  if (std::shared_ptr<void> block = framework_.allocate(bytes)) return block;
  allocator_.empty_cache();
  if (std::shared_ptr<void> block = framework_.allocate(bytes)) return block;
  throw OutOfMemory(message("allocate: ", framework_.device, " is out of memory: needed ", bytes,
                            " bytes from the framework's allocator"));
}

std::shared_ptr<void> Guest::take(size_t bytes) {
  if (!framework_.allocate || bytes == 0) return nullptr;
  if (bytes > kMaxArenaBlock) return allocate(bytes);
  if (!arena_ || arena_used_ + bytes > kArenaBytes) {
    arena_ = allocate(kArenaBytes);
    arena_used_ = 0;
  }
  std::shared_ptr<void> block(arena_, static_cast<std::byte*>(arena_.get()) + arena_used_);
  arena_used_ += round_up(static_cast<int64_t>(bytes), kArenaAlignment);
  return block;
}

std::shared_ptr<Storage> Guest::offer(const Shape& shape, DType dtype, Device device) {
  if (device != framework_.device) return nullptr;
  for (auto& [output, dense_shape, taker] : offers_) {
    if (dense_shape != shape || output.dtype() != dtype || !taker.expired()) continue;
    const auto storage = std::make_shared<OfferedStorage>(output);
    taker = storage;
    return storage;
  }
  return nullptr;
}

}  // namespace detail

using namespace detail;

void run_in_framework(const Framework& framework, const Tensors& outputs,
                      const std::function<Tensors()>& work) {
  refuse_setting_in_capture(check.op());
  check.that(Guest::of_this_thread == nullptr, "it cannot be called from its own work");
  // Our cache hands a block out again at once, which is safe only on one stream.
  check.that(framework.device.is_cpu() || framework.allocate,
             "on a GPU the framework must lend its allocator");
  Guest guest(framework, outputs);
  const Override on_this_thread(Guest::of_this_thread, &guest);
  runtime(framework.device).run_guest([&] {
    Tensors results = work();
    guest.withdraw_offers();
    deliver(std::move(results), outputs);
  });
}

}  // namespace backreel
