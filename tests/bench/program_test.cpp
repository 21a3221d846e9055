// The benchmark's command line, and what it prints and writes.
#include "bench/harness/program.h"

#include <backreel/threads.h>

#include <nlohmann/json.hpp>

#include <iterator>

#include "bench/harness/checking.h"
#include "bench/harness/format.h"
#include "tests/support/test_files.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

using namespace bench;
using Json = nlohmann::json;

struct Outcome {
  int status;
  std::string out, err;
};

Outcome outcome_of(const std::string& input, const std::function<int(const Console&)>& body) {
  std::istringstream in(input);
  std::ostringstream out;
  std::ostringstream err;
  const int status = body({in, out, err});
  return {status, out.str(), err.str()};
}

Outcome run(const std::string& command_line, const std::string& input = "") {
  std::istringstream words(command_line);
  const Names arguments{std::istream_iterator<std::string>(words), {}};
  return outcome_of(input, [&](const Console& console) { return run_program(arguments, console); });
}

std::int64_t line_count(const std::string& lines) { return std::ranges::count(lines, '\n'); }

void expect_refusal(const std::string& command_line, std::string_view complaint) {
  INFO(command_line);
  const Outcome outcome = run(command_line);
  CHECK(outcome.status == 1);
  CHECK(outcome.out.empty());
  CHECK(line_count(outcome.err) == 1);
  expect_contains(outcome.err, complaint);
}

Json json_in(const TemporaryFile& file) { return Json::parse(file.read()); }

DEVICE_TEST("bench: each op prints a row for each case and pass, with its floor") {
  struct Example {
    const char* arguments;
    std::int64_t rows;
    const char *row, *unit;
  };
  for (const Example& example :
       {Example{"gmm --case tiny --shape 3x9x5x7 --dtype bf16 --trans-b --f32-grad", 4,
                "custom skewed bf16 trans-b f32-grad", "TFLOP/s"},
        Example{"moe --shape 9x8x5x4x2 --transposed", 4, "composed", "TFLOP/s"},
        Example{"moe --shape 1x8x5x7x2 --variant even --forward", 2, "2 experts, loads up to 1; peak",
                "GB/s"},
        Example{"token_shift --shape 2x3x4 --dtype f16,f32", 16, "backward", "GB/s    copy"},
        Example{"topk --shape 4x9x2 --variant causal --variant sorted", 2, "4x9x2", "GB/s    read"},
        Example{"rwkv7 --shape 2x5x2x8 --variant strong,packed", 2, "MiB\n", "GB/s  memory"},
        Example{"attention --shape 2x1x9x4x2x8 --variant cached --forward", 1, "forward", "GB/s"},
        Example{"attention --shape 2x5x5x1x1x8 --variant packed,full", 2, "MiB\n", "TFLOP/s"},
        Example{"indexer --shape 2x5x9x2x8x3 --variant topk,scores", 2, "scratch 1 MiB; peak", "TFLOP/s"},
        Example{"sparse_attention --shape 1x5x9x2x1x8x4x3 --backward", 1, "  backward", "TFLOP/s"},
        Example{"head --shape 5x8x11", 2, "composed", "TFLOP/s   dense"},
        Example{"linear --shape 5x8x11 --variant in-out", 1, "both", "TFLOP/s   dense"},
        Example{"model --case tiny", 3, "tiny finetune", "GB/s    read"},
        Example{"step --shape 8x1x2x8x2x4", device.is_cpu() ? 2 : 3, "weights and optimizer", "TFLOP/s"},
        Example{"tape --shape 5x3", 3, "custom tracked f32", "us/op"},
        Example{"knn --shape 9x9x3x2x6 --self --cosine --backward", 2, "both", "MiB\n"},
        Example{"knn_index --shape 1x9x3x2", 1, "forward", "TFLOP/s"},
        Example{"kmeans --shape 30x4x2", 1, "searches: ", "nearest"},
        Example{"kmeans --shape 30x4x2 --seeding", 1, "k-means++", "GB/s    read"},
        Example{"nearest --shape 9x5x3x2,1x1x1x1", 2, "custom normal f32", "TFLOP/s"},
        Example{"nearest --shape 9x5x3x2 --direct --distances", 2, "custom normal f32 direct distances",
                "TFLOP/s"}}) {
    const Outcome outcome =
        run(text(example.arguments, " --rounds 1 --seconds 0 --cpu-turn 0 --device ", device));
    INFO(outcome.out, outcome.err);
    CHECK(outcome.status == 0);
    CHECK(line_count(outcome.out) == 3 + example.rows);
    expect_contains(outcome.out, example.row);
    expect_contains(outcome.out, example.unit);
  }
}

