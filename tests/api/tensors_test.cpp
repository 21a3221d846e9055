#include <backreel/backreel.h>

#include <numeric>
#include <type_traits>
#include <utility>

#include "tests/api/as_a_user.h"

namespace {

static_assert(BACKREEL_VERSION_MAJOR + BACKREEL_VERSION_MINOR + BACKREEL_VERSION_PATCH > 0);
static_assert(std::is_base_of_v<std::runtime_error, br::Error> &&
              std::is_base_of_v<br::Error, br::OutOfMemory>);

TEST_CASE("API: devices [cpu]") {
  constexpr br::Device kCpu = br::Device::cpu();
  static_assert(kCpu.is_cpu() && !kCpu.is_cuda() && kCpu.index() == -1);
  CHECK(br::Device::parse("cpu") == kCpu);
  CHECK(text(kCpu) == "cpu");
  CHECK(br::Device::best().is_cuda() == (br::cuda_device_count() > 0));
  CHECK_THROWS_AS(br::Device::cuda(br::cuda_device_count()), br::Error);
  CHECK_THROWS_AS(br::cuda_stream(kCpu), br::Error);
  CHECK_NOTHROW(br::synchronize(kCpu));
}

TEST_CASE("API: dtypes and their host types [cpu]") {
  std::string names;
  for (const br::DType dtype : {br::boolean, br::u8, br::i8, br::i16, br::i32, br::i64, br::f8e4m3fn,
                                br::f8e5m2, br::f16, br::bf16, br::f32, br::DType::f64}) {
    names += std::string(br::dtype_name(dtype)) + ' ';
  }
  CHECK(names == "boolean u8 i8 i16 i32 i64 f8e4m3fn f8e5m2 f16 bf16 f32 f64 ");
  CHECK(text(br::bf16) == "bf16");
  static_assert(br::element_size(br::f16) == 2 && br::is_floating_point(br::f16));
  static_assert(br::dtype_of<br::Half>() == br::f16);
  CHECK(br::Half(1).bits == 0x3c00);
  CHECK(br::BFloat16(1).bits == 0x3f80);
  CHECK(br::Float8E4M3(1).bits == 0x38);
  CHECK(br::Float8E5M2(1).bits == 0x3c);
  CHECK(float{br::Half(2)} + float{br::BFloat16(2)} + float{br::Float8E4M3(2)} + float{br::Float8E5M2(2)} ==
        8);
}

TEST_CASE("API: shapes [cpu]") {
  static_assert(br::Shape::kMaxRank >= 8);
  br::Shape shape;
  CHECK(shape.empty());
  shape.push_back(1);
  shape.push_back(3);
  shape[0] = 2;
  CHECK(std::as_const(shape)[0] == 2);
  CHECK(shape.size() == 2);
  CHECK(std::accumulate(shape.begin(), shape.end(), std::int64_t{0}) == 5);
  CHECK(shape == br::Shape{2, 3});
  CHECK(text(br::Shape(std::vector<std::int64_t>{2, 3})) == "[2,3]");
}

TEST_CASE("API: making tensors [cpu]") {
  const br::Options options{.dtype = br::f64, .device = br::Device::cpu(), .requires_grad = true};
  CHECK(br::empty({2}, options).requires_grad());
  CHECK(values(br::zeros({2})) == Values{0, 0});
  CHECK(values(br::ones({2})) == Values{1, 1});
  CHECK(values(br::full({2}, 3)) == Values{3, 3});
  CHECK(values(br::linspace(0, 1, 3)) == Values{0, 0.5, 1});
  CHECK(values(br::arange(2)) == Values{0, 1});
  CHECK(values(br::arange(1, 3)) == Values{1, 2});
  CHECK(values(br::arange(1, 4, 2)) == Values{1, 3});
  CHECK(br::tensor({1, 2}).dtype() == br::i32);
  CHECK(br::tensor({1, 2}, {2, 1}).dim() == 2);
  CHECK(br::tensor(Values{1, 2}).dtype() == br::f64);
  CHECK(br::tensor(Values{1, 2}, {2, 1}).dim() == 2);

  const br::Tensor x = br::scalar(5, options);
  CHECK(br::empty_like(x).dtype() == br::f64);
  CHECK(values(br::zeros_like(x)) == Values{0});
  CHECK(values(br::ones_like(x)) == Values{1});
  CHECK(br::zeros({1}, x.options()).dtype() == br::f64);
  CHECK(!br::zeros({1}, x.options()).requires_grad());
}

TEST_CASE("API: random numbers [cpu]") {
  const auto draw = [] {
    br::manual_seed(1);
    return std::vector{values(br::rand({2})), values(br::randn({2})), values(br::randint(0, 100, {2}))};
  };
  CHECK(draw() == draw());
}

TEST_CASE("API: a tensor's metadata, copies and views [cpu]") {
  CHECK(!br::Tensor().defined());
  const br::Tensor x = br::arange(6).reshape({2, 3});
  CHECK(x.shape() == br::Shape{2, 3});
  CHECK(x.strides() == br::Shape{3, 1});
  CHECK(x.size(-1) * x.dim() == x.numel());
  CHECK(x.to(br::Device::cpu()).to(br::f32).device() == br::Device::cpu());
  CHECK(x.transpose(0, 1).contiguous().is_contiguous());
  CHECK(x.clone().raw_data() != x.data<std::int64_t>());
  CHECK(values(x.permute({1, 0}).select(0, 1)) == Values{1, 4});
  CHECK(values(x.slice(1, 1, 2)) == Values{1, 4});
  CHECK(values(x.slice(1, -1)) == Values{2, 5});
  CHECK(x.unsqueeze(0).expand({4, 2, 3}).size(0) == 4);
  CHECK(x.unsqueeze(0).squeeze(0).shape() == x.unsqueeze(2).squeeze().shape());
  CHECK(x.select(0, 1).select(0, 2).item<int>() == 5);
  CHECK(text(x).starts_with("i64[2,3]"));
}

TEST_CASE("API: writing in place, and assigning handles [cpu]") {
  br::Tensor x = br::ones({2});
  CHECK(values(x.zero_()) == Values{0, 0});
  CHECK(values(x.fill_(2)) == Values{2, 2});
  CHECK(values(x.copy_(br::tensor({3, 4}))) == Values{3, 4});
  br::Tensor other;
  other = x;
  x = br::zeros({1});
  CHECK(values(other) == Values{3, 4});
  static_assert(!std::is_assignable_v<br::Tensor, br::Tensor>, "x.select(0, i) = y would change nothing");
}

TEST_CASE("API: memory and threads [cpu]") {
  const br::Device cpu = br::Device::cpu();
  const br::Tensor x = br::zeros({1000});
  br::empty_cache(cpu);
  br::reset_peak_memory(cpu);
  const br::MemoryStats stats = br::memory_stats(cpu);
  CHECK(stats.live_bytes >= 4000);
  CHECK(stats.peak_bytes == stats.live_bytes);
  CHECK(stats.cached_bytes == 0);
  const bool debug = br::memory_debug();
  br::set_memory_debug(!debug);
  CHECK(br::memory_debug() != debug);
  br::set_memory_debug(debug);

  br::set_num_threads(3);
  CHECK(br::num_threads() == 3);
  br::set_num_threads(0);
  CHECK(!br::cpu_vector_level().empty());
}

TEST_CASE("API: the profiler [cpu]") {
  const br::Tensor x = br::ones({4});
  br::Profiler profiler;
  br::exp(x);
  const br::Profile profile = profiler.stop();
  const br::OpProfile& op = profile.ops().at(0);
  CHECK(op.name == "exp");
  CHECK((!op.backward && op.calls == 1 && op.bytes == 32));
  CHECK(op.host_seconds + op.device_seconds > 0);
  std::ostringstream trace;
  profile.write_trace(trace);
  CHECK(mentions(trace.str(), "exp"));
  CHECK(mentions(text(profile), "exp"));
}

}  // namespace
