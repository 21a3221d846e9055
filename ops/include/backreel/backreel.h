#pragma once

/// @mainpage
/// A C++20/CUDA tensor library with tape autograd. Start from @ref backreel::Tensor, or the ops in the
/// namespace @ref backreel. A header's page under Files has the rules that its functions share, and the
/// manual in `docs/` has the rest. @ref backreel.h includes every header but those that need another
/// library: @ref reference.h, @ref distributed.h, @ref mpi.h, @ref dlpack.h and @ref eigen.h.

/// @namespace backreel
/// The public API.

#include <backreel/attention.h>
#include <backreel/autograd.h>
#include <backreel/blob.h>
#include <backreel/capture.h>
#include <backreel/check.h>
#include <backreel/checkpoint.h>
#include <backreel/creation.h>
#include <backreel/cumsum.h>
#include <backreel/device.h>
#include <backreel/dtype.h>
#include <backreel/elementwise.h>
#include <backreel/error.h>
#include <backreel/files.h>
#include <backreel/framework.h>
#include <backreel/gmm.h>
#include <backreel/indexer.h>
#include <backreel/indexing.h>
#include <backreel/kmeans.h>
#include <backreel/knn.h>
#include <backreel/kv_cache.h>
#include <backreel/linear_cross_entropy.h>
#include <backreel/matmul.h>
#include <backreel/memory.h>
#include <backreel/moe.h>
#include <backreel/nearest.h>
#include <backreel/nn.h>
#include <backreel/optimizers.h>
#include <backreel/passes.h>
#include <backreel/profiler.h>
#include <backreel/random.h>
#include <backreel/reductions.h>
#include <backreel/rope.h>
#include <backreel/router.h>
#include <backreel/routing.h>
#include <backreel/rwkv.h>
#include <backreel/rwkv_block.h>
#include <backreel/shape.h>
#include <backreel/sort.h>
#include <backreel/tensor.h>
#include <backreel/threads.h>
#include <backreel/token_shift.h>
#include <backreel/topk.h>
#include <backreel/training_state.h>
#include <backreel/version.h>
