// Products of rows and matrices. A short row is one chunk of kCount vectors, which stay in
// registers. Long rows are several chunks, and those that share a matrix are taken as a tile.
#pragma once

#include "loops.h"
#include "vectors.h"

namespace omle::OMLE_ISA {

template <class Real, int kLanes, int kGroup, int kCount>
struct Products : Vectors<Real, kLanes, kGroup> {
  using V = Vectors<Real, kLanes, kGroup>;
  using Vector = typename V::Vector;
  using V::add, V::load, V::spread, V::store;

  static constexpr int kChunk = kCount * kLanes, kChunkStates = kChunk / kGroup;
  static constexpr Size kMatrix = kChunk * kChunkStates;
  static constexpr int kFitting = (kRegisters - kCount - 1) / kCount;  // rows of sums in registers
  static constexpr int kTileRows = kFitting < 8 ? kFitting : 8;

  // Whether the states from `s` on are padding. It is asked only where they can be.
  static OMLE_INLINE bool past(int s, int states) {
    return 2 * s > kChunkStates && s + kLanes / kGroup > kChunkStates && s >= states;
  }

  // out = in × matrix, for a short row. Odd and even states are summed apart, for latency.
  static OMLE_INLINE void multiply(const Real* in, const Real* matrix, int states, Real* out) {
    constexpr int kChains = kCount <= 2 && kChunkStates >= 4 ? 2 : 1;
    Vector sums[kChains][kCount];
    OMLE_UNROLL
    for (int s = 0; s < kChunkStates; ++s) {
      if (past(s, states)) break;
      const Vector left = spread(in + s * kGroup);
      OMLE_UNROLL
      for (int v = 0; v < kCount; ++v) {
        const Vector term = left * load(matrix + s * kChunk + v * kLanes);
        sums[s % kChains][v] = s < kChains ? term : sums[s % kChains][v] + term;
      }
    }
    OMLE_UNROLL
    for (int v = 0; v < kCount; ++v) {
      store(out + v * kLanes, kChains == 1 ? sums[0][v] : sums[0][v] + sums[kChains - 1][v]);
    }
  }

  // matrix += weight × leftᵀ × right, for short rows.
  static OMLE_INLINE void add_outer_product(const Real* left, const Real* right, Vector weight,
                                            int states, Real* matrix) {
    Vector weighted[kCount];
    OMLE_UNROLL
    for (int v = 0; v < kCount; ++v) weighted[v] = load(right + v * kLanes) * weight;
    OMLE_UNROLL
    for (int s = 0; s < kChunkStates; ++s) {
      if (past(s, states)) break;
      const Vector factor = spread(left + s * kGroup);
      OMLE_UNROLL
      for (int v = 0; v < kCount; ++v) add(matrix + s * kChunk + v * kLanes, factor * weighted[v]);
    }
  }

  static void add_matrix_product(const Real* left, const Real* right, int states, Real* sum) {
    for (int s = 0; s < states; ++s) {
      alignas(Vector) Real row[kChunk];
      multiply(left + s * kChunk, right, states, row);
      for (int j = 0; j < kChunk; j += kLanes) add(sum + s * kChunk + j, load(row + j));
    }
  }

  // Multiplies the long row of every episode of a stage by that episode's matrix.
  static void multiply_tiles(const Segment<Real>& g, Size first, int live, const Real* matrices,
                             const Real* in, Real* out) {
    const std::int32_t *matrix = g.matrix + first, *order = g.order + first;
    for (int i = 0, end = 0; i < live;) {
      const Size shared = matrix[order[i]];
      while (end < live && matrix[order[end]] == shared) ++end;
      const int tiles = (end - i + kTileRows - 1) / kTileRows, count = (end - i) / tiles;
      multiply_tile(in, matrices + shared * g.row * g.row, g.states, g.row, order + i, count, out);
      i += count;
    }
  }

  template <int kRows = kTileRows>
  static void multiply_tile(const Real* in, const Real* matrix, int states, Size row,
                            const std::int32_t* episodes, int count, Real* out) {
    if constexpr (kRows > 1) {
      if (count < kRows)
        return multiply_tile<kRows - 1>(in, matrix, states, row, episodes, count, out);
    }
    const Real* left[kRows];
    OMLE_UNROLL
    for (int r = 0; r < kRows; ++r) left[r] = in + episodes[r] * row;
    for (Size column = 0; column < row; column += kChunk) {
      for (int r = 0; r < kRows;
           ++r) {  // the rows are scattered, so the processor cannot guess them
        for (int j = 0; j < kChunk; j += 64 / sizeof(Real))
          __builtin_prefetch(out + episodes[r] * row + column + j, 0, 2);
      }
      Vector sums[kRows][kCount] = {};
      for (int s = 0; s < states; ++s) {
        accumulate(sums, [&](int r) { return left[r] + s; }, matrix + s * row + column);
      }
      OMLE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        OMLE_UNROLL
        for (int v = 0; v < kCount; ++v)
          store(out + episodes[r] * row + column + v * kLanes, sums[r][v]);
      }
    }
  }

  static void add_outer_products(const Segment<Real>& g, const std::int32_t* items, int count,
                                 Real* matrix) {
    constexpr int kRows = rows_dividing_chunk();
    const Size row = g.row;
    for (Size column = 0; column < row; column += kChunk) {
      for (Size state = 0; state < g.states; state += kRows) {
        const Real *left = g.beliefs + state, *right = g.predictions + column;
        Vector sums[kRows][kCount] = {};
        for (int n = 0; n < count; ++n) {
          const Size at = items[n] * row;
          accumulate(sums, [&](int r) { return left + at + r; }, right + at);
        }
        OMLE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          OMLE_UNROLL
          for (int v = 0; v < kCount; ++v)
            add(matrix + (state + r) * row + column + v * kLanes, sums[r][v]);
        }
      }
    }
  }

  // sums[r] += *left(r) × the chunk at `right`.
  template <int kRows, class Left>
  static OMLE_INLINE void accumulate(Vector (&sums)[kRows][kCount], Left left, const Real* right) {
    OMLE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vector factor = spread(left(r));
      OMLE_UNROLL
      for (int v = 0; v < kCount; ++v) sums[r][v] += factor * load(right + v * kLanes);
    }
  }

  static constexpr int rows_dividing_chunk() {
    int count = kTileRows;
    while (kChunk % count != 0) --count;
    return count;
  }
};

}  // namespace omle::OMLE_ISA
