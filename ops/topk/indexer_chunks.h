#pragma once

#include <algorithm>

#include "core/tensor/tensor_impl.h"
#include "ops/common/range.h"

namespace backreel::detail {

// The length that cuts `count` into the fewest pieces of at most `limit`, as evenly as multiples of
// `multiple` allow. A limit below that is used as it is. All three are above 0.
inline int64_t even_step(int64_t count, int64_t limit, int64_t multiple) {
  if (count <= limit) return count;
  const int64_t unit = limit < multiple ? 1 : multiple;
  return round_up(divide_up(count, divide_up(count, limit / unit * unit)), unit);
}

// Some whole batch rows, or a part of one. So its queries are consecutive rows of a dense [B, T].
struct QueryChunk {
  Range batches, queries;

  // Of a tensor whose first axis is B.
  Tensor batches_of(const Tensor& x) const { return narrow(x, 0, batches.begin, batches.size()); }
  // Of one whose first axes are B and T.
  Tensor of(const Tensor& x) const { return narrow(batches_of(x), 1, queries.begin, queries.size()); }
};

// Covers the queries of [B, T] by chunks of at most `max_rows` each, or of one.
class QueryChunks {
 public:
  QueryChunks(int64_t batch, int64_t queries, int64_t max_rows)
      : batch_(batch),
        queries_(queries),
        batch_step_(even_step(batch, std::max<int64_t>(max_rows / queries, 1), 1)),
        query_step_(even_step(queries, std::max<int64_t>(max_rows, 1), kQueryMultiple)) {}

  int64_t largest() const { return batch_step_ * query_step_; }

  void for_each(const auto& body) const {
    for (int64_t batch = 0; batch < batch_; batch += batch_step_) {
      for (int64_t query = 0; query < queries_; query += query_step_) {
        body(QueryChunk{{batch, std::min(batch + batch_step_, batch_)},
                        {query, std::min(query + query_step_, queries_)}});
      }
    }
  }

 private:
  // Fills the Hopper kernel's tiles.
  static constexpr int64_t kQueryMultiple = 8;

  int64_t batch_, queries_, batch_step_, query_step_;
};

}  // namespace backreel::detail
