#pragma once

#include <backreel/backreel.h>

#include "python/src/define.h"

// The fields of each options struct. Their defaults are the struct's own.
namespace backreel::python {

template <>
inline constexpr std::tuple kKeywords<Options>{Field{"dtype", &Options::dtype},
                                               Field{"device", &Options::device},
                                               Field{"requires_grad", &Options::requires_grad}};
template <>
inline constexpr std::tuple kKeywords<BackwardOptions>{Field{"retain_tape", &BackwardOptions::retain_tape}};
template <>
inline constexpr std::tuple kKeywords<Tolerance>{
    Field{"rtol", &Tolerance::rtol}, Field{"atol", &Tolerance::atol},
    Field{"reduce_dim", &Tolerance::reduce_dim}, Field{"equal_nan", &Tolerance::equal_nan}};
template <>
inline constexpr std::tuple kKeywords<AttentionOptions>{
    Field{"causal", &AttentionOptions::causal}, Field{"scale", &AttentionOptions::scale},
    Field{"window", &AttentionOptions::window}, Field{"cu_seqlens", &AttentionOptions::cu_seqlens},
    Field{"kv_lengths", &AttentionOptions::kv_lengths}};
template <>
inline constexpr std::tuple kKeywords<SparseAttentionOptions>{Field{"scale", &SparseAttentionOptions::scale}};
template <>
inline constexpr std::tuple kKeywords<GmmOptions>{Field{"trans_b", &GmmOptions::trans_b},
                                                  Field{"allow_tf32", &GmmOptions::allow_tf32},
                                                  Field{"activation", &GmmOptions::activation}};
template <>
inline constexpr std::tuple kKeywords<KMeansOptions>{Field{"max_iterations", &KMeansOptions::max_iterations},
                                                     Field{"centres", &KMeansOptions::centres}};
template <>
inline constexpr std::tuple kKeywords<KnnOptions>{
    Field{"batch_x", &KnnOptions::batch_x}, Field{"batch_y", &KnnOptions::batch_y},
    Field{"metric", &KnnOptions::metric}, Field{"exclude_self", &KnnOptions::exclude_self},
    Field{"direct", &KnnOptions::direct}};
template <>
inline constexpr std::tuple kKeywords<NearestOptions>{Field{"direct", &NearestOptions::direct}};
template <>
inline constexpr std::tuple kKeywords<MoeOptions>{Field{"activation", &MoeOptions::activation},
                                                  Field{"residual", &MoeOptions::residual}};
template <>
inline constexpr std::tuple kKeywords<LossOptions>{Field{"reduction", &LossOptions::reduction}};
template <>
inline constexpr std::tuple kKeywords<RopeOptions>{Field{"theta", &RopeOptions::theta},
                                                   Field{"interleaved", &RopeOptions::interleaved},
                                                   Field{"frequencies", &RopeOptions::frequencies}};
template <>
inline constexpr std::tuple kKeywords<RouteOptions>{
    Field{"scores", &RouteOptions::scores}, Field{"normalize", &RouteOptions::normalize},
    Field{"bias", &RouteOptions::bias}, Field{"scale", &RouteOptions::scale}};
template <>
inline constexpr std::tuple kKeywords<Rwkv7Options>{Field{"cu_seqlens", &Rwkv7Options::cu_seqlens},
                                                    Field{"state", &Rwkv7Options::state},
                                                    Field{"scale", &Rwkv7Options::scale}};
template <>
inline constexpr std::tuple kKeywords<SortOptions>{Field{"dim", &SortOptions::dim},
                                                   Field{"descending", &SortOptions::descending}};
template <>
inline constexpr std::tuple kKeywords<ShiftOptions>{Field{"cu_seqlens", &ShiftOptions::cu_seqlens},
                                                    Field{"cache", &ShiftOptions::cache}};
template <>
inline constexpr std::tuple kKeywords<TopKOptions>{Field{"dim", &TopKOptions::dim},
                                                   Field{"largest", &TopKOptions::largest},
                                                   Field{"sorted", &TopKOptions::sorted}};
template <>
inline constexpr std::tuple kKeywords<SGDOptions>{Field{"lr", &SGDOptions::lr},
                                                  Field{"momentum", &SGDOptions::momentum},
                                                  Field{"weight_decay", &SGDOptions::weight_decay}};
template <>
inline constexpr std::tuple kKeywords<AdamWOptions>{
    Field{"lr", &AdamWOptions::lr}, Field{"beta1", &AdamWOptions::beta1},
    Field{"beta2", &AdamWOptions::beta2}, Field{"eps", &AdamWOptions::eps},
    Field{"weight_decay", &AdamWOptions::weight_decay}};
template <>
inline constexpr std::tuple kKeywords<SafetensorsOptions>{
    Field{"metadata", &SafetensorsOptions::metadata},
    Field{"max_shard_bytes", &SafetensorsOptions::max_shard_bytes}};
template <>
inline constexpr std::tuple kKeywords<NpyOptions>{Field{"version", &NpyOptions::version},
                                                  Field{"big_endian", &NpyOptions::big_endian},
                                                  Field{"fortran_order", &NpyOptions::fortran_order}};
template <>
inline constexpr std::tuple kKeywords<ResumeOptions>{
    Field{"changed_options", &ResumeOptions::changed_options}};

}  // namespace backreel::python