DEVICE_TEST("bench: the default cases are those sized for the device") {
  const std::string cases = run(text("--list --device ", device)).out;
  CHECK(line_count(cases) ==
        (device.is_cpu() ? 8 + 14 + 4 + 12 + 2 + 4 + 3 + 1 + 2 + 2 + 8 + 3 + 4 + 2 + 6 + 5 + 1 + 3
                         : 14 + 23 + 32 + 26 + 6 + 19 + 43 + 18 + 4 + 6 + 16 + 7 + 20 + 3 + 9 + 3 + 2 + 3));
  expect_contains(cases, device.is_cpu() ? "gmm cpu-wide skewed f32 8x4096x512x1024\n"
                                         : "gmm mixtral skewed bf16 8x16384x4096x14336\n");
  CHECK(run(text("topk --case long --variant normal --dtype f16 --list --device ", device)).out ==
        "topk long normal f16 32768x65536x1024\n");
  const std::string in_bf16 = run(text("--dtype bf16 --list --device ", device)).out;
  expect_contains(in_bf16, "words bf16");
  CHECK(in_bf16.find("tape") == std::string::npos);
}

CPU_TEST("bench: nearest's grid runs on request, and always beside the direct kernel") {
  const std::string cases = run("nearest --grid --list").out;
  CHECK(line_count(cases) == ((8 * 6) + (4 * 3)) * 3);
  expect_contains(cases, "nearest grid normal f32 direct 8201x4103x200x32\n");
  expect_contains(cases, "nearest grid normal f32 direct 255x5x8x4\n");
  CHECK(run("nearest --case grid --direct --list").out == cases);
  expect_refusal("topk --grid", "did not expect '--grid'");
}

CPU_TEST("bench: the JSON file describes the run, and its figures agree with each other") {
  const TemporaryFile file;
  const std::string command =
      "--device cpu gmm --shape 3x20x5x7 --variant skewed --trans-b --rounds 3 --seconds 0 --cpu-turn 0 "
      "--json " +
      file.path();
  REQUIRE(run(command + " --seed 7").status == 0);
  const Json document = json_in(file);
  CHECK(document["device"] == "cpu");
  CHECK(document["seed"] == 7);
  CHECK(document["failures"].empty());
  REQUIRE(document["results"].size() == 1);

  const Json& result = document["results"][0];
  const Json expected = Json::parse(R"({"op": "gmm", "case": "custom", "variant": "skewed", "dtype": "f32",
      "switches": ["trans-b"], "shape": {"groups": 3, "rows": 20, "k": 5, "n": 7}, "pass": "both",
      "rate_unit": "TFLOP/s", "rounds": 3})");
  for (const auto& field : expected.items()) CHECK(result.at(field.key()) == field.value());
  CHECK(result.at("note").is_string());
  const double time = result.at("time_us");
  const double floor = result.at("floor_us");
  const Json& floors = result.at("floors_us");
  CHECK(floor == std::max(floors.at("dense").get<double>(), floors.at("memory").get<double>()));
  CHECK(floor == floors.at(result.at("floor").get<std::string>()).get<double>());
  CHECK(result.at("share").get<double>() == doctest::Approx(floor / time));
  CHECK(result.at("rate").get<double>() * time * 1e6 == doctest::Approx(6 * 20 * 5 * 7));

  const auto sizes_with = [&](const std::string& seed) {
    run(command + " --seed " + seed);
    return json_in(file)["results"][0]["group_sizes"];
  };
  CHECK(result.at("group_sizes").size() == 3);
  CHECK(sizes_with("7") == result.at("group_sizes"));
  CHECK(sizes_with("8") != result.at("group_sizes"));
}

