#include "distributed/reducer.h"

#include <backreel/elementwise.h>

#include "autograd/accumulated_grad.h"
#include "core/profiler/span.h"
#include "core/tensor/copy.h"
#include "distributed/flat.h"

namespace backreel::detail {
namespace {

constexpr const char* kSpanName = "gradient exchange";

const Edge& edge_to(const Tensor& parameter) { return TensorImpl::of(parameter).source; }

}  // namespace

Reducer::Reducer(const Checks& check, Replica& replica, double loss_scale, bool has_work)
    : check_(check),
      replica_(replica),
      loss_scale_(loss_scale),
      has_work_(has_work),
      gradients_(replica.parameters().size()),
      has_term_(replica.parameters().size()) {}

// A gradient is ready once the last record with an edge to it has run.
void Reducer::find_ready_positions(const Records& records) {
  std::unordered_map<const Record*, Gradient*> by_leaf;
  for (size_t i = 0; i < gradients_.size(); ++i) {
    by_leaf[edge_to(replica_.parameters()[i]).record.get()] = &gradients_[i];
  }
  const auto find = [&](const std::shared_ptr<Record>& record, int64_t ready_at) {
    if (!record || !record->leaf) return;
    const auto found = by_leaf.find(record.get());
    if (found != by_leaf.end()) *found->second = {.ready_at = ready_at, .is_in_pass = true};
  };
  if (!records.empty()) find(records[0], 0);  // The loss may be a parameter itself.
  for (size_t position = 0; position < records.size(); ++position) {
    const std::shared_ptr<Record>& record = records[position];
    for (const Edge& edge : record->inputs) find(edge.record, static_cast<int64_t>(position) + 1);
    if (record->leaf && !by_leaf.contains(record.get())) other_leaves_[position] = {record};
  }
}

void Reducer::check_has_no_grad(size_t index) const {
  const Tensor& parameter = replica_.parameters()[index];
  check_.that(!gradients_[index].is_in_pass && !parameter.grad().defined(), "parameter ", index, " (",
              about(parameter),
              ") is untracked but has a gradient, which an optimizer would apply unaveraged. Freeze it "
              "between steps, and call clear_grad()");
}

// The ranks' tapes may differ. Each gradient's latest ready position on any rank gives a common order.
void Reducer::begin(const Records& records) {
  const Span span(kSpanName);
  find_ready_positions(records);
  std::vector<int64_t> latest(gradients_.size(), kNever);
  std::vector<int64_t> terms(gradients_.size());
  for (size_t i = 0; i < gradients_.size(); ++i) {
    const Tensor& parameter = replica_.parameters()[i];
    if (!parameter.requires_grad()) {
      check_has_no_grad(i);
      continue;
    }
    const LeafGradient earlier = grad_to_add_to(parameter);
    if (gradients_[i].is_in_pass || earlier.defined()) latest[i] = gradients_[i].ready_at;
    terms[i] = (earlier.accumulates_in_f32() ? 2 : int{earlier.defined()}) + int{gradients_[i].is_in_pass};
  }
  latest.insert(latest.end(), terms.begin(), terms.end());
  latest.push_back(has_work_ ? 1 : 0);

  Collectives& collectives = replica_.begin_collective(check_);
  replica_.group().network().all_reduce_max(latest);
  check_.that(latest.back() == 1,
              "no rank's loss is tracked: no input requires grad, or it was made under NoGrad");
  std::vector<size_t> bytes(gradients_.size());
  for (size_t i = 0; i < gradients_.size(); ++i) {
    const Tensor& parameter = replica_.parameters()[i];
    gradients_[i].terms = latest[gradients_.size() + i];
    if (parameter.requires_grad()) bytes[i] = parameter.numel() * element_size(accumulation_dtype(i));
  }
  latest.resize(gradients_.size());
  scope_ = std::make_unique<Group::CollectiveScope>(replica_.group(), collectives);

  buckets_ = plan_buckets(latest, bytes, replica_.bucket_bytes());
  for (const Bucket& bucket : buckets_) {
    int64_t& ready_at = bucket_ready_at_.emplace_back(0);
    for (const size_t i : bucket) ready_at = std::max(ready_at, gradients_[i].ready_at);
  }
}

// As in a leaf, three 16-bit terms accumulate in f32. So do three GPUs, since NCCL rounds at each.
DType Reducer::accumulation_dtype(size_t index) const {
  const DType dtype = grad_dtype_at(edge_to(replica_.parameters()[index]));
  const bool has_third_gpu = replica_.device().is_cuda() && replica_.group().info().size > 2;
  return gradients_[index].terms > 2 || has_third_gpu ? wide_dtype(dtype) : dtype;
}

// Leaves run last, so every bucket has been sent before the pass could deliver a parameter's gradient.
void Reducer::before_record(size_t position, PendingGrads& pending) {
  while (sent_ < buckets_.size() && std::cmp_less_equal(bucket_ready_at_[sent_], position)) {
    send(buckets_[sent_++], &pending);
  }
  scope_->collectives().progress();

  const auto other = other_leaves_.find(position);
  if (other == other_leaves_.end() || loss_scale_ == 1) return;
  Tensor& grad = pending.at(other->second);
  if (grad.defined()) grad = grad / loss_scale_;
}

void Reducer::send(const Bucket& bucket, PendingGrads* pending) {
  const Span span(kSpanName);
  Tensors terms;
  for (const size_t i : bucket) terms.push_back(flat(gradients_[i].sum = local_grad(i, pending)));
  scope_->send_bucket(terms);
}

// This rank's weighted gradient, in a buffer that the all-reduce may overwrite.
Tensor Reducer::local_grad(size_t index, PendingGrads* pending) {
  const Tensor& parameter = replica_.parameters()[index];
  const double weight = replica_.weight();
  const DType dtype = accumulation_dtype(index);
  const LeafGradient earlier = grad_to_add_to(parameter);
  Tensor fresh = gradients_[index].is_in_pass ? std::exchange(pending->at(edge_to(parameter)), {}) : Tensor{};
  Tensor term;
  // A rank without a share may have NaN from a mean over nothing.
  if (weight > 0 && earlier.defined()) {
    term = (earlier.f32_sum.defined() ? earlier.f32_sum : earlier.visible).to(dtype) * weight;
  }
  if (weight > 0 && fresh.defined()) {
    fresh = fresh.to(dtype);
    accumulate(term, loss_scale_ == weight ? std::move(fresh) : fresh * (weight / loss_scale_), dtype);
  }
  if (!term.defined()) return filled(parameter.shape(), dtype, parameter.device(), 0);
  has_term_[index] = 1;
  return is_reusable(term) ? term : copy_of(term);
}

void Reducer::end() {
  const Span span(kSpanName);
  while (sent_ < buckets_.size()) send(buckets_[sent_++], nullptr);
  scope_->handshake(check_, "the end of an exchange");
  scope_->collectives().wait();
  // Only now is it known whether some rule has returned no gradient.
  replica_.group().network().all_reduce_max(has_term_);
  scope_->end();
  for (size_t i = 0; i < gradients_.size(); ++i) {
    if (has_term_[i] == 0) continue;
    const Tensor& parameter = replica_.parameters()[i];
    const DType dtype = grad_dtype_at(edge_to(parameter));
    const bool is_narrow = is_16_bit_float(dtype);
    LeafGradient grad{.has_two_terms = is_narrow && gradients_[i].terms == 2};
    const Tensor sum = std::move(gradients_[i].sum);
    if (is_narrow && gradients_[i].terms > 2) {
      grad.f32_sum = sum;
    } else {
      grad.visible = dense(sum, dtype);
    }
    replace_grad(parameter, std::move(grad));
  }
}

}  // namespace backreel::detail
