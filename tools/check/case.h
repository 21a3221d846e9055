#pragma once

#include "tools/check/common.h"
#include "tools/check/flags.h"

namespace checker {

// The names under which a file holds an op's tensors.
struct Op {
  using AnyOf = std::vector<std::string>;
  struct Result {
    std::string name;
    // For a gradient: the tensors that it is computed from.
    std::vector<AnyOf> needs = {};
  };

  std::string name;
  std::vector<std::string> inputs, optional_inputs;
  std::vector<Result> results;

  std::string usage() const;
};

// An op's inputs and someone's results.
class Case {
 public:
  // Throws unless the file has all that the op needs and a result, and no other name, which may be a typo.
  Case(const Op& op, const Flags& flags);

  // Undefined where the file has none.
  Tensor operator[](const std::string& name) const;
  bool has(const std::string& name) const { return tensors_.contains(name); }
  // Throws unless it is of floats.
  Tensor floats(const std::string& name) const;
  const br::Tensors& inputs() const { return inputs_; }
  // The unrelated files in its folder.
  const std::vector<std::string>& unread() const { return unread_; }

 private:
  br::TensorMap tensors_;
  br::Tensors inputs_;
  std::vector<std::string> unread_;
};

}  // namespace checker
