#include "core/tensor/storage_version.h"

#include <backreel/blob.h>

#include <algorithm>

#include "core/cpu/hash.h"
#include "core/cpu/parallel.h"
#include "core/kernels/fingerprint_params.h"
#include "core/kernels/host_device.h"
#include "core/runtime/backends.h"
#include "core/runtime/capture.h"
#include "core/tensor/copy.h"
#include "core/util/fork.h"

namespace backreel::detail {
namespace {

constexpr int64_t kBlockBytes = 1024;
constexpr int64_t kBlocksPerTask = 256;
// External memory may be a whole data set, and hashing all of that would cost more than the op that reads it.
constexpr int64_t kSampleBytes = int64_t{64} << 10;

// The factor depends on the offset, so that a sum of these notices two pieces that were swapped.
uint64_t hash_bytes(const Storage& storage, int64_t start, int64_t count) {
  return xxh3(storage.buffer.data<std::byte>() + start, count) * ((2 * static_cast<uint64_t>(start)) + 1);
}

uint64_t hash_block(const Storage& storage, int64_t block) {
  const int64_t start = block * kBlockBytes;
  return hash_bytes(storage, start, std::min(kBlockBytes, static_cast<int64_t>(storage.bytes) - start));
}

// Where elements lie in a storage, as runs of adjacent bytes. Repeated elements count once.
class ByteRuns {
 public:
  explicit ByteRuns(const Storage& storage) : run_bytes_(static_cast<int64_t>(storage.bytes)) {}

  explicit ByteRuns(const TensorImpl& tensor) : run_bytes_(static_cast<int64_t>(element_size(tensor.dtype))) {
    start_ = tensor.offset * run_bytes_;
    std::vector<Axis> axes;
    for (size_t i = 0; i < tensor.shape.size(); ++i) {
      if (tensor.strides[i] != 0) axes.push_back({tensor.shape[i], tensor.strides[i] * run_bytes_});
    }
    std::ranges::sort(axes, {}, &Axis::step);
    for (const Axis& axis : axes) {
      if (axis.step == run_bytes_) {
        run_bytes_ *= axis.size;
      } else {
        axes_.push_back(axis);
        runs_ *= axis.size;
      }
    }
    if (tensor.elements == 0) runs_ = 0;
  }

  int64_t bytes() const { return runs_ * run_bytes_; }

  // Adds up term(start, bytes) over pieces of up to a block: all of them, or one in each `stride`.
  template <class Term>
  uint64_t sum(int64_t stride, const Term& term) const {
    const int64_t run_pieces = divide_up(run_bytes_, kBlockBytes);
    std::atomic<uint64_t> total = 0;
    cpu::parallel_for(divide_up(runs_ * run_pieces, stride), kBlocksPerTask, [&](int64_t begin, int64_t end) {
      uint64_t own = 0;
      for (int64_t piece = begin * stride; piece < end * stride; piece += stride) {
        const int64_t in_run = piece % run_pieces * kBlockBytes;
        own += term(start_of(piece / run_pieces) + in_run, std::min(kBlockBytes, run_bytes_ - in_run));
      }
      total += own;
    });
    return total;
  }

 private:
  struct Axis {
    int64_t size, step;
  };

  int64_t start_of(int64_t run) const {
    int64_t start = start_;
    for (const Axis& axis : axes_) {
      start += run % axis.size * axis.step;
      run /= axis.size;
    }
    return start;
  }

