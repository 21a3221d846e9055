// Lists the tokens whose embeddings lie nearest to a word's, by cosine.
#include <algorithm>
#include <iomanip>
#include <sstream>

#include "flags.h"
#include "program.h"
#include "tokenizer.h"
#include "weights.h"

namespace published {
namespace {

using Tokens = std::vector<std::int32_t>;

// A token may be a control character, or part of a character.
std::string in_quotes(std::string_view bytes) { return '"' + br::printable(bytes) + '"'; }

// Within a text a word follows a space, which its first token includes. Some have fewer tokens without one.
Tokens tokens_of(const Tokenizer& tokenizer, const std::string& word) {
  const Tokens bare = tokenizer.encode_without_template(word);
  if (bare.empty()) throw std::runtime_error("the word " + in_quotes(word) + " has no token");
  const Tokens spaced = tokenizer.encode_without_template(" " + word);
  return word.starts_with(' ') || bare.size() < spaced.size() ? bare : spaced;
}

// Without the rows that pad it beyond the tokenizer's last id.
br::Tensor load_table(const NeighboursFlags& flags, const Tokenizer& tokenizer) {
  const br::Tensor table = WeightFiles(flags.model).load_embedding(br::Device::parse(flags.device));
  if (table.size(0) < tokenizer.size()) {
    throw std::runtime_error("tokenizer.json has " + std::to_string(tokenizer.size()) +
                             " tokens, but the embedding has " + std::to_string(table.size(0)) + " rows");
  }
  return table.slice(0, 0, tokenizer.size()).to(br::f32);
}

void list_neighbours(const NeighboursFlags& flags) {
  if (!std::filesystem::is_directory(flags.model)) {
    throw std::runtime_error("'" + flags.model + "' is not a folder");
  }
  const Tokenizer tokenizer(flags.model + "/tokenizer.json");
  const br::Tensor table = load_table(flags, tokenizer);
  const br::KnnIndex index(table, br::Metric::cosine);

  std::ostringstream out;
  out << std::fixed << std::setprecision(4);
  for (const std::string& word : flags.words) {
    const Tokens tokens = tokens_of(tokenizer, word);
    out << (tokens.size() > 1 ? "the mean of " : "");
    for (std::size_t i = 0; i < tokens.size(); ++i) {
      out << in_quotes(tokenizer.bytes_of(tokens[i])) << (i + 1 < tokens.size() ? ' ' : '\n');
    }

    // The word's own tokens are left out, so the search asks for that many more.
    const br::Tensor query = br::mean(br::index_select(table, 0, br::tensor(tokens)), 0, true);
    const br::Knn found = index.search(query, std::min(flags.k + std::ssize(tokens), table.size(0)));
    const auto ids = found.indices.to_vector<std::int32_t>();
    const auto distances = found.distances.to_vector<double>();
    for (std::int64_t rank = 0, shown = 0; rank < std::ssize(ids) && shown < flags.k; ++rank) {
      if (std::ranges::count(tokens, ids[rank]) > 0) continue;
      out << std::setw(9) << 1 - distances[rank] << std::setw(8) << ids[rank] << "  "
          << in_quotes(tokenizer.bytes_of(ids[rank])) << '\n';
      ++shown;
    }
  }
  print(out.str());
}

}  // namespace
}  // namespace published

int main(int argc, char** argv) {
  return published::run_program("neighbours", "Try a smaller model", [&] {
    if (const auto flags = published::parse_neighbours_flags(argc, argv)) published::list_neighbours(*flags);
  });
}
