#include "tools/check/flags.h"

#include <CLI/CLI.hpp>

#include <cmath>
#include <map>

#include "tools/check/commands.h"

namespace checker {
namespace {

void add_json_flag(CLI::App& app, Flags& flags) {
  app.add_flag("--json", flags.json, "Prints one JSON object, also for bad input");
}

CLI::App& add_command(CLI::App& app, Flags& flags, const std::string& name, Flags::Command command,
                      const std::string& help) {
  CLI::App& added = *app.add_subcommand(name, help);
  added.callback([&flags, command] { flags.command = command; });
  added
      .add_option("path", flags.path,
                  "A safetensors file or index, an npy or npz file, or a folder of npy files")
      ->required();
  add_json_flag(added, flags);
  return added;
}

void add_tolerance(CLI::App& command, Flags& flags) {
  static const std::map<std::string, br::DType> kPrecisions{
      {"bf16", br::bf16}, {"f16", br::f16}, {"tf32", br::f16}, {"f32", br::f32}, {"f64", br::f64}};
  command
      .add_option_function<std::string>(
          "--precision",
          [&flags](const std::string& name) {
            flags.precision = kPrecisions.at(name);
            flags.is_tf32 = name == "tf32";
          },
          "What the results were computed in (default: the narrowest float stored)")
      ->check(CLI::IsMember(kPrecisions));
  command.add_option("--rtol", flags.rtol, "Allows atol + rtol * |expected|, in place of the default");
  command.add_option("--atol", flags.atol, "See --rtol; where one is given, the other defaults to 0");
}

CLI::App& add_op(CLI::App& app, Flags& flags, const Op& op, Flags::Command command) {
  CLI::App& added = add_command(app, flags, op.name, command, op.usage());
  added.group("Ops, judged by the Eigen reference");
  return added;
}

void add_choice_flags(CLI::App& command, Flags& flags) {
  command.add_flag("--strict", flags.strict, "Also fails another valid order or tie");
}

void add_topk_flags(CLI::App& command, Flags& flags) {
  add_choice_flags(command, flags);
  command.add_option("-k,--k", flags.k, "How many were asked for (default: as many as there are)");
}

template <class Value>
void add_choice(CLI::App& command, const std::string& flag, Value& value,
                const std::map<std::string, Value>& choices, const std::string& help) {
  command
      .add_option_function<std::string>(
          flag, [&value, choices](const std::string& name) { value = choices.at(name); }, help)
      ->check(CLI::IsMember(choices));
}

void add_knn_flags(CLI::App& command, Flags& flags) {
  using enum br::Metric;
  add_topk_flags(command, flags);
  add_choice(command, "--metric", flags.metric,
             {{"euclidean", euclidean}, {"inner_product", inner_product}, {"cosine", cosine}},
             "A distance is squared, the negated product, or one minus the cosine (default: euclidean)");
  command.add_flag("--exclude-self", flags.exclude_self, "Query i may not get row i");
  command.add_flag("--unsorted", flags.unsorted, "They need not come best first");
}

void add_moe_flags(CLI::App& command, Flags& flags) {
  using enum br::ExpertActivation;
  add_choice(command, "--activation", flags.activation,
             {{"swiglu", swiglu}, {"geglu", geglu}, {"squared_relu", squared_relu}},
             "What each expert applies (default: swiglu)");
  command.add_flag("--transposed", flags.transposed, "gate_up is [E, D, 2N] and down is [E, N, D]");
}

void add_commands(CLI::App& app, Flags& flags) {
  CLI::App& gmm = add_op(app, flags, kGmm, check_gmm);
  gmm.add_flag("--trans-b", flags.trans_b, "b is [G, N, K]");
  CLI::App& moe = add_op(app, flags, kMoe, check_moe);
  add_moe_flags(moe, flags);
  CLI::App& token_shift = add_op(app, flags, kTokenShift, check_token_shift);
  CLI::App& rwkv7 = add_op(app, flags, kRwkv7, check_rwkv7);
  rwkv7.add_option("--scale", flags.scale, "What y is multiplied by (default: 1)");
  rwkv7.add_flag("--transposed", flags.transposed, "States and their gradients are [sequences, H, V, K]");
  CLI::App& nearest = add_op(app, flags, kNearest, check_nearest);
  add_choice_flags(nearest, flags);
  CLI::App& knn = add_op(app, flags, kKnn, check_knn);
  add_knn_flags(knn, flags);

  CLI::App& topk = add_op(app, flags, kTopK, check_topk);
  add_topk_flags(topk, flags);
  topk.add_option("--dim", flags.dim, "The axis (default: the last)");
  topk.add_flag("--smallest", flags.smallest, "The k smallest were asked for");
  topk.add_flag("--unsorted", flags.unsorted, "They need not come best first");
  add_topk_flags(add_op(app, flags, kTopKSelector, check_topk_selector), flags);
  CLI::App& indexer_scores = add_op(app, flags, kIndexerScores, check_indexer_scores);
  CLI::App& indexer_topk = add_op(app, flags, kIndexerTopK, check_indexer_topk);
  add_topk_flags(indexer_topk, flags);
  CLI::App& sparse_attention = add_op(app, flags, kSparseAttention, check_sparse_attention);
  sparse_attention.add_option("--scale", flags.scale,
                              "What the scores are multiplied by (default: 1 / sqrt(D))");

  CLI::App& compare = add_command(app, flags, "compare", compare_files, "Two files, tensor by tensor");
  compare.group("Files")
      ->add_option("expected", flags.expected_path, "The one to compare it with")
      ->required();
  compare.add_flag("--strict", flags.strict, "Needs equal dtypes and bits");
  add_command(app, flags, "list", list_file, "A file's tensors and metadata, without loading it")
      .group("Files");

  for (CLI::App* command : {&gmm, &moe, &token_shift, &rwkv7, &nearest, &knn, &indexer_scores, &indexer_topk,
                            &sparse_attention, &compare}) {
    add_tolerance(*command, flags);
  }
}

}  // namespace

std::optional<Flags> parse_flags(const std::vector<std::string>& arguments, std::ostream& out) {
  Flags flags;
  CLI::App app("Checks someone's results. Exits with 0 if they agree, 1 for a mismatch, and 2 for bad input.",
               kChecks.op());
  add_json_flag(app, flags);
  add_commands(app, flags);
  app.require_subcommand(0, 1);
  app.allow_extras();
  try {
    app.parse(std::vector(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::CallForHelp&) {
    out << app.help();
    return std::nullopt;
  }
  if (flags.command == nullptr || !app.remaining().empty()) {
    std::string names;
    for (const CLI::App* command : app.get_subcommands({})) names += ", " + command->get_name();
    kChecks.fail(
        app.remaining().empty() ? "there is no command" : quote(app.remaining()[0]) + " is no command",
        ". Give one of ", names.substr(2), ", or --help");
  }
  for (const double bound : {flags.rtol.value_or(0), flags.atol.value_or(0)}) {
    kChecks.that(std::isfinite(bound) && bound >= 0, "--rtol and --atol must be finite and 0 or more");
  }
  kChecks.that(std::isfinite(flags.scale.value_or(1)), "--scale must be finite");
  return flags;
}

}  // namespace checker
