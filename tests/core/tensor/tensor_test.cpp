#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

DEVICE_TEST("tensor: describes itself") {
  const Tensor x = tensor({1, 2, 3, 4, 5, 6}, {2, 3}, {.device = device});
  CHECK(x.shape() == Shape{2, 3});
  CHECK(x.strides() == Shape{3, 1});
  CHECK(x.dim() == 2);
  CHECK(x.size(-1) == 3);
  CHECK(x.numel() == 6);
  CHECK(x.dtype() == i32);
  CHECK(x.device() == device);
  CHECK(x.data<int32_t>() == x.raw_data());
  CHECK(x.select(0, 1).data<int32_t>() == x.data<int32_t>() + 3);
  CHECK(x.transpose(0, 1).to_vector<float>() == std::vector<float>{1, 4, 2, 5, 3, 6});
  CHECK(x.select(0, 1).slice(0, 2, 3).item<size_t>() == 6);
  EXPECT_ERROR(x.size(2), "size: dim must be from -2 to 1 for i32[2,3]");
  EXPECT_ERROR(x.data<float>(), "data: the element type asked for is f32, but the tensor is i32[2,3]");
  EXPECT_ERROR(x.item<int>(), "item: the tensor must have one element, but is i32[2,3]");
}

CPU_TEST("tensor: an undefined one is refused by name") {
  const Tensor none;
  CHECK_FALSE(none.defined());
  CHECK_FALSE(none.requires_grad());
  EXPECT_ERROR(none.shape(), "the handle is undefined");
  EXPECT_ERROR(none.to_vector<float>(), "the handle is undefined");
  EXPECT_ERROR(none.reshape({1}), "reshape: the input must hold a tensor, but is undefined");
  EXPECT_ERROR(none.backward(), "backward: the result must hold a tensor");
  EXPECT_ERROR(Tensor().zero_(), "zero_: the destination must hold a tensor");
  EXPECT_ERROR(ones({1}) + none, "add: b must hold a tensor");
  EXPECT_ERROR(relu(none), "relu: the input must hold a tensor");
  EXPECT_ERROR(sum(none, 0), "sum: the input must hold a tensor");
  EXPECT_ERROR(cat({ones({1}), none}, 0), "cat: tensors[1] is undefined");
}

CPU_TEST("Shape: compares, iterates and has a limit") {
  const Shape shape(std::vector<int64_t>{2, 3});
  CHECK(shape == Shape{2, 3});
  CHECK(shape != Shape{2, 3, 0});
  CHECK(std::vector<int64_t>(shape.begin(), shape.end()) == std::vector<int64_t>{2, 3});
  CHECK(Shape().empty());
  EXPECT_ERROR(shape[2], "Shape: [2,3] has no axis 2");
  EXPECT_ERROR(Shape(std::vector<int64_t>(9, 1)), "Shape: a tensor has at most 8 axes");
}

DEVICE_TEST("creation: constants in every dtype") {
  for (const DType dtype : kDTypes) {
    const Options options{.dtype = dtype, .device = device};
    expect_values(zeros({3}, options), {0, 0, 0});
    expect_values(ones_like(empty({1, 2}, options)), {1, 1});
    CHECK(scalar(1, options).dim() == 0);
    CHECK(zeros_like(ones({2, 0}, options)).dtype() == dtype);
  }
  expect_same_bits(full({2}, -2.5, {.device = device}), tensor({-2.5F, -2.5F}));
  EXPECT_ERROR(full({1}, 300, {.dtype = u8}), "full: u8 cannot hold 300");
  EXPECT_ERROR(full({1}, 0.5, {.dtype = i32}), "full: i32 cannot hold 0.5");
}

DEVICE_TEST("creation: from values") {
  CHECK(tensor({1.0, 2.0}).dtype() == f64);
  CHECK(tensor({Half(1.5F)}).dtype() == f16);
  CHECK(tensor(std::vector<size_t>{1, 2}).dtype() == i64);
  const std::vector<bool> flags{true, false, true};
  CHECK(tensor(flags, {.device = device}).to_vector<bool>() == flags);
  constexpr int64_t kOdd = (int64_t{1} << 53) + 1;
  CHECK(tensor({kOdd}, {.device = device}).item<int64_t>() == kOdd);
  expect_values(tensor({2.5, 255.0}, {.dtype = u8, .device = device}), {2, 255});
  EXPECT_ERROR(tensor({300}, {.dtype = u8}), "tensor: u8 cannot hold 300");
  EXPECT_ERROR(tensor({kNan}, {.dtype = i64}), "tensor: i64 cannot hold nan");
  EXPECT_ERROR(tensor({1, 2, 3}, {2, 2}), "tensor: shape [2,2] needs 4 values, but 3 were given");
  EXPECT_ERROR(tensor({1}, {.requires_grad = true}), "tensor: requires_grad needs f16, bf16, f32 or f64");
}

