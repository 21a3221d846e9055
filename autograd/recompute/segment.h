#pragma once

#include <vector>

#include "autograd/tape.h"

// The tape's interface to activation checkpointing. A segment is one call of a checkpointed function, and its
// records hold a SegmentRef instead of a rule.
namespace backreel::detail {

bool is_inside_segment();

// Takes the rule from a record that was made inside a segment. Leaves any other as it is.
void move_rule_to_segment(Record& record);

// Throws if a tensor that the function read has been written to.
void check_unchanged(const RecomputeSegment& segment);

// Calls the function again, and returns the rules of its records, in order.
std::vector<Rule> recompute(const RecomputeSegment& segment);

}  // namespace backreel::detail
