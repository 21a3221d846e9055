#pragma once

#include "tools/check/verdict.h"

namespace checker {

// Judges the case's `indices` as topk_selector's of `scores`, in the windows of its `starts` and `ends`.
// `slack` says how far from each score their own may have been, or is undefined.
void add_selection(Verdict& verdict, const Flags& flags, const Case& given, const Tensor& scores,
                   const Tensor& slack = {});

}  // namespace checker
