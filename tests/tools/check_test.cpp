#include "tests/tools/check_testing.h"

namespace backreel::testing::checking {
namespace {

DEVICE_TEST("backreel-check: gmm passes right results at any scale, and fails one wrong element") {
  for (const DType dtype : kFloats) {
    for (const double scale : {1.0, 1e-2}) {
      const Command right = gmm_results(device, dtype, scale);
      right.expect(kPasses, "PASSED");
      for (const char* name : {"y", "da", "db"}) {
        right.with({{name, with_wrong_last(right.tensors.at(name), 10 * scale)}})
            .expect(kFails, name + std::string(": 1 of"));
        right.with({{name, zeros_like(right.tensors.at(name))}}).expect(kFails, "FAILED");
      }
    }
  }
  const Command right = gmm_results(device, f32, 1, true).with({}, {"--trans-b"});
  right.expect(kPasses);
  right.with({{"db", with_wrong_last(right.tensors.at("db"), 1e-20)}}).expect(kFails, "at index [2,23,199]");
  right.with({{"y", with_wrong_last(right.tensors.at("y"), kNan)}}).expect(kFails, "nan");
  right.with({{"db", right.tensors.at("db").transpose(1, 2)}})
      .expect(kFails, "should be floats of shape [3,24,200]");
}

DEVICE_TEST("backreel-check: gmm on inputs of one sign fails where a hundredth of the terms is left out") {
  for (const DType dtype : {bf16, f16, f32}) {
    const Tensor a = rand({8, 4100}, {dtype, device});
    const Tensor b = rand({1, 4100, 16}, {dtype, device});
    const Tensor sizes = tensor({8});
    const Command right{{"gmm"}, {{"a", a}, {"b", b}, {"batch_sizes", sizes}, {"y", gmm(a, b, sizes)}}};
    right.expect(kPasses);
    const auto first_terms = [&](int64_t count) {
      return reference::gmm(a.slice(1, 0, count), b.slice(1, 0, count), sizes);
    };
    right.with({{"y", first_terms(4050).to(dtype)}}).expect(kFails);
    right.with({{"y", first_terms(4100).to(f32)}}).expect(kPasses);
    right.with({{"y", first_terms(4096).to(f32)}}).expect(kFails);
  }
}

CPU_TEST("backreel-check: f16's subnormal ulp is allowed however it was accumulated, and not for TF32") {
  const Command tiny = gmm_results(device, f32, 1e-9).with({}, {"--precision", "tf32"});
  tiny.expect(kPasses);
  tiny.with({{"da", zeros_like(tiny.tensors.at("da"))}}).expect(kFails, "da: ");

  const Command underflowing = gmm_results(device, f16, 1e-6).with({}, {"--precision", "f32"});
  underflowing.expect(kFails, "all that is expected underflows f16");
  const Command subnormal = underflowing.with({{"db", {}}});
  subnormal.expect(kPasses);
  subnormal.with({{"y", zeros_like(subnormal.tensors.at("y"))}}).expect(kFails, "y: ");
}

CPU_TEST("backreel-check: a folder of npy files is judged at the precision that it was computed in") {
  const TemporaryFolder folder;
  for (const auto& [name, tensor] : gmm_results(device, bf16).tensors) {
    save_npy(folder / (name + ".npy"), tensor.dtype() == bf16 ? tensor.to(f32) : tensor);
  }
  expect_run({"gmm", folder.path()}, kFails, "pass --precision bf16");
  expect_run({"gmm", folder.path(), "--precision", "bf16"}, kPasses);
  expect_run({"gmm", folder.path(), "--rtol", "0.01", "--atol", "0.001"}, kPasses);
  expect_run({"gmm", folder.path(), "--atol", "0.001"}, kFails);
}

CPU_TEST("backreel-check: token_shift with both caches") {
  const auto column = [](const std::vector<float>& values) {
    return tensor(values, {1, std::ssize(values), 1});
  };
  const Command right{{"token_shift"},
                      {{"x", column({1, 2, 4})},
                       {"cu_seqlens", tensor({0, 2, 3})},
                       {"cache", tensor<float>({10, 20}, {2, 1, 1})},
                       {"y", column({9, -1, 16})},
                       {"cache_out", tensor<float>({2, 4}, {2, 1})},
                       {"dy", column({1, 2, 3})},
                       {"dcache_out", tensor<float>({100, 200}, {2, 1})},
                       {"dx", column({1, 98, 197})},
                       {"dcache", tensor<float>({1, 3}, {2, 1, 1})}}};
  right.expect(kPasses);
  for (const char* name : {"y", "cache_out", "dx", "dcache"}) {
    right.with({{name, with_wrong_last(right.tensors.at(name))}})
        .expect(kFails, name + std::string(": 1 of"));
  }
  right.with({{"dy", {}}, {"dcache", {}}, {"dx", column({0, 100, 200})}}).expect(kPasses);
  right.with({{"dy", column({1})}}).expect(kRefuses, "dy must have the shape of x");
}

CPU_TEST("backreel-check: nearest tells a tie from a wrong answer") {
  const Command right{{"nearest"},
                      {{"x", tensor<double>({0, 10})},
                       {"y", tensor<double>({1, -1, 1 + 1e-9, 0, 12})},
                       {"batch_x", tensor({0, 1})},
                       {"batch_y", tensor({0, 0, 0, 1, 1})},
                       {"indices", tensor({0, 4})}}};
  const auto answer = [&](int first) { return right.with({{"indices", tensor({first, 4})}}); };
  right.with({}, {"--strict"}).expect(kPasses);
  answer(1).expect(kPasses, "1 row has another choice among exact ties, which is valid");
  answer(1).with({}, {"--strict"}).expect(kFails, "--strict refuses");
  answer(2).expect(kFails, "row 0 has 2 at squared distance 1.00000000");
  answer(2).with({}, {"--rtol", "1e-8"}).expect(kPasses, "within the tolerance given");
  for (const int outside : {3, 5, -1}) answer(outside).expect(kFails, "no row of y in its batch");

  const Command with_grads = answer(1).with({{"squared_distances", tensor<double>({1, 4})},
                                             {"ddistances", tensor<double>({1, 3})},
                                             {"dx", tensor<double>({2, -12})},
                                             {"dy", tensor<double>({0, -2, 0, 0, 12})}});
  with_grads.expect(kPasses);
  with_grads.with({{"indices", {}}}).expect(kRefuses, "to check dx it must also hold indices");
  with_grads.with({{"indices", tensor({0, 4})}}).expect(kFails, "dy: 2 of 5");
  for (const char* name : {"squared_distances", "dx", "dy"}) {
    with_grads.with({{name, with_wrong_last(with_grads.tensors.at(name))}})
        .expect(kFails, name + std::string(": 1 of"));
  }
}

CPU_TEST("backreel-check: topk tells another order or tie from a wrong answer") {
  const Command base{{"topk"}, {{"x", floats({5, kNan, 7, -0.0, 0, -1}, {6}, device)}}};
  const auto answer = [&](const std::vector<int>& indices) {
    return base.with({{"indices", tensor(indices)}});
  };
  answer({1, 2, 0, 3}).with({}, {"--strict"}).expect(kPasses);
  answer({1, 2, 0, 4}).expect(kPasses, "another choice among exact ties");
  answer({1, 2, 0, 4, 3}).expect(kPasses, "the same choice in another order");
  answer({1, 2, 0, 4, 3}).with({}, {"--strict"}).expect(kFails);
  answer({2, 1}).expect(kFails,
                        "has 2 (score 7) before 1 (score nan). If the order is free, pass --unsorted");
  answer({2, 1}).with({}, {"--unsorted"}).expect(kPasses, "another order");
  answer({1, 0}).expect(kFails, "has 0 (score 5), but lacks 2 (score 7)");
  answer({1, 2, 0, 3, 3}).expect(kFails, "has 3 twice");
  answer({1, 6}).expect(kFails, "has 6, outside [0, 6)");
  answer({1, -1}).expect(kFails, "has 1 entries of -1");
  answer({1, 2}).with({}, {"-k", "3"}).expect(kFails, "should be integers of shape [3]");
  answer({5, 4}).with({}, {"--smallest"}).expect(kPasses);

  const Command with_grads = answer({5, 4}).with({{"values", tensor<float>({-1, 0})},
                                                  {"dvalues", tensor<float>({2, 3})},
                                                  {"dx", tensor<float>({0, 0, 0, 0, 3, 2})}},
                                                 {"--smallest"});
  with_grads.expect(kPasses);
  with_grads.with({{"indices", {}}}).expect(kRefuses, "to check dx it must also hold indices");
  with_grads.with({{"indices", tensor({5, 3})}}).expect(kFails, "dx: 2 of 6");
  with_grads.with({{"values", tensor<float>({-1, 1e-30F})}}).expect(kFails, "values: 1 of 2");
  const Command values_alone = base.with({{"values", floats({7, kNan}, {2}, device)}});
  values_alone.expect(kFails);
  values_alone.with({}, {"--unsorted"}).expect(kPasses);
}

DEVICE_TEST("backreel-check: topk along any axis names the wrong row") {
  const Tensor x = leaf(normal({3, 50, 4}, device));
  const auto [values, indices] = topk(x, 5, {.dim = 1});
  const Tensor dvalues = normal(values.shape(), device);
  values.backward(dvalues);
  const Command right{
      {"topk", "--dim", "-2", "--strict"},
      {{"x", x}, {"values", values}, {"indices", indices}, {"dvalues", dvalues}, {"dx", x.grad()}}};
  right.expect(kPasses);
  indices.select(0, 2).select(1, 1).fill_(7);
  right.expect(kFails, "1 row has a wrong answer. First: row [2,:,1] has 7 twice");
}

CPU_TEST("backreel-check: topk_selector is judged row by row, within each window") {
  const Command base{{"topk_selector"},
                     {{"scores", tensor<float>({9, 3, 5, 3, 7, 3}, {1, 1, 6, 1}).expand({1, 2, 6, 1})},
                      {"starts", tensor({1, 5}, {1, 2})},
                      {"ends", tensor({4, 99}, {1, 2})}}};
  const auto answer = [&](const std::vector<int>& indices) {
    return base.with({{"indices", tensor(indices, {1, 2, 1, 2})}});
  };
  answer({1, 2, 5, -1}).with({}, {"--strict"}).expect(kPasses);
  answer({2, 1, -1, 5}).expect(kPasses, "2 rows have the same choice in another order");
  answer({2, 3, 5, -1}).expect(kPasses, "exact ties");
  answer({2, 5, 5, -1}).expect(kFails, "row [0,0,0,:] has 5, outside [1, 4)");
  answer({1, 3, 5, -1}).expect(kFails, "lacks 2 (score 5)");
  answer({1, 2, 5, 5}).expect(kFails, "has 0 entries of -1, but should have 1");
  answer({5, -1, 1, 2}).expect(kFails, "2 rows have a wrong answer");
  answer({0, 4, 4, 0}).with({{"starts", {}}, {"ends", {}}}).expect(kPasses);
}

CPU_TEST("backreel-check: two files are compared tensor by tensor") {
  const Tensor tiny = floats({1e-9, kNan, 2e-9}, {3}, device);
  const TensorMap tensors{{"tiny", tiny}, {"ids", tensor({1, 2})}};
  const TemporaryFile other;
  save_safetensors(other.path(), tensors);
  const Command same{{"compare", other.path()}, tensors};
  same.with({}, {"--strict"}).expect(kPasses, "identical: 2 of 2 tensors");
  same.with({{"tiny", tiny.to(bf16)}}).expect(kPasses, "tiny: it is f32, beside bf16");
  same.with({{"tiny", tiny * (1 + 1e-6)}}).expect(kPasses, "identical: 1 of 2");
  same.with({{"tiny", tiny.to(f64)}}, {"--strict"}).expect(kFails, "its bits differ");
  same.with({{"tiny", with_wrong_last(tiny)}}).expect(kFails, "tiny: 1 of 3");
  same.with({{"ids", tensor({1, 3})}}).expect(kFails, "ids: 1 of 2");
  same.with({{"ids", tensor({1})}}).expect(kFails, "should be integers of shape [1]");
  same.with({{"ids", {}}}).expect(kFails, "ids: it is only in");
  same.with({{"\x1b", tiny}}).expect(kFails, R"(\x1b: it is missing from)");
  expect_run({"compare", sample("f32.npy"), sample("f32.npy")}, kPasses, "array");
}

CPU_TEST("backreel-check: a mask hides no difference between two files, and f8 has its own precision") {
  const Tensor scores = normal({64, 64}, device);
  for (const double share : {0.5, 0.97}) {
    const auto draw_mask = [&](double value) { return (rand({64, 64}) < share).to(f32) * value; };
    for (const Tensor& mask : {draw_mask(-1e9), draw_mask(-1e4), draw_mask(-100),
                               draw_mask(-1e9) + draw_mask(-1e9), draw_mask(-1e9) + draw_mask(-1e4)}) {
      const Tensor is_visible = (mask == 0).to(f32);
      expect_comparison((scores * (1 + 1e-6)) + mask, scores + mask, kPasses);
      expect_comparison(scores + (is_visible * 1e-3) + mask, scores + mask, kFails);
    }
  }
  // Rounding follows the typical size, not an element's own.
  const Tensor noise = normal({64, 64}, device);
  const Tensor one_hot = (rand({64, 64}) < 0.02).to(f32);
  expect_comparison(one_hot + (noise * 1e-7), one_hot, kPasses);
  for (const double scale : {1e-6, 1.0, 1e6}) {
    expect_comparison(((scores + (noise * 3e-3)) * scale).to(bf16), scores * scale, kPasses);
  }
  expect_comparison(scores, scores.to(f8e5m2), kPasses);
  expect_comparison(scores * 2, scores.to(f8e5m2), kFails);
}

CPU_TEST("backreel-check: a listing shows what cannot be loaded too, and escapes names") {
  const TemporaryFile file(safetensors_bytes(
      R"({"__metadata__":{"k\n":"\u001b"},"a\u0007":{"dtype":"X16","shape":[2],"data_offsets":[0,4]}})",
      "1234"));
  expect_run({"list", file.path()}, kPasses,
             "a\\x07   X16        -         [2]    4\n1 tensors, 4 bytes\nmetadata k\\x0a: \\x1b\n");
  expect_run({"compare", file.path(), file.path()}, kFails, "cannot compare 'X16'[2]");
  expect_run({"list", sample("i16_fortran_big_endian.npy")}, kPasses, ">i2        i16       [2,3,4]  48");
}

CPU_TEST("backreel-check: an npz file is read as its arrays") {
  TensorMap arrays = load_npz(sample("stored.npz"));
  const Command same{{"compare", sample("stored.npz"), "--strict"}, arrays};
  same.expect(kPasses, "identical: " + printed(arrays.size()) + " of");
  same.with({{arrays.begin()->first, ones({7, 7})}}).expect(kFails, "of shape [7,7]");
  expect_run({"gmm", sample("stored.npz")}, kRefuses, "is unknown");
}

CPU_TEST("backreel-check: bad input is never a pass") {
  const Command right = gmm_results(device, f32);
  right.with({{"dB", ones({})}})
      .expect(kRefuses, "the name 'dB' is unknown. gmm takes a, b, batch_sizes [dy]");
  right.with({{"b", {}}}).expect(kRefuses, "the input b is missing");
  right.with({{"dy", {}}}).expect(kRefuses, "to check da it must also hold dy");
  right.with({{"y", {}}, {"da", {}}, {"db", {}}}).expect(kRefuses, "no result to check");
  right.with({{"batch_sizes", tensor({1, 2, 3})}}).expect(kRefuses, "must add up to 70");
  right.with({}, {"--rtol", "nan"}).expect(kRefuses, "must be finite");
  right.with({}, {"--frobnicate"}).expect(kRefuses, "--frobnicate");
  expect_run({}, kRefuses, "there is no command");
  expect_run({"softmax", "x"}, kRefuses, "'softmax' is no command. Give one of gmm, moe, token_shift");
  expect_run({"gmm"}, kRefuses, "path is required");
  expect_run({"list", sample("mistake.pkl")}, kRefuses, "it is a pickle");
  expect_run({"list", TemporaryFolder().path()}, kRefuses, "holds neither");
  expect_run({"topk", "--help"}, kPasses, "--unsorted");
}

}  // namespace
}  // namespace backreel::testing::checking
