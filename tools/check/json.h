#pragma once

#include "tools/check/source.h"
#include "tools/check/verdict.h"

// What --json prints: one object, on one line.
namespace checker {

void print_json_verdict(std::ostream& out, bool passed, const std::vector<br::CheckReport::Row>& rows,
                        const std::vector<Remark>& remarks);
void print_json_listing(std::ostream& out, const Source& source);
void print_json_error(std::ostream& out, const std::string& cause);

}  // namespace checker
