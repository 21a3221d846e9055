// The last rank fails in the way that the arguments name, while the others go on. See endings.sh.
#include <backreel/backreel.h>
#include <backreel/mpi.h>

#include <csignal>
#include <iostream>

namespace {

namespace br = backreel;

void train(const br::Communicator& ranks, std::string_view failure) {
  const bool is_last = ranks.rank() == ranks.size() - 1;
  const br::Tensor first_layer = br::randn({3}, {.requires_grad = true});
  const br::Tensor last_layer = br::randn({1 << 20}, {.requires_grad = true});
  br::DataParallel parallel(ranks, {first_layer, last_layer});
  for (int step = 0; step < 3; ++step) {
    const bool fails = is_last && step == 1;
    if (fails && failure == "throws") throw std::runtime_error("no luck");
    const auto backward = [&](const br::Tensor& grad) {
      if (fails && failure == "throws_in_backward") throw std::runtime_error("no luck");
      if (fails && failure == "is_killed") std::raise(SIGKILL);
      if (fails && failure == "makes_another_call") ranks.barrier();
      return br::Tensors{grad};
    };
    const br::Tensor early = br::sum(br::record("trap", {first_layer}, first_layer.detach(), backward));
    parallel.backward(early + br::sum(last_layer));
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const std::string_view ending = argv[2];
  if (ending == "finalizes") MPI_Init(&argc, &argv);
  int status = 0;
  try {
    train(ending == "finalizes" ? br::from_mpi(MPI_COMM_WORLD) : br::Communicator::world(), argv[1]);
  } catch (const br::Error& error) {
    std::cerr << std::string(error.what()) + '\n';
    return 1;
  } catch (const std::exception&) {
    if (ending == "terminates") std::terminate();
    if (ending == "returns_3") status = 3;
  }
  if (ending == "finalizes") MPI_Finalize();
  return status;
}