template <class Number>
concept EndsARange = requires(Number end) { arange(end); };
static_assert(EndsARange<size_t> && !EndsARange<double>);

DEVICE_TEST("creation: ranges") {
  expect_values(arange(2, {}), {0, 1});
  expect_values(arange(1, 3, {}), {1, 2});
  const Options here{.device = device};
  expect_same_bits(arange(3, here), integers({0, 1, 2}, device));
  expect_values(arange(5, -2, -3, {.dtype = bf16, .device = device}), {5, 2, -1});
  expect_values(arange(4, 4, here), {});
  expect_values(linspace(-1, 1, 5, here), {-1, -0.5, 0, 0.5, 1});
  expect_values(linspace(7, 9, 1, here), {7});
  EXPECT_ERROR(arange(0, 3, 0), "arange: step must not be 0");
  EXPECT_ERROR(arange(300, {.dtype = u8}), "arange: u8 cannot hold 299");
}

DEVICE_TEST("creation: impossible sizes are refused") {
  constexpr int64_t kLong = int64_t{1} << 32;
  EXPECT_ERROR(zeros({2, -1}, {.device = device}),
               "zeros: sizes must not be negative, but the shape is [2,-1]");
  EXPECT_ERROR(randn({kLong, kLong}, {.device = device}),
               "randn: the size of shape [4294967296,4294967296] overflows");
  const Tensor column = ones({1, 1}, {.device = device}).expand({kLong, 1});
  EXPECT_ERROR(column * column.transpose(0, 1), "multiply: the size of shape");
  EXPECT_ERROR(column.expand({kLong, kLong}), "expand: the size of shape");
}

DEVICE_TEST("in place: writes reach every view") {
  const Tensor x = zeros({2, 3}, {.device = device});
  x.select(1, 1).fill_(7);
  x.slice(0, 1, 2).slice(1, 1, 3).copy_(tensor({4, 5}));
  expect_values(x, {0, 7, 0, 0, 4, 5});
  x.transpose(0, 1).copy_(floats({1, 2}, {2}, device, bf16));
  expect_values(x, {1, 1, 1, 2, 2, 2});
  EXPECT_ERROR(x.detach().copy_(ones({4})), "copy_: the source must broadcast to the destination");
  EXPECT_ERROR(x.expand({2, 2, 3}).zero_(),
               "zero_: each position of the destination must have its own element");
}

DEVICE_TEST("in place: a copy may overlap its source") {
  const Tensor x = arange(50000, {.device = device});
  x.slice(0, 1, 50000).copy_(x.slice(0, 0, 49999));
  expect_exact(x.slice(0, 1, 50000), arange(49999));
}

DEVICE_TEST("copies: any layout and dtype survives a round trip") {
  for_each_seed(100, [&] {
    const DType dtype = any_of(kDTypes);
    const Tensor values = randint(0, 8, any_shape(0, 4, 0, 9)).to(dtype);
    const Tensor moved = any_layout(any_layout(values).to(device));
    CHECK(moved.contiguous().is_contiguous());
    expect_same_bits(moved.clone().to(Device::cpu()), values);
    expect_same_bits(any_layout(zeros_like(values)).copy_(moved), values);
    const DType other = any_of(kDTypes);
    expect_same_bits(moved.to(other), values.to(f64).to(other));
  });
}

GPU_TEST("copies: an upload takes the values at the time of the call") {
  // Together they go several times round the pinned buffer that uploads pass through.
  Tensor host = zeros({700001});
  Tensors uploads;
  for (int i = 0; i < 12; ++i) uploads.push_back(host.fill_(i).to(device));
  for (int i = 0; i < 12; ++i) CHECK(sum(uploads[i] == i).item<int64_t>() == host.numel());
}

}  // namespace
}  // namespace backreel::testing
