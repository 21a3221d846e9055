#include <backreel/dlpack.h>

#ifdef BACKREEL_TESTS_HAVE_CUDA
#include <cuda_runtime_api.h>
#endif

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

// Another library's tensor: f32 [2,2], two elements into its memory.
struct Foreign {
  Foreign() {
    managed.dl_tensor = {values.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape.data(), nullptr, 8};
    managed.manager_ctx = &deletions;
    managed.deleter = [](DLManagedTensor* self) { ++*static_cast<int*>(self->manager_ctx); };
  }

  std::array<float, 6> values{0, 1, 2, 3, 4, 5};
  std::array<int64_t, 2> shape{2, 2};
  int deletions = 0;
  DLManagedTensor managed{};  // NOLINT(bugprone-invalid-enum-default-initialization)
};

DEVICE_TEST("dlpack: a tensor is described as the standard says, and lives until its deleter is called") {
  const size_t before = memory_stats(device).live_bytes;
  DLManagedTensor* managed =
      to_dlpack(leaf(ones({40, 30}, {.dtype = bf16, .device = device})).transpose(0, 1).slice(0, 1, 3));
  const DLTensor& described = managed->dl_tensor;
  CHECK(described.device.device_type == (device.is_cpu() ? kDLCPU : kDLCUDA));
  CHECK((described.device.device_id == 0 && described.ndim == 2 && described.byte_offset == 0));
  CHECK((described.shape[0] == 2 && described.shape[1] == 40));
  CHECK((described.strides[0] == 1 && described.strides[1] == 30));
  CHECK(memory_stats(device).live_bytes > before);
  managed->deleter(managed);
  CHECK(memory_stats(device).live_bytes == before);

  // In the order of kDTypes.
  constexpr std::array<uint8_t, kDTypes.size()> kCodes{6, 1, 0, 0, 0, 0, 10, 12, 2, 4, 2, 2};
  for (size_t i = 0; i < kDTypes.size(); ++i) {
    managed = to_dlpack(empty({}, {.dtype = kDTypes[i], .device = device}));
    const DLDataType type = managed->dl_tensor.dtype;
    CHECK(type.code == kCodes[i]);
    CHECK(size_t{type.bits} == 8 * element_size(kDTypes[i]));
    CHECK(type.lanes == 1);
    managed->deleter(managed);
  }
}

DEVICE_TEST("dlpack: any tensor comes back over the same memory") {
  for_each_seed(60, [&] {
    const Tensor values = any_layout(any_bits(any_shape(0, 4, 0, 3), any_of(kDTypes)).to(device));
    const Tensor back = from_dlpack(to_dlpack(values));
    CHECK((back.raw_data() == values.raw_data() && back.device() == device));
    expect_same_bits(back, values);
  });
}

CPU_TEST("dlpack: managed memory belongs to the GPU that it names") {
  Foreign foreign;
  foreign.managed.dl_tensor.device = {kDLCUDAManaged, cuda_device_count()};
  EXPECT_ERROR(from_dlpack(&foreign.managed), "Device::cuda: ");
}

#ifdef BACKREEL_TESTS_HAVE_CUDA
GPU_TEST("dlpack: managed memory is shared with a GPU") {
  void* memory = nullptr;
  REQUIRE(cudaMallocManaged(&memory, 6 * sizeof(float)) == cudaSuccess);
  Foreign foreign;
  std::ranges::copy(foreign.values, static_cast<float*>(memory));
  foreign.managed.dl_tensor.data = memory;
  foreign.managed.dl_tensor.device = {kDLCUDAManaged, 0};
  {
    Tensor shared = from_dlpack(&foreign.managed);
    CHECK(shared.device() == device);
    expect_values(shared * 2, {4, 6, 8, 10});
    shared.fill_(7);
  }
  CHECK(foreign.deletions == 1);
  CHECK(static_cast<float*>(memory)[5] == 7);
  CHECK(cudaFree(memory) == cudaSuccess);
}
#endif

CPU_TEST("dlpack: another library's tensor is shared, and handed back once") {
  Foreign foreign;
  {
    const Tensor row = from_dlpack(&foreign.managed).select(0, 1);
    expect_values(row, {4, 5});
    row.detach().zero_();
    CHECK((foreign.values[5] == 0 && foreign.deletions == 0));
  }
  CHECK(foreign.deletions == 1);
  foreign.managed.deleter = nullptr;
  expect_values(from_dlpack(&foreign.managed), {2, 3, 0, 0});
}

CPU_TEST("dlpack: what a Tensor cannot be is refused, and stays the caller's") {
  const auto expect_refusal = [](const char* cause, const std::function<void(DLTensor&)>& change) {
    Foreign foreign;
    change(foreign.managed.dl_tensor);
    EXPECT_ERROR(from_dlpack(&foreign.managed), cause);
    CHECK(foreign.deletions == 0);
  };
  std::array<int64_t, 2> backwards{2, -1};
  expect_refusal("type code 1 with 32 bits", [](DLTensor& given) { given.dtype.code = kDLUInt; });
  expect_refusal("4 lanes", [](DLTensor& given) { given.dtype.lanes = 4; });
  expect_refusal("device type is 4", [](DLTensor& given) { given.device.device_type = kDLOpenCL; });
  expect_refusal("this one has 9", [](DLTensor& given) { given.ndim = 9; });
  expect_refusal("must not be negative", [&](DLTensor& given) { given.strides = backwards.data(); });
  EXPECT_ERROR(from_dlpack(static_cast<DLManagedTensor*>(nullptr)), "the pointer is null");
}

#ifdef DLPACK_MAJOR_VERSION
DEVICE_TEST("dlpack: the versioned form is shared, unless it is read-only") {
  const Tensor values = normal({3}, device);
  CHECK(from_dlpack(to_dlpack_versioned(values)).raw_data() == values.raw_data());
  DLManagedTensorVersioned* managed = to_dlpack_versioned(values);
  ++managed->version.major;
  EXPECT_ERROR(from_dlpack(managed), "the tensor is of DLPack 2");
  --managed->version.major;
  managed->flags = DLPACK_FLAG_BITMASK_READ_ONLY;
  const Tensor copy = from_dlpack(managed);
  CHECK(copy.raw_data() != values.raw_data());
  expect_same_bits(copy, values);
}
#endif

}  // namespace
}  // namespace backreel::testing
