#pragma once

#include <memory>
#include <vector>

#include "autograd/tape.h"

// How the tape meets checkpoints. A segment is one call of a checkpointed function, and its records keep
// their place in it instead of a rule.
namespace backreel::detail {

bool is_inside_segment();

// Takes the rule from a record that was made inside a segment. Leaves any other as it is.
void offer_to_segment(Record& record);

// Throws if a tensor that the function read has been written to.
void check_unchanged(const Segment& segment);

// Calls the function again, and returns the rules of its records, by place.
std::vector<Rule> rerun(const Segment& segment);

}  // namespace backreel::detail