  int64_t start_ = 0, run_bytes_, runs_ = 1;
  std::vector<Axis> axes_;
};

uint64_t hash_elements(const Storage& storage, const ByteRuns& runs, int64_t stride) {
  return runs.sum(stride, [&](int64_t start, int64_t bytes) { return hash_bytes(storage, start, bytes); });
}

bool changed_since_exposed(const Storage& storage, const ByteRuns& runs) {
  const auto count_changed_blocks = [&](int64_t start, int64_t bytes) {
    uint64_t count = 0;
    for (int64_t block = start / kBlockBytes; block * kBlockBytes < start + bytes; ++block) {
      count += hash_block(storage, block) != storage.block_hashes[block] ? 1 : 0;
    }
    return count;
  };
  return !storage.block_hashes.empty() && runs.sum(1, count_changed_blocks) > 0;
}

// Of the whole storage. It waits for the GPU.
uint64_t hash_on_gpu(const Storage& storage) {
  const auto unobserved = StorageObserver::pause();
  const auto bytes = static_cast<int64_t>(storage.bytes);
  const auto* first = storage.buffer.data<std::byte>();
  // The kernel takes aligned pairs of bytes. The host hashes the few before and after them.
  const int64_t head =
      std::min<int64_t>(-reinterpret_cast<uintptr_t>(first) % FingerprintParams::kAlignment, bytes);
  const int64_t body = (bytes - head) / 2 * 2;
  const Tensor pieces = allocate({divide_up(body, FingerprintParams::kPieceBytes)}, i64, storage.device);
  if (body > 0) {
    launch(storage.device,
           FingerprintParams{first + head, body, static_cast<uint64_t*>(pieces.raw_data()), false, {}});
  }
  std::vector<std::byte> hashed(byte_count(pieces) + bytes - body);
  download(hashed.data(), pieces);
  std::byte* const ends = hashed.data() + byte_count(pieces);
  runtime(storage.device).download(ends, first, head);
  runtime(storage.device).download(ends + head, first + head + body, bytes - head - body);
  return xxh3(hashed.data(), std::ssize(hashed));
}

// Hashes what earlier versions cannot, since they took no fingerprint. It stays exposed, since a block or a
// Map that was made from a view can outlive it.
void expose_storage(Storage& storage) {
  static constinit ForkSafeMutex mutex;
  if (storage.is_exposed) return;
  const bool hashes_on_gpu = storage.was_versioned && storage.device.is_cuda();
  const uint64_t gpu_hash = hashes_on_gpu ? hash_on_gpu(storage) : 0;
  const std::scoped_lock lock(mutex);
  if (storage.is_exposed) return;
  if (hashes_on_gpu) {
    storage.block_hashes = {gpu_hash};
  } else if (storage.was_versioned) {
    storage.block_hashes.resize(divide_up(static_cast<int64_t>(storage.bytes), kBlockBytes));
    cpu::parallel_for_each(std::ssize(storage.block_hashes), kBlockBytes / 16, [&storage](int64_t block) {
      storage.block_hashes[block] = hash_block(storage, block);
    });
  }
  storage.is_exposed = true;
}

}  // namespace

struct StorageVersion::Fingerprint {
  ByteRuns runs;
  int64_t stride;
  uint64_t hash;
};

void StorageVersion::take_fingerprint(const TensorImpl& tensor) {
  const Storage& storage = *tensor.storage;
  if (storage.device.is_cuda()) {
    if (!storage.is_exposed) return;
    refuse_waiting_in_capture("a check for another library's writes");
    fingerprint_ = std::make_shared<Fingerprint>(Fingerprint{ByteRuns(storage), 1, hash_on_gpu(storage)});
    return;
  }
  const ByteRuns runs(tensor);
  const bool takes_all = storage.is_exposed || tensor.requires_grad;
  const int64_t stride = takes_all ? 1 : std::max<int64_t>(divide_up(runs.bytes(), kSampleBytes), 1);
  fingerprint_ =
      std::make_shared<Fingerprint>(Fingerprint{runs, stride, hash_elements(storage, runs, stride)});
}

bool StorageVersion::differs(const Storage& storage, const TensorImpl* tensor) const {
  if (storage.device.is_cuda()) {
    return hash_on_gpu(storage) != (fingerprint_ ? fingerprint_->hash : storage.block_hashes.at(0));
  }
  if (!fingerprint_) {
    return changed_since_exposed(storage, tensor != nullptr ? ByteRuns(*tensor) : ByteRuns(storage));
  }
  const auto& [runs, stride, hash] = *fingerprint_;
  return hash_elements(storage, runs, stride) != hash ||
         (stride > 1 && storage.is_exposed && changed_since_exposed(storage, runs));
}

void expose(const Tensor& tensor) {
  if (tensor.device().is_cpu()) expose_storage(*TensorImpl::of(tensor).storage);
}

}  // namespace backreel::detail

void backreel::copy_on_save(const Tensor& tensor) {
  detail::Storage& storage = *detail::TensorImpl::of(tensor).storage;
  detail::refuse_setting_in_capture("copy_on_save");
  detail::expose_storage(storage);
  storage.copies_on_save = true;
}
