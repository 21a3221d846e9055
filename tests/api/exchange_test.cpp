#include <backreel/backreel.h>
#include <backreel/distributed.h>
#include <backreel/dlpack.h>
#include <backreel/eigen.h>
#if __has_include(<mpi.h>)
#include <backreel/mpi.h>
#endif

#include <array>

#include "tests/api/as_a_user.h"
#include "tests/support/test_files.h"

// Exchanging tensors with files, other libraries and other ranks.
namespace {

TEST_CASE("API: safetensors and npy [cpu]") {
  const backreel::testing::TemporaryFolder folder;
  const br::TensorMap tensors{{"x", br::tensor({1, 2})}};
  const br::Metadata metadata{{"key", "value"}};
  br::save_safetensors(folder / "a", tensors,
                       br::SafetensorsOptions{.metadata = metadata, .max_shard_bytes = {}});
  CHECK(values(br::load_safetensors(folder / "a", br::Device::cpu()).at("x")) == Values{1, 2});

  const br::SafetensorsFile file(folder / "a");
  const br::StoredTensor& stored = file.tensors().at("x");
  CHECK((stored.stored_dtype == "I32" && stored.dtype == br::i32 && stored.shape.at(0) == 2 &&
         stored.bytes == 8));
  CHECK(file.metadata() == br::SafetensorsFile(folder / "a").metadata());
  CHECK(br::SafetensorsFile(folder / "a").tensors().size() == 1);
  CHECK(values(file.load("x")) == Values{1, 2});
  CHECK(br::printable("\n") == R"(\x0a)");

  br::save_npy(folder / "b", tensors.at("x"),
               br::NpyOptions{.version = 2, .big_endian = true, .fortran_order = true});
  CHECK(values(br::load_npy(folder / "b")) == Values{1, 2});
}

TEST_CASE("API: npz [cpu]") {
  const br::TensorMap arrays = br::load_npz(backreel::testing::sample("stored.npz"), br::Device::cpu());
  CHECK(values(arrays.at("wide")) == Values{65535});
}

TEST_CASE("API: checkpoint files [cpu]") {
  const backreel::testing::TemporaryFolder folder;
  const br::Tensor w = br::ones({1}, {.requires_grad = true});
  br::AdamW optimizer({w});
  br::TrainingState state{
      .parameters = {{"w", w}}, .optimizers = {&optimizer}, .step = 3, .extras = {}, .metadata = {}};
  br::save_checkpoint(folder / "run", state);
  state.step = 0;
  br::load_checkpoint(folder / "run", state);
  CHECK(state.step == 3);
  const br::Tensor copy = br::zeros({1});
  br::load_parameters(folder / "run", {{"w", copy}});
  CHECK(values(copy) == Values{1});
}

TEST_CASE("API: locking a checkpoint, and resuming with other options [cpu]") {
  const backreel::testing::TemporaryFolder folder;
  const br::FileLock lock(folder / "run");
  const br::Tensor w = br::ones({1}, {.requires_grad = true});
  br::SGD optimizer({w});
  br::TrainingState state{{{"w", w}}, {&optimizer}};
  br::save_checkpoint(folder / "run", state);
  optimizer.set_lr(0.5);
  br::load_checkpoint(folder / "run", state, br::ResumeOptions{.changed_options = {"lr"}});
  CHECK(optimizer.lr() == 0.5);
  CHECK(br::load_parameters(folder / "run", {}) == std::vector<std::string>{"w"});
}

TEST_CASE("API: pointers and DLPack [cpu]") {
  std::array<float, 3> memory{1, 2, 3};
  bool released = false;
  const br::BlobOptions options{
      .device = br::Device::cpu(), .strides = br::Shape{2}, .deleter = [&](void*) { released = true; }};
  CHECK(values(br::from_blob(memory.data(), br::f32, {2}, options)) == Values{1, 3});
  CHECK(released);
  const br::Tensor x = br::from_blob(memory.data(), {3});
  CHECK(br::from_dlpack(br::to_dlpack(x)).raw_data() == memory.data());
#ifdef DLPACK_MAJOR_VERSION
  CHECK(br::from_dlpack(br::to_dlpack_versioned(x)).raw_data() == memory.data());
#endif
}

TEST_CASE("API: Eigen [cpu]") {
  Eigen::Vector2f vector(1, 2);
  const br::Tensor x = br::from_eigen(vector);
  br::EigenView<float> view = br::eigen_view<float>(br::tensor_view(vector));
  view = view * 2;
  CHECK(br::to_eigen<double>(br::tensor_view(vector))(1) == 4);
  const br::EigenView<float> first = br::eigen_view<float>(x);
  view = first;
  CHECK(vector(1) == 2);
}

TEST_CASE("API: collectives and data parallelism [cpu]") {
  const br::Communicator ranks = br::Communicator::self();
  CHECK((ranks.rank() == 0 && ranks.size() == 1 && ranks.local_rank() == 0));
  CHECK(br::Communicator::world().device() == br::Device::best());
  const br::Tensor x = br::tensor({1.0, 2.0});
  ranks.barrier();
  ranks.broadcast(x, 0);
  for (const auto op : {br::ReduceOp::sum, br::ReduceOp::mean, br::ReduceOp::min, br::ReduceOp::max}) {
    ranks.all_reduce(x, op);
  }
  CHECK(values(ranks.all_gather(x)) == Values{1, 2});

  const br::Tensor w = br::ones({1}, {.requires_grad = true});
  br::DataParallel together(ranks, {w}, br::DataParallelOptions{.share = 2, .bucket_bytes = 1024});
  together.set_share(1);
  together.backward(br::sum(w * 3));
  together.average_gradients();
  CHECK(values(w.grad()) == Values{3});
}

#if __has_include(<mpi.h>)
static_assert(std::is_same_v<decltype(br::from_mpi(MPI_Comm{})), br::Communicator>);
#endif

}  // namespace
