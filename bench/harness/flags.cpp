#include "bench/harness/flags.h"

#include <CLI/CLI.hpp>

#include <charconv>
#include <filesystem>
#include <limits>

#include "bench/harness/all_benchmarks.h"
#include "bench/harness/format.h"

namespace bench {
namespace {

// Stricter than CLI11, which reads 010 as octal and clips a number that overflows.
template <class Number>
Number parse_number(std::string_view what, std::string_view digits, Number min, Number max) {
  Number number{};
  const auto parsed = std::from_chars(digits.begin(), digits.end(), number);
  if (parsed.ec == std::errc{} && parsed.ptr == digits.end() && number >= min && number <= max) {
    return number;
  }
  throw std::invalid_argument(text(what, " must be a ", std::is_integral_v<Number> ? "whole " : "",
                                   "number from ", min, " to ", max, ", but is '", digits, "'"));
}

// `what` names the flag in an error.
Sizes parse_sizes(const std::string& what, const Names& axes, const Sizes& example,
                  const std::string& shape) {
  if (std::ranges::count(shape, 'x') + 1 != std::ssize(axes)) {
    throw std::invalid_argument(text(what, " must be ", joined(axes, " x "), ", such as ",
                                     joined(example, "x"), ", but is '", shape, "'"));
  }
  Sizes sizes;
  std::istringstream parts(shape);
  for (const std::string& axis : axes) {
    std::string digits;
    std::getline(parts, digits, 'x');
    sizes.push_back(
        parse_number(text(what, ": ", axis), digits, 1, std::numeric_limits<std::int32_t>::max()));
  }
  return sizes;
}

// Absolute, so that it has a name, and a peer cannot take it for a model to download.
std::string folder_of_config(const std::filesystem::path& path) {
  const bool is_file = path.filename() == "config.json";
  if (!std::filesystem::is_regular_file(is_file ? path : path / "config.json") || path.empty()) {
    throw std::invalid_argument(
        text("--config must be a config.json or a folder with one, but is '", path.string(), "'"));
  }
  return std::filesystem::canonical(is_file ? std::filesystem::absolute(path).parent_path() : path);
}

template <class Number>
void add_number(CLI::App& app, const std::string& flag, Number& target, std::type_identity_t<Number> min,
                std::type_identity_t<Number> max, const std::string& help) {
  const auto store = [=, &target](const std::string& digits) {
    target = parse_number(flag, digits, min, max);
  };
  app.add_option_function<std::string>(flag, store, text(help, " (default: ", target, ")"))->type_name("N");
}

// Such a flag may be repeated, or hold several values between commas.
CLI::Option* add_list(CLI::App& app, const std::string& flag,
                      const std::function<void(const std::string&)>& take, const std::string& help) {
  const auto take_each = [take](const Names& values) { std::ranges::for_each(values, take); };
  return app.add_option_function<Names>(flag, take_each, help)->delimiter(',')->allow_extra_args(false);
}

void add_choices(CLI::App& app, const std::string& flag, const Names& choices,
                 const std::function<void(const std::string&)>& take, const std::string& help) {
  const auto take_if_known = [=](const std::string& choice) {
    if (std::ranges::count(choices, choice) > 0) return take(choice);
    throw std::invalid_argument(
        text(flag, " must be one of ", joined(choices, ", "), ", but is '", choice, "'"));
  };
  add_list(app, flag, take_if_known, text(help, ": ", joined(choices, ", ")))->type_name("NAME");
}

void add_common_flags(CLI::App& app, Flags& flags) {
  const auto take_dtype = [&flags](const std::string& name) {
    for (const br::DType dtype : {br::bf16, br::f16, br::f32}) {
      if (br::dtype_name(dtype) == name) flags.selection.dtypes.push_back(dtype);
    }
  };
  add_choices(app, "--dtype", {"bf16", "f16", "f32"}, take_dtype, "Element types");
  app.add_option("--device", flags.device, "cpu, cuda, cuda:N or auto (default: auto)");
  add_number(app, "--seed", flags.seed, 0, std::numeric_limits<std::uint64_t>::max(),
             "Fixes the data, the group sizes and the random shapes");
  add_number(app, "--rounds", flags.budget.min_rounds, 1, 1'000'000,
             "The minimum number of rounds for a case");
  add_number(app, "--seconds", flags.budget.target_seconds, 0, 3600,
             "Add rounds until a case's calls have taken this long");
  add_number(app, "--cpu-turn", flags.budget.cpu_turn_seconds, 0, 60,
             "On the CPU, the seconds for which a call is repeated in each round");
  add_number(app, "--gpu-turn", flags.budget.gpu_turn_seconds, 0, 60, "The same on a GPU");
  app.add_option_function<std::string>(
         "--json", [&flags](const std::string& path) { flags.json_path = path; },
         "Also write the results here")
      ->type_name("FILE");
  app.add_flag_callback("--list", [&flags] { flags.list = true; }, "Print the cases, and run none");
  app.add_flag_callback(
      "--peer", [&flags] { flags.peer = true; }, "Take turns with the program at stdin and stdout");
}

Names workload_names(const Benchmark& benchmark) {
  Names names;
  for (const Workload& workload : benchmark.workloads) {
    if (std::ranges::count(names, workload.name) == 0) names.push_back(workload.name);
  }
  return names;
}

void add_config_flags(CLI::App& command, Selection& selection) {
  const auto take_config = [&](const std::string& path) {
    selection.configs.push_back(folder_of_config(path));
  };
  const auto take_tokens = [&](const std::string& sizes) {
    selection.tokens = parse_sizes("--tokens", {"batch", "length"}, {8, 2048}, sizes);
  };
  CLI::Option* config =
      add_list(command, "--config", take_config, "A published model's config.json, or its folder")
          ->delimiter('\0')
          ->type_name("PATH");
  command
      .add_option_function<std::string>(
          "--tokens", take_tokens,
          text("batch x length for --config (default: ", joined(selection.tokens, "x"), ")"))
      ->type_name("SHAPE")
      ->needs(config);
}

void add_op_flags(CLI::App& command, const Benchmark& benchmark, Selection& selection) {
  const auto append_to = [](Names& names) {
    return [&names](const std::string& name) { names.push_back(name); };
  };
  command.callback([&] { selection.benchmark = &benchmark; });
  const Names workloads = workload_names(benchmark);
  add_choices(command, "--case", workloads, append_to(selection.workloads), "Named shapes");
  if (std::ranges::count(workloads, "grid") > 0) {
    command.add_flag_callback(
        "--grid", [&] { selection.workloads.emplace_back("grid"); }, "Short for --case grid");
  }
  add_list(
      command, "--shape",
      [&](const std::string& shape) {
        selection.shapes.push_back(
            parse_sizes("--shape", benchmark.axes, benchmark.workloads[0].shape, shape));
      },
      text("Your own: ", joined(benchmark.axes, " x "), ", such as ",
           joined(benchmark.workloads[0].shape, "x")))
      ->type_name("SHAPE");
  if (benchmark.draw_shape != nullptr) {
    add_number(command, "--random", selection.random_shapes, 1, 10'000, "How many random shapes");
  }
  if (benchmark.shape_from_config != nullptr) add_config_flags(command, selection);
  if (benchmark.shape_from_table != nullptr) {
    add_list(command, "--table", append_to(selection.tables),
             "A safetensors file, whose largest matrix is searched for its own rows")
        ->delimiter('\0')
        ->type_name("PATH");
  }
  add_choices(command, "--variant", benchmark.variants, append_to(selection.variants), "Kinds of input");
  for (const Switch& option : benchmark.switches) {
    command.add_flag_callback(
        "--" + option.name, [&] { selection.switches.push_back(option.name); }, option.help);
  }
}

}  // namespace

std::optional<Flags> parse_flags(const Names& arguments, std::ostream& out) {
  Flags flags;
  CLI::App app("Checks and times backreel's ops, beside the hardware's floor.", "backreel_bench");
  app.footer("Without an op it runs them all. OP --help lists an op's cases and its own flags.");
  app.require_subcommand(0, 1);
  add_common_flags(app, flags);
  for (const Benchmark& benchmark : all_benchmarks()) {
    CLI::App& command = *app.add_subcommand(benchmark.name, benchmark.summary)->group("Ops")->footer("");
    add_op_flags(command, benchmark, flags.selection);
    add_common_flags(command, flags);
  }
  try {
    app.parse(Names(arguments.rbegin(), arguments.rend()));  // CLI11 takes them from the back.
  } catch (const CLI::CallForHelp&) {
    out << app.help();
    return std::nullopt;
  } catch (const CLI::ExtrasError&) {
    throw std::invalid_argument(text("did not expect '", joined(app.remaining(/*recurse=*/true), " "),
                                     "'; --help lists the ops, and OP --help an op's flags"));
  }
  return flags;
}

}  // namespace bench
