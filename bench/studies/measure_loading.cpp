#include <backreel/backreel.h>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <iostream>

#include "bench/studies/command_line.h"
#include "bench/studies/timing.h"

namespace {

namespace br = backreel;
using bench::median;
using bench::seconds_for;

constexpr const char* kSummary =
    "Times loading 2 GB beside one read of the same file, with the memory that it takes beyond the tensors. "
    "Then times saving a checkpoint with and without checksums.";
constexpr std::int64_t kElements = 500'000'000;
constexpr std::size_t kRuns = 5;

enum class Format { safetensors, npy, fortran_npy, checkpoint, checkpoint_v1 };

struct Case {
  const char* name;
  Format format;
  std::int64_t tensors;

  bool is_checkpoint() const { return format == Format::checkpoint || format == Format::checkpoint_v1; }
};

constexpr Case kCheckpoint{"checkpoint, 200 tensors", Format::checkpoint, 200};
constexpr Case kCheckpointV1{"the same, with no checksums", Format::checkpoint_v1, 200};

struct Figures {
  double seconds = 0, extra_megabytes = 0;
};

// A process of its own gives each run fresh memory, and a peak that is its alone.
Figures in_new_process(const std::function<Figures()>& run) {
  void* shared = mmap(nullptr, sizeof(Figures), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  const pid_t child = shared == MAP_FAILED ? -1 : fork();
  if (child == 0) {
    try {
      *static_cast<Figures*>(shared) = run();
      _exit(0);
    } catch (const std::exception& error) {
      std::cerr << error.what() << '\n';
      _exit(1);
    }
  }
  int status = 0;
  if (child < 0 || waitpid(child, &status, 0) < 0 || status != 0) throw std::runtime_error("a run failed");
  const Figures figures = *static_cast<Figures*>(shared);
  munmap(shared, sizeof(Figures));
  return figures;
}

double peak_host_bytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return 1024.0 * static_cast<double>(usage.ru_maxrss);
}

br::Tensor values_of(const Case& c, std::int64_t tensor) {
  const std::int64_t size = kElements / c.tensors;
  return br::arange(tensor * size, (tensor + 1) * size, {.dtype = br::i32});
}

Figures save(const Case& c, const std::string& path, br::Device device) {
  br::TensorMap tensors;
  for (std::int64_t i = 0; i < c.tensors; ++i) tensors[std::to_string(i)] = values_of(c, i).to(device);
  br::synchronize(device);
  return {seconds_for([&] {
    if (c.format == Format::safetensors) br::save_safetensors(path, tensors);
    if (c.format == Format::npy) br::save_npy(path, tensors.at("0"));
    if (c.format == Format::fortran_npy) {
      br::save_npy(path, tensors.at("0").reshape({20'000, -1}), {.fortran_order = true});
    }
    if (c.format == Format::checkpoint) br::save_checkpoint(path, {tensors});
    if (c.format == Format::checkpoint_v1) {
      tensors["backreel/step"] = br::zeros({}, {.dtype = br::i64});
      tensors["backreel/generator"] = br::zeros({2}, {.dtype = br::i64});
      br::save_safetensors(path, tensors, {.metadata = {{"backreel/version", "1"}}});
    }
  })};
}

Figures read(const std::string& path) {
  const auto bytes = static_cast<std::streamsize>(std::filesystem::file_size(path));
  char* memory = std::allocator<char>().allocate(bytes);
  return {seconds_for([&] {
    if (!std::ifstream(path, std::ios::binary).read(memory, bytes)) {
      throw std::runtime_error("cannot read " + path);
    }
  })};
}

Figures load(const Case& c, const std::string& path, br::Device device) {
  br::synchronize(device);  // Initialises CUDA, untimed.
  const double host_before = peak_host_bytes();
  br::TrainingState state;
  const double seconds = seconds_for([&] {
    if (c.format == Format::safetensors) state.parameters = br::load_safetensors(path, device);
    if (c.format == Format::npy || c.format == Format::fortran_npy) {
      state.parameters["0"] = br::load_npy(path, device).reshape({-1});
    }
    if (c.is_checkpoint()) {
      for (std::int64_t i = 0; i < c.tensors; ++i) {
        state.parameters[std::to_string(i)] = br::empty({kElements / c.tensors}, {br::i32, device});
      }
      br::load_checkpoint(path, state);
    }
    br::synchronize(device);
  });
  // A checkpoint goes into a model's own tensors, so their padding is not the load's.
  const double own = c.is_checkpoint() && device.is_cuda()
                         ? static_cast<double>(br::memory_stats(device).live_bytes)
                         : 4.0 * kElements;
  const double on_gpu = device.is_cuda() ? static_cast<double>(br::memory_stats(device).peak_bytes) : 0;
  const double extra = peak_host_bytes() - host_before + on_gpu - own;
  for (const std::int64_t i : {std::int64_t{0}, c.tensors - 1}) {
    const br::Tensor ends = br::tensor<std::int64_t>({0, (kElements / c.tensors) - 1});
    const auto found = br::index_select(state.parameters.at(std::to_string(i)), 0, ends);
    br::assert_close(found, ends + static_cast<double>(i * kElements) / static_cast<double>(c.tensors));
  }
  return {seconds, extra / 1e6};
}

void drop_from_page_cache(const std::string& path) {
  const int descriptor = open(path.c_str(), O_RDONLY);
  posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
  close(descriptor);
}

void measure(const Case& c, const std::string& path, const std::string& device, bool is_cached) {
  std::vector<double> reads;
  std::vector<double> loads;
  double extra = 0;
  for (std::size_t run = 0; run < kRuns; ++run) {
    if (!is_cached) drop_from_page_cache(path);
    reads.push_back(in_new_process([&] { return read(path); }).seconds);
    if (!is_cached) drop_from_page_cache(path);
    const Figures figures = in_new_process([&] { return load(c, path, br::Device::parse(device)); });
    loads.push_back(figures.seconds);
    extra = std::max(extra, figures.extra_megabytes);
  }
  std::printf("%-28s %-6s %8.3f %8.3f %6.2f %9.1f\n", c.name, is_cached ? "cache" : "disk", median(loads),
              median(reads), median(loads) / median(reads), extra);
  std::fflush(stdout);
}

void measure_saving(const std::string& path, const std::string& device) {
  const auto seconds_of = [&](const Case& c) {
    std::remove(path.c_str());
    return in_new_process([&] { return save(c, path, br::Device::parse(device)); }).seconds;
  };
  std::vector<double> with;
  std::vector<double> without;
  for (std::size_t run = 0; run < kRuns; ++run) {
    with.push_back(seconds_of(kCheckpoint));
    without.push_back(seconds_of(kCheckpointV1));
  }
  std::printf("\nsaving a checkpoint takes %.3f s, and %.3f s with no checksums: a ratio of %.2f\n",
              median(with), median(without), median(with) / median(without));
}

void measure_all(const std::string& path, const std::string& device) {
  std::printf("%-28s %-6s %8s %8s %6s %9s\n", "case", "from", "load, s", "read, s", "ratio", "extra MB");
  for (const Case& c :
       {Case{"safetensors, 200 tensors", Format::safetensors, 200},
        Case{"safetensors, 20000 tensors", Format::safetensors, 20'000}, Case{"npy", Format::npy, 1},
        Case{"npy in Fortran order", Format::fortran_npy, 1}, kCheckpoint, kCheckpointV1}) {
    in_new_process([&] { return save(c, path, br::Device::cpu()); });
    for (const bool is_cached : {true, false}) measure(c, path, device, is_cached);
  }
  measure_saving(path, device);
}

}  // namespace

int main(int argc, char** argv) {
  std::string folder;
  std::string device = "cpu";
  const auto add_arguments = [&](CLI::App& app) {
    bench::add_folder(app, folder, "For a file of 2 GB");
    bench::add_device(app, "device", device);
  };
  std::string path;
  const int status = bench::run_study_program(argc, argv, kSummary, add_arguments, [&] {
    path = folder + "/measure_loading." + std::to_string(getpid());
    measure_all(path, device);
    return true;
  });
  if (!path.empty()) std::remove(path.c_str());
  return status;
}
