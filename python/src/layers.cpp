// The main ops: experts, attention, RWKV-7, neighbours and top-k.
#include "python/src/keywords.h"

namespace backreel::python {
namespace {

void define_experts(nb::module_& module) {
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("relu", Activation::relu)
      .value("squared_relu", Activation::squared_relu);
  define(module, "gmm", &gmm, "a"_a, "b"_a, "batch_sizes"_a,
         "Multiplies each group of batch_sizes[g] rows of a [M, K] by b[g] [K, N], giving [M, N].");
  define(module, "gmm_kernel_name", &gmm_kernel_name, "a"_a, "b"_a, "batch_sizes"_a);

  nb::enum_<ExpertActivation>(module, "ExpertActivation")
      .value("swiglu", ExpertActivation::swiglu)
      .value("geglu", ExpertActivation::geglu)
      .value("squared_relu", ExpertActivation::squared_relu);
  define(
      module, "moe", &moe, "x"_a, "experts"_a, "weights"_a, "gate_up"_a, "down"_a,
      "The expert layer, for x [T, D], experts and weights [T, K], gate_up [E, 2N, D] and down [E, D, N].");

  nb::enum_<RouterScores>(module, "RouterScores")
      .value("softmax", RouterScores::softmax)
      .value("sigmoid", RouterScores::sigmoid);
  define_result(module, "Route", Field{"experts", &Route::experts}, Field{"weights", &Route::weights});
  define(module, "route", &route, "logits"_a, "choices"_a,
         "Chooses and weighs the experts for logits [T, E].");
  define(module, "load_balancing_loss", &load_balancing_loss, "logits"_a, "experts"_a,
         "scores"_a = RouterScores::softmax);

  nb::class_<Routing> routing(module, "Routing", "Sorts a router's choices into the groups that gmm takes.");
  define(
      routing, "__init__",
      +[](Routing* self, In experts, int64_t count) { new (self) Routing(experts, count); }, "experts"_a,
      "expert_count"_a);
  routing.def("batch_sizes", &Routing::batch_sizes);
  define(routing, "dispatch", +[](const Routing& self, In x) { return self.dispatch(x); }, "x"_a);
  define(
      routing, "combine",
      +[](const Routing& self, In y, In weights, In residual) { return self.combine(y, weights, residual); },
      "y"_a, "weights"_a, "residual"_a = nb::none());
}

void define_attention(nb::module_& module) {
  define(module, "attention", &attention, "q"_a, "k"_a, "v"_a,
         "softmax(scale * q k^T) v, for q [B, T, H, D], k [B, S, G, D] and v [B, S, G, Dv].");
  define(module, "sparse_attention", &sparse_attention, "q"_a, "k"_a, "v"_a, "indices"_a,
         "attention in which each query sees the keys that indices [B, T, G, count] lists. -1 is padding.");
  define(module, "indexer_scores", &indexer_scores, "q"_a, "k"_a, "weights"_a,
         "The sum over h of weights[t, h] * relu(q[t, h] . k[s]), as [B, T, S, 1].");
  define(module, "indexer_topk", &indexer_topk, "q"_a, "k"_a, "weights"_a, "starts"_a.none(), "ends"_a.none(),
         "count"_a, "topk_selector of indexer_scores, without holding all the scores.");
  define(module, "append_to_cache", nb::overload_cast<In, In, In>(&append_to_cache), "cache"_a, "x"_a,
         "lengths"_a);
  define(module, "append_to_cache", nb::overload_cast<In, In, In, In, In>(&append_to_cache), "key_cache"_a,
         "value_cache"_a, "k"_a, "v"_a, "lengths"_a);
}

void define_rwkv(nb::module_& module) {
  define(module, "token_shift", &token_shift, "x"_a, "cu_seqlens"_a = nb::none(),
         "The previous token minus this one, for x [B, T, D].");
  define(module, "token_mix", &token_mix, "x"_a, "mu"_a, "cu_seqlens"_a = nb::none());
  define_result(module, "Shifted", Field{"y", &Shifted::y}, Field{"cache", &Shifted::cache});
  define(module, "token_shift_cached", &token_shift_cached, "x"_a);
  define_result(module, "Mixes", Field{"y", &Mixes::y}, Field{"cache", &Mixes::cache});
  define(module, "token_mixes", &token_mixes, "x"_a, "mu"_a);

  define_result(module, "Rwkv7", Field{"y", &Rwkv7::y}, Field{"state", &Rwkv7::state});
  define(module, "rwkv7", &rwkv7, "r"_a, "w"_a, "k"_a, "v"_a, "a"_a, "b"_a,
         "RWKV-7's recurrence, for inputs [B, T, H, K]. w is the logarithm of the decay.");
  using Inputs = Rwkv7Inputs;
  define_result(module, "Rwkv7Inputs", Field{"w", &Inputs::w}, Field{"k", &Inputs::k}, Field{"v", &Inputs::v},
                Field{"a", &Inputs::a}, Field{"b", &Inputs::b});
  const auto inputs = +[](In w, In k, In v, In rate, In k_k, In k_a, In v_first, In v_share) {
    return rwkv7_inputs({w, k, v, rate, v_first, v_share}, k_k, k_a);
  };
  define(module, "rwkv7_inputs", inputs, "w"_a, "k"_a, "v"_a, "rate"_a, "k_k"_a, "k_a"_a, nb::kw_only(),
         "v_first"_a = nb::none(), "v_share"_a = nb::none());
  const auto output = +[](In y, In r, In k, In v, In gate, In gain, In bias, In r_k, double eps) {
    return rwkv7_output(y, r, k, v, gate, {gain, bias, r_k}, eps);
  };
  define(module, "rwkv7_output", output, "y"_a, "r"_a, "k"_a, "v"_a, "gate"_a, "gain"_a, "bias"_a, "r_k"_a,
         "eps"_a = 64e-5);
}

void define_neighbours(nb::module_& module) {
  define(module, "nearest", &nearest, "x"_a, "y"_a, "batch_x"_a = nb::none(), "batch_y"_a = nb::none(),
         "For each row of x [N, F], exactly the nearest row of y [M, F].");
  define_result(module, "Nearest", Field{"squared_distances", &Nearest::squared_distances},
                Field{"indices", &Nearest::indices});
  define(module, "nearest_with_distances", &nearest_with_distances, "x"_a, "y"_a, "batch_x"_a = nb::none(),
         "batch_y"_a = nb::none());

  nb::enum_<Metric>(module, "Metric")
      .value("euclidean", Metric::euclidean)
      .value("inner_product", Metric::inner_product)
      .value("cosine", Metric::cosine);
  define_result(module, "Knn", Field{"distances", &Knn::distances}, Field{"indices", &Knn::indices});
  define(module, "knn", &knn, "x"_a, "y"_a, "k"_a,
         "For each row of x [N, F], exactly the k nearest rows of y [M, F].");
  nb::class_<KnnIndex> index(module, "KnnIndex", "Points that are prepared once for many searches.");
  define(
      index, "__init__", +[](KnnIndex* self, In y, Metric metric) { new (self) KnnIndex(y, metric); }, "y"_a,
      "metric"_a = Metric::euclidean);
  define(
      index, "search", +[](const KnnIndex& self, In x, int64_t k) { return self.search(x, k); }, "x"_a,
      "k"_a);

  define_result(module, "KMeans", Field{"centres", &KMeans::centres},
                Field{"assignments", &KMeans::assignments}, Field{"inertia", &KMeans::inertia});
  define(module, "kmeans", &kmeans, "x"_a, "clusters"_a, "Clusters the rows of x [N, F] by Lloyd's steps.");
}

void define_topk(nb::module_& module) {
  define(
      module, "topk_selector", &topk_selector, "scores"_a, "starts"_a.none(), "ends"_a.none(), "k"_a,
      "For scores [batch, seq, kv, groups], the positions of the k largest in each window [starts, ends).");
  define_result(module, "TopK", Field{"values", &TopK::values}, Field{"indices", &TopK::indices});
  define(module, "topk", &topk, "x"_a, "k"_a,
         "The k largest or smallest along an axis. The lower index wins a tie.");
}

}  // namespace

void define_layers(nb::module_& module) {
  define_experts(module);
  define_attention(module);
  define_rwkv(module);
  define_neighbours(module);
  define_topk(module);
}

}  // namespace backreel::python
