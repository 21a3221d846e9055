#include <backreel/backreel.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <iomanip>
#include <iostream>
#include <sstream>

#include "bench/studies/command_line.h"
#include "bench/studies/timing.h"
#include "tools/check/program.h"

namespace br = backreel;

namespace {

constexpr const char* kSummary = "Times `backreel-check nearest` at two sizes, ten times apart in work.";
constexpr std::int64_t kFeatures = 64;

struct Seconds {
  double wall = 0, cpu = 0;
};

Seconds time_check(const std::filesystem::path& file) {
  std::ostringstream out;
  const std::clock_t cpu_start = std::clock();
  const double wall = bench::seconds_for([&] {
    if (checker::run({"nearest", file, "--strict"}, out, out) != 0) throw br::Error(out.str());
  });
  return {wall, static_cast<double>(std::clock() - cpu_start) / CLOCKS_PER_SEC};
}

void measure(const std::filesystem::path& file, std::int64_t rows) {
  const br::Tensor x = br::randn({rows, kFeatures});
  const br::Tensor y = br::randn({rows, kFeatures});
  br::save_safetensors(file, {{"x", x}, {"y", y}, {"indices", br::nearest(x, y)}});
  std::array runs{time_check(file), time_check(file), time_check(file)};
  std::filesystem::remove(file);
  std::ranges::sort(runs, {}, &Seconds::wall);
  std::cout << "nearest " << rows << " x " << rows << " x " << kFeatures << ": " << std::fixed
            << std::setprecision(2) << runs[1].wall << " s, " << runs[1].cpu << " s of CPU time\n";
}

bool measure_both_sizes(const std::filesystem::path& folder) {
  const std::filesystem::path file = folder / "measure_checking.safetensors";
  if (std::filesystem::exists(file)) {
    throw br::Error("the folder already holds a measure_checking.safetensors");
  }
  std::cout << br::num_threads() << " threads, " << br::cpu_vector_level() << '\n';
  for (const std::int64_t rows : {10119, 32000}) measure(file, rows);
  return true;
}

}  // namespace

int main(int argc, char** argv) {
  std::string folder;
  const auto add_arguments = [&](CLI::App& app) { bench::add_folder(app, folder, "For a file of 17 MB"); };
  return bench::run_study_program(argc, argv, kSummary, add_arguments,
                                  [&] { return measure_both_sizes(folder); });
}
