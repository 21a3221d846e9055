#include <backreel/gmm.h>
#include <backreel/reference.h>

#include <numeric>
#include <ranges>

#include "bench/harness/all_benchmarks.h"
#include "bench/harness/checking.h"
#include "bench/harness/draws.h"

namespace bench {
namespace {

constexpr const char* kTransB = "trans-b";
constexpr const char* kAllowTf32 = "allow-tf32";
constexpr const char* kF32Grad = "f32-grad";

struct GmmShape {
  explicit GmmShape(const Sizes& shape) : groups(shape[0]), rows(shape[1]), k(shape[2]), n(shape[3]) {}
  std::int64_t groups, rows, k, n;
};

br::DType db_dtype_of(const Case& c) { return c.has(kF32Grad) ? br::f32 : c.dtype; }

// Each row draws its group: uniformly, or group g with weight 1 / (g + 1).
Sizes draw_group_sizes(const GmmShape& shape, bool skewed) {
  const std::vector<double> weights = skewed ? zipf_weights(shape.groups) : std::vector(shape.groups, 1.0);
  Sizes sizes(shape.groups);
  for (const std::int64_t group : draw_weighted(weights, shape.rows)) ++sizes[group];
  return sizes;
}

// The data, all untracked.
struct Operands {
  br::Tensor a, b, dy;
  Sizes sizes;
  br::GmmOptions options;
  br::DType db_dtype;
};

Operands make_operands(const Case& c, br::Device device) {
  const auto [groups, rows, k, n] = GmmShape(c.shape);
  const br::Options data{.dtype = c.dtype, .device = device};
  return {.a = br::randn({rows, k}, data),
          .b = br::randn(c.has(kTransB) ? br::Shape{groups, n, k} : br::Shape{groups, k, n}, data),
          .dy = br::randn({rows, n}, data),
          .sizes = draw_group_sizes(GmmShape(c.shape), c.variant == "skewed"),
          .options = {.trans_b = c.has(kTransB), .allow_tf32 = c.has(kAllowTf32)},
          .db_dtype = db_dtype_of(c)};
}

// A dot product of k unit normals is about sqrt(k) in size. Beyond the rounding of the result,
// it may be off by that of TF32 inputs, and by what an f32 accumulator that truncates can lose.
br::Tolerance tolerance_for(const Operands& in, std::int64_t k) {
  const bool tf32 = in.options.allow_tf32 && in.a.dtype() == br::f32;
  const auto terms = static_cast<double>(k);
  return {.atol = std::sqrt(terms) * ((tf32 ? 1e-2 : 1e-5) + (terms * 0x1p-24))};
}

// An element of a GEMM needs one row and one column, so a sampled block is a small gmm of its own.
void check_group(const Operands& in, const br::Tensors& answer, std::int64_t group) {
  const std::int64_t count = in.sizes[group];
  const std::int64_t first = std::reduce(in.sizes.begin(), in.sizes.begin() + group);
  const auto group_rows = [&](const br::Tensor& all) { return all.slice(0, first, first + count); };
  const auto group_matrix = [&](const br::Tensor& all) { return all.slice(0, group, group + 1); };
  const std::string of_group = " of group " + std::to_string(group);
  const br::Tensor a = group_rows(in.a);
  const br::Tensor dy = group_rows(in.dy);
  const br::Tensor b = group_matrix(in.b);
  const int k_axis = in.options.trans_b ? 2 : 1;
  const int n_axis = in.options.trans_b ? 1 : 2;
  const Sizes ks = sample_positions(a.size(1));
  const Sizes ns = sample_positions(dy.size(1));
  const auto block = [&](const br::Tensor& matrix) { return pick(pick(matrix, k_axis, ks), n_axis, ns); };

  const br::Tensor db =
      br::reference::gmm_backward(pick(dy, 1, ns), pick(a, 1, ks), block(b), br::tensor({count}), in.options)
          .db;
  require_close("db" + of_group, block(group_matrix(answer[2])), db, tolerance_for(in, count));
  if (count == 0) return;

  const Sizes rows = sample_positions(count);
  const br::Tensor one_group = br::tensor({std::ssize(rows)});
  const br::Tensor out = br::reference::gmm(pick(a, 0, rows), pick(b, n_axis, ns), one_group, in.options);
  require_close("the output" + of_group, pick(pick(group_rows(answer[0]), 0, rows), 1, ns), out,
                tolerance_for(in, a.size(1)));
  const br::Tensor da =
      br::reference::gmm(pick(dy, 0, rows), pick(b, k_axis, ks), one_group, {.trans_b = !in.options.trans_b});
  require_close("da" + of_group, pick(pick(group_rows(answer[1]), 0, rows), 1, ks), da,
                tolerance_for(in, dy.size(1)));
}

// Among them are the largest, the smallest (empty, if any is), and those of the first and the last row.
Sizes sample_groups(const Sizes& sizes) {
  const auto has_rows = [](std::int64_t size) { return size > 0; };
  const auto [smallest, largest] = std::ranges::minmax_element(sizes);
  const auto first = std::ranges::find_if(sizes, has_rows);
  const auto last = std::ranges::find_if(std::views::reverse(sizes), has_rows).base() - 1;
  const auto begin = sizes.begin();
  return sample_positions(std::ssize(sizes), {smallest - begin, largest - begin, first - begin, last - begin},
                          3);
}

// Forward, dgrad and wgrad as dense GEMMs, as if all rows were in one group.
Call dense_floor(const Operands& in, Machine& machine) {
  const bool trans_b = in.options.trans_b;
  const bool tf32 = in.options.allow_tf32;
  const br::Tensor b = trans_b ? in.b.select(0, 0).transpose(0, 1) : in.b.select(0, 0);
  const std::vector<Gemm> gemms{
      {in.a, b, b.dtype(), tf32},
      {in.dy, b.transpose(0, 1), b.dtype(), tf32},
      {(trans_b ? in.dy : in.a).transpose(0, 1), trans_b ? in.a : in.dy, in.db_dtype, tf32}};
  return {"dense", [gemms, &machine] {
            for (const Gemm& problem : gemms) machine.gemm(problem);
          }};
}

// Each GEMM reads its operands and writes its result once. An empty group's matrix is never read.
Call memory_floor(const Operands& in, Machine& machine) {
  const br::Tensor used_b = in.b.slice(0, 0, std::ssize(in.sizes) - std::ranges::count(in.sizes, 0));
  return {"memory", [in, used_b, &machine] {
            machine.read_write({in.a, used_b, br::empty_like(in.dy)});
            machine.read_write({in.dy, used_b, br::empty_like(in.a)});
            machine.read_write(
                {in.a, in.dy, br::empty(in.b.shape(), {.dtype = in.db_dtype, .device = machine.device()})});
          }};
}

Fixture set_up(const Case& c, Machine& machine) {
  const Operands in = make_operands(c, machine.device());
  const br::Tensor batch_sizes = br::tensor(in.sizes, {.device = machine.device()});
  br::Tensor a = in.a.detach().set_requires_grad();
  br::Tensor b = in.b.detach().set_requires_grad();
  b.set_grad_dtype(in.db_dtype);

  const auto all_gemms = [a, b, batch_sizes, dy = in.dy, options = in.options]() mutable {
    const br::Tensor out = br::gmm(a, b, batch_sizes, options);
    out.backward(dy);
    br::Tensors answer{out.detach(), a.grad(), b.grad()};
    a.clear_grad();
    b.clear_grad();
    return answer;
  };
  const auto check = [in](const br::Tensors& answer) {
    for (const std::int64_t group : sample_groups(in.sizes)) check_group(in, answer, group);
  };
  return {.answer = all_gemms,
          .check = check,
          .passes = {{"both", all_gemms}},
          .floors = {dense_floor(in, machine), memory_floor(in, machine)},
          .work = {6 * static_cast<double>(a.numel()) * static_cast<double>(in.dy.size(1)), Work::Unit::flop},
          .group_sizes = in.sizes,
          .note = std::string(br::gmm_kernel_name(a, b, batch_sizes, in.options))};
}

Sizes draw_shape(const Case& c) {
  constexpr std::size_t kMaxBytes = 16'000'000'000;
  const auto draw_width = [] { return 8 * draw_between(256 / 8, 8192 / 8); };
  while (true) {
    const std::int64_t groups = draw_between(4, 256);
    const std::int64_t rows = std::llround(static_cast<double>(groups) * draw_log_uniform(4, 4096));
    const std::int64_t k = draw_width();
    const std::int64_t n = draw_width();
    // a, da, the output and dy; then b and db.
    const std::size_t bytes =
        (2 * rows * (k + n) * br::element_size(c.dtype)) +
        (groups * k * n * (br::element_size(c.dtype) + br::element_size(db_dtype_of(c))));
    if (bytes <= kMaxBytes) return {groups, rows, k, n};
  }
}

}  // namespace

Benchmark gmm_benchmark() {
  constexpr auto kCpu = Workload::SizedFor::cpu;
  return {.name = "gmm",
          .summary = "Forward, da and db of the grouped matmul",
          .axes = {"groups", "rows", "k", "n"},
          .variants = {"even", "skewed"},
          .default_variants = {"even", "skewed"},
          .default_gpu_dtypes = {br::bf16},
          .switches = {{kTransB, "Store b as [groups, n, k]"},
                       {kAllowTf32, "Let f32 GEMMs, the floor's too, round to TF32"},
                       {kF32Grad, "Collect the gradient of a 16-bit b in f32"}},
          .workloads = {{"mixtral", {8, 16384, 4096, 14336}},
                        {"deepseek", {32, 32768, 7168, 4096}},
                        {"qwen3", {128, 65536, 2048, 1536}},
                        {"olmoe", {64, 32768, 2048, 1024}},
                        {"small", {8, 8192, 512, 1024}},
                        {"decode", {128, 512, 2048, 1536}},
                        {"tiny", {4, 64, 16, 16}},
                        {"cpu-wide", {8, 4096, 512, 1024}, kCpu},
                        {"cpu-many", {64, 4096, 256, 256}, kCpu},
                        {"cpu-small", {4, 2048, 96, 192}, kCpu},
                        {"cpu-decode", {64, 64, 1024, 512}, kCpu}},
          .set_up = set_up,
          .draw_shape = draw_shape};
}

}  // namespace bench
