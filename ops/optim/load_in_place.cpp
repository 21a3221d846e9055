#include "ops/optim/load_in_place.h"

#include <algorithm>
#include <cmath>
#include <mutex>

#include "core/cpu/parallel.h"
#include "core/kernels/convert.h"
#include "core/kernels/visit_dtype.h"
#include "core/tensor/copy.h"
#include "core/tensor/tensor_impl.h"
#include "ops/optim/tied_parameters.h"

namespace backreel::detail {
namespace {

// Names the first few of one kind of difference.
std::string summary(const char* kind, const std::vector<std::string>& items) {
  constexpr size_t kMaxNamed = 8;
  std::string text;
  for (size_t i = 0; i < std::min(items.size(), kMaxNamed); ++i) {
    text += (i == 0 ? message("; ", kind, ": ") : ", ") + items[i];
  }
  return items.size() > kMaxNamed ? message(text, " and ", items.size() - kMaxNamed, " more") : text;
}

// The largest finite magnitude in a dense CPU tensor.
template <class Float>
double largest_magnitude(const Tensor& values) {
  const Float* elements = values.data<Float>();
  double largest = 0;
  std::mutex mutex;
  cpu::parallel_for(values.numel(), cpu::grain_for(1), [&](int64_t begin, int64_t end) {
    Wide<Float> own = 0;
    for (int64_t i = begin; i < end; ++i) {
      const auto size = std::abs(widen(elements[i]));
      if (size > own && std::isfinite(size)) own = size;
    }
    const std::scoped_lock lock(mutex);
    largest = std::max<double>(largest, own);
  });
  return largest;
}

// Throws if a finite value would not stay finite. Rounding keeps the order of values, so the largest decides.
void check_range(const FileChecks& check, const std::string& name, const Tensor& stored, DType dtype) {
  double largest = 0;
  visit_among<float, BFloat16, Half, double, Float8E4M3, Float8E5M2>(
      stored.dtype(), [&]<class Float>() { largest = largest_magnitude<Float>(stored); });
  const auto rounded = filled({}, f64, Device::cpu(), largest).to(dtype).item<double>();
  check.that(std::isfinite(rounded), "tensor ", quote(name), " holds a value of size ", largest,
             ", which overflows ", dtype, ". Load it into a wider dtype");
}

// Reads the tensor if one of its values might not fit.
void check_values(const FileChecks& check, const SafetensorsReader& file, const std::string& name,
                  const Tensor& destination) {
  const StoredTensor& stored = file.tensors().at(name);
  const DType dtype = destination.dtype();
  const bool is_wide_enough = stored.dtype == dtype || dtype == f64 || (dtype == f32 && stored.dtype != f64);
  if (is_wide_enough && stored.stored_dtype != "U64") return;
  file.for_each_piece(name, destination, [&](const Tensor& /*piece*/, const Tensor& values) {
    if (!is_wide_enough) check_range(check, name, values, dtype);
  });
}

}  // namespace

bool fits(const StoredTensor& stored, const Tensor& tensor, bool converts_floats) {
  const bool converts = converts_floats && stored.dtype && is_floating_point(*stored.dtype) &&
                        is_floating_point(tensor.dtype());
  return (converts || stored.dtype == tensor.dtype()) && std::ranges::equal(stored.shape, tensor.shape());
}

void check_fit(const FileChecks& check, const SafetensorsReader& file, const TensorMap& wanted,
               const std::function<bool(const std::string& name)>& may_be_extra, bool converts_floats) {
  const std::set<std::string> filled_by_others = filled_through_ties(file, wanted);
  std::vector<std::string> missing;
  std::vector<std::string> extra;
  std::vector<std::string> different;
  // The user's own names come first, since the state that belongs to them differs only because they do.
  for (const bool is_reserved : {false, true}) {
    for (const auto& [name, tensor] : wanted) {
      if (name.starts_with(kReservedPrefix) != is_reserved || filled_by_others.contains(name)) continue;
      const auto found = file.tensors().find(name);
      if (found == file.tensors().end()) {
        missing.push_back(quote(name));
      } else if (!fits(found->second, tensor, converts_floats)) {
        different.push_back(message(quote(name), " (", describe(found->second), " in the file, ",
                                    tensor.dtype(), tensor.shape(), " here)"));
      }
    }
    for (const auto& [name, stored] : file.tensors()) {
      const bool is_extra = !wanted.contains(name) && !may_be_extra(name);
      if (is_extra && name.starts_with(kReservedPrefix) == is_reserved) extra.push_back(quote(name));
    }
  }
  const std::string differences = summary("missing from the file", missing) +
                                  summary("extra in the file", extra) +
                                  summary("of another shape or dtype", different);
  check.that(differences.empty(), "it does not fit, so nothing was loaded", differences);
}

// Holding all the new values at once could take more memory than there is. So a first pass verifies the
// file's values, and a second loads them.
void load_in_place(const FileChecks& check, const SafetensorsReader& file, const TensorMap& destinations) {
  TensorMap reads = destinations;
  std::erase_if(reads, [&](const auto& named) { return !file.tensors().contains(named.first); });
  file.verify(reads);
  file.check_readable(reads);
  for (const auto& [name, tensor] : reads) check_values(check, file, name, tensor);
  for (const std::string& name : check_ties_agree(check, file, destinations)) reads.erase(name);
  for (const auto& [name, tensor] : destinations) mark_written(tensor);
  file.read_into(reads);
}

}  // namespace backreel::detail
