// Reductions over several axes.
#include <backreel/reductions.h>

#include <bitset>
#include <vector>

#include "core/profiler/span.h"
#include "core/tensor/checks.h"

namespace backreel {
namespace {

using namespace detail;
using Axes = std::bitset<Shape::kMaxRank>;

Axes axes_of(const Checks& check, const Tensor& x, const std::vector<int>& dims) {
  Axes axes;
  for (const int dim : dims) {
    const int axis = check.axis(dim, x);
    check.that(!axes[axis], "dims must list each axis once, but repeats ", axis, " of ", about(x));
    axes.set(axis);
  }
  return dims.empty() ? ~axes : axes;
}

struct Reduction {
  Checks check;
  Tensor (*along_axis)(const Tensor& x, int dim, bool keepdim);
  void (Checks::*check_dtype)(std::string_view role, const Tensor& tensor) const;
  bool chooses_an_element = false;

  // The axes are merged into one, so that the result is rounded only once. They gather at the last of them,
  // which copies whole runs, or nothing if they are adjacent.
  Tensor operator()(const Tensor& x, const std::vector<int>& dims, bool keepdim) const {
    const Span span(check.op());
    (check.*check_dtype)("the input", x);
    const Axes reduced = axes_of(check, x, dims);
    std::vector<int> order;
    std::vector<int> gathered;
    Shape result;
    int64_t outer = 1;
    int64_t length = 1;
    int64_t inner = 1;
    for (int axis = 0; axis < x.dim(); ++axis) {
      const bool is_inner = (reduced >> axis).none();
      int64_t& kept = is_inner ? inner : outer;
      (reduced[axis] ? length : kept) *= x.size(axis);
      (reduced[axis] || is_inner ? gathered : order).push_back(axis);
      if (keepdim || !reduced[axis]) result.push_back(reduced[axis] ? 1 : x.size(axis));
    }
    check.that(length > 0 || !chooses_an_element, "there must be an element to choose, but the input is ",
               about(x));
    order.insert(order.end(), gathered.begin(), gathered.end());
    return along_axis(x.permute(order).reshape({outer, length, inner}), 1, true).reshape(result);
  }
};

constexpr Reduction kSum{Checks("sum"), sum, &Checks::defined};
constexpr Reduction kMean{Checks("mean"), mean, &Checks::floating};
constexpr Reduction kLogSumExp{Checks("logsumexp"), logsumexp, &Checks::floating};
constexpr Reduction kAmax{Checks("amax"), amax, &Checks::numeric, true};
constexpr Reduction kAmin{Checks("amin"), amin, &Checks::numeric, true};

}  // namespace

Tensor sum(const Tensor& x, const std::vector<int>& dims, bool keepdim) { return kSum(x, dims, keepdim); }
Tensor sum(const Tensor& x, std::initializer_list<int> dims, bool keepdim) { return kSum(x, dims, keepdim); }
Tensor mean(const Tensor& x, const std::vector<int>& dims, bool keepdim) { return kMean(x, dims, keepdim); }
Tensor mean(const Tensor& x, std::initializer_list<int> dims, bool keepdim) {
  return kMean(x, dims, keepdim);
}
Tensor logsumexp(const Tensor& x, const std::vector<int>& dims, bool keepdim) {
  return kLogSumExp(x, dims, keepdim);
}
Tensor logsumexp(const Tensor& x, std::initializer_list<int> dims, bool keepdim) {
  return kLogSumExp(x, dims, keepdim);
}
Tensor amax(const Tensor& x, const std::vector<int>& dims, bool keepdim) { return kAmax(x, dims, keepdim); }
Tensor amax(const Tensor& x, std::initializer_list<int> dims, bool keepdim) {
  return kAmax(x, dims, keepdim);
}
Tensor amin(const Tensor& x, const std::vector<int>& dims, bool keepdim) { return kAmin(x, dims, keepdim); }
Tensor amin(const Tensor& x, std::initializer_list<int> dims, bool keepdim) {
  return kAmin(x, dims, keepdim);
}

}  // namespace backreel
