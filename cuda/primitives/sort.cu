#include "cuda/primitives/sort.cuh"

#include <cub/device/device_radix_sort.cuh>

#include "cuda/primitives/counting_sort.cuh"

namespace backreel::detail::gpu {
namespace {

struct KeyAt {
  BoundedIndices keys;

  __device__ int64_t operator()(int64_t item) const { return keys[item]; }
};

struct StoreSortedPair {
  uint64_t* keys;
  int64_t* items;

  __device__ void place(int item, int key, int position) const {
    keys[position] = key;
    items[position] = item;
  }
  __device__ void set_size(int /*key*/, Range /*positions*/) const {}
};

}  // namespace

StableSort::StableSort(Gpu device, int64_t count, const BoundedIndices& keys) : StableSort(device, count) {
  if (counting_sort::supports(count, keys.limit)) {
    counting_sort::launch(device, keys, keys.limit, count, StoreSortedPair{keys_.data(), items_.data()});
  } else {
    fill_and_sort(device, KeyBits::below(keys.limit), KeyAt{keys});
  }
}

void StableSort::sort(Gpu device, int key_bits) {
  const int64_t count = sorted_.count;
  cub::DoubleBuffer<uint64_t> keys(keys_.data(), keys_.data() + count);
  cub::DoubleBuffer<int64_t> items(items_.data(), items_.data() + count);
  size_t bytes = 0;
  const auto run = [&](void* workspace) {
    check_cuda(
        cub::DeviceRadixSort::SortPairs(workspace, bytes, keys, items, count, 0, key_bits, stream_of(device)),
        "sort indices");
  };
  run(nullptr);  // Only sets `bytes`.
  run(Scratch<std::byte>(device, static_cast<int64_t>(bytes)).data());
  sorted_ = {keys.Current(), items.Current(), count};
}

}  // namespace backreel::detail::gpu
