#include "tools/check/case.h"

#include <algorithm>

#include "tools/check/source.h"

namespace checker {
namespace {

using Names = std::vector<std::string>;

std::string listed(const Names& names, const char* separator = ", ") {
  std::string text;
  for (const std::string& name : names) text += (text.empty() ? "" : separator) + name;
  return text;
}

bool is_among(const std::string& name, const Names& names) {
  return std::ranges::find(names, name) != names.end();
}

Names result_names(const Op& op) {
  Names names(op.results.size());
  std::ranges::transform(op.results, names.begin(), &Op::Result::name);
  return names;
}

}  // namespace

std::string Op::usage() const {
  return message("takes ", listed(inputs), " [", listed(optional_inputs), "]; checks ",
                 listed(result_names(*this)));
}

Case::Case(const Op& op, const Flags& flags) {
  const Source source(flags.path, flags.tensors);
  const br::detail::FileChecks check(kChecks, flags.path);
  const auto is_stored = [&](const std::string& name) { return source.tensors().contains(name); };
  const Names results = result_names(op);
  const std::string usage = message(". ", op.name, " ", op.usage());

  Names wanted = results;
  wanted.insert(wanted.end(), op.optional_inputs.begin(), op.optional_inputs.end());
  source.refuse_unread_tensors(wanted);
  unread_ = source.unread();
  for (const auto& [name, stored] : source.tensors()) {
    check.that(is_among(name, op.inputs) || is_among(name, op.optional_inputs) || is_among(name, results),
               "the name ", quote(name), " is unknown", usage);
  }
  for (const std::string& name : op.inputs) {
    check.that(is_stored(name), "the input ", name, " is missing", usage);
  }
  check.that(std::ranges::any_of(results, is_stored), "it holds no result to check", usage);
  for (const auto& [name, needs] : op.results) {
    for (const Op::AnyOf& need : needs) {
      check.that(!is_stored(name) || std::ranges::any_of(need, is_stored), "to check ", name,
                 " it must also hold ", listed(need, " or "));
    }
  }

  for (const auto& [name, stored] : source.tensors()) {
    tensors_[name] = source.load(name);
    if (!is_among(name, results)) inputs_.push_back(tensors_[name]);
  }
}

Tensor Case::operator[](const std::string& name) const { return has(name) ? tensors_.at(name) : Tensor{}; }

Tensor Case::floats(const std::string& name) const {
  const Tensor& tensor = tensors_.at(name);
  kChecks.that(br::is_floating_point(tensor.dtype()), name, " must be floats, but is ", about(tensor));
  return tensor;
}

}  // namespace checker
