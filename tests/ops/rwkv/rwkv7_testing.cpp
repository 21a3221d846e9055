#include "tests/ops/rwkv/rwkv7_testing.h"

#include <algorithm>
#include <cmath>

#include "ops/common/kernel_override.h"

namespace backreel::testing::rwkv {
namespace {

bool is_state(size_t i) { return i == kState || i == kStateOut; }

Tensor on_host(const Tensor& x) { return x.detach().to(Device::cpu()).to(f64); }

std::vector<int64_t> boundaries_of(const Case& c) {
  if (c.cu_seqlens.defined()) return c.cu_seqlens.to_vector<int64_t>();
  return (arange(c.in[kR].size(0) + 1) * static_cast<double>(c.in[kR].size(1))).to_vector<int64_t>();
}

// The sum of squares of each head of each sequence.
std::vector<double> squares_by_head(const Tensor& x, bool is_a_state,
                                    const std::vector<int64_t>& boundaries) {
  if (is_a_state) return sum(square(x), {2, 3}).to_vector<double>();
  const int64_t heads = x.size(2);
  const std::vector<double> rows = sum(square(x), 3).to_vector<double>();
  std::vector<double> squares((boundaries.size() - 1) * heads);
  for (int64_t i = 0; i < std::ssize(squares); ++i) {
    for (int64_t token = boundaries[i / heads]; token < boundaries[(i / heads) + 1]; ++token) {
      squares[i] += rows[(token * heads) + (i % heads)];
    }
  }
  return squares;
}

// The error that is allowed, relative to the result: so many times that of rounding it, and that of the
// arithmetic.
struct Precision {
  double roundings, arithmetic;
};

// Tensor cores take operands of 16 bits. Every other kernel works in the wide type.
Precision precision_of(const Case& c) {
  const Tensor& r = c.in[kR];
  const auto fits = [](int64_t width) { return width % 8 == 0 && width <= 64; };
  using enum detail::KernelChoice;
  const detail::KernelChoice choice = detail::kernel_override.choice;
  if (!r.device().is_cpu() && (choice == automatic || choice == tuned) && element_size(r.dtype()) == 2 &&
      fits(r.size(3)) && fits(c.in[kV].size(3))) {
    return {.roundings = 1.05, .arithmetic = 1e-4};
  }
  return {.roundings = 1.05, .arithmetic = r.dtype() == f64 ? 2e-14 : 1e-5};
}

// Sums of squares, over a result or a part of it.
struct Errors {
  double error = 0, rounding = 0, size = 0;
  int64_t rows = 0;

  // A few rows are a few dot products, which may all cancel.
  double limit(Precision precision) const {
    const double luck = 1 + (16.0 / static_cast<double>(std::max<int64_t>(rows, 1)));
    return std::hypot(precision.roundings * std::sqrt(rounding),
                      luck * precision.arithmetic * std::sqrt(size));
  }

