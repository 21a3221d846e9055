#pragma once

#include <memory>

#include "core/tensor/tensor_impl.h"

namespace backreel::detail {

// Detects changes to a tensor's elements. The library's own writes bump a version counter. A program's writes
// to CPU memory that is external (from_blob) or exposed (eigen_view, to_dlpack) show only in a hash. A GPU's
// memory is hashed only after copy_on_save, since that waits for the GPU.
class StorageVersion {
 public:
  StorageVersion() = default;
  explicit StorageVersion(const TensorImpl& tensor) : writes_(tensor.storage->version) {
    Storage& storage = *tensor.storage;
    if (!storage.was_versioned.load(std::memory_order_relaxed)) {
      storage.was_versioned.store(true, std::memory_order_relaxed);
    }
    if (storage.is_exposed || storage.is_external) take_fingerprint(tensor);
  }

  // Given the tensor, it need not hash the rest of the storage.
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
