#pragma once

#include <backreel/check.h>
#include <backreel/creation.h>
#include <backreel/error.h>
#include <backreel/indexing.h>

#include <stdexcept>

#include "bench/harness/benchmark.h"

namespace bench {

class WrongAnswer : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Gathers on the tensor's device, so that only the sample is copied to the host.
inline br::Tensor pick(const br::Tensor& tensor, int dim, const Sizes& positions) {
  return tensor.defined() ? br::index_select(tensor.detach(), dim, br::tensor(positions)) : tensor;
}

inline void require_all_close(const std::string& what, const br::Tensor& actual, const br::Tensor& expected,
                              const br::Tolerance& tolerance) {
  // Outside the try, since a fault of the device is not a wrong answer.
  const br::Tensor on_host = actual.to(br::Device::cpu());
  // An exact result must overflow where the right one does, which assert_close would refuse.
  const br::Tensor wanted = tolerance.rtol == 0 ? expected.to(actual.dtype()) : expected;
  try {
    br::assert_close(on_host, wanted, tolerance);
  } catch (const br::Error& mismatch) {
    throw WrongAnswer("wrong answer in " + what + ": " + mismatch.what());
  }
}

inline void require_close(const std::string& what, const br::Tensor& sample, const br::Tensor& expected,
                          const br::Tolerance& tolerance = {.atol = 0}) {
  require_all_close("a sample of " + what, sample, expected, tolerance);
}

}  // namespace bench
