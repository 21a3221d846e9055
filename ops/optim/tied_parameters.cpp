#include "ops/optim/tied_parameters.h"

#include <backreel/blob.h>

#include <algorithm>
#include <array>

#include "core/tensor/copy.h"
#include "core/tensor/overlap.h"
#include "core/tensor/pieces.h"
#include "core/tensor/tensor_impl.h"

namespace backreel::detail {
namespace {

Tensors values_of(const TensorMap& tensors) {
  Tensors values;
  for (const auto& [name, tensor] : tensors) values.push_back(tensor);
  return values;
}

bool is_same_view(const Tensor& a, const Tensor& b) {
  return address_of(a) == address_of(b) && a.dtype() == b.dtype() && a.shape() == b.shape() &&
         a.strides() == b.strides();
}

// Zeroed CPU memory that is laid out as a group's is, to try a load on.
class ShadowMemory {
 public:
  explicit ShadowMemory(const TensorMap& group) {
    const std::vector<MemoryGroup> parts = group_by_memory(values_of(group));
    begin_ = parts.front().begin / sizeof(int64_t) * sizeof(int64_t);
    words_.resize(((parts.back().end - begin_) / sizeof(int64_t)) + 1);
  }

  Tensor view(const Tensor& tensor, DType dtype) {
    std::byte* first = reinterpret_cast<std::byte*>(words_.data()) + (address_of(tensor) - begin_);
    return from_blob(first, dtype, tensor.shape(), {.strides = tensor.strides()});
  }

  // As signed integers, of which -1 sets every bit.
  Tensor bits(const Tensor& tensor) {
    constexpr std::array kIntegers{i8, i16, i32, i64};
    const auto as_wide = [&](DType dtype) { return element_size(dtype) == element_size(tensor.dtype()); };
    return view(tensor, *std::ranges::find_if(kIntegers, as_wide));
  }

 private:
  uintptr_t begin_;
  std::vector<int64_t> words_;
};

bool has_every_bit_set(const Tensor& tensor) {
  constexpr int64_t kPieceElements = 1 << 20;
  bool result = true;
  for_each_piece({tensor}, kPieceElements, [&](const Tensors& pieces) {
    result = result && bytes_of(dense(pieces[0])).find_first_not_of('\xff') == std::string_view::npos;
  });
  return result;
}

[[noreturn]] void fail_to_agree(const FileChecks& check, const TensorMap& group, const std::string& name) {
  for (const auto& [other, tensor] : group) {
    if (other == name || !may_overlap(tensor, group.at(name))) continue;
    check.fail("parameters ", quote(name), " and ", quote(other),
               " share memory, but the file gives them different values. Untie them, or load only one");
  }
  check.fail("parameter ", quote(name),
             " is expanded, but the file's values differ where its elements repeat. Load into a clone()");
}

// Loads them all, and then looks for one that has lost its values to another.
void try_load(const FileChecks& check, const SafetensorsReader& file, const TensorMap& group) {
  ShadowMemory shadow(group);
  for (const auto& [name, tensor] : group) file.read_into({{name, shadow.view(tensor, tensor.dtype())}});
  for (const auto& member : group) {
    const auto compare = [&](const Tensor& piece, const Tensor& stored) {
      const bool agrees = bytes_of(dense(piece)) == bytes_of(dense(stored, piece.dtype()));
      if (!agrees) fail_to_agree(check, group, member.first);
    };
    file.for_each_piece(member.first, shadow.view(member.second, member.second.dtype()), compare);
  }
}

std::vector<TensorMap> tied_groups(const TensorMap& parameters) {
  const std::vector<TensorMap::value_type> named(parameters.begin(), parameters.end());
  std::vector<TensorMap> groups;
  for (const MemoryGroup& group : group_by_memory(values_of(parameters))) {
    if (group.positions.size() == 1 && !repeats_elements(named[group.positions[0]].second)) continue;
    groups.emplace_back();
    for (const size_t position : group.positions) groups.back().insert(named[position]);
  }
  return groups;
}

}  // namespace

std::set<std::string> filled_through_ties(const SafetensorsReader& file, const TensorMap& parameters) {
  std::set<std::string> names;
  for (const TensorMap& group : tied_groups(parameters)) {
    Tensors given;
    for (const auto& [name, tensor] : group) {
      if (file.tensors().contains(name)) given.push_back(tensor);
    }
    std::optional<ShadowMemory> marks;
    const auto is_covered = [&](const Tensor& tensor) {
      if (std::ranges::any_of(given, [&](const Tensor& other) { return is_same_view(tensor, other); })) {
        return true;
      }
      if (!marks) {
        marks.emplace(group);
        for (const Tensor& other : given) fill(without_repeats(marks->bits(other), other.strides()), -1);
      }
      return has_every_bit_set(marks->bits(tensor));
    };
    for (const auto& [name, tensor] : group) {
      if (!file.tensors().contains(name) && is_covered(tensor)) names.insert(name);
    }
  }
  return names;
}

std::set<std::string> check_ties_agree(const FileChecks& check, const SafetensorsReader& file,
                                       const TensorMap& parameters) {
  std::set<std::string> repeated;
  for (const TensorMap& group : tied_groups(parameters)) {
    // The usual tie is one tensor that was saved twice, which needs no trial load.
    TensorMap distinct;
    for (const auto& member : group) {
      if (!file.tensors().contains(member.first)) continue;
      const bool repeats = std::ranges::any_of(distinct, [&](const auto& other) {
        return is_same_view(member.second, other.second) && file.stores_alike(member.first, other.first);
      });
      if (repeats) {
        repeated.insert(member.first);
      } else {
        distinct.insert(member);
      }
    }
    const bool may_clash =
        distinct.size() > 1 || (distinct.size() == 1 && repeats_elements(distinct.begin()->second));
    if (may_clash) try_load(check, file, distinct);
  }
  return repeated;
}

}  // namespace backreel::detail
