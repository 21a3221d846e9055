#pragma once

#include <algorithm>
#include <string>
#include <vector>

namespace backreel::detail {

using TableRow = std::vector<std::string>;

// Left-aligned columns, one line a row. All rows have as many cells as the first.
inline std::string format_table(const std::vector<TableRow>& rows) {
  std::vector<size_t> widths(rows.front().size());
  for (const TableRow& row : rows) {
    for (size_t column = 0; column < widths.size(); ++column) {
      widths[column] = std::max(widths[column], row[column].size());
    }
  }
  std::string text;
  for (const TableRow& row : rows) {
    for (size_t column = 0; column < widths.size(); ++column) {
      text += row[column] + std::string(widths[column] + 2 - row[column].size(), ' ');
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

}  // namespace backreel::detail
