#include <algorithm>
#include <cmath>
#include <set>

#include "tests/stress/program.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

// Finite differences take two runs for each element of a leaf.
constexpr ProgramSize kSmall{.longest_leaf_axis = 3, .max_elements = 24};
// Enough for several warps, tiles and packs, with a remainder.
constexpr ProgramSize kLarge{.longest_leaf_axis = 72, .max_elements = 20'000};

constexpr double kF64Precision = 1e-10;
constexpr double kF32Precision = 1e-3;

// The output, and then the gradient of each leaf.
using Outcome = Tensors;

Outcome forward_and_backward(const Function& function, const Tensors& leaves) {
  const Tensor output = function(leaves);
  manual_seed(0);
  if (output.requires_grad()) output.backward(randn(output.shape()).to(output.dtype()).to(output.device()));
  Outcome outcome{output.detach()};
  for (const Tensor& one : leaves) outcome.push_back(one.grad().defined() ? one.grad() : zeros_like(one));
  return outcome;
}

// Leaves like the program's, with other elements. What `change` draws follows from the program's seed.
Tensors changed_leaves(const Program& program, const std::function<Tensor(const Tensor&)>& change) {
  manual_seed(~program.seed);
  Tensors leaves;
  for (const Tensor& one : program.leaves) {
    leaves.push_back(change(one.detach()).detach().set_requires_grad(one.requires_grad()));
  }
  return leaves;
}

Tensors leaves_in_any_layout(const Program& program, Device device, DType dtype) {
  return changed_leaves(program,
                        [&](const Tensor& values) { return any_layout(values.to(dtype).to(device)); });
}

Outcome on_cpu_in_f64(const Program& program, double perturbation = 0) {
  const auto perturbed = [&](const Tensor& values) {
    return values + (perturbation * randn(values.shape()).to(f64));
  };
  return forward_and_backward(program, changed_leaves(program, perturbed));
}

// A sum's error follows the size of its terms, so small elements get an allowance from the typical one. The
// floor is for a gradient that cancels to zero everywhere, such as that of the sum of a softmax.
CheckReport compared(const Outcome& actual, const Outcome& expected, double precision) {
  constexpr double kFloor = 0.1;
  CheckReport report;
  for (size_t i = 0; i < expected.size(); ++i) {
    const double typical = expected[i].numel() == 0 ? 0 : sqrt(mean(square(expected[i]))).item<double>();
    report.add(i == 0 ? "output" : "grad of leaf " + printed(i - 1), actual[i], expected[i],
               {.rtol = precision, .atol = precision * (typical + kFloor)});
  }
  return report;
}

// A program's tensors may all be empty, and then its report has nothing to pass.
bool agrees(const CheckReport& report) {
  return std::ranges::all_of(report.rows(), [](const CheckReport::Row& row) { return row.mismatches == 0; });
}

// False if the program magnifies rounding, or lies near a kink or a jump. The perturbation is far larger than
// f32's rounding and goes both ways, so it crosses any edge that rounding could.
bool is_well_conditioned(const Program& program, const Outcome& expected) {
  // Where a function is flat, as sin is at a peak, rounding makes ties that no perturbation of the leaves
  // does.
  const Outcome rounded =
      forward_and_backward([&](const Tensors& leaves) { return program.run(leaves, true); },
                           changed_leaves(program, [](const Tensor& values) { return values; }));
  if (!agrees(compared(rounded, expected, kF32Precision / 2))) return false;
  constexpr double kPerturbation = 4e-6;
  return std::ranges::all_of(std::array{kPerturbation, -kPerturbation}, [&](double perturbation) {
    return agrees(compared(on_cpu_in_f64(program, perturbation), expected, kF32Precision / 2));
  });
}

// Makes sure that the programs of a test were worth comparing.
class Coverage {
 public:
  void add(const Program& program, const Outcome& outcome) {
    ++programs_;
    kinds_.insert(program.kinds_drawn.begin(), program.kinds_drawn.end());
    for (size_t i = 0; i < program.leaves.size(); ++i) {
      const Tensor& grad = outcome[i + 1];
      if (!program.leaves[i].requires_grad() || grad.numel() == 0) continue;
      ++gradients_;
      nonzero_shares_ += mean((abs(grad) > 1e-4).to(f64)).item<double>();
    }
  }

  void check(int programs_drawn) const {
    CHECK(programs_ > 0.95 * programs_drawn);
    CHECK(nonzero_shares_ > 0.6 * gradients_);
    for (const std::string& kind : names_of_step_kinds()) {
      CHECK_MESSAGE(kinds_.contains(kind), "never drawn: ", kind);
    }
  }

 private:
  int programs_ = 0, gradients_ = 0;
  double nonzero_shares_ = 0;
  std::set<std::string> kinds_;
};

using Property = std::function<void(const Program&, const Outcome& expected)>;

void for_each_program(int count, ProgramSize size, const Property& property) {
  Coverage coverage;
  for (int seed = 0; seed < count; ++seed) {
    const Program program = random_program(seed, size);
    INFO(program.text);
    const auto check_program = [&] {
      const Outcome expected = on_cpu_in_f64(program);
      // First, since NaN would pass for bad conditioning.
      for (const Tensor& part : expected) REQUIRE(std::isfinite(sum(part).item<double>()));
      if (!is_well_conditioned(program, expected)) return;
      coverage.add(program, expected);
      property(program, expected);
    };
    // Caught here, while the program's text is still in scope.
    REQUIRE_NOTHROW(check_program());
  }
  coverage.check(count);
}

void check_finite_differences(Device device, int count) {
  for_each_program(count, kSmall, [&](const Program& program, const Outcome& /*expected*/) {
    const CheckReport report = gradcheck(program, leaves_in_any_layout(program, device, f64));
    CHECK_MESSAGE(agrees(report), printed(report));
  });
}

// On the CPU in f64 only the layouts differ, of leaves and of indices.
void check_against_cpu(Device device, int count, ProgramSize size) {
  for_each_program(count, size, [&](const Program& program, const Outcome& expected) {
    for (const DType dtype : {f64, f32}) {
      const Outcome actual = forward_and_backward(program, leaves_in_any_layout(program, device, dtype));
      const CheckReport report = compared(actual, expected, dtype == f64 ? kF64Precision : kF32Precision);
      CHECK_MESSAGE(agrees(report), "in ", printed(dtype), ":\n", printed(report));
    }
  });
}

void check_same_bits(Device device, int count) {
  for_each_program(count, kLarge, [&](const Program& program, const Outcome& /*expected*/) {
    const DType dtype = kFloats[program.seed % kFloats.size()];
    INFO("in ", printed(dtype));
    const auto run = [&](const Function& function) {
      return forward_and_backward(function, leaves_in_any_layout(program, device, dtype));
    };
    const Outcome first = run(program);
    const Outcome second = run(program);
    const Outcome checkpointed = run([&](const Tensors& leaves) { return checkpoint(program, leaves); });
    for (size_t part = 0; part < first.size(); ++part) {
      CAPTURE(part);
      expect_same_bits(second[part], first[part]);
      expect_same_bits(checkpointed[part], first[part]);
    }
  });
}

DEVICE_TEST("random programs: gradients match finite differences") { check_finite_differences(device, 100); }

DEVICE_TEST("random programs: f64 and f32 in any layout match the CPU's dense f64") {
  check_against_cpu(device, 100, kSmall);
  check_against_cpu(device, 100, kLarge);
}

DEVICE_TEST("random programs: a second run gives the same bits, as does one with activation checkpointing") {
  check_same_bits(device, 100);
}

DEVICE_TEST("random programs: many match finite differences [slow]") {
  check_finite_differences(device, 600);
}

DEVICE_TEST("random programs: many match the CPU's dense f64 [slow]") {
  check_against_cpu(device, 1500, kSmall);
  check_against_cpu(device, 1500, kLarge);
}

DEVICE_TEST("random programs: many give the same bits again [slow]") { check_same_bits(device, 1200); }

}  // namespace
}  // namespace backreel::testing
