#pragma once

// The whole library, but for the headers that need another one: reference.h, distributed.h, mpi.h, dlpack.h
// and eigen.h.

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
#include <backreel/gmm.h>
#include <backreel/indexing.h>
#include <backreel/matmul.h>
#include <backreel/memory.h>
#include <backreel/nearest.h>
#include <backreel/nn.h>
#include <backreel/optimizers.h>
#include <backreel/profiler.h>
#include <backreel/random.h>
#include <backreel/reductions.h>
#include <backreel/routing.h>
#include <backreel/shape.h>
#include <backreel/tensor.h>
#include <backreel/threads.h>
#include <backreel/token_shift.h>
#include <backreel/topk.h>
#include <backreel/training_state.h>
#include <backreel/version.h>
