#pragma once

#include <string_view>
#include <vector>

struct Page {
  std::string_view name;
  // Runs the page's snippets in order. They fail by throwing, or by returning other than 0.
  int (*run)();
};

// Defined by the source that gather_snippets.cmake writes.
std::vector<Page> manual_pages();
