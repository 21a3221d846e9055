// Runs gmm and token_shift forward and backward on the best device, beside the Eigen reference.
#include <backreel/backreel.h>
#include <backreel/reference.h>

#include <iostream>

namespace br = backreel;

namespace {

void add_gmm(br::CheckReport& report, br::Device device) {
  const br::Options leaf{.dtype = br::bf16, .device = device, .requires_grad = true};
  const br::Tensor a = br::randn({300, 72}, leaf);
  const br::Tensor b = br::randn({4, 72, 136}, leaf);
  const br::Tensor sizes = br::tensor({131, 0, 19, 150}, {.device = device});
  const br::Tensor dy = br::randn({300, 136}, {.dtype = br::bf16, .device = device});

  const br::Tensor out = br::gmm(a, b, sizes);
  out.backward(dy);

  const auto [da, db] = br::reference::gmm_backward(dy, a, b, sizes);
  report.add("gmm out", out, br::reference::gmm(a, b, sizes));
  report.add("gmm da", a.grad(), da);
  report.add("gmm db", b.grad(), db);
}

void add_token_shift(br::CheckReport& report, br::Device device) {
  const br::Tensor x = br::randn({1, 128, 64}, {.device = device, .requires_grad = true});
  const br::ShiftOptions options{.cu_seqlens = br::tensor({0, 4, 7, 40, 128}, {.device = device}),
                                 .cache = br::randn({4, 64}, {.device = device, .requires_grad = true})};
  const br::Tensor dy = br::randn(x.shape(), {.device = device});
  const br::Tensor dcache_out = br::randn({4, 64}, {.device = device});

  const auto [y, cache] = br::token_shift_cached(x, options);
  (br::sum(y * dy) + br::sum(cache * dcache_out)).backward();

  const auto [dx, dcache] = br::reference::token_shift_backward(dy, dcache_out, options.cu_seqlens);
  report.add("token_shift y", y, br::reference::token_shift(x, options).y);
  report.add("token_shift dx", x.grad(), dx);
  report.add("token_shift dcache", options.cache.grad(), dcache);
}

}  // namespace

int main() {
  const br::Device device = br::Device::best();
  br::CheckReport report;
  add_gmm(report, device);
  add_token_shift(report, device);
  std::cout << device << " against the Eigen reference in f64\n" << report;
  return report.passed() ? 0 : 1;
}
