// A stream cut into chunks gives the result and the gradient of the whole, if each chunk passes on its cache.
#include <backreel/backreel.h>

#include <iostream>

namespace br = backreel;

int main() {
  const br::Device device = br::Device::best();
  br::Tensor x = br::randn({2, 1000, 32}, {.device = device, .requires_grad = true});
  const br::Tensor dy = br::randn(x.shape(), {.device = device});

  const br::Tensor whole = br::token_shift(x);
  whole.backward(dy);
  const br::Tensor whole_grad = x.grad();
  x.clear_grad();

  constexpr std::int64_t kChunk = 96;
  br::Tensors pieces;
  br::Tensor cache;  // Undefined, so zeros stand before the first token.
  for (std::int64_t start = 0; start < x.size(1); start += kChunk) {
    const br::Shifted shifted = br::token_shift_cached(x.slice(1, start, start + kChunk), {.cache = cache});
    pieces.push_back(shifted.y);
    cache = shifted.cache;  // With detach() here, gradients would stop at the chunk's edge.
  }
  const br::Tensor joined = br::cat(pieces, 1);
  joined.backward(dy);

  br::CheckReport report;
  report.add("output", joined, whole, {.rtol = 0, .atol = 0});
  report.add("gradient", x.grad(), whole_grad, {.rtol = 0, .atol = 0});
  std::cout << pieces.size() << " chunks against the whole stream, on " << device << '\n' << report;
  return report.passed() ? 0 : 1;
}
