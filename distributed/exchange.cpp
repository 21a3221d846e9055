#include "distributed/exchange.h"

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

Exchange::Exchange(const Checks& check, Replica& replica, double seed, bool has_work)
    : check_(check),
      replica_(replica),
      seed_(seed),
      has_work_(has_work),
      gradients_(replica.parameters().size()),
      has_term_(replica.parameters().size()) {}

// A gradient is finished once the last record with an edge to it has run.
void Exchange::find_turns(const Records& records) {
  std::unordered_map<const Record*, Gradient*> by_leaf;
  for (size_t i = 0; i < gradients_.size(); ++i) {
    by_leaf[edge_to(replica_.parameters()[i]).record.get()] = &gradients_[i];
  }
  const auto find = [&](const std::shared_ptr<Record>& record, size_t turn) {
    if (!record || !record->leaf) return;
    const auto found = by_leaf.find(record.get());
    if (found != by_leaf.end()) *found->second = {.turn = static_cast<int64_t>(turn), .is_in_pass = true};
  };
  if (!records.empty()) find(records[0], 0);  // The loss may be a parameter itself.
  for (size_t position = 0; position < records.size(); ++position) {
    const std::shared_ptr<Record>& record = records[position];
    for (const Edge& edge : record->inputs) find(edge.record, position + 1);
    if (record->leaf && !by_leaf.contains(record.get())) other_leaves_[position] = {record};
  }
}

void Exchange::check_left_alone(size_t index) const {
  const Tensor& parameter = replica_.parameters()[index];
  check_.that(!gradients_[index].is_in_pass && !parameter.grad().defined(), "parameter ", index, " (",
              about(parameter),
              ") is untracked but has a gradient, which an optimizer would apply unaveraged. Freeze it "
              "between steps, and call clear_grad()");
}

// The ranks' tapes may differ. Each gradient's latest turn on any rank gives an order that all share.
void Exchange::begin(const Records& records) {
  const Span span(kSpanName);
  find_turns(records);
  std::vector<int64_t> latest(gradients_.size(), kNever);
  std::vector<int64_t> terms(gradients_.size());
  for (size_t i = 0; i < gradients_.size(); ++i) {
    const Tensor& parameter = replica_.parameters()[i];
    if (!parameter.requires_grad()) {
      check_left_alone(i);
      continue;
    }
    const LeafGradient earlier = grad_to_add_to(parameter);
    if (gradients_[i].is_in_pass || earlier.defined()) latest[i] = gradients_[i].turn;
    terms[i] = (earlier.is_long_sum() ? 2 : int{earlier.defined()}) + int{gradients_[i].is_in_pass};
  }
  latest.insert(latest.end(), terms.begin(), terms.end());
  latest.push_back(has_work_ ? 1 : 0);

  Collectives& collectives = replica_.meet(check_);
  replica_.group().network().keep_largest(latest);
  check_.that(latest.back() == 1,
              "no rank's loss is tracked: no input requires grad, or it was made under NoGrad");
  std::vector<size_t> bytes(gradients_.size());
  for (size_t i = 0; i < gradients_.size(); ++i) {
    const Tensor& parameter = replica_.parameters()[i];
    gradients_[i].terms = latest[gradients_.size() + i];
    if (parameter.requires_grad()) bytes[i] = parameter.numel() * element_size(accumulation_dtype(i));
  }
  latest.resize(gradients_.size());
  part_ = std::make_unique<Group::Part>(replica_.group(), collectives);

  buckets_ = plan_buckets(latest, bytes, replica_.bucket_bytes());
  for (const Bucket& bucket : buckets_) {
    int64_t& departure = departures_.emplace_back(0);
    for (const size_t i : bucket) departure = std::max(departure, gradients_[i].turn);
  }
}

// As in a leaf, a third term makes a 16-bit sum an f32 one. So does a third GPU, since NCCL rounds at each.
DType Exchange::accumulation_dtype(size_t index) const {
  const DType dtype = grad_dtype_at(edge_to(replica_.parameters()[index]));
  const bool has_third_gpu = replica_.device().is_cuda() && replica_.group().seat().size > 2;
  return gradients_[index].terms > 2 || has_third_gpu ? wide_dtype(dtype) : dtype;
}

// Leaves take the last turns, so all buckets have left before one of them could get its gradient.
void Exchange::before_turn(size_t position, PendingGrads& pending) {
  while (sent_ < buckets_.size() && std::cmp_less_equal(departures_[sent_], position)) {
    send(buckets_[sent_++], &pending);
  }
  part_->collectives().advance();

  const auto other = other_leaves_.find(position);
  if (other == other_leaves_.end() || seed_ == 1) return;
  Tensor& grad = pending.at(other->second);
  if (grad.defined()) grad = grad / seed_;
}

void Exchange::send(const Bucket& bucket, PendingGrads* pending) {
  const Span span(kSpanName);
  Tensors terms;
  for (const size_t i : bucket) terms.push_back(flat(gradients_[i].sum = own_term(i, pending)));
  part_->send_bucket(terms);
}

// In memory that the sum over the ranks may overwrite.
Tensor Exchange::own_term(size_t index, PendingGrads* pending) {
  const Tensor& parameter = replica_.parameters()[index];
  const double weight = replica_.weight();
  const DType dtype = accumulation_dtype(index);
  const LeafGradient earlier = grad_to_add_to(parameter);
  Tensor fresh = gradients_[index].is_in_pass ? std::exchange(pending->at(edge_to(parameter)), {}) : Tensor{};
  Tensor term;
  // A rank without a share may have NaN from a mean over nothing.
  if (weight > 0 && earlier.defined()) {
    term = (earlier.wide.defined() ? earlier.wide : earlier.shown).to(dtype) * weight;
  }
  if (weight > 0 && fresh.defined()) {
    fresh = fresh.to(dtype);
    accumulate(term, seed_ == weight ? std::move(fresh) : fresh * (weight / seed_), dtype);
  }
  if (!term.defined()) return filled(parameter.shape(), dtype, parameter.device(), 0);
  has_term_[index] = 1;
  return is_spare(term) ? term : copy_of(term);
}

void Exchange::end() {
  const Span span(kSpanName);
  while (sent_ < buckets_.size()) send(buckets_[sent_++], nullptr);
  part_->meet_again(check_, "the end of an exchange");
  part_->collectives().finish();
  // Only now is it known whether some rule has returned no gradient.
  replica_.group().network().keep_largest(has_term_);
  part_->end();
  for (size_t i = 0; i < gradients_.size(); ++i) {
    if (has_term_[i] == 0) continue;
    const Tensor& parameter = replica_.parameters()[i];
    const DType dtype = grad_dtype_at(edge_to(parameter));
    const bool is_narrow = is_16_bit_float(dtype);
    LeafGradient grad{.has_two_terms = is_narrow && gradients_[i].terms == 2};
    const Tensor sum = std::move(gradients_[i].sum);
    if (is_narrow && gradients_[i].terms > 2) {
      grad.wide = sum;
    } else {
      grad.shown = dense(sum, dtype);
    }
    replace_grad(parameter, std::move(grad));
  }
}

}  // namespace backreel::detail
