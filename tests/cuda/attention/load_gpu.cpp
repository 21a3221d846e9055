// Keeps the GPU busy until it is killed. It prints a line once it has started, or returns 77 if there is no
// GPU.
#include <backreel/backreel.h>

#include <iostream>

namespace br = backreel;

int main() {
  const br::Device device = br::Device::best();
  if (device.is_cpu()) return 77;
  const br::Tensor x = br::randn({4096, 4096}, {.dtype = br::bf16, .device = device});
  for (bool is_first = true;; is_first = false) {
    for (int i = 0; i < 10; ++i) br::matmul(x, x);
    br::synchronize(device);
    if (is_first) std::cout << "busy\n" << std::flush;
  }
}
