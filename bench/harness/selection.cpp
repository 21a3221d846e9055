#include "bench/harness/selection.h"

#include <backreel/random.h>

#include <filesystem>
#include <stdexcept>

#include "bench/harness/all_benchmarks.h"
#include "bench/harness/format.h"
#include "bench/harness/table_file.h"

namespace bench {
namespace {

template <class List>
List or_default(const List& preferred, const List& fallback) {
  return preferred.empty() ? fallback : preferred;
}

std::vector<br::DType> default_dtypes(const Benchmark& benchmark, br::Device device) {
  return device.is_cuda() ? benchmark.default_gpu_dtypes : std::vector{br::f32};
}

std::vector<Workload> chosen_workloads(const Benchmark& benchmark, const Selection& selection,
                                       br::Device device) {
  const bool by_default = selection.workloads.empty() && selection.shapes.empty() &&
                          selection.configs.empty() && selection.tables.empty() &&
                          selection.random_shapes == 0;
  const auto sized_for = device.is_cuda() ? Workload::SizedFor::gpu : Workload::SizedFor::cpu;
  std::vector<Workload> chosen;
  for (const Workload& workload : benchmark.workloads) {
    if (by_default ? workload.sized_for == sized_for
                   : std::ranges::count(selection.workloads, workload.name) > 0) {
      chosen.push_back(workload);
    }
  }
  for (const Sizes& shape : selection.shapes) chosen.push_back({.name = "custom", .shape = shape});
  for (const std::string& folder : selection.configs) {
    chosen.push_back(
        {.name = std::filesystem::path(folder).filename(), .shape = selection.tokens, .config = folder});
  }
  for (const std::string& path : selection.tables) {
    const TableFile file(path);
    chosen.push_back({.name = std::filesystem::path(path).stem(),
                      .shape = benchmark.shape_from_table(file.shape()),
                      .dtypes = {file.dtype()},
                      .table = path});
  }
  return chosen;
}

Names switches_of(const Workload& workload, const Selection& selection) {
  Names switches = selection.switches;
  for (const std::string& name : workload.switches) {
    if (std::ranges::count(switches, name) == 0) switches.push_back(name);
  }
  return switches;
}

void add_fixed_cases(const Benchmark& benchmark, const Selection& selection, br::Device device,
                     std::vector<Case>& cases) {
  const std::vector<br::DType> dtypes = default_dtypes(benchmark, device);
  for (const Workload& workload : chosen_workloads(benchmark, selection, device)) {
    Names variants =
        or_default(selection.variants, or_default(workload.variants, benchmark.default_variants));
    if (!workload.table.empty()) variants.insert(variants.begin(), kTableVariant);
    for (const br::DType dtype : or_default(selection.dtypes, or_default(workload.dtypes, dtypes))) {
      for (const std::string& variant : variants) {
        Case c{&benchmark,      workload.name, workload.shape,
               variant,         dtype,         switches_of(workload, selection),
               workload.config, workload.table};
        if (!c.config.empty()) c.shape = benchmark.shape_from_config(c);
        if (std::ranges::count(cases, c) == 0) cases.push_back(c);
      }
    }
  }
}

// The shapes cycle through the variants.
void add_random_cases(const Benchmark& benchmark, const Selection& selection, br::Device device,
                      std::uint64_t seed, std::vector<Case>& cases) {
  const Names variants = or_default(selection.variants, benchmark.default_variants);
  const std::vector<br::DType> dtypes = default_dtypes(benchmark, device);
  for (const br::DType dtype : or_default(selection.dtypes, dtypes)) {
    br::manual_seed(seed);
    for (std::int64_t i = 0; i < selection.random_shapes; ++i) {
      Case c{&benchmark, text("random-", i), {}, variants[i % variants.size()], dtype, selection.switches};
      c.shape = benchmark.draw_shape(c);
      cases.push_back(c);
    }
  }
}

std::string why_invalid(const Case& c) {
  return c.benchmark->why_invalid == nullptr ? "" : c.benchmark->why_invalid(c);
}

}  // namespace

std::vector<Case> select_cases(const Selection& selection, br::Device device, std::uint64_t seed) {
  std::vector<Case> cases;
  for (const Benchmark& benchmark : all_benchmarks()) {
    if (selection.benchmark != nullptr && selection.benchmark != &benchmark) continue;
    add_fixed_cases(benchmark, selection, device, cases);
    add_random_cases(benchmark, selection, device, seed, cases);
  }
  // A dtype that is given for all ops is meant for those that have it.
  if (selection.benchmark == nullptr) {
    std::erase_if(cases, [](const Case& c) { return !why_invalid(c).empty(); });
  }
  for (const Case& c : cases) {
    const std::string reason = why_invalid(c);
    if (!reason.empty()) throw std::invalid_argument(text(full_label(c), ": ", reason));
  }
  return cases;
}

}  // namespace bench
