#include <backreel/mpi.h>

#include <sched.h>
#include <unistd.h>

#include <cstdlib>

#include "tests/distributed/ranks_testing.h"

namespace backreel::testing {
namespace {

// Small whole numbers, which every dtype holds, and which differ from rank to rank.
Tensor pattern(int64_t length, int rank) {
  std::vector<double> values(length);
  for (int64_t i = 0; i < length; ++i) {
    values[i] = static_cast<double>(((i * (rank + 2)) + (i / 11) + rank) % 7);
  }
  return tensor(values);
}

Tensor all_patterns(int64_t length, const Communicator& ranks) {
  Tensors all;
  for (int rank = 0; rank < ranks.size(); ++rank) all.push_back(pattern(length, rank));
  return stack(all);
}

Tensor reduced(const Communicator& ranks, const Tensor& own, ReduceOp op) {
  const Tensor result = own.clone();
  ranks.all_reduce(result, op);
  return result;
}

CPU_RANKS_TEST("communicator: has the rank and size that MPI has") {
  int rank = -1;
  int size = -1;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  CHECK(ranks.rank() == rank);
  CHECK(ranks.size() == size);
  CHECK(ranks.local_rank() == rank);
  const int gpus = cuda_device_count();
  CHECK(ranks.device() == (gpus == 0 ? Device::cpu() : Device::cuda(rank % gpus)));
  CHECK(Communicator::self().size() == 1);
  CHECK(Communicator::self().rank() == 0);
}

CPU_RANKS_TEST("communicator: ranks on the same processors divide them") {
  cpu_set_t processors{};
  sched_getaffinity(0, sizeof(processors), &processors);
  const int count = CPU_COUNT(&processors);
  const bool is_left_to_us = std::getenv("OMP_NUM_THREADS") == nullptr;
  if (is_left_to_us) CHECK(num_threads() <= std::max(count / ranks.size(), 1));
  set_num_threads(5);
  CHECK(num_threads() == 5);
  set_num_threads(0);
}

RANKS_TEST("broadcast and all_gather: move every dtype") {
  for (const DType dtype : kDTypes) {
    for (const int64_t length : {0, 1, 37}) {
      CAPTURE(dtype);
      const Tensor own = pattern(length, ranks.rank()).to(dtype).to(device);
      expect_same_bits(ranks.all_gather(own), all_patterns(length, ranks).to(dtype).to(device));
      const int root = ranks.size() - 1;
      ranks.broadcast(own, root);
      expect_same_bits(own, pattern(length, root).to(dtype).to(device));
    }
  }
  CHECK(ranks.all_gather(zeros({}, {.device = device})).shape() == Shape{ranks.size()});
}

RANKS_TEST("all_reduce: gives each op's result in every dtype, for fewer elements than ranks too") {
  for (const int64_t length : {0, 1, 2, 3079}) {
    const Tensor all = all_patterns(length, ranks);
    for (const DType dtype : {u8, i8, i16, i32, i64, f16, bf16, f32, f64}) {
      CAPTURE(dtype);
      const Tensor own = pattern(length, ranks.rank()).to(dtype).to(device);
      expect_exact(reduced(ranks, own, ReduceOp::sum), sum(all, 0).to(dtype));
      expect_exact(reduced(ranks, own, ReduceOp::min), min(all, 0).values.to(dtype));
      expect_exact(reduced(ranks, own, ReduceOp::max), max(all, 0).values.to(dtype));
      if (is_floating_point(dtype)) expect_rounded(reduced(ranks, own, ReduceOp::mean), mean(all, 0));
    }
    const Tensor own = (pattern(length, ranks.rank()) > 2).to(device);
    expect_exact(reduced(ranks, own, ReduceOp::min), min(all, 0).values > 2);
    expect_exact(reduced(ranks, own, ReduceOp::max), max(all, 0).values > 2);
  }
}

RANKS_TEST("all_reduce: rounds 16-bit floats once, wraps integers, and propagates NaN") {
  const double others = ranks.size() - 1;
  // 256 + 1 rounds back to 256 in bf16, so a sum rounded at each rank would stay there.
  const Tensor big_and_ones = where(arange(ranks.size()) == ranks.rank(), 256, ones({ranks.size()}));
  expect_exact(reduced(ranks, big_and_ones.to(bf16).to(device), ReduceOp::sum),
               full({ranks.size()}, 256 + others));
  expect_values(reduced(ranks, full({}, 60000, {.dtype = f16, .device = device}), ReduceOp::mean), {60000});
  expect_values(reduced(ranks, full({}, 200, {.dtype = u8, .device = device}), ReduceOp::sum),
                {static_cast<double>(200 * ranks.size() % 256)});
  expect_values(reduced(ranks, full({}, -32768, {.dtype = i16, .device = device}), ReduceOp::sum),
                {ranks.size() % 2 == 0 ? 0 : -32768.0});

  const Tensor nan_at_own_place = where(arange(ranks.size() + 1) == ranks.rank(), kNan, zeros({1}));
  std::vector<double> expected(ranks.size(), kNan);
  expected.push_back(0);
  for (const ReduceOp op : {ReduceOp::sum, ReduceOp::mean, ReduceOp::min, ReduceOp::max}) {
    expect_values(reduced(ranks, nan_at_own_place.to(device), op), expected);
  }
}

CPU_RANKS_TEST("all_reduce: adds in the order of the ranks, over many chunks") {
  const Tensor own = randn({(int64_t{20} << 20U) + 5});
  const Tensor all = ranks.all_gather(own);
  Tensor expected = all.select(0, 0);
  for (int rank = 1; rank < ranks.size(); ++rank) expected = expected + all.select(0, rank);
  CHECK(max(abs(all.select(0, ranks.rank()) - own)).item<float>() == 0);
  ranks.all_reduce(own);
  CHECK(max(abs(own - expected)).item<float>() == 0);
}

RANKS_TEST("collectives: take strided views, and leave their neighbours alone") {
  const Tensor whole = pattern(24, ranks.rank()).to(device).reshape({4, 6});
  const Tensor all = all_patterns(24, ranks).reshape({-1, 4, 6});
  const Tensor expected = whole.to(Device::cpu()).clone();
  expect_exact(ranks.all_gather(whole.transpose(0, 1)), all.transpose(1, 2));
  ranks.all_reduce(whole.select(1, 1));
  expected.select(1, 1).copy_(sum(all, 0).select(1, 1));
  ranks.broadcast(whole.slice(1, 3, 5));
  expected.slice(1, 3, 5).copy_(all.select(0, 0).slice(1, 3, 5));
  expect_exact(whole, expected);
}

RANKS_TEST("collectives: take more than 2^31 elements [slow]") {
  constexpr int64_t kLength = (int64_t{1} << 31U) + 3;
  Tensor own = full({kLength}, ranks.rank() + 1, {.dtype = u8, .device = device});
  // Both ends of every 64 KiB, and the rest.
  const auto expect_all = [](const Tensor& tensor, double value, double last) {
    const Tensor rows = tensor.slice(0, 0, -3).reshape({-1, 1 << 16});
    const Tensor ends = cat({rows.select(1, 0), rows.select(1, -1)}, 0);
    expect_values(stack({min(ends), max(ends)}), {value, value});
    expect_values(tensor.slice(0, -3, kLength), {value, value, last});
  };
  own.select(0, -1).fill_(10 + ranks.rank());
  const double top = ranks.size() - 1;
  expect_all(ranks.all_gather(own).select(0, -1), top + 1, top + 10);
  ranks.all_reduce(own);
  const double triangle = top * ranks.size() / 2;
  expect_all(own, triangle + ranks.size(), triangle + (10 * ranks.size()));
  if (ranks.rank() == 0) own.fill_(7);
  ranks.broadcast(own);
  expect_all(own, 7, 7);
}

RANKS_TEST("collectives: refuse bad arguments, and count as writes in place for the tape") {
  const Tensor x = ones({2}, {.device = device, .requires_grad = true});
  EXPECT_ERROR(ranks.all_reduce(x), "all_reduce: a write in place is not recorded");
  EXPECT_ERROR(ranks.broadcast(x.detach().expand({3, 2})), "must have its own element");
  EXPECT_ERROR(ranks.broadcast(x.detach(), ranks.size()), "root must be a rank, from 0 to");
  EXPECT_ERROR(ranks.broadcast(x.detach(), -1), "but is -1");
  EXPECT_ERROR(ranks.broadcast({}), "undefined");
  EXPECT_ERROR(ranks.all_reduce({}), "undefined");
  EXPECT_ERROR(ranks.all_gather({}), "undefined");
  EXPECT_ERROR(ranks.all_reduce(x.detach().to(i32), ReduceOp::mean), "the tensor of a mean");
  EXPECT_ERROR(ranks.all_reduce(x > 0), "bool");
  EXPECT_ERROR(ranks.all_reduce(x.detach().to(f8e5m2), ReduceOp::max), "f8e5m2");
  EXPECT_ERROR(ranks.all_gather(zeros({1, 1, 1, 1, 1, 1, 1, 1})), "one more axis");
  EXPECT_ERROR(sum(ranks.all_gather(x)).backward(), "all_gather has no gradient rule");

  const Tensor loss = sum(x * x);
  ranks.all_reduce(x.detach());
  EXPECT_ERROR(loss.backward(), "modified in place");
}

RANKS_TEST("collectives: calls that differ throw on every rank, and change nothing [several]") {
  const bool is_last = ranks.rank() == ranks.size() - 1;
  const std::string last = "rank " + std::to_string(ranks.size() - 1);
  const Tensor x = ones({is_last ? 3 : 2}, {.device = device});
  EXPECT_ERROR(ranks.all_reduce(x), "rank 0 is at all_reduce(f32[2] on ");
  EXPECT_ERROR(ranks.all_gather(x), last + " at all_gather(f32[3] on ");
  const Tensor same = x.slice(0, 0, 2);
  EXPECT_ERROR(ranks.all_reduce(same, is_last ? ReduceOp::max : ReduceOp::sum), ", max)");
  EXPECT_ERROR(ranks.all_reduce(is_last ? same.to(i32) : same), "i32[2]");
  EXPECT_ERROR(ranks.broadcast(same, is_last ? 1 : 0), "root 1");
  EXPECT_ERROR(is_last ? ranks.barrier() : ranks.broadcast(same), last + " at barrier()");
  expect_values(reduced(ranks, same, ReduceOp::sum), std::vector<double>(2, ranks.size()));
}

CPU_RANKS_TEST("barrier: holds each rank until the last has come [several]") {
  // The last rank comes late, and only once the first has got its message.
  const int last = ranks.size() - 1;
  int has_arrived = 0;
  MPI_Request request = MPI_REQUEST_NULL;
  if (ranks.rank() == 0) MPI_Irecv(nullptr, 0, MPI_BYTE, last, 0, MPI_COMM_WORLD, &request);
  if (ranks.rank() == last) {
    usleep(100'000);
    MPI_Ssend(nullptr, 0, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
  }
  ranks.barrier();
  MPI_Test(&request, &has_arrived, MPI_STATUS_IGNORE);
  CHECK(has_arrived == 1);
}

RANKS_TEST("from_mpi: adopts a part of the world, in its order") {
  MPI_Comm part = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, ranks.rank() % 2, -ranks.rank(), &part);
  const Communicator adopted = from_mpi(part);
  MPI_Comm_free(&part);

  std::vector<double> members;
  for (int rank = ranks.size() - 1; rank >= 0; --rank) {
    if (rank % 2 == ranks.rank() % 2) members.push_back(rank);
  }
  CHECK(members.at(adopted.rank()) == ranks.rank());
  CHECK(adopted.local_rank() == ranks.local_rank());
  expect_values(adopted.all_gather(full({}, ranks.rank(), {.device = device})), members);
  EXPECT_ERROR(from_mpi(MPI_COMM_NULL), "MPI_COMM_NULL");
}

GPU_RANKS_TEST("collectives: cannot connect the GPUs in a capture [several]") {
  MPI_Comm rotated = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, 0, (ranks.rank() + 1) % ranks.size(), &rotated);
  const Communicator fresh = from_mpi(rotated);
  MPI_Comm_free(&rotated);
  const Function gather = [&](const Tensors& inputs) { return fresh.all_gather(inputs[0]); };
  EXPECT_ERROR(capture(device, gather)({ones({1})}), "cannot be captured. Make one before");
}

GPU_RANKS_TEST("collectives: are replayed by a captured function") {
  ranks.broadcast(zeros({}, {.device = device}));
  const MultiFunction function = capture(device, [&](const Tensors& inputs) -> Tensors {
    const Tensor from_last = inputs[0] + 1;
    ranks.broadcast(from_last, ranks.size() - 1);
    return {ranks.all_gather(inputs[0]), reduced(ranks, inputs[0].to(bf16), ReduceOp::sum), from_last};
  });
  const Tensor all = all_patterns(50, ranks);
  for (const double scale : {1, 2, 3}) {
    const Tensors results = function({pattern(50, ranks.rank()) * scale});
    expect_exact(results[0], all * scale);
    expect_exact(results[1], sum(all, 0) * scale);
    expect_exact(results[2], (all.select(0, -1) * scale) + 1);
  }
  const Function on_the_host = [&](const Tensors&) { return ranks.barrier(), Tensor{}; };
  EXPECT_ERROR(capture(device, on_the_host)({}), "barrier: inside a captured function");
}

GPU_RANKS_TEST("collectives: a rank that captures or replays another graph is an error [several]") {
  ranks.broadcast(zeros({}, {.device = device}));
  const Function function =
      capture(device, [&](const Tensors& inputs) { return reduced(ranks, sum(inputs[0]), ReduceOp::sum); });
  const Tensor x = ones({3});
  const Tensor y = ones({4});
  const Tensor& differs = ranks.rank() == 0 ? x : y;
  function({x});
  EXPECT_ERROR(function({differs}), "capturing a graph");
  function({y});
  EXPECT_ERROR(function({differs}), "replaying the graph from call");
  expect_values(function({x}), {3.0 * ranks.size()});
}

GPU_RANKS_TEST("all_reduce: NCCL's in-switch reduction is off, and the bits repeat [several]") {
  const Tensor x = randn({1 << 20}, {.device = device});
  expect_same_bits(reduced(ranks, x.clone(), ReduceOp::sum), reduced(ranks, x.clone(), ReduceOp::sum));
  for (const char* variable : {"NCCL_NVLS_ENABLE", "NCCL_COLLNET_ENABLE"}) {
    const char* setting = std::getenv(variable);
    CHECK(std::string(setting != nullptr ? setting : "unset") == "0");
  }
}

}  // namespace
}  // namespace backreel::testing
