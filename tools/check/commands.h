#pragma once

#include "tools/check/case.h"
#include "tools/check/flags.h"

namespace checker {

extern const Op kGmm, kMoe, kTokenShift, kRwkv7, kNearest, kKnn, kTopK, kTopKSelector, kIndexerScores,
    kIndexerTopK, kSparseAttention;

bool check_gmm(const Flags& flags, std::ostream& out);
bool check_moe(const Flags& flags, std::ostream& out);
bool check_token_shift(const Flags& flags, std::ostream& out);
bool check_rwkv7(const Flags& flags, std::ostream& out);
bool check_nearest(const Flags& flags, std::ostream& out);
bool check_knn(const Flags& flags, std::ostream& out);
bool check_topk(const Flags& flags, std::ostream& out);
bool check_topk_selector(const Flags& flags, std::ostream& out);
bool check_indexer_scores(const Flags& flags, std::ostream& out);
bool check_indexer_topk(const Flags& flags, std::ostream& out);
bool check_sparse_attention(const Flags& flags, std::ostream& out);

bool compare_files(const Flags& flags, std::ostream& out);
bool list_file(const Flags& flags, std::ostream& out);

}  // namespace checker
