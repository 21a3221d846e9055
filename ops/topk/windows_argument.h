#pragma once

#include "ops/common/index_argument.h"

namespace backreel::detail {

// A selector's bounds, each undefined or with an entry for every query. The first two axes of `data` are the
// batch and the queries.
struct WindowsArgument {
  static WindowsArgument of(const Checks& check, std::string_view data_role, const Tensor& data,
                            const Tensor& starts, const Tensor& ends) {
    const Shape queries{data.size(0), data.size(1)};
    const auto bounds = [&](std::string_view role, const Tensor& given) {
      check.that(!given.defined() || given.shape() == queries, role, " must be ", queries, " for ", data_role,
                 " ", about(data), ", but is ", about(given));
      return IndexArgument(check, role, given, data.device());
    };
    return {bounds("starts", starts), bounds("ends", ends)};
  }

  IndexArgument starts, ends;
};

}  // namespace backreel::detail
