#include <backreel/autograd.h>

#include <algorithm>
#include <ostream>
#include <set>
#include <unordered_map>

#include "autograd/tape.h"
#include "autograd/tape_reservation.h"
#include "core/tensor/checks.h"
#include "core/util/table.h"

namespace backreel {
namespace {

using namespace detail;

// A record as it is printed, numbered by its position in the listing.
struct Entry {
  std::string name;
  std::string outputs;
  std::vector<size_t> inputs;
  size_t saved_bytes = 0;
};

// The whole of each buffer that the record keeps alive, counted once.
size_t saved_bytes(const Record& record) {
  std::set<const Storage*> counted;
  size_t bytes = 0;
  for (const auto& [tensor, version] : record.rule.saved) {
    if (!tensor.defined()) continue;
    const Storage* storage = TensorImpl::of(tensor).storage.get();
    if (counted.insert(storage).second) bytes += storage->bytes;
  }
  return bytes;
}

std::vector<Entry> entries_behind(const Checks& check, const Tensor& result) {
  check.defined("the result", result);
  if (!result.requires_grad()) return {};
  const std::scoped_lock lock(tapes_mutex);
  Records records = reachable_from(TensorImpl::of(result).source.record);
  std::ranges::reverse(records);

  std::vector<Entry> entries;
  std::unordered_map<const Record*, size_t> numbers;
  for (const auto& record : records) {
    numbers[record.get()] = entries.size();
    Entry& entry = entries.emplace_back();
    entry.name = record->name + (record->consumed ? " (freed)" : "");
    for (const Signature& output : record->outputs) {
      entry.outputs += message(entry.outputs.empty() ? "" : ", ", output);
    }
    if (record->consumed) continue;
    entry.saved_bytes = saved_bytes(*record);
    for (const Edge& edge : record->inputs) {
      if (edge.record) entry.inputs.push_back(numbers.at(edge.record.get()));
    }
  }
  return entries;
}

std::string escape_for_dot(std::string_view text) {
  std::string escaped;
  for (const char character : text) {
    if (character == '"' || character == '\\') escaped += '\\';
    escaped += character;
  }
  return escaped;
}

}  // namespace

void print_tape(std::ostream& out, const Tensor& result) {
  std::vector<TableRow> rows{{"#", "op", "inputs", "outputs", "saved bytes"}};
  for (const Entry& entry : entries_behind(Checks("print_tape"), result)) {
    std::string inputs;
    for (const size_t input : entry.inputs) inputs += message(inputs.empty() ? "#" : " #", input);
    rows.push_back({message(rows.size() - 1), entry.name, inputs, entry.outputs, message(entry.saved_bytes)});
  }
  out << format_table(rows);
}

void write_tape_graphviz(std::ostream& out, const Tensor& result) {
  const std::vector<Entry> entries = entries_behind(Checks("write_tape_graphviz"), result);
  out << "digraph tape {\n  node [shape=box];\n";
  for (size_t number = 0; number < entries.size(); ++number) {
    const Entry& entry = entries[number];
    const std::string saved = entry.saved_bytes > 0 ? message("\\nsaved ", entry.saved_bytes, " bytes") : "";
    out << message("  r", number, " [label=\"", escape_for_dot(entry.name), "\\n", entry.outputs, saved,
                   "\"];\n");
    for (const size_t input : entry.inputs) out << message("  r", input, " -> r", number, ";\n");
  }
  out << "}\n";
}

}  // namespace backreel