CPU_TEST("bench: the JSON file gives a step's memory, and the tape's time for one op") {
  const TemporaryFile file;
  const auto first_result = [&](const std::string& arguments) {
    REQUIRE(
        run(arguments + " --device cpu --rounds 1 --seconds 0 --cpu-turn 0 --json " + file.path()).status ==
        0);
    return json_in(file)["results"][0];
  };
  const Json memory = first_result("step --shape 512x1x2x256x1x2").at("memory_mib");
  CHECK(memory.at("gradients").get<double>() == doctest::Approx(4).epsilon(0.01));
  CHECK(memory.at("state").get<double>() == doctest::Approx(12).epsilon(0.01));
  CHECK(memory.at("peak").get<double>() > 16);

  const Json tape = first_result("tape --shape 40x2");
  CHECK(tape.at("rate").get<double>() * 40 == doctest::Approx(tape.at("time_us").get<double>()));
  CHECK(!tape.contains("memory_mib"));
}

DEVICE_TEST("bench: a file's largest matrix is searched beside random data of its shape and dtype") {
  const TemporaryFolder folder;
  const std::string path = folder / "words.safetensors";
  save_safetensors(path, {{"a", randn({3, 4})}, {"b", randn({30, 5}).to(bf16)}, {"c", randn({9, 9, 9})}});
  for (const auto& [op, shape] : {std::pair{"nearest", "30x30x5x1"}, std::pair{"knn", "30x30x5x1x10"}}) {
    const std::string command = text(op, " --device ", device, " --table ", path);
    CHECK(run(command + " --list").out ==
          text(op, " words table bf16 ", shape, '\n', op, " words normal bf16 ", shape, '\n'));
    const Outcome outcome = run(command + " --dtype f32 --rounds 1 --seconds 0 --cpu-turn 0");
    CHECK(outcome.status == 0);
    expect_contains(outcome.out, "words table f32");
  }
  save_safetensors(path, {{"c", randn({9, 9, 9})}, {"d", arange(4).reshape({2, 2})}});
  expect_refusal("knn --table " + path, "needs a matrix of bf16, f16 or f32");
  expect_refusal("knn --table nowhere.safetensors", "nowhere.safetensors");
}

DEVICE_TEST("bench: model takes its settings from a config, and needs no weights") {
  const TemporaryFolder folder;
  const std::string sizes = R"("vocab_size": 37, "hidden_size": 10, "head_dim": 8, "intermediate_size": 24,
      "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "attention_bias": true})";
  const auto results = [&](const std::string& flags) {
    const Outcome outcome = run(text("model --rounds 1 --seconds 0 --cpu-turn 0 --dtype f32 --device ",
                                     device, " --json ", folder / "out.json", " --config ", flags));
    INFO(outcome.err);
    REQUIRE(outcome.status == 0);
    return Json::parse(read_bytes(folder / "out.json"))["results"];
  };
  write_bytes(folder / "config.json", R"({"model_type": "llama", "mlp_bias": true, )" + sizes);
  const Json llama = results(folder.path() + "/ --tokens 1x5");
  REQUIRE(llama.size() == 3);
  CHECK(llama[0]["config"] == std::filesystem::canonical(folder.path()).string());
  // The head, the gains, and the projections with their biases. The embedding does not count.
  constexpr int kWeights = 370 + 30 + (64 * 11) + (10 * 33) + (48 * 11) + (10 * 25);
  CHECK(llama[0]["rate"].get<double>() * llama[0]["time_us"].get<double>() * 1e3 ==
        doctest::Approx(4 * kWeights));

  write_bytes(folder / "config.json", R"({"model_type": "granitemoe", "attention_dropout": 0.1, )" + sizes);
  const Json granite = results(folder / "config.json --variant prompt --tokens 1x6");
  CHECK(granite[0]["shape"] == Json{{"classes", 37},
                                    {"width", 10},
                                    {"layers", 1},
                                    {"heads", 4},
                                    {"groups", 2},
                                    {"hidden", 24},
                                    {"experts", 8},
                                    {"choices", 2},
                                    {"batch", 1},
                                    {"length", 6}});

  const std::string command = "model --config " + folder.path();
  expect_refusal(command, "attention_dropout");
  expect_refusal(command + " --variant decode --tokens 2x8", "only finetune takes a batch");
  expect_refusal(command + " --tokens 8", "--tokens must be batch x length");
  expect_refusal(command + "/out.json", "--config must be a config.json or a folder with one");
  expect_refusal("model --tokens 1x8", "--tokens requires --config");
  write_bytes(folder / "config.json", R"({"model_type": "gpt2"})");
  expect_refusal(command, "only llama and granitemoe are implemented");
}