  void check(Precision precision, const std::string& part) const {
    const double norm = size > 0 ? std::sqrt(size) : 1;
    REQUIRE_MESSAGE(std::isfinite(rounding), "the case overflows");
    CHECK_MESSAGE(std::sqrt(error) <= limit(precision), part, " is off by ", printed(std::sqrt(error) / norm),
                  ", with a limit of ", printed(limit(precision) / norm), " and a rounding of ",
                  printed(std::sqrt(rounding) / norm));
  }
};

// Some rows of the batch, and of those all heads or one.
Tensor part_of(const Tensor& x, bool is_a_state, int64_t begin, int64_t end, std::optional<int64_t> head) {
  if (!x.defined()) return x;
  const Tensor rows = x.slice(0, begin, end);
  return head ? rows.slice(is_a_state ? 1 : 2, *head, *head + 1) : rows;
}

}  // namespace

Case Case::without_states() const {
  Case c = *this;
  c.in[kState] = c.dstate_out = Tensor{};
  return c;
}

Case normal_case(const Sizes& sizes, Device device, DType dtype) {
  const Shape keys{sizes.batch, sizes.length, sizes.heads, sizes.width};
  const Shape values{sizes.batch, sizes.length, sizes.heads, sizes.value_width};
  const Shape states{sizes.boundaries.empty() ? sizes.batch : std::ssize(sizes.boundaries) - 1, sizes.heads,
                     sizes.width, sizes.value_width};
  const Options options{.dtype = dtype, .device = device};
  const DType wide = dtype == f64 ? f64 : f32;
  const Tensor kappa = normalize(randn(keys, options), 3);
  return {.in = {randn(keys, options), rand(keys, options) * -0.6, randn(keys, options),
                 randn(values, options), -kappa, kappa * rand(keys, options), normal(states, device, wide)},
          .dy = randn(values, options),
          .dstate_out = normal(states, device, wide),
          .cu_seqlens = sizes.boundaries.empty() ? Tensor{} : integers(sizes.boundaries, device)};
}

Rwkv7 call(const Case& c, const Tensors& in) {
  Rwkv7Options options{.cu_seqlens = c.cu_seqlens, .state = in[kState], .scale = c.scale};
  if (c.cuts.empty()) return rwkv7(in[kR], in[kW], in[kK], in[kV], in[kA], in[kB], options);
  Tensors pieces;
  for (size_t i = 0; i <= c.cuts.size(); ++i) {
    const int64_t begin = i == 0 ? 0 : c.cuts[i - 1];
    const int64_t end = i == c.cuts.size() ? in[kR].size(1) : c.cuts[i];
    const auto piece = [&](Index input) { return in[input].slice(1, begin, end); };
    if (c.cu_seqlens.defined()) {
      std::vector<int64_t> boundaries = boundaries_of(c);
      for (int64_t& boundary : boundaries) boundary = std::clamp(boundary, begin, end) - begin;
      options.cu_seqlens = tensor(boundaries);
    }
    const Rwkv7 out = rwkv7(piece(kR), piece(kW), piece(kK), piece(kV), piece(kA), piece(kB), options);
    pieces.push_back(out.y);
    options.state = out.state;
  }
  return {.y = cat(pieces, 1), .state = options.state};
}

Tensors results_of(const Case& c, const Tensors& in, const Rwkv7& out) {
  if (c.dy.defined() && c.dstate_out.defined()) {
    (sum(out.y * c.dy) + sum(out.state * c.dstate_out)).backward();
  } else {
    c.dy.defined() ? out.y.backward(c.dy) : out.state.backward(c.dstate_out);
  }
  Tensors results;
  for (const Tensor& input : in) results.push_back(input.defined() ? input.grad() : input);
  results.insert(results.end(), {out.y.detach(), out.state.detach()});
  return results;
}

Tensors results_of(const Case& c) {
  Tensors in;
  for (const Tensor& input : c.in) in.push_back(input.defined() ? leaf(input) : input);
  return results_of(c, in, call(c, in));
}

Tensors reference_results_of(const Case& c) {
  const Tensors& in = c.in;
  const Rwkv7Options options{.cu_seqlens = c.cu_seqlens, .state = in[kState], .scale = c.scale};
  const Rwkv7 out = reference::rwkv7(in[kR], in[kW], in[kK], in[kV], in[kA], in[kB], options);
  const reference::Rwkv7Grads d =
      reference::rwkv7_backward(c.dy, c.dstate_out, in[kR], in[kW], in[kK], in[kV], in[kA], in[kB], options);
  return {d.dr, d.dw, d.dk, d.dv, d.da, d.db, in[kState].defined() ? d.dstate : Tensor{}, out.y, out.state};
}

void with_each_rwkv7_kernel(Device device, const std::function<void()>& body) {
  using enum detail::KernelChoice;
  const auto with = [&](std::string_view kernel, detail::KernelChoice choice) {
    INFO(kernel);
    const detail::Override forced(detail::kernel_override.choice, choice);
    body();
  };
  with("the default kernel", automatic);
  if (device.is_cpu()) return;
  with("the plain kernel", plain);
  with("the portable kernel", portable);
  with("the tuned kernel", tuned);
}

void expect_same_results(const Tensors& actual, const Tensors& expected, Where where) {
  for (size_t i = 0; i < expected.size(); ++i) {
    INFO(kResultNames[i]);
    REQUIRE(actual[i].defined() == expected[i].defined());
    if (expected[i].defined()) expect_same_bits(actual[i], expected[i], where);
  }
}

void expect_accurate(const Case& c, const Tensors& actual, const Tensors& expected, const Tensors& units) {
  const std::vector<int64_t> boundaries = boundaries_of(c);
  const int64_t heads = c.in[kR].size(2);
  const Precision precision = precision_of(c);
  const Precision of_a_head{.roundings = precision.roundings, .arithmetic = 1.5 * precision.arithmetic};
  for (size_t i = 0; i < expected.size(); ++i) {
    const std::string name(kResultNames[i]);
    INFO(name);
    REQUIRE(actual[i].defined() == expected[i].defined());
    if (!expected[i].defined()) continue;
    const DType wide = c.in[kR].dtype() == f64 ? f64 : f32;
    CHECK(actual[i].dtype() == (is_state(i) ? wide : c.in[i == kY ? size_t{kV} : i].dtype()));
    REQUIRE(actual[i].shape() == expected[i].shape());
    if (expected[i].numel() == 0) continue;

    const auto squares = [&](const Tensor& x) {
      return squares_by_head(i < units.size() && units[i].defined() ? x / on_host(units[i]) : x, is_state(i),
                             boundaries);
    };
    const std::vector<double> errors = squares(on_host(actual[i]) - expected[i]);
    const std::vector<double> roundings = squares(on_host(expected[i].to(actual[i].dtype())) - expected[i]);
    const std::vector<double> sizes = squares(expected[i]);
    std::vector<Errors> parts;
    Errors whole;
    for (size_t j = 0; j < errors.size(); ++j) {
      parts.push_back(
          {errors[j], roundings[j], sizes[j], boundaries[(j / heads) + 1] - boundaries[j / heads]});
      whole = {whole.error + errors[j], whole.rounding + roundings[j], whole.size + sizes[j],
               whole.rows + parts[j].rows};
    }
    whole.check(precision, name);

    // A head that cancels still has the errors of a typical one. Only the first that fails is reported.
    for (size_t j = 0; j < parts.size(); ++j) {
      Errors& part = parts[j];
      const double share = is_state(i) ? 1.0 / static_cast<double>(parts.size())
                                       : static_cast<double>(part.rows) / static_cast<double>(whole.rows);
      part.size = std::max(part.size, share * whole.size);
      if (std::sqrt(part.error) <= part.limit(of_a_head)) continue;
      part.check(of_a_head, name + " of sequence " + printed(j / heads) + ", head " + printed(j % heads));
      break;
    }
  }
}

void expect_like_reference(const Case& c, const Tensors& units) {
  // Now, since after a GPU's error it would throw again, and hide the first.
  const std::string boundaries = printed(c.cu_seqlens);
  INFO(printed(c.in[kR].dtype()), " r ", printed(c.in[kR].shape()), ", V ", c.in[kV].size(3), ", w in ",
       printed(c.in[kW].dtype()), ", state ", c.in[kState].defined(), ", dy ", c.dy.defined(),
       ", dstate_out ", c.dstate_out.defined(), ", scale ", c.scale, ", cu_seqlens ", boundaries);
  const Tensors expected = reference_results_of(c);
  with_each_rwkv7_kernel(c.in[kR].device(), [&] {
    const Tensors actual = results_of(c);
    expect_accurate(c, actual, expected, units);
    const Rwkv7 untracked = call(c, c.in);
    expect_same_bits(untracked.y, actual[kY]);
    expect_same_bits(untracked.state, actual[kStateOut]);
  });
}

void expect_large_case_right(const Case& c) {
  const Tensor& r = c.in[kR];
  INFO("r ", printed(r.shape()));
  const Tensors actual = results_of(c);
  const auto cut = [&](int64_t begin, int64_t end, std::optional<int64_t> head) {
    const auto each = [&](Tensors all) {
      for (size_t i = 0; i < all.size(); ++i) all[i] = part_of(all[i], is_state(i), begin, end, head);
      return all;
    };
    return std::pair{Case{.in = each(c.in),
                          .dy = part_of(c.dy, false, begin, end, head),
                          .dstate_out = part_of(c.dstate_out, true, begin, end, head),
                          .scale = c.scale},
                     each(actual)};
  };

  const int64_t batch = r.size(0);
  const std::array<std::pair<int64_t, int64_t>, 2> heads{
      {{batch - 1, r.size(2) - 1}, {any_between(0, batch - 1), any_between(0, r.size(2) - 1)}}};
  for (const auto& [row, head] : heads) {
    const auto [part, results] = cut(row, row + 1, head);
    expect_accurate(part, results, reference_results_of(part));
  }

  const detail::Override forced(detail::kernel_override.choice, detail::KernelChoice::plain);
  const int64_t step =
      std::max<int64_t>((int64_t{1} << 27) / (std::max(r.size(1), r.size(3)) * r.size(2) * r.size(3)), 1);
  for (int64_t begin = 0; begin < batch; begin += step) {
    const auto [part, results] = cut(begin, std::min(begin + step, batch), std::nullopt);
    const Tensors plain = results_of(part);
    for (size_t i = 0; i < plain.size(); ++i) {
      if (!plain[i].defined()) continue;
      INFO(kResultNames[i], " from row ", begin, " of the batch");
      const Tensor errors = norm(results[i].to(f32) - plain[i].to(f32), 3);
      const Tensor sizes = norm(plain[i].to(f32), 3);
      CHECK(sum(~(errors <= 0.01 * (sizes + mean(sizes)))).item<int64_t>() == 0);
      CHECK((mean(errors) / mean(sizes)).item<double>() < 0.003);
    }
  }
}

}  // namespace backreel::testing::rwkv
