// Wrong answers that could hide: at the ends of the range, beside masks, in long sums, or in a file that is
// not read.
#include "tests/tools/check_testing.h"

namespace backreel::testing::checking {
namespace {

void for_each_dtype_and_scale(const std::function<void(DType, double)>& body) {
  for (const DType dtype : {bf16, f32, f64}) {
    for (const double scale : {1e-8, 1e-4, 1.0, 1e4, 1e8}) {
      CAPTURE(dtype);
      CAPTURE(scale);
      body(dtype, scale);
    }
  }
}

void expect_only_right_passes(const Command& right, const Arguments& results) {
  right.expect(kPasses);
  for (const std::string& name : results) {
    const Tensor values = right.tensors.at(name).detach();
    for (const double factor : {0.0, 1.05}) right.with({{name, values * factor}}).expect(kFails, name + ": ");
  }
}

// In which each row has its neighbour's answer.
void expect_rolled_indices_fail(const Command& right, int axis) {
  const Tensor indices = right.tensors.at("indices");
  const Tensor rolled = cat({indices.slice(axis, 1, indices.size(axis)), indices.slice(axis, 0, 1)}, axis);
  right.with({{"indices", rolled}}).expect(kFails, "a wrong answer");
}

CPU_TEST("backreel-check: knn passes right results and fails wrong ones by each metric, at any scale") {
  for_each_dtype_and_scale([&](DType dtype, double scale) {
    for (const auto& [name, metric] :
         {std::pair{"euclidean", Metric::euclidean}, std::pair{"inner_product", Metric::inner_product},
          std::pair{"cosine", Metric::cosine}}) {
      INFO(std::string(name));
      const Tensor x = leaf(normal({12, 9}, device, dtype) * scale);
      const Tensor y = leaf(normal({20, 9}, device, dtype) * scale);
      const auto [distances, indices] = knn(x, y, 3, {.metric = metric});
      const Tensor ddistances = normal({12, 3}, device, distances.dtype());
      distances.backward(ddistances);
      const Command right{{"knn", "--metric", name},
                          {{"x", x},
                           {"y", y},
                           {"ddistances", ddistances},
                           {"indices", indices},
                           {"distances", distances},
                           {"dx", x.grad()},
                           {"dy", y.grad()}}};
      expect_only_right_passes(right, {"distances", "dx", "dy"});
      for (const int axis : {0, 1}) expect_rolled_indices_fail(right, axis);
    }
  });
}

CPU_TEST("backreel-check: every op passes right results and fails wrong ones at any scale") {
  for_each_dtype_and_scale([&](DType dtype, double scale) {
    const auto draw = [&](const Shape& shape) { return leaf(normal(shape, device, dtype) * scale); };
    expect_only_right_passes(gmm_results(device, dtype, scale), {"y", "da", "db"});

    const Tensor tokens = draw({2, 9, 8});
    const Tensor dy = draw({2, 9, 8}).detach();
    const Shifted shifted = token_shift_cached(tokens);
    shifted.y.backward(dy);
    expect_only_right_passes(
        {{"token_shift"},
         {{"x", tokens}, {"dy", dy}, {"y", shifted.y}, {"cache_out", shifted.cache}, {"dx", tokens.grad()}}},
        {"y", "cache_out", "dx"});

    const Tensor x = draw({30, 5});
    const Tensor y = draw({20, 5});
    const auto [distances, neighbours] = nearest_with_distances(x, y);
    const Tensor ddistances = normal({30}, device, distances.dtype());
    distances.backward(ddistances);
    const Command near{{"nearest"},
                       {{"x", x},
                        {"y", y},
                        {"ddistances", ddistances},
                        {"indices", neighbours},
                        {"squared_distances", distances},
                        {"dx", x.grad()},
                        {"dy", y.grad()}}};
    expect_only_right_passes(near, {"squared_distances", "dx", "dy"});
    expect_rolled_indices_fail(near, 0);

    const Tensor scores = draw({6, 40});
    const auto [values, indices] = topk(scores, 4);
    const Tensor dvalues = draw({6, 4}).detach();
    values.backward(dvalues);
    const Command top{{"topk"},
                      {{"x", scores},
                       {"dvalues", dvalues},
                       {"values", values},
                       {"indices", indices},
                       {"dx", scores.grad()}}};
    expect_only_right_passes(top, {"values", "dx"});
    expect_rolled_indices_fail(top, 0);

    const Tensor windows = scores.detach().reshape({1, 6, 40, 1});
    const Command selected{{"topk_selector"},
                           {{"scores", windows}, {"indices", topk_selector(windows, {}, {}, 4)}}};
    selected.expect(kPasses);
    expect_rolled_indices_fail(selected, 1);
  });
}

CPU_TEST("backreel-check: compare sees a difference beside masks at any scale") {
  for_each_dtype_and_scale([&](DType dtype, double scale) {
    const auto expect_only_same_passes = [&](const Tensor& right, const Tensor& wrong) {
      expect_comparison((right * scale).to(dtype), right * scale, kPasses);
      expect_comparison((wrong * scale).to(dtype), (right * scale).to(dtype), kFails);
    };
    expect_only_same_passes(tensor<double>({-50, -50, -50, 0.6}), tensor<double>({-50, -50, -50, -0.6}));
    for (const double spread : {1.0, 10.0, 30.0}) {
      const Tensor scores = normal({64, 64}, device, f64) * spread;
      expect_only_same_passes(scores, scores * 1.1);
      for (const double share : {0.5, 0.9}) {
        const Tensor is_masked = rand({64, 64}) < share;
        expect_only_same_passes(where(is_masked, -100, scores), where(is_masked, -100, scores + 2));
      }
    }
  });
}

DEVICE_TEST(
    "backreel-check: gmm on inputs of one sign fails for one lost term, though that is below an ulp") {
  for (const DType dtype : {bf16, f16}) {
    for (const int64_t k : {300, 4100}) {
      const Tensor a = rand({64, k}, {dtype, device});
      const Tensor b = rand({1, k, 64}, {dtype, device});
      const Tensor sizes = tensor({64});
      const Command right{{"gmm"}, {{"a", a}, {"b", b}, {"batch_sizes", sizes}, {"y", gmm(a, b, sizes)}}};
      right.expect(kPasses);
      const auto terms = [&](int64_t begin, int64_t end) {
        return reference::gmm(a.slice(1, begin, end), b.slice(1, begin, end), sizes).to(dtype);
      };
      right.with({{"y", terms(0, k / 2) + terms(k / 2, k)}}).expect(kPasses);
      right.with({{"y", terms(1, k)}}).expect(kFails, "y: ");
      if (k > 1000) {
        right.with({{"y", terms(1, k)}}).expect(kFails, "sums of terms of one sign are too small");
      }
    }
  }
}

CPU_TEST("backreel-check: an overflow is no pass") {
  const Tensor a = full({2, 8}, 300, {.dtype = f16});
  const Tensor b = full({1, 8, 2}, 300, {.dtype = f16});
  const Command overflowing{
      {"gmm"}, {{"a", a}, {"b", b}, {"batch_sizes", tensor({2})}, {"y", gmm(a, b, tensor({2}))}}};
  overflowing.expect(kFails, "overflows f16");
  // Here it is the squares of the terms that overflow.
  overflowing.with({{"a", a.to(f64) * 1e200}, {"b", b.to(f64)}, {"y", zeros({2, 2}, {.dtype = f64})}})
      .expect(kFails);
  expect_comparison(tensor({kInf}).to(f16), tensor({1e6}), kFails);
}

CPU_TEST("backreel-check: nothing to judge is no pass") {
  const Tensor none = zeros({3, 0}, {.dtype = i64});
  const Command top{{"topk"}, {{"x", ones({3, 5})}, {"indices", none}}};
  top.expect(kRefuses, "nothing to judge");
  top.with({{"dvalues", ones({3, 0})}, {"dx", zeros({3, 5})}}).expect(kRefuses, "nothing to judge");
  top.with({}, {"-k", "0"}).expect(kRefuses, "-k must be 1 or more");
  top.with({}, {"-k", "2"}).expect(kFails, "should be integers of shape [3,2]");
  Command{{"topk_selector"}, {{"scores", ones({1, 3, 5, 1})}, {"indices", none.reshape({1, 3, 1, 0})}}}
      .expect(kRefuses, "nothing to judge");
  Command{{"nearest"}, {{"x", ones({0, 2})}, {"y", ones({3, 2})}, {"indices", none.reshape({0})}}}.expect(
      kRefuses, "nothing to judge");
  Command{{"token_shift"}, {{"x", ones({1, 0, 2})}, {"y", ones({1, 0, 2})}}}.expect(kRefuses,
                                                                                    "nothing to judge");
  expect_comparison(none, none, kRefuses);
  const TemporaryFile empty;
  save_safetensors(empty.path(), {});
  expect_run({"compare", empty.path(), empty.path()}, kRefuses, "there is no tensor");
}

CPU_TEST("backreel-check: no file of a case's folder is skipped in silence") {
  const TensorMap tensors = gmm_results(device, f32).tensors;
  const TemporaryFolder folder;
  const Arguments command{"gmm", folder.path()};
  for (const auto& [name, tensor] : tensors) {
    save_npy(folder / (name + (name == "db" ? ".NPY" : ".npy")), tensor);
  }
  for (const char* name : {"README", "make_case.py", "db.png", "notes.txt", ".DS_Store"}) {
    write_bytes(folder / name, "text");
  }
  expect_run(command, kPasses, "not read: 'README', 'db.png', 'make_case.py', 'notes.txt'\n");
  save_npy(folder / "db.NPY", zeros_like(tensors.at("db")));
  expect_run(command, kFails, "db: ");
  save_npy(folder / "db.npy", tensors.at("db"));
  expect_run(command, kRefuses, "name one tensor");
  std::filesystem::remove(folder / "db.npy");
  std::filesystem::remove(folder / "db.NPY");
  std::filesystem::remove(folder / "db.png");

  const TemporaryFolder of_safetensors;
  save_safetensors(of_safetensors / "case.safetensors", Command{{}, tensors}.with({{"db", {}}}).tensors);
  for (const std::string name : {"db.pt", "da.npz", "db.npy.gz", "results.pkl", "db", "DB.txt"}) {
    for (const TemporaryFolder* each : {&folder, &of_safetensors}) {
      write_bytes(*each / name, "values");
      expect_run({"gmm", each->path()}, kRefuses, "'" + name + "' may hold tensors");
      std::filesystem::remove(*each / name);
    }
  }
  const TemporaryFolder sharded;
  save_safetensors(sharded / "case.safetensors.index.json", tensors);
  expect_run({"gmm", sharded.path()}, kPasses);
  save_safetensors(sharded / "more.safetensors", {{"db", zeros_like(tensors.at("db"))}});
  expect_run({"gmm", sharded.path()}, kRefuses, "'more.safetensors' may hold tensors");

  write_bytes(folder / "db.pt", "values");
  expect_run({"compare", folder.path(), folder.path()}, kRefuses, "'db.pt' may hold tensors");
  write_bytes(of_safetensors / "pytorch_model.bin", "values");
  expect_run({"compare", of_safetensors.path(), of_safetensors.path()}, kPasses,
             "not read: 'pytorch_model.bin'");
}

}  // namespace
}  // namespace backreel::testing::checking
