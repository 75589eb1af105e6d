// Products of rows and matrices. A short row stays in registers. Long rows that share a matrix are
// taken together, as a tile.
#pragma once

#include "loops.h"
#include "vectors.h"

namespace omle::OMLE_ISA {

// For rows of kCount vectors, and matrices that are padded to match.
template <class Real, int kLanes, int kGroup, int kCount>
struct ShortRows : Vectors<Real, kLanes, kGroup> {
  using V = Vectors<Real, kLanes, kGroup>;
  using Vector = typename V::Vector;
  using V::add, V::load, V::spread, V::store;

  static constexpr int kRow = kCount * kLanes, kStates = kRow / kGroup;
  static constexpr Size kMatrix = kRow * kStates;

  // Whether the states from `s` on are padding. It is asked only where they can be.
  static OMLE_INLINE bool past(int s, int states) {
    return 2 * s > kStates && s + kLanes / kGroup > kStates && s >= states;
  }

  // out = in × matrix. Odd and even states are summed apart, for latency.
  static OMLE_INLINE void multiply(const Real* in, const Real* matrix, int states, Real* out) {
    constexpr int kChains = kCount <= 2 && kStates >= 4 ? 2 : 1;
    Vector sums[kChains][kCount];
    OMLE_UNROLL
    for (int s = 0; s < kStates; ++s) {
      if (past(s, states)) break;
      const Vector left = spread(in + s * kGroup);
      OMLE_UNROLL
      for (int v = 0; v < kCount; ++v) {
        const Vector term = left * load(matrix + s * kRow + v * kLanes);
        sums[s % kChains][v] = s < kChains ? term : sums[s % kChains][v] + term;
      }
    }
    OMLE_UNROLL
    for (int v = 0; v < kCount; ++v) {
      store(out + v * kLanes, kChains == 1 ? sums[0][v] : sums[0][v] + sums[kChains - 1][v]);
    }
  }

  // matrix += weight × leftᵀ × right.
  static OMLE_INLINE void add_outer_product(const Real* left, const Real* right, Vector weight,
                                            int states, Real* matrix) {
    Vector weighted[kCount];
    OMLE_UNROLL
    for (int v = 0; v < kCount; ++v) weighted[v] = load(right + v * kLanes) * weight;
    OMLE_UNROLL
    for (int s = 0; s < kStates; ++s) {
      if (past(s, states)) break;
      const Vector factor = spread(left + s * kGroup);
      OMLE_UNROLL
      for (int v = 0; v < kCount; ++v) add(matrix + s * kRow + v * kLanes, factor * weighted[v]);
    }
  }

  static void add_matrix_product(const Real* left, const Real* right, int states, Real* sum) {
    for (int s = 0; s < states; ++s) {
      alignas(Vector) Real row[kRow];
      multiply(left + s * kRow, right, states, row);
      for (int j = 0; j < kRow; j += kLanes) add(sum + s * kRow + j, load(row + j));
    }
  }
};

// For one model's rows of one vector. The episodes that share a matrix are taken as a run, during
// which the matrix, or its gradient, stays in registers.
template <class Real, int kLanes>
struct Runs : Vectors<Real, kLanes, 1> {
  using V = Vectors<Real, kLanes, 1>;
  using Vector = typename V::Vector;
  using V::add, V::all, V::load, V::store;

  // Multiplies the row of every episode of a stage by that episode's matrix.
  static void multiply(const Segment<Real>& segment, Size first, int live, const Real* matrices,
                       const Real* in, Real* out) {
    const Segment<Real> g = segment;
    for (int i = 0; i < live;) {
      const Real* matrix = matrices + g.matrix[first + g.order[first + i]] * g.matrix_size;
      Vector right[kLanes];
      OMLE_UNROLL
      for (int s = 0; s < kLanes; ++s) right[s] = load(matrix + s * kLanes);
      for (const int end = g.run_ends[first + i]; i < end; ++i) {
        const Size episode = g.order[first + i];
        const Real* left = plain(in + episode * kLanes);
        __builtin_prefetch(out + (episode + g.width) * kLanes);  // for the next stage
        Vector sums[4];
        OMLE_UNROLL
        for (int s = 0; s < kLanes; ++s)
          sums[s % 4] = s < 4 ? all(left[s]) * right[s] : sums[s % 4] + all(left[s]) * right[s];
        store(out + episode * kLanes, (sums[0] + sums[1]) + (sums[2] + sums[3]));
      }
    }
  }

  static void add_outer_products(const Segment<Real>& segment, Size first, int live) {
    const Segment<Real> g = segment;
    for (int i = 0; i < live;) {
      Real* matrix = g.matrix_gradients + g.matrix[first + g.order[first + i]] * g.matrix_size;
      Vector sums[kLanes] = {};
      for (const int end = g.run_ends[first + i]; i < end; ++i) {
        const Size episode = g.order[first + i];
        const Real* left = plain(g.beliefs + (first + episode) * kLanes);
        const Vector right = load(g.predictions + (first + episode) * kLanes) * g.weights[episode];
        OMLE_UNROLL
        for (int s = 0; s < kLanes; ++s) sums[s] += all(left[s]) * right;
      }
      OMLE_UNROLL
      for (int s = 0; s < kLanes; ++s) add(matrix + s * kLanes, sums[s]);
    }
  }
};

// For one model's rows of any length. Matrices need be neither padded nor aligned.
template <class Real, int kLanes>
struct Tiles : Vectors<Real, kLanes, 1> {
  using V = Vectors<Real, kLanes, 1>;
  using Vector = typename V::Vector;
  using Mask = typename V::Mask;
  using V::all, V::first_lanes, V::load, V::load_any, V::store, V::store_any;