CPU_TEST("bench: a wrong answer is reported and not timed, and the next case still runs") {
  static int timed_wrong_answers = 0;
  const auto set_up = [](const Case& c, Machine&) -> Fixture {
    const int value = c.name == "wrong" ? 1 : 0;
    return {.answer = [value] { return Tensors{scalar(value)}; },
            .check = [](const Tensors& answer) { require_close("it", answer[0], scalar(0)); },
            .passes = {{"forward", [value] { timed_wrong_answers += value; }}},
            .floors = {{"idle", [] {}}},
            .work = {}};
  };
  Benchmark zero;
  zero.name = "zero";
  zero.set_up = set_up;
  const TemporaryFile file;
  const Outcome outcome = outcome_of("", [&](const Console& console) {
    const std::vector<Case> cases{{&zero, "wrong", {}, "plain", f32, {}},
                                  {&zero, "right", {}, "plain", f32, {}}};
    return run_cases(cases, *machine_for(device), {.json_path = file.path()}, console) ? 0 : 1;
  });
  CHECK(outcome.status == 1);
  CHECK(timed_wrong_answers == 0);
  expect_contains(outcome.out, "FAILED");
  expect_contains(outcome.err, "zero wrong plain f32");
  expect_contains(outcome.err, "wrong answer in a sample of it");
  CHECK(json_in(file)["failures"][0]["case"] == "wrong");
  CHECK(json_in(file)["results"][0]["case"] == "right");
}

CPU_TEST("bench: a peer is told each case, and gets a turn in every round") {
  const std::string command =
      "gmm --shape 1x6x2x2 --variant even --device cpu --rounds 2 --seconds 0 --cpu-turn 0.001 --peer";
  const Outcome outcome = run(command, "0\n1.5\n1.5\n1.5\n");
  CHECK(outcome.status == 0);
  std::istringstream lines(outcome.out);
  Names events;
  for (std::string line; std::getline(lines, line);) events.push_back(Json::parse(line)["event"]);
  CHECK(joined(events, " ") == "run case turn turn turn results");
  expect_contains(outcome.out, text(R"("threads":)", num_threads(),
                                    R"(,"seed":0,"cpu_turn_seconds":0.001,"gpu_turn_seconds":0.0})"));
  expect_contains(outcome.out, R"("shape":{"groups":1,"rows":6,"k":2,"n":2},"group_sizes":[6]})");

  expect_contains(run(command, "0\n").err, "the peer stopped answering");
  expect_contains(run(command, "ready\n").err, "must answer with a number, not 'ready'");
}

