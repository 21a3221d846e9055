#pragma once

#include <memory>

#include "core/tensor/tensor_impl.h"

namespace backreel::detail {

// Tells whether a tensor's elements have changed since it was taken. The library counts its own writes. Those
// of a program, to CPU memory that it has lent or that is exposed to it, show only in a hash of the elements.
class StorageVersion {
 public:
  StorageVersion() = default;
  explicit StorageVersion(const TensorImpl& tensor) : writes_(tensor.storage->version) {
    Storage& storage = *tensor.storage;
    if (!storage.was_watched.load(std::memory_order_relaxed)) {
      storage.was_watched.store(true, std::memory_order_relaxed);
    }
    if (storage.is_exposed || storage.is_lent) take_fingerprint(tensor);
  }

  // The tensor, where it is at hand, saves a look at the rest of its storage.
  bool is_stale(const Storage& storage, const TensorImpl* tensor = nullptr) const {
    return storage.version != writes_ || ((fingerprint_ || storage.is_exposed) && differs(storage, tensor));
  }

 private:
  struct Fingerprint;

  void take_fingerprint(const TensorImpl& tensor);
  bool differs(const Storage& storage, const TensorImpl* tensor) const;

  uint64_t writes_ = 0;
  std::shared_ptr<const Fingerprint> fingerprint_;
};

}  // namespace backreel::detail
