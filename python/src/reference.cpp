// The Eigen reference.
#include <backreel/reference.h>

#include "python/src/keywords.h"

namespace backreel::python {
namespace {

namespace ref = reference;

void define_experts(nb::module_& module) {
  define(module, "gmm", &ref::gmm, "a"_a, "b"_a, "batch_sizes"_a);
  define_result(module, "GmmGrads", Field{"da", &ref::GmmGrads::da}, Field{"db", &ref::GmmGrads::db});
  define(module, "gmm_backward", &ref::gmm_backward, "dy"_a, "a"_a, "b"_a, "batch_sizes"_a);
  define(module, "moe", &ref::moe, "x"_a, "experts"_a, "weights"_a, "gate_up"_a, "down"_a);
  using Moe = ref::MoeGrads;
  define_result(module, "MoeGrads", Field{"dx", &Moe::dx}, Field{"dweights", &Moe::dweights},
                Field{"dgate_up", &Moe::dgate_up}, Field{"ddown", &Moe::ddown});
  define(module, "moe_backward", &ref::moe_backward, "dy"_a, "x"_a, "experts"_a, "weights"_a, "gate_up"_a,
         "down"_a);
  define(module, "route", &ref::route, "logits"_a, "choices"_a);
  define(module, "route_backward", &ref::route_backward, "dweights"_a, "logits"_a, "experts"_a);
  define(module, "load_balancing_loss", &ref::load_balancing_loss, "logits"_a, "experts"_a,
         "scores"_a = "softmax");
  define(module, "load_balancing_loss_backward", &ref::load_balancing_loss_backward, "dloss"_a, "logits"_a,
         "experts"_a, "scores"_a = "softmax");
}

void define_attention(nb::module_& module) {
  using Attention = ref::AttentionGrads;
  define_result(module, "AttentionGrads", Field{"dq", &Attention::dq}, Field{"dk", &Attention::dk},
                Field{"dv", &Attention::dv});
  define(module, "attention", &ref::attention, "q"_a, "k"_a, "v"_a);
  define(module, "attention_backward", &ref::attention_backward, "dy"_a, "q"_a, "k"_a, "v"_a);
  define(module, "sparse_attention", &ref::sparse_attention, "q"_a, "k"_a, "v"_a, "indices"_a);
  define(module, "sparse_attention_backward", &ref::sparse_attention_backward, "dy"_a, "q"_a, "k"_a, "v"_a,
         "indices"_a);
  using Indexer = ref::IndexerGrads;
  define_result(module, "IndexerGrads", Field{"dq", &Indexer::dq}, Field{"dk", &Indexer::dk},
                Field{"dweights", &Indexer::dweights});
  define(module, "indexer_scores", &ref::indexer_scores, "q"_a, "k"_a, "weights"_a);
  define(module, "indexer_scores_backward", &ref::indexer_scores_backward, "dscores"_a, "q"_a, "k"_a,
         "weights"_a);
  define(module, "indexer_topk", &ref::indexer_topk, "q"_a, "k"_a, "weights"_a, "starts"_a.none(),
         "ends"_a.none(), "count"_a);
}

void define_rwkv(nb::module_& module) {
  define(module, "token_shift", &ref::token_shift, "x"_a);
  define_result(module, "ShiftGrads", Field{"dx", &ref::ShiftGrads::dx},
                Field{"dcache", &ref::ShiftGrads::dcache});
  define(module, "token_shift_backward", &ref::token_shift_backward, "dy"_a, "dcache_out"_a = nb::none(),
         "cu_seqlens"_a = nb::none());
  define(module, "rwkv7", &ref::rwkv7, "r"_a, "w"_a, "k"_a, "v"_a, "a"_a, "b"_a);
  using Grads = ref::Rwkv7Grads;
  define_result(module, "Rwkv7Grads", Field{"dr", &Grads::dr}, Field{"dw", &Grads::dw},
                Field{"dk", &Grads::dk}, Field{"dv", &Grads::dv}, Field{"da", &Grads::da},
                Field{"db", &Grads::db}, Field{"dstate", &Grads::dstate});
  define(module, "rwkv7_backward", &ref::rwkv7_backward, "dy"_a.none(), "dstate_out"_a.none(), "r"_a, "w"_a,
         "k"_a, "v"_a, "a"_a, "b"_a);
}

void define_searches(nb::module_& module) {
  const auto batch_x = "batch_x"_a = nb::none();
  const auto batch_y = "batch_y"_a = nb::none();
  define(module, "nearest", &ref::nearest, "x"_a, "y"_a, batch_x, batch_y);
  define(module, "nearest_with_distances", &ref::nearest_with_distances, "x"_a, "y"_a, batch_x, batch_y);
  define_result(module, "NearestGrads", Field{"dx", &ref::NearestGrads::dx},
                Field{"dy", &ref::NearestGrads::dy});
  define(module, "nearest_backward", &ref::nearest_backward, "ddistances"_a, "x"_a, "y"_a, batch_x, batch_y);
  define(module, "knn", &ref::knn, "x"_a, "y"_a, "k"_a);
  define(module, "knn_backward", &ref::knn_backward, "ddistances"_a, "x"_a, "y"_a, "k"_a);
  define(module, "topk_selector", &ref::topk_selector, "scores"_a, "starts"_a.none(), "ends"_a.none(), "k"_a);
  define(module, "topk", &ref::topk, "x"_a, "k"_a);
}

void define_nn(nb::module_& module) {
  using Linear = ref::LinearGrads;
  define_result(module, "LinearGrads", Field{"dx", &Linear::dx}, Field{"dweight", &Linear::dweight},
                Field{"dbias", &Linear::dbias});
  define(module, "linear", &ref::linear, "x"_a, "weight"_a, "bias"_a = nb::none());
  define(module, "linear_backward", &ref::linear_backward, "dy"_a, "x"_a, "weight"_a);
  define(module, "linear_cross_entropy", &ref::linear_cross_entropy, "x"_a, "weight"_a, "targets"_a);
  define(module, "linear_cross_entropy_backward", &ref::linear_cross_entropy_backward, "dloss"_a, "x"_a,
         "weight"_a, "targets"_a);
  define(module, "rope", &ref::rope, "x"_a, "positions"_a);
  define_result(module, "RopeGrads", Field{"dx", &ref::RopeGrads::dx},
                Field{"dfrequencies", &ref::RopeGrads::dfrequencies});
  define(module, "rope_backward", &ref::rope_backward, "dy"_a, "x"_a, "positions"_a);
  using Norm = ref::NormGrads;
  define_result(module, "NormGrads", Field{"dx", &Norm::dx}, Field{"dgain", &Norm::dgain},
                Field{"dbias", &Norm::dbias});
  const auto gain = "gain"_a.none();
  const auto eps = "eps"_a = 1e-5;
  define(module, "layer_norm", &ref::layer_norm, "x"_a, gain, "bias"_a = nb::none(), eps);
  define(module, "layer_norm_backward", &ref::layer_norm_backward, "dy"_a, "x"_a, gain, eps);
  define(module, "group_norm", &ref::group_norm, "x"_a, "groups"_a, gain, "bias"_a = nb::none(), eps);
  define(module, "group_norm_backward", &ref::group_norm_backward, "dy"_a, "x"_a, "groups"_a, gain, eps);
}

void define_elementwise(nb::module_& module) {
  define(module, "rsqrt", &ref::rsqrt, "x"_a);
  define(module, "rsqrt_backward", &ref::rsqrt_backward, "dy"_a, "x"_a);
  define(module, "softplus", &ref::softplus, "x"_a);
  define(module, "softplus_backward", &ref::softplus_backward, "dy"_a, "x"_a);
  define(module, "gelu_tanh", &ref::gelu_tanh, "x"_a);
  define(module, "gelu_tanh_backward", &ref::gelu_tanh_backward, "dy"_a, "x"_a);
  define(module, "pow", &ref::pow, "base"_a, "exponent"_a);
  define(module, "pow_backward", &ref::pow_backward, "dy"_a, "base"_a, "exponent"_a);
  define(module, "swiglu", &ref::swiglu, "gate"_a, "up"_a);
  define_result(module, "SwigluGrads", Field{"dgate", &ref::SwigluGrads::dgate},
                Field{"dup", &ref::SwigluGrads::dup});
  define(module, "swiglu_backward", &ref::swiglu_backward, "dy"_a, "gate"_a, "up"_a);
  define(module, "dropout", &ref::dropout, "x"_a, "p"_a, "keep"_a);
}

void define_along_axes(nb::module_& module) {
  define(module, "tril", &ref::tril, "x"_a, "diagonal"_a = 0);
  define(module, "triu", &ref::triu, "x"_a, "diagonal"_a = 0);
  define(module, "split", &ref::split, "x"_a, "sizes"_a, "dim"_a = 0);
  define(module, "split_backward", &ref::split_backward, "dy"_a, "dim"_a = 0);
  define(module, "sort", &ref::sort, "x"_a);
  define(module, "sort_backward", &ref::sort_backward, "dy"_a, "x"_a);
  define(module, "bincount", &ref::bincount, "x"_a, "length"_a, "weights"_a = nb::none());
  define(module, "bincount_backward", &ref::bincount_backward, "dy"_a, "x"_a);
  using Op = ref::ReduceOp;
  nb::enum_<Op>(module, "ReduceOp")
      .value("sum", Op::sum)
      .value("mean", Op::mean)
      .value("logsumexp", Op::logsumexp)
      .value("amax", Op::amax)
      .value("amin", Op::amin)
      .value("norm", Op::norm);
  define(module, "reduce", &ref::reduce, "op"_a, "x"_a, "dims"_a);
  define(module, "reduce_backward", &ref::reduce_backward, "dy"_a, "op"_a, "x"_a, "dims"_a);
  define(module, "normalize", &ref::normalize, "x"_a, "dim"_a, "eps"_a = 1e-12);
  define(module, "normalize_backward", &ref::normalize_backward, "dy"_a, "x"_a, "dim"_a, "eps"_a = 1e-12);
}

}  // namespace

void define_reference(nb::module_& module) {
  define_experts(module);
  define_attention(module);
  define_rwkv(module);
  define_searches(module);
  define_nn(module);
  define_elementwise(module);
  define_along_axes(module);
}

}  // namespace backreel::python
