// Times the four headline ops on the GPU through their public calls, on normal random data.
#include <CLI/CLI.hpp>

#include <cstdio>
#include <map>
#include <sstream>

#include "gpu_timer.h"

namespace {

namespace br = backreel;
using bench::GpuTimer;

template <class... Parts>
std::string label(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// The sizes of `groups` groups, when each row picks one uniformly at random.
br::Tensor random_sizes(std::int64_t rows, std::int64_t groups, br::Device gpu) {
  return br::Routing(br::randint(0, groups, {rows, 1}, {.device = gpu}), groups).batch_sizes();
}

// The boundaries of `count` packed sequences, cut at random.
br::Tensor random_boundaries(std::int64_t tokens, std::int64_t count, br::Device gpu) {
  std::vector<std::int32_t> cuts = br::randint(0, tokens + 1, {count - 1}).to_vector<std::int32_t>();
  cuts.insert(cuts.end(), {0, static_cast<std::int32_t>(tokens)});
  std::ranges::sort(cuts);
  return br::tensor(cuts, {.device = gpu});
}

void time_gmm(GpuTimer& timer, br::Device gpu) {
  struct Case {
    const char* name;
    std::int64_t groups, rows, k, n;
  };
  std::printf("%-44s%12s%12s\n", "gmm, bf16: forward + da + db", "us", "TFLOP/s");
  for (const Case& c : {Case{"mixtral", 8, 16384, 4096, 14336}, Case{"deepseek", 32, 32768, 7168, 4096},
                        Case{"qwen3", 128, 65536, 2048, 1536}, Case{"olmoe", 64, 32768, 2048, 1024},
                        Case{"small", 8, 8192, 512, 1024}, Case{"decode", 128, 512, 2048, 1536},
                        Case{"tiny", 4, 64, 16, 16}}) {
    const br::Options leaf{.dtype = br::bf16, .device = gpu, .requires_grad = true};
    br::Tensor a = br::randn({c.rows, c.k}, leaf);
    br::Tensor b = br::randn({c.groups, c.k, c.n}, leaf);
    const br::Tensor dy = br::randn({c.rows, c.n}, {.dtype = br::bf16, .device = gpu});
    const br::Tensor sizes = random_sizes(c.rows, c.groups, gpu);
    const double time = timer.medians({[&] {
      br::gmm(a, b, sizes).backward(dy);
      a.clear_grad();
      b.clear_grad();
    }})[0];
    std::printf("%-44s%12.1f%12.1f\n", label(c.name, ": ", b.shape(), ", ", c.rows, " rows").c_str(), time,
                6e-6 * static_cast<double>(c.rows * c.k * c.n) / time);
  }
}

void time_one_shift(GpuTimer& timer, const br::Options& data, br::Shape shape, bool packed, bool cached) {
  const std::string name =
      label(data.dtype.value_or(br::f32), shape, packed ? " packed" : "", cached ? " cached" : "");
  const std::int64_t sequences = packed ? 64 : shape[0];
  if (packed) shape = {1, shape[0] * shape[1], shape[2]};
  br::Tensor x = br::randn(shape, data).set_requires_grad();
  br::Tensor cache = br::randn({sequences, shape[2]}, data).set_requires_grad();
  const br::Tensor boundaries = packed ? random_boundaries(shape[1], sequences, data.device) : br::Tensor{};
  const auto forward = [&]() -> br::Tensors {
    if (!cached) return {br::token_shift(x, boundaries)};
    const br::Shifted shifted = br::token_shift_cached(x, {.cu_seqlens = boundaries, .cache = cache});
    return {shifted.y, shifted.cache};
  };

  // A record that launches nothing hands each output its gradient.
  const br::Tensors outputs = forward();
  br::Tensors grads;
  for (const br::Tensor& output : outputs) grads.push_back(br::randn(output.shape(), data));
  const br::Tensor one = br::scalar(1, data);
  const br::Tensor root = br::record("seed", outputs, one, [&](const br::Tensor&) { return grads; });
  const auto backward = [&] {
    root.backward(one, {.retain_tape = true});
    x.clear_grad();
    cache.clear_grad();
  };

  const br::Tensor destination = br::empty_like(x);
  const auto copy = [&] {
    bench::check_cuda(cudaMemcpyAsync(destination.raw_data(), x.raw_data(),
                                      x.numel() * br::element_size(x.dtype()), cudaMemcpyDeviceToDevice,
                                      br::cuda_stream(data.device)));
  };
  const std::vector<double> times = timer.medians({copy, forward, backward});
  std::printf("%-44s%12.1f%12.3f%12.3f\n", name.c_str(), times[0], times[1] / times[0], times[2] / times[0]);
}

void time_token_shift(GpuTimer& timer, br::Device gpu) {
  std::printf("%-44s%12s%12s%12s\n", "token_shift, over a copy of x", "copy us", "forward", "backward");
  for (const br::Shape& shape : {br::Shape{4, 512, 2560}, br::Shape{4, 4100, 2560}, br::Shape{4, 8192, 4096},
                                 br::Shape{64, 1, 4096}}) {
    for (const br::DType dtype : {br::f32, br::bf16}) {
      for (const bool packed : {false, true}) {
        for (const bool cached : {false, true}) {
          time_one_shift(timer, {.dtype = dtype, .device = gpu}, shape, packed, cached);
        }
      }
    }
  }
}

void time_topk(GpuTimer& timer, br::Device gpu) {
  struct Case {
    std::int64_t rows, length, k;
  };
  std::printf("%-44s%12s\n", "topk_selector, f32", "us");
  for (const Case& c : {Case{32768, 65536, 1024}, Case{32768, 131072, 2048}, Case{64, 131072, 2048},
                        Case{4096, 2048, 64}, Case{1024, 1024, 32}, Case{65536, 128, 8}}) {
    const br::Tensor scores = br::randn({1, c.rows, c.length, 1}, {.device = gpu});
    std::printf("%-44s%12.1f\n", label(c.rows, " x ", c.length, ", k ", c.k).c_str(),
                timer.medians({[&] { br::topk_selector(scores, {}, {}, c.k); }})[0]);
  }
}

void time_nearest(GpuTimer& timer, br::Device gpu) {
  struct Case {
    std::int64_t queries, points, groups;
  };
  std::printf("%-44s%12s%12s%12s\n", "nearest, f32: us by features", "8", "64", "200");
  for (const Case& c : {Case{32000, 32000, 1}, Case{32000, 32000, 32}, Case{8201, 4103, 1},
                        Case{8192, 8192, 8}, Case{1024, 512, 1}, Case{4096, 5, 1}}) {
    const auto even_ids = [&](std::int64_t rows) {
      const br::Tensor ids = br::arange(c.groups, {.device = gpu}).unsqueeze(1);
      return c.groups == 1 ? br::Tensor{} : ids.expand({c.groups, rows / c.groups}).reshape({rows});
    };
    const br::Tensor batch_x = even_ids(c.queries);
    const br::Tensor batch_y = even_ids(c.points);
    std::printf("%-44s", label(c.queries, " x ", c.points, ", groups ", c.groups).c_str());
    for (const std::int64_t features : {8, 64, 200}) {
      const br::Tensor x = br::randn({c.queries, features}, {.device = gpu});
      const br::Tensor y = br::randn({c.points, features}, {.device = gpu});
      std::printf("%12.1f", timer.medians({[&] { br::nearest(x, y, batch_x, batch_y); }})[0]);
    }
    std::printf("\n");
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::map<std::string, void (*)(GpuTimer&, br::Device)> timings{
      {"gmm", time_gmm}, {"nearest", time_nearest}, {"token_shift", time_token_shift}, {"topk", time_topk}};
  std::vector<std::string> ops{"gmm", "token_shift", "topk", "nearest"};
  CLI::App app("Times backreel's headline ops on the first GPU.");
  app.add_option("ops", ops, "Which to time (default: all)")->check(CLI::IsMember(timings));
  CLI11_PARSE(app, argc, argv);

  const br::Device gpu = br::Device::cuda();
  GpuTimer timer(gpu);  // NOLINT(misc-const-correctness): it misses the call through a pointer.
  for (const std::string& op : ops) timings.at(op)(timer, gpu);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "time_ops: %s\n", error.what());
  return 1;
}
