#include "tools/check/topk.h"

#include <backreel/reference.h>

#include <algorithm>

#include "tools/check/commands.h"
#include "tools/check/ranking.h"

namespace checker {
namespace {

using Integers = std::vector<std::int64_t>;

// The rows along one axis, each contiguous.
template <class T>
class Rows {
 public:
  Rows(const Tensor& tensor, int axis)
      : dense_(tensor.transpose(axis, -1).to(br::dtype_of<T>()).contiguous()), axis_(axis) {}

  std::int64_t count() const { return dense_.numel() / std::max<std::int64_t>(dense_.size(-1), 1); }
  std::span<T> operator[](std::int64_t row) const {
    return {dense_.data<T>() + (row * dense_.size(-1)), static_cast<size_t>(dense_.size(-1))};
  }
  Tensor tensor() const { return dense_.transpose(axis_, -1); }

  // Its index in the tensor, as in "[2,:,1]".
  std::string name_of(std::int64_t row) const {
    std::vector<std::string> index(dense_.dim(), ":");
    for (int axis = dense_.dim() - 1; axis-- > 0; row /= dense_.size(axis)) {
      index[axis] = std::to_string(row % dense_.size(axis));
    }
    std::swap(index[axis_], index.back());
    std::string text;
    for (const std::string& part : index) text += (text.empty() ? "[" : ",") + part;
    return text + "]";
  }

 private:
  Tensor dense_;
  int axis_;
};

// The candidates of a row, as [begin, end).
using WindowOf = std::function<std::pair<std::int64_t, std::int64_t>(std::int64_t row)>;

Tally judge_rows(const Rows<double>& scores, const Rows<std::int64_t>& theirs, const Rows<std::int64_t>& best,
                 const WindowOf& window_of, bool is_ranked, const std::optional<Rows<double>>& slack = {}) {
  Tally tally;
  for (std::int64_t row = 0; row < best.count(); ++row) {
    const auto [begin, end] = window_of(row);
    const std::span<double> row_slack = slack ? (*slack)[row] : std::span<double>{};
    const auto [choice, why] = judge({scores[row], begin, end, best[row], is_ranked, row_slack}, theirs[row]);
    tally.add(choice, why.empty() ? why : "row " + best.name_of(row) + " " + why);
  }
  return tally;
}

// Calls visit(element of `whole`, element of `picked`) for each position chosen.
void for_each_chosen(const Rows<double>& whole, const Rows<double>& picked, const Rows<std::int64_t>& chosen,
                     void (*visit)(double&, double&)) {
  for (std::int64_t row = 0; row < chosen.count(); ++row) {
    const std::span<double> from = whole[row];
    const std::span<double> to = picked[row];
    for (size_t next = 0; const std::int64_t position : chosen[row]) visit(from[position], to[next++]);
  }
}

}  // namespace

const Op kTopK{"topk", {"x"}, {"dvalues"}, {{"indices"}, {"values"}, {"dx", {{"dvalues"}, {"indices"}}}}};

bool check_topk(const Flags& flags, std::ostream& out) {
  const Case given(kTopK, flags);
  const Tensor x = given.floats("x");
  const int axis = kChecks.axis(flags.dim, x);
  const std::int64_t k = k_of(flags, {given["indices"], given["values"]}, x.dim(), axis);
  const br::TopKOptions options{.dim = axis, .largest = !flags.smallest, .sorted = !flags.unsorted};
  const br::TopK expected = br::reference::topk(x, k, options);
  const Rows<double> scores(x, axis);

  Verdict verdict(flags, given);
  // If their indices are valid, the values and the gradient are checked against those.
  Rows<std::int64_t> chosen(expected.indices, axis);
  if (verdict.check_shape("indices", given["indices"], expected.indices)) {
    const Rows<std::int64_t> theirs(given["indices"], axis);
    const auto whole_axis = [&](std::int64_t /*row*/) {
      return std::pair<std::int64_t, std::int64_t>(0, x.size(axis));
    };
    const Tally tally = judge_rows(scores, theirs, chosen, whole_axis, options.sorted);
    verdict.add_choices("indices", expected.indices.shape(), tally);
    if (tally.count(Choice::wrong) == 0) chosen = theirs;
  }

  if (verdict.check_shape("values", given["values"], expected.values)) {
    const Rows<double> values(br::zeros_like(expected.values), axis);
    for_each_chosen(scores, values, chosen, [](double& score, double& value) { value = score; });
    const bool is_in_any_order = flags.unsorted && !given.has("indices");
    const auto ordered = [&](const Tensor& any) {
      return is_in_any_order ? br::reference::topk(any, k, {.dim = axis}).values.to(any.dtype()) : any;
    };
    verdict.add_exact("values", ordered(given["values"]), ordered(values.tensor()));
  }
  if (given.has("dx")) {
    const Tensor dvalues = given.floats("dvalues");
    kChecks.that(dvalues.shape() == expected.values.shape(), "dvalues must be ", expected.values.shape(),
                 ", but is ", about(dvalues));
    const Rows<double> dx(br::zeros(x.shape(), {.dtype = br::f64}), axis);
    for_each_chosen(dx, {dvalues, axis}, chosen, [](double& grad, double& dvalue) { grad = dvalue; });
    verdict.add_exact("dx", given["dx"], dx.tensor());
  }
  return verdict.print(out);
}

void add_selection(Verdict& verdict, const Flags& flags, const Case& given, const Tensor& scores,
                   const Tensor& slack) {
  const std::int64_t k = k_of(flags, {given["indices"]}, 4, 3);
  const Tensor expected = br::reference::topk_selector(scores, given["starts"], given["ends"], k);
  if (!verdict.check_shape("indices", given["indices"], expected)) return;

  const std::int64_t length = scores.size(2);
  const auto bounds = [&](const char* name, std::int64_t open) {
    return given.has(name) ? given[name].to_vector<std::int64_t>()
                           : Integers(scores.size(0) * scores.size(1), open);
  };
  const auto window_of = [&, starts = bounds("starts", 0), ends = bounds("ends", length)](std::int64_t row) {
    const std::int64_t query = row / scores.size(3);
    return std::pair(std::max<std::int64_t>(starts[query], 0), std::min(ends[query], length));
  };
  verdict.add_choices("indices", expected.shape(),
                      judge_rows({scores, 2}, {given["indices"], 3}, {expected, 3}, window_of, false,
                                 slack.defined() ? std::optional(Rows<double>(slack, 2)) : std::nullopt));
}

const Op kTopKSelector{"topk_selector", {"scores"}, {"starts", "ends"}, {{"indices"}}};

bool check_topk_selector(const Flags& flags, std::ostream& out) {
  const Case given(kTopKSelector, flags);
  Verdict verdict(flags, given);
  add_selection(verdict, flags, given, given.floats("scores"));
  return verdict.print(out);
}

}  // namespace checker
