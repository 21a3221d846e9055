// Usage: print_tokens TOKENIZER_JSON encode|decode
// Turns the text on stdin into ids, one on each line, or those into text.

#include <iostream>
#include <iterator>
#include <sstream>

#include "examples/published_model/tokenizer.h"

int main(int argc, char** argv) try {
  const std::string_view mode = argc == 3 ? argv[2] : "";
  if (mode != "encode" && mode != "decode") {
    throw std::runtime_error("it needs a tokenizer.json, and encode or decode");
  }
  std::ios::sync_with_stdio(false);
  const published::Tokenizer tokenizer(argv[1]);
  std::stringstream input;
  input << std::cin.rdbuf();
  if (mode == "encode") {
    for (const std::int32_t id : tokenizer.encode(input.view())) std::cout << id << '\n';
  } else {
    const std::vector<std::int32_t> ids(std::istream_iterator<std::int32_t>(input), {});
    std::cout << tokenizer.decode(ids);
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "print_tokens: " << error.what() << '\n';
  return 1;
}
