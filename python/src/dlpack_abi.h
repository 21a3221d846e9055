#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>

// The layouts that DLPack 1 added, since distributions still ship the header of 0.6.
namespace backreel::python {

struct DlpackVersion {
  uint32_t major, minor;
};

// DLManagedTensorVersioned.
struct VersionedTensor {
  static constexpr uint64_t kReadOnly = 1, kIsCopied = 2;

  DlpackVersion version;
  void* manager_ctx;
  void (*deleter)(VersionedTensor*);
  uint64_t flags;
  DLTensor dl_tensor;
};

// DLPackExchangeAPI, with which a library such as PyTorch shares its tensors, stream and allocator without a
// call into Python. Each function returns 0 on success.
struct ExchangeApi {
  using SetError = void (*)(void* context, const char* kind, const char* message);

  DlpackVersion version;
  const ExchangeApi* previous;
  int (*allocate)(DLTensor* prototype, VersionedTensor** out, void* error_context, SetError);
  int (*share)(void* object, VersionedTensor** out);
  int (*wrap)(VersionedTensor* tensor, void** object);
  int (*describe)(void* object, DLTensor* out);  // Shares no ownership. It may be null.
  int (*current_stream)(DLDeviceType type, int32_t index, void** out);
};

}  // namespace backreel::python
