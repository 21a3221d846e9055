#include <backreel/elementwise.h>
#include <backreel/reference.h>

#include "tools/check/commands.h"
#include "tools/check/verdict.h"

namespace checker {
namespace {

Tensor squared(const Tensor& values) { return br::square(values.to(br::f64)); }

// A sum's rounding follows the size of its terms. The same op on squared inputs gives that for each element,
// so a small row or group is judged by its own size, and an empty group must be exactly zero.
Tensor term_sizes(const Tensor& sums_of_squares) { return br::sqrt(sums_of_squares); }

}  // namespace

const Op kGmm{"gmm", {"a", "b", "batch_sizes"}, {"dy"}, {{"y"}, {"da", {{"dy"}}}, {"db", {{"dy"}}}}};

bool check_gmm(const Flags& flags, std::ostream& out) {
  const Case given(kGmm, flags);
  const Tensor a = given.floats("a");
  const Tensor b = given.floats("b");
  const Tensor sizes = given["batch_sizes"];
  const br::GmmOptions options{.trans_b = flags.trans_b};

  Verdict verdict(flags, given);
  if (given.has("y")) {
    const Tensor y = br::reference::gmm(a, b, sizes, options);
    verdict.add_sums("y", given["y"], y,
                     term_sizes(br::reference::gmm(squared(a), squared(b), sizes, options)));
  }
  if (given.has("da") || given.has("db")) {
    const Tensor dy = given.floats("dy");
    const auto [da, db] = br::reference::gmm_backward(dy, a, b, sizes, options);
    const auto squares = br::reference::gmm_backward(squared(dy), squared(a), squared(b), sizes, options);
    verdict.add_sums("da", given["da"], da, term_sizes(squares.da));
    verdict.add_sums("db", given["db"], db, term_sizes(squares.db));
  }
  return verdict.print(out);
}

}  // namespace checker