CPU_TEST("bench: bad flags get one line that says what is wrong") {
  expect_refusal("conv", "did not expect 'conv'");
  expect_refusal("topk --trans-b", "did not expect '--trans-b'");
  expect_refusal("topk --random 3", "did not expect '--random 3'");
  expect_refusal("gmm --case huge", "--case must be one of mixtral, ");
  expect_refusal("gmm --variant odd", "--variant must be one of even, skewed, but is 'odd'");
  expect_refusal("--dtype f8", "--dtype must be one of bf16, f16, f32");
  expect_refusal("gmm --shape 4x64x16", "must be groups x rows x k x n");
  expect_refusal("gmm --shape 4x0x16x16", "--shape: rows must be a whole number from 1");
  expect_refusal("gmm --shape 4x64x16x", "--shape: n must be a whole number from 1");
  expect_refusal("gmm --shape 4x64x99999999999999999999x16", "--shape: k must be a whole number from 1");
  expect_refusal("moe --shape 4x8x8x2x3", "the choices must not exceed the experts");
  expect_refusal("moe --shape 4x8x8x9x3", "the experts must not exceed the width");
  expect_refusal("moe --geglu --squared-relu", "there must be one activation");
  expect_refusal("topk --shape 4x8x9", "k must not exceed the length");
  expect_refusal("topk --shape 3x8x2 --variant interleaved", "the rows must be a multiple of 4");
  expect_refusal("nearest --shape 9x2x3x4", "every group needs a query and a point");
  expect_refusal("knn --cosine --inner-product", "there must be one metric");
  expect_refusal("knn --shape 9x8x3x1x2 --self", "as many queries as points");
  expect_refusal("knn --variant nan --backward", "without extreme values");
  expect_refusal("kmeans --shape 3x4x2", "the clusters must not outnumber the points");
  expect_refusal("attention --shape 1x4x4x3x2x8", "the groups must divide the heads");
  expect_refusal("attention --shape 1x5x4x2x2x8", "causal queries must not outnumber the keys");
  expect_refusal("indexer --shape 1x5x4x2x8x3", "causal queries must not outnumber the keys");
  expect_refusal("sparse_attention --shape 1x4x4x2x1x8x9x3", "a view of k cannot be wider than k");
  expect_refusal("attention --shape 1x3x4x2x2x8 --variant packed", "as many queries as keys");
  expect_refusal("step --shape 8x1x1x8x2x4", "there must be two experts");
  expect_refusal("model --shape 9x10x1x2x1x8x1x1x1x4", "the heads must be of an even width");
  expect_refusal("model --shape 9x12x1x3x2x8x1x1x1x4", "the groups must divide the heads");
  expect_refusal("model --shape 9x8x1x2x1x8x2x3x1x4", "the choices must not exceed the experts");
  expect_refusal("model --shape 9x8x1x2x1x8x1x1x2x4", "only finetune takes a batch");
  expect_refusal("tape --dtype bf16", "the dtype must be f32");
  expect_refusal("tape --shape 500001x1", "at most 500000 ops");
  expect_refusal("gmm --random 0", "--random must be a whole number from 1");
  expect_refusal("--rounds 0", "--rounds must be a whole number from 1");
  expect_refusal("--seconds nan", "--seconds must be a number from 0");
  expect_refusal("--cpu-turn -1", "--cpu-turn must be a number from 0");
  expect_refusal("--seed -1", "--seed must be a whole number from 0");
  expect_refusal("--device tpu", "cpu, cuda, cuda:N or auto");
  expect_refusal("gmm --case tiny --device cpu --json no/such/folder.json",
                 "cannot write 'no/such/folder.json'");
}

CPU_TEST("bench: the help lists the ops, and each op's cases and flags") {
  expect_contains(run("--help").out, "token_shift");
  const Outcome outcome = run("gmm --help");
  CHECK(outcome.status == 0);
  for (const char* word : {"deepseek", "skewed", "--allow-tf32", "--json"}) {
    expect_contains(outcome.out, word);
  }
}

}  // namespace
}  // namespace backreel::testing
