#pragma once

#include <backreel/autograd.h>

#include <initializer_list>

namespace backreel::detail {

// The general form of `record` for one output, without a Recording's three vectors. Their cost shows
// beside the smallest ops. An output that is moved in keeps its handle.
Tensor record_one(std::string_view name, std::initializer_list<Tensor> inputs, Tensor output,
                  std::initializer_list<Tensor> saved,
                  std::function<Tensors(const BackwardContext&)> backward);

}  // namespace backreel::detail
