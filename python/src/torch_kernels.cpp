// The kernels of backreel.torch's operators. Each takes a tuple of outputs that PyTorch has allocated, and
// then the operator's arguments. An output of None is not wanted.
#include "core/tensor/checks.h"
#include "python/src/keywords.h"

namespace backreel::python {
namespace {

using Needs = const passes::Needs&;

// PyTorch keeps the memory during the call, and orders its reuse on the stream that the kernels run on.
Tensor view_of_torch(nb::handle tensor) {
  if (tensor.is_none()) return {};
  const ExchangeApi* api = exchange_api_of(tensor);
  if (api == nullptr || api->describe == nullptr) {
    nb::raise_type_error("needed a torch.Tensor, but got %s", nb::inst_name(tensor).c_str());
  }
  DLTensor described;
  if (api->describe(tensor.ptr(), &described) != 0) throw nb::python_error();
  return view_of_array(described, false, nullptr);
}

Framework framework_of(nb::handle tensor, Device device) {
  if (device.is_cpu()) return {};
  const ExchangeApi* api = exchange_api_of(tensor);
  const auto allocate = [api, device](size_t bytes) -> std::shared_ptr<void> {
    auto length = static_cast<int64_t>(bytes);
    DLTensor prototype{nullptr, {kDLCUDA, device.index()}, 1, {kDLUInt, 8, 1}, &length, nullptr, 0};
    VersionedTensor* block = nullptr;
    if (api->allocate(&prototype, &block, nullptr, [](void*, const char*, const char*) {}) != 0) {
      return nullptr;
    }
    return {static_cast<std::byte*>(block->dl_tensor.data) + block->dl_tensor.byte_offset,
            [block](void*) { block->deleter(block); }};
  };
  return {.device = device, .stream = current_stream(*api, device), .allocate = allocate};
}

template <class T>
using FromTorch = std::conditional_t<std::is_same_v<T, In>, std::optional<nb::handle>, Parameter<T>>;

template <class T>
Held<T> from_torch(FromTorch<T> given) {
  if constexpr (std::is_same_v<T, In>) {
    if (given) refuse_lazy_negation(*given);
    return view_of_torch(given.value_or(nb::none()));
  } else {
    return convert<T>(given);
  }
}

// The first output that is wanted gives the device. A kernel that has `parts` returns those of the outputs.
template <class... Parameters>
void define_kernel(nb::module_& module, const char* name, Tensors (*kernel)(Needs, Parameters...),
                   std::type_identity_t<Tensors (*)(const Tensors&, Parameters...)> parts = nullptr) {
  module.def(name, [kernel, parts](const nb::tuple& given_outputs, FromTorch<Parameters>... given) {
    const std::tuple<Held<Parameters>...> arguments{from_torch<Parameters>(given)...};
    Tensors outputs;
    passes::Needs needs;
    std::optional<Framework> framework;
    for (const nb::handle output : given_outputs) {
      outputs.push_back(view_of_torch(output));
      needs.push_back(!output.is_none());
      if (!framework && needs.back()) framework = framework_of(output, outputs.back().device());
    }
    if (!framework) return;
    const nb::gil_scoped_release unlocked;
    const auto run = [&](const auto&... values) {
      if (parts != nullptr) outputs = parts(outputs, values...);
      run_in_framework(*framework, outputs, [&] { return kernel(needs, values...); });
    };
    std::apply(run, arguments);
  });
}

void define_experts(nb::module_& module) {
  define_kernel(
      module, "gmm", +[](Needs, In a, In b, In sizes, bool trans_b) {
        return Tensors{gmm(a, b, sizes, {.trans_b = trans_b})};
      });
  define_kernel(
      module, "gmm_backward", +[](Needs needs, In dy, In a, In b, In sizes, bool trans_b) {
        return passes::gmm_backward(dy, a, b, sizes, {.trans_b = trans_b}, needs);
      });
  define_kernel(
      module, "moe",
      +[](Needs needs, In x, In experts, In weights, In gate_up, In down, ExpertActivation activation,
          In residual) {
        return passes::moe(x, experts, weights, gate_up, down, {activation, residual}, needs.at(1));
      });
  define_kernel(
      module, "moe_backward",
      +[](Needs needs, In dy, In pre, In x, In experts, In weights, In gate_up, In down,
          ExpertActivation activation) {
        return passes::moe_backward(dy, pre, x, experts, weights, gate_up, down, {activation}, needs);
      });
}

using Scale = std::optional<double>;

// Without `v`, the values are the first columns of k.
Tensor values_of(In k, In v, int64_t width) {
  if (v.defined()) return v;
  constexpr detail::Checks check("sparse_attention");
  check.rank("k", k, 4, "[B, S, G, D]");
  check.that(width >= 0 && width <= k.size(3), "v must be a tensor, or from 0 to k's width, but is ", width,
             " for k ", detail::about(k));
  return k.slice(3, 0, width);
}

void define_attention(nb::module_& module) {
  define_kernel(
      module, "attention",
      +[](Needs needs, In q, In k, In v, bool causal, Scale scale, int64_t window, In cu_seqlens,
          In kv_lengths) {
        return passes::attention(q, k, v, {causal, scale, window, cu_seqlens, kv_lengths}, needs.at(1));
      });
  define_kernel(
      module, "attention_backward",
      +[](Needs needs, In dy, In y, In statistics, In q, In k, In v, bool causal, Scale scale, int64_t window,
          In cu_seqlens, In kv_lengths) {
        return passes::attention_backward(dy, y, statistics, q, k, v,
                                          {causal, scale, window, cu_seqlens, kv_lengths}, needs);
      });
  define_kernel(
      module, "sparse_attention", +[](Needs needs, In q, In k, In v, int64_t width, In indices, Scale scale) {
        return passes::sparse_attention(q, k, values_of(k, v, width), indices, {scale}, needs.at(1));
      });
  define_kernel(
      module, "sparse_attention_backward",
      +[](Needs needs, In dy, In y, In statistics, In q, In k, In v, int64_t width, In indices, Scale scale) {
        return passes::sparse_attention_backward(dy, y, statistics, q, k, values_of(k, v, width), indices,
                                                 {scale}, !v.defined(), needs);
      });
}

void define_rwkv(nb::module_& module) {
  define_kernel(
      module, "token_shift", +[](Needs needs, In x, In cu_seqlens, In cache) {
        if (!cache.defined() && !needs.at(1)) return Tensors{token_shift(x, cu_seqlens), {}};
        const Shifted shifted = token_shift_cached(x, {cu_seqlens, cache});
        return Tensors{shifted.y, shifted.cache};
      });
  define_kernel(
      module, "token_shift_backward", +[](Needs needs, In dy, In dcache_out, In cu_seqlens) {
        return passes::token_shift_backward(dy, dcache_out, cu_seqlens, needs);
      });
  module.attr("RWKV7_CHUNK") = passes::kRwkv7Chunk;
  define_kernel(
      module, "rwkv7",
      +[](Needs needs, In r, In w, In k, In v, In a, In b, In state, In cu_seqlens, double scale) {
        return passes::rwkv7(r, w, k, v, a, b, {cu_seqlens, state, scale}, needs.at(2));
      });
  define_kernel(
      module, "rwkv7_backward",
      +[](Needs needs, In dy, In dstate_out, In chunk_states, In r, In w, In k, In v, In a, In b, In state,
          In cu_seqlens, double scale) {
        return passes::rwkv7_backward(dy, dstate_out, chunk_states, r, w, k, v, a, b,
                                      {cu_seqlens, state, scale}, needs);
      });
}

// As in torch_cluster, the queries are y. An edge is a row of y above a row of x, or above -1.
Tensors knn_edges(Needs /*needs*/, In x, In y, int64_t k, In batch_x, In batch_y, Metric metric) try {
  const KnnOptions options{.batch_x = batch_y, .batch_y = batch_x, .metric = metric};
  const Tensor found = knn(y, x, x.dim() > 0 ? std::min(k, x.size(0)) : k, options).indices;
  return {arange(y.size(0), found.options()).unsqueeze(1).expand(found.shape()), found};
} catch (const OutOfMemory&) {
  throw;
} catch (const Error& error) {
  throw Error(std::string(error.what()) + " (this message's x is your y, and its y your x)");
}

Tensors ends_of_edges(const Tensors& outputs, In /*x*/, In y, int64_t /*k*/, In, In, Metric) {
  if (outputs[0].numel() == 0) return {{}, {}};
  return unbind(outputs[0].reshape({2, y.size(0), -1}));
}

void define_searches(nb::module_& module) {
  define_kernel(
      module, "nearest",
      +[](Needs, In x, In y, In batch_x, In batch_y) { return Tensors{nearest(x, y, batch_x, batch_y)}; });
  define_kernel(module, "knn", &knn_edges, &ends_of_edges);
  define_kernel(
      module, "topk_selector", +[](Needs, In scores, In starts, In ends, int64_t k) {
        return Tensors{topk_selector(scores, starts, ends, k)};
      });
  define_kernel(
      module, "indexer_topk", +[](Needs, In q, In k, In weights, In starts, In ends, int64_t count) {
        return Tensors{indexer_topk(q, k, weights, starts, ends, count)};
      });
}

void define_head(nb::module_& module) {
  module.def("padded_classes", [](int64_t classes, bool is_16_bit, bool is_on_gpu) {
    return passes::padded_classes(classes, is_16_bit ? bf16 : f32, is_on_gpu);
  });
  define_kernel(
      module, "linear_cross_entropy", +[](Needs needs, In x, In weight, In targets, Reduction reduction) {
        return passes::linear_cross_entropy(x, weight, targets, {reduction}, {needs.at(2), needs.at(3)});
      });
  define_kernel(
      module, "linear_cross_entropy_backward",
      +[](Needs needs, In dloss, In totals, In dx, In dweight, In x, In weight, In targets,
          Reduction reduction) {
        return passes::linear_cross_entropy_backward(dloss, {totals, dx, dweight}, x, weight, targets,
                                                     {reduction}, needs);
      });
}

}  // namespace

void define_torch_kernels(nb::module_& module) {
  define_experts(module);
  define_attention(module);
  define_rwkv(module);
  define_searches(module);
  define_head(module);
}

}  // namespace backreel::python
