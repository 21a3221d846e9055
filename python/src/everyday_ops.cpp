// Elementwise ops, reductions, indexing, products, norms and losses.
#include "python/src/keywords.h"

namespace backreel::python {
namespace {

using Unary = Tensor (*)(In);
using Dims = std::optional<std::variant<int, std::vector<int>>>;

void define_elementwise(nb::module_& module) {
  for (const auto& [name, op] :
       std::initializer_list<std::pair<const char*, Unary>>{{"abs", abs},
                                                            {"square", square},
                                                            {"relu", relu},
                                                            {"sqrt", sqrt},
                                                            {"rsqrt", rsqrt},
                                                            {"exp", exp},
                                                            {"log", log},
                                                            {"sin", sin},
                                                            {"cos", cos},
                                                            {"tanh", tanh},
                                                            {"sigmoid", sigmoid},
                                                            {"squared_relu", squared_relu},
                                                            {"silu", silu},
                                                            {"gelu", gelu},
                                                            {"gelu_tanh", gelu_tanh},
                                                            {"softplus", softplus}}) {
    define(module, name, op, "x"_a);
  }
  define(module, "clamp", &clamp, "x"_a, "low"_a, "high"_a);
  define(module, "maximum", nb::overload_cast<In, In>(&maximum), "a"_a, "b"_a);
  define(module, "maximum", nb::overload_cast<In, double>(&maximum), "a"_a, "b"_a);
  define(module, "minimum", nb::overload_cast<In, In>(&minimum), "a"_a, "b"_a);
  define(module, "minimum", nb::overload_cast<In, double>(&minimum), "a"_a, "b"_a);
  define(module, "pow", nb::overload_cast<In, double>(&pow), "x"_a, "exponent"_a);
  define(module, "pow", nb::overload_cast<double, In>(&pow), "base"_a, "exponent"_a);
  define(module, "where", nb::overload_cast<In, In, In>(&where), "condition"_a, "a"_a, "b"_a);
  define(module, "where", nb::overload_cast<In, In, double>(&where), "condition"_a, "a"_a, "b"_a);
  define(module, "where", nb::overload_cast<In, double, In>(&where), "condition"_a, "a"_a, "b"_a);
  define(module, "swiglu", &swiglu, "gate"_a, "up"_a);
  define(module, "dropout", &dropout, "x"_a, "p"_a);
}

// To the overload that takes a list, an empty one stands for all axes.
template <Tensor (*Along)(In, int, bool), Tensor (*Over)(In, const std::vector<int>&, bool)>
void define_reduction(nb::module_& module, const char* name) {
  const auto reduce = +[](In x, const Dims& dim, bool keepdim) {
    const auto dims = dim.value_or(std::vector<int>());
    return dims.index() == 0 ? Along(x, std::get<0>(dims), keepdim) : Over(x, std::get<1>(dims), keepdim);
  };
  define(module, name, reduce, "x"_a, "dim"_a = nb::none(), "keepdim"_a = false);
}

template <class Result>
void define_extreme(nb::module_& module, const char* name, Unary of_all, Result (*along)(In, int, bool)) {
  define(module, name, of_all, "x"_a);
  define(module, name, along, "x"_a, "dim"_a, "keepdim"_a = false);
}

void define_reductions(nb::module_& module) {
  define_reduction<sum, sum>(module, "sum");
  define_reduction<mean, mean>(module, "mean");
  define_reduction<logsumexp, logsumexp>(module, "logsumexp");
  define_reduction<amax, amax>(module, "amax");
  define_reduction<amin, amin>(module, "amin");
  define_result(module, "Extremes", Field{"values", &Extremes::values}, Field{"indices", &Extremes::indices});
  define_extreme<Extremes>(module, "max", max, max);
  define_extreme<Extremes>(module, "min", min, min);
  define_extreme<Tensor>(module, "argmax", argmax, argmax);
  define_extreme<Tensor>(module, "argmin", argmin, argmin);
  define(module, "norm", static_cast<Tensor (*)(In, int, bool)>(norm), "x"_a, "dim"_a, "keepdim"_a = false);
  define(module, "normalize", static_cast<Tensor (*)(In, int, double)>(normalize), "x"_a, "dim"_a,
         "eps"_a = 1e-12);
  define(module, "cumsum", &cumsum, "x"_a, "dim"_a);
  define_result(module, "Sorted", Field{"values", &Sorted::values}, Field{"indices", &Sorted::indices});
  define(module, "sort", &sort, "x"_a);
  define(module, "argsort", &argsort, "x"_a);
}

void define_indexing(nb::module_& module) {
  define(module, "cat", &cat, "tensors"_a, "dim"_a = 0);
  define(module, "stack", &stack, "tensors"_a, "dim"_a = 0);
  define(module, "split", nb::overload_cast<In, int64_t, int>(&split), "x"_a, "size"_a, "dim"_a = 0);
  define(module, "split", nb::overload_cast<In, const std::vector<int64_t>&, int>(&split), "x"_a, "sizes"_a,
         "dim"_a = 0);
  define(module, "unbind", &unbind, "x"_a, "dim"_a = 0);
  define(module, "index_select", &index_select, "x"_a, "dim"_a, "index"_a);
  define(module, "index_add", &index_add, "x"_a, "dim"_a, "index"_a, "source"_a);
  define(module, "gather", &gather, "x"_a, "dim"_a, "index"_a);
  define(module, "embedding", &embedding, "ids"_a, "table"_a);
  define(module, "bincount", &bincount, "x"_a, "length"_a, "weights"_a = nb::none());
  define(module, "tril", &tril, "x"_a, "diagonal"_a = 0);
  define(module, "triu", &triu, "x"_a, "diagonal"_a = 0);
}

void define_nn(nb::module_& module) {
  define(module, "matmul", &matmul, "a"_a, "b"_a);
  define(module, "addmm", &addmm, "addend"_a, "a"_a, "b"_a);
  define(module, "linear", &linear, "x"_a, "weight"_a, "bias"_a = nb::none());
  define(module, "softmax", &softmax, "x"_a, "dim"_a);
  define(module, "log_softmax", &log_softmax, "x"_a, "dim"_a);
  define(module, "rms_norm", &rms_norm, "x"_a, "gain"_a, "eps"_a = 1e-5);
  define(module, "layer_norm", &layer_norm, "x"_a, "gain"_a.none(), "bias"_a = nb::none(), "eps"_a = 1e-5);
  define(module, "group_norm", &group_norm, "x"_a, "groups"_a, "gain"_a.none(), "bias"_a = nb::none(),
         "eps"_a = 1e-5);
  define(module, "rope", &rope, "x"_a, "positions"_a);
  nb::enum_<Reduction>(module, "Reduction")
      .value("mean", Reduction::mean)
      .value("sum", Reduction::sum)
      .value("none", Reduction::none);
  define(module, "cross_entropy", &cross_entropy, "logits"_a, "targets"_a);
  define(module, "mse_loss", &mse_loss, "prediction"_a, "target"_a);
  define(module, "linear_cross_entropy", &linear_cross_entropy, "x"_a, "weight"_a, "targets"_a,
         "cross_entropy(linear(x, weight), targets), without ever holding all the logits.");
}

}  // namespace

void define_everyday_ops(nb::module_& module) {
  define_elementwise(module);
  define_reductions(module);
  define_indexing(module);
  define_nn(module);
}

}  // namespace backreel::python
