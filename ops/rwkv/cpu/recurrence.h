#pragma once

#include "core/cpu/simd/vectors.h"
#include "core/cpu/workspace.h"

// rwkv7's arithmetic, on rows of the wide type. With u = S^T a, a token takes the state S to
//
//     S' = diag(decay) S + b u^T + k v^T,    and y = S'^T r.
//
// The gradient G of S' obeys a recurrence of the same form, from the last token to the first. With du = G^T
// b, and the earlier token's r and dy, it is
//
//     G_earlier = diag(decay) G + a du^T + r dy^T,    and dv = G^T k.
//
// Sums over K are taken with the lanes along V, and sums over V with the lanes along K, so none crosses
// lanes.
BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

// With as many accumulators as this gives, the FMAs of one row hide the latency of the last.
constexpr int kStripVectors = 2;

template <class W>
struct Step {
  const W *decay, *b, *u, *k, *v, *r, *next_a;
  W *y, *next_u;
};

// One token, and the next one's u, in one pass over the state. `columns` is in whole strips.
template <bool WithY, class W>
[[gnu::noinline]] void advance(Rows<W> state, int64_t rows, int64_t columns, const Step<W> x) {
  for (int64_t column = 0; column < columns; column += kStripVectors * kLanes<W>) {
    std::array<Vector<W>, kStripVectors> u, v, y{}, next_u{};  // NOLINT(readability-isolate-declaration)
#pragma GCC unroll 2
    for (int i = 0; i < kStripVectors; ++i) {
      u[i] = load(x.u + column + (i * kLanes<W>));
      v[i] = load(x.v + column + (i * kLanes<W>));
    }
#pragma GCC unroll 2
    for (int64_t row = 0; row < rows; ++row) {
      const Vector<W> decay = broadcast(x.decay[row]);
      const Vector<W> b = broadcast(x.b[row]);
      const Vector<W> k = broadcast(x.k[row]);
      const Vector<W> r = broadcast(x.r[row]);
      const Vector<W> next_a = broadcast(x.next_a[row]);
#pragma GCC unroll 2
      for (int i = 0; i < kStripVectors; ++i) {
        W* at = state[row] + column + (i * kLanes<W>);
        const Vector<W> s = multiply_add(b, u[i], multiply_add(k, v[i], decay * load(at)));
        store(at, s);
        y[i] = multiply_add(r, s, y[i]);
        next_u[i] = multiply_add(next_a, s, next_u[i]);
      }
    }
#pragma GCC unroll 2
    for (int i = 0; i < kStripVectors; ++i) {
      if constexpr (WithY) store(x.y + column + (i * kLanes<W>), y[i]);
      store(x.next_u + column + (i * kLanes<W>), next_u[i]);
    }
  }
}

// Once u and du are known, the elements of S and G no longer depend on each other. So a tile of one vector of
// rows by this many columns stays in registers through a whole chunk, and its history in the L1 cache.
constexpr int kTileColumns = 8;

// What a token brings to a tile's rows, with the sums for their gradients, and to its columns.
template <class W>
struct TileRows {
  std::array<W, kLanes<W>> decay, b, k, a, r, d_decay, db, dk, da, dr;
};
template <class W>
struct TileColumns {
  std::array<W, kTileColumns> u, v, du, dy;
};
template <class W>
using TileState = std::array<std::array<W, kLanes<W>>, kTileColumns>;

// Takes the tile's S forward from before the chunk, and its G back from after it. Both come transposed.
template <class W>
[[gnu::noinline]] void sum_tile(Rows<W> state, Rows<W> grad, int64_t tokens, TileRows<W>* rows,
                                const TileColumns<W>* columns, TileState<W>* history) {
  std::array<Vector<W>, kTileColumns> tile;
#pragma GCC unroll 8
  for (int i = 0; i < kTileColumns; ++i) tile[i] = load(state[i]);
  for (int64_t t = 0; t < tokens; ++t) {
    TileRows<W>& x = rows[t];
    const Vector<W> decay = load(x.decay.data());
    const Vector<W> b = load(x.b.data());
    const Vector<W> k = load(x.k.data());
    Vector<W> da = load(x.da.data());
    Vector<W> dr = load(x.dr.data());
#pragma GCC unroll 8
    for (int i = 0; i < kTileColumns; ++i) {
      store(history[t][i].data(), tile[i]);
      da = multiply_add(tile[i], broadcast(columns[t].du[i]), da);
      tile[i] = multiply_add(k, broadcast(columns[t].v[i]), decay * tile[i]);
      tile[i] = multiply_add(b, broadcast(columns[t].u[i]), tile[i]);
      dr = multiply_add(tile[i], broadcast(columns[t].dy[i]), dr);
    }
    store(x.da.data(), da);
    store(x.dr.data(), dr);
  }

#pragma GCC unroll 8
  for (int i = 0; i < kTileColumns; ++i) tile[i] = load(grad[i]);
  for (int64_t t = tokens - 1; t >= 0; --t) {
    TileRows<W>& x = rows[t];
    const Vector<W> decay = load(x.decay.data());
    const Vector<W> a = load(x.a.data());
    const Vector<W> r = load(x.r.data());
    Vector<W> d_decay = load(x.d_decay.data());
    Vector<W> db = load(x.db.data());
    Vector<W> dk = load(x.dk.data());
#pragma GCC unroll 8
    for (int i = 0; i < kTileColumns; ++i) {
      tile[i] = multiply_add(r, broadcast(columns[t].dy[i]), tile[i]);
      d_decay = multiply_add(tile[i], load(history[t][i].data()), d_decay);
      db = multiply_add(tile[i], broadcast(columns[t].u[i]), db);
      dk = multiply_add(tile[i], broadcast(columns[t].v[i]), dk);
      tile[i] = multiply_add(a, broadcast(columns[t].du[i]), decay * tile[i]);
    }
    store(x.d_decay.data(), d_decay);
    store(x.db.data(), db);
    store(x.dk.data(), dk);
  }
}

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END