  static constexpr int kMostVectors = kRegisters == 32 ? 4 : 3;

  // As many rows of sums as the registers hold.
  static constexpr int rows_for(int vectors) {
    const int fitting = (kRegisters - vectors - 1) / vectors;
    return fitting < 8 ? fitting : 8;
  }

  // Multiplies the row of every episode of a stage by that episode's matrix.
  static void multiply(const Segment<Real>& g, Size first, int live, const Real* matrices,
                       const Real* in, Real* out) {
    const std::int32_t *matrix = g.matrix + first, *order = g.order + first;
    for (int i = 0, end = 0; i < live; i = end) {
      const Size shared = matrix[order[i]];
      end = g.run_ends[first + i];
      each_tile(g, end - i, [&](auto rows, auto vectors, int at, Size column, Mask mask) {
        constexpr int kRows = rows, kCount = vectors;
        const Real *right = matrices + shared * g.matrix_size + column, *left[kRows];
        OMLE_UNROLL
        for (int r = 0; r < kRows; ++r) left[r] = in + Size{order[i + at + r]} * g.row;
        Vector sums[kRows][kCount] = {};
        for (Size s = 0, states = g.states, stride = g.stride; s < states; ++s)
          accumulate(sums, [&](int r) { return left[r][s]; }, right + s * stride, mask);
        OMLE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          OMLE_UNROLL
          for (int v = 0; v < kCount; ++v)
            store(out + (left[r] - in) + column + v * kLanes, sums[r][v]);
        }
      });
    }
  }

  // The same by each matrix's transpose, for matrices that are used too seldom to transpose them.
  static void multiply_across(const Segment<Real>& g, Size first, int live, const Real* in,
                              Real* out) {
    const Size states = g.states, row = g.row, stride = g.stride;
    for (int i = 0; i < live; ++i) {
      const Size episode = g.order[first + i];
      const Real *matrix = g.matrices + g.matrix[first + episode] * g.matrix_size,
                 *right = in + episode * row;
      for (Size s = 0; s < states; s += kLanes) {
        Vector sums[kLanes] = {};
        for (Size j = 0; j < row; j += kLanes) {
          const Real* left = matrix + s * stride + j;
          const Vector terms = load(right + j);
          const Mask mask = first_lanes(states - j);
          OMLE_UNROLL
          for (int r = 0; r < kLanes; ++r) {
            sums[r] += load_any(left, mask) * terms;
            left += s + r + 1 < states ? stride : 0;
          }
        }
        store(out + episode * row + s, V::each_sum(sums));
      }
    }
  }

  static void add_outer_products(const Segment<Real>& g, const std::int32_t* items, int count,
                                 Real* matrix) {
    each_tile(g, g.states, [&](auto rows, auto vectors, int state, Size column, Mask mask) {
      constexpr int kRows = rows, kCount = vectors;
      const Real *left = g.beliefs + state, *right = g.predictions + column;
      const Size row = g.row, stride = g.stride;
      Vector sums[kRows][kCount] = {};
      for (int n = 0; n < count; ++n) {
        const Size at = items[n] * row;
        accumulate(sums, [own = plain(left + at)](int r) { return own[r]; }, right + at);
      }
      OMLE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        Real* to = matrix + (state + r) * stride + column;
        OMLE_UNROLL
        for (int v = 0; v < kCount; ++v, to += kLanes) {
          const Mask own = v + 1 < kCount ? first_lanes(kLanes) : mask;
          store_any(to, load_any(to, own) + sums[r][v], own);
        }
      }
    });
  }

 private:
  // Covers `count` rows with tiles of nearly equal size, and calls `visit(rows, vectors, row,
  // column, mask)` for each. The first two are constants, and the mask is of its last vector.
  template <class Visit>
  static OMLE_INLINE void each_tile(const Segment<Real>& g, int count, Visit visit) {
    for (int left = g.row / kLanes, taken; left > 0; left -= taken) {
      const Size column = g.row - left * kLanes;
      taken = even_part<kMostVectors>(left);
      const Mask mask = first_lanes(g.states - column - (taken - 1) * kLanes);
      as_constant<kMostVectors>(taken, [&](auto vectors) {
        constexpr int kMost = rows_for(decltype(vectors)::value);
        for (int at = 0, size; at < count; at += size) {
          size = even_part<kMost>(count - at);
          as_constant<kMost>(size, [&](auto rows) { visit(rows, vectors, at, column, mask); });
        }
      });
    }
  }

  // The size of the next part, such that the last is not much smaller than the others.
  template <int kMost>
  static OMLE_INLINE int even_part(int left) {
    return left <= kMost ? left : left < 2 * kMost ? (left + 1) / 2 : kMost;
  }

  template <int kMost, class Use>
  static OMLE_INLINE void as_constant(int value, Use use) {
    if constexpr (kMost > 1) {
      if (value < kMost) return as_constant<kMost - 1>(value, use);
    }
    use(std::integral_constant<int, kMost>{});
  }

  // sums[r] += left(r) × the vectors at `right`. The last may have a mask, which with AVX2 takes a
  // register from the sums.
  template <int kRows, int kCount, class Left, class... Last>
  static OMLE_INLINE void accumulate(Vector (&sums)[kRows][kCount], Left left, const Real* right,
                                     Last... mask) {
    Vector terms[kCount];
    OMLE_UNROLL
    for (int v = 0; v < kCount; ++v, right += kLanes)
      terms[v] = v + 1 < kCount ? load_any(right) : load_any(right, mask...);
    OMLE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      OMLE_UNROLL
      for (int v = 0; v < kCount; ++v) sums[r][v] += all(left(r)) * terms[v];
    }
  }
};

}  // namespace omle::OMLE_ISA
