#include <backreel/autograd.h>
#include <backreel/distributed.h>

#include "autograd/in_place.h"
#include "core/profiler/span.h"
#include "core/tensor/copy.h"
#include "core/tensor/layout.h"
#include "distributed/flat.h"
#include "distributed/group.h"
#include "distributed/launcher.h"

namespace backreel {
namespace {

using namespace detail;

std::string_view name_of(const Checks& check, ReduceOp op) {
  switch (op) {
    case ReduceOp::sum: return "sum";
    case ReduceOp::mean: return "mean";
    case ReduceOp::min: return "min";
    case ReduceOp::max: return "max";
  }
  check.fail("op must be sum, mean, min or max, but is ", static_cast<int>(op));
}

void overwrite(const Checks& check, Group& group, std::string_view how, const Tensor& tensor,
               const std::function<void(Collectives&, const Tensor& values)>& call) {
  const Span span(check.op());
  check_writable(check, tensor);
  mark_written(tensor);
  const Tensor values = dense(tensor);
  Collectives& collectives = group.begin_collective(
      check, message(check.op(), '(', signature_text(tensor), ", ", how, ')'), tensor.device());
  Group::CollectiveScope scope(group, collectives);
  call(collectives, flat(values));
  scope.end();
  if (!tensor.is_contiguous()) copy_into(tensor, values);
}

}  // namespace

Communicator::Communicator(std::shared_ptr<Group> group) : group_(std::move(group)) {}

Communicator Communicator::world() {
  constexpr Checks check("Communicator::world");
  const std::shared_ptr<Group> job = join_job(check);
  const Communicator found = job ? job->communicator() : self();
  // Else each rank would train alone, and all would write the same files.
  const int launched = launched_ranks().value_or(1);
  check.that(
      found.size() > 1 || launched <= 1, launched,
      " ranks were started, but MPI does not connect them. Use the mpirun of the MPI that this program "
      "was built with, or srun --mpi=pmix");
  return found;
}

Communicator Communicator::self() { return std::make_shared<Group>(single_rank_network())->communicator(); }

int Communicator::rank() const { return Group::of(*this).info().rank; }
int Communicator::size() const { return Group::of(*this).info().size; }
int Communicator::local_rank() const { return Group::of(*this).info().local_rank; }
Device Communicator::device() const { return Group::of(*this).device(); }

void Communicator::barrier() const {
  constexpr Checks check("barrier");
  const Span span(check.op());
  Group::of(*this).begin_collective(check, "barrier()", Device::cpu());
}

void Communicator::broadcast(const Tensor& tensor, int root) const {
  constexpr Checks check("broadcast");
  check.that(root >= 0 && root < size(), "root must be a rank, from 0 to ", size() - 1, ", but is ", root);
  overwrite(check, Group::of(*this), message("root ", root), tensor,
            [root](Collectives& collectives, const Tensor& values) { collectives.broadcast(values, root); });
}

void Communicator::all_reduce(const Tensor& tensor, ReduceOp op) const {
  constexpr Checks check("all_reduce");
  check.defined("the tensor", tensor);
  if (op == ReduceOp::mean) check.floating("the tensor of a mean", tensor);
  if (op == ReduceOp::sum || tensor.dtype() != boolean) check.numeric("the tensor", tensor);
  overwrite(check, Group::of(*this), name_of(check, op), tensor,
            [op](Collectives& collectives, const Tensor& values) { collectives.all_reduce(values, op); });
}

Tensor Communicator::all_gather(const Tensor& tensor) const {
  constexpr Checks check("all_gather");
  const Span span(check.op());
  check.defined("the tensor", tensor);
  check.that(tensor.shape().size() < Shape::kMaxRank, "the result has one more axis, so the tensor may have ",
             Shape::kMaxRank - 1, " at most, but is ", about(tensor));
  const Tensor all = allocate_like(tensor, with_axis(tensor.shape(), 0, size()));
  const Tensor own = dense(tensor);

  Group& group = Group::of(*this);
  const std::string call = message("all_gather(", signature_text(tensor), ')');
  Group::CollectiveScope scope(group, group.begin_collective(check, call, tensor.device()));
  scope.collectives().all_gather(flat(all), flat(own));
  scope.end();
  return record(check.op(), {.inputs = {tensor}, .outputs = {all}})[0];
}

}  // namespace backreel
