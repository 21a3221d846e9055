#include "core/runtime/footprint.h"

#include <algorithm>

#include "core/tensor/checks.h"
#include "core/tensor/tensor_impl.h"

namespace backreel::detail {
namespace {

const Storage* storage_of(const Tensor& tensor) { return TensorImpl::of(tensor).storage.get(); }

bool any_overlaps(const Footprint::Views& views, const Tensor& tensor) {
  const Storage* own = storage_of(tensor);
  return std::ranges::any_of(views, [&](const auto& entry) {
    const auto& [storage, its_views] = entry;
    return (storage == own || storage->is_external || own->is_external) &&
           std::ranges::any_of(its_views, [&](const Tensor& view) { return may_overlap(view, tensor); });
  });
}

}  // namespace

bool Footprint::has_made(const Tensor& tensor) const { return made_.contains(storage_of(tensor)); }
bool Footprint::uses(const Tensor& tensor) const { return any_overlaps(used_, tensor); }
bool Footprint::writes(const Tensor& tensor) const { return any_overlaps(written_, tensor); }

void Footprint::add(Views& views, const Tensor& tensor) const {
  if (has_made(tensor)) return;
  const auto is_the_same = [&tensor](const Tensor& known) {
    return TensorImpl::of(known).offset == TensorImpl::of(tensor).offset && known.shape() == tensor.shape() &&
           known.strides() == tensor.strides();
  };
  // Looking through all would be quadratic in a tensor's slices, and a repeat does no harm.
  constexpr size_t kMaxCompared = 16;
  Tensors& known = views[storage_of(tensor)];
  if (std::none_of(known.end() - std::min(known.size(), kMaxCompared), known.end(), is_the_same)) {
    known.push_back(tensor.detach());
  }
}

void Footprint::check_nothing_escaped(const Tensors& handles) const {
  std::unordered_map<const Storage*, int64_t> owners;
  for (const Tensor& handle : handles) {
    if (handle.defined()) ++owners[storage_of(handle)];
  }
  for (const auto& [address, storage] : made_) {
    Checks("capture").that(
        storage.expired() || storage.use_count() <= owners[address],
        "the function stored a tensor in a variable outside it, which a replay would not do again. Return "
        "the tensor, or copy_ it into one that is made before the first call");
  }
}

}  // namespace backreel::detail
