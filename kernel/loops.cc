// The forward and backward loops, compiled once for each instruction set as namespace OMLE_ISA.
#include "loops.h"

#include "vectors.h"

namespace omle::OMLE_ISA {
namespace {

// A row is kCount vectors, or if kTiled any number of chunks of kCount vectors.
template <class Real, int kLanes, int kGroup, int kCount, bool kTiled>
struct Kernel : Vectors<Real, kLanes, kGroup> {
  using V = Vectors<Real, kLanes, kGroup>;
  using Vector = typename V::Vector;
  using V::add, V::all, V::load, V::max, V::min, V::spread, V::store;

  static constexpr int kChunk = kCount * kLanes, kChunkStates = kChunk / kGroup;
  static constexpr int kFitting = (kRegisters - kCount - 1) / kCount;  // rows of sums in registers
  static constexpr int kTileRows = kFitting < 8 ? kFitting : 8;
  // The floor is more than underflow can take from a message, which so stays an upper bound. The
  // cap keeps an untrusted message finite, so that a weight of 0 removes it.
  static constexpr Real kFloor = std::numeric_limits<Real>::min() * Real{0x1p16};
  static constexpr Real kCap = 2 * kTrusted<Real>;

  static OMLE_INLINE Size row_of(int row) { return kTiled ? row : kChunk; }

  // out = in × matrix, for one short row. Odd and even states are summed apart, for latency.
  static OMLE_INLINE void multiply(const Real* in, const Real* matrix, int states, Real* out) {
    constexpr int kChains = kCount <= 2 && kChunkStates % 2 == 0 ? 2 : 1;
    Vector sums[kChains][kCount];
    OMLE_UNROLL
    for (int s = 0; s < kChunkStates; ++s) {
      if (s > kChunkStates / 2 && s % 2 == 0 && s >= states) break;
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

  // The same for `count` long rows, which share each load of the matrix.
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
      Vector sums[kRows][kCount] = {};
      const Real* right = matrix + column;
      for (int s = 0; s < states; ++s, right += row) {
        OMLE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Vector factor = spread(left[r] + s);
          OMLE_UNROLL
          for (int v = 0; v < kCount; ++v) sums[r][v] += factor * load(right + v * kLanes);
        }
      }
      OMLE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        OMLE_UNROLL
        for (int v = 0; v < kCount; ++v)
          store(out + episodes[r] * row + column + v * kLanes, sums[r][v]);
      }
    }
  }

  // Multiplies the row of every episode of a stage by that episode's matrix.
  static OMLE_INLINE void multiply_all(const Segment<Real>& g, int stage, const Real* matrices,
                                       const Real* in, Real* out) {
    const Size row = row_of(g.row), size = row * (row / kGroup), first = Size{stage} * g.width;
    const std::int32_t* matrix = g.matrix + first;
    const int live = g.stages[stage].live;
    if constexpr (kTiled) {
      const std::int32_t* order = g.order + first;
      for (int i = 0, end = 0; i < live;) {
        const int shared = matrix[order[i]];
        while (end < live && matrix[order[end]] == shared) ++end;
        const int tiles = (end - i + kTileRows - 1) / kTileRows, count = (end - i) / tiles;
        multiply_tile(in, matrices + shared * size, g.states, row, order + i, count, out);
        i += count;
      }
    } else {
      for (Size i = 0; i < live; ++i) {
        multiply(in + i * row, matrices + matrix[i] * size, g.states, out + i * row);
      }
    }
  }

  static void forward(const Segment<Real>& segment) {
    const Segment<Real> g = segment;
    const Size row = row_of(g.row);
    for (int k = 0; k < g.count; ++k) {
      const Stage stage = g.stages[k];
      const Size first = Size{k} * g.width;
      Real *before = g.beliefs + first * row, *after = before + g.width * row;
      Real* predicted = stage.moves ? g.predictions + first * row : before;
      if (stage.moves) multiply_all(g, k, g.matrices, before, predicted);
      for (Size i = 0; i < stage.live; ++i) {
        const Real *in = predicted + i * row, *emitted = g.emissions + g.emission[first + i] * row;
        Vector total = load(in) * load(emitted);
        for (Size j = kLanes; j < row; j += kLanes) total += load(in + j) * load(emitted + j);
        const Vector scale = V::scale(V::sum(total));
        for (Size j = 0; j < row; j += kLanes) {
          store(after + i * row + j, load(in + j) * load(emitted + j) * scale);
        }
        V::store_group(g.scales + (first + i) * kGroup, scale);
        add(g.exponents + i * kLanes, V::exponent(scale));
        store(g.largest + i * kLanes, max(scale, load(g.largest + i * kLanes)));
      }
    }
  }

  static void finish(const Real* belief, int length, Real* logarithm, Real* message) {
    const Size row = row_of(length);
    Vector total{};
    for (Size j = 0; j < row; j += kLanes) total += load(belief + j);
    total = V::sum(total);
    store(logarithm, V::log(total));
    for (Size j = 0; j < row; j += kLanes) store(message + j, 1 / total);
  }

  static void backward(const Segment<Real>& segment) {
    const Segment<Real> g = segment;
    const Size row = row_of(g.row);
    for (int k = g.count - 1; k >= 0; --k) {
      const Stage stage = g.stages[k];
      const Size first = Size{k} * g.width;
      Real *before = g.beliefs + first * row, *slopes = g.predictions + first * row;
      const Real* predicted = stage.moves ? slopes : before;
      Real* earlier = stage.moves ? slopes : g.messages;
      for (Size i = 0; i < stage.live; ++i) {
        const Size emission = g.emission[first + i] * row;
        const Vector scale = spread(g.scales + (first + i) * kGroup);
        const Vector weight = spread(g.weights + i * kGroup);
        Vector largest = load(g.largest + i * kLanes);
        for (Size j = 0, at = i * row; j < row; j += kLanes, at += kLanes) {
          const Vector message = min((load(g.messages + at) + kFloor) * scale, all(kCap));
          largest = max(message, largest);
          if (stage.emits)
            add(g.emission_gradients + emission + j, load(predicted + at) * weight * message);
          store(earlier + at, message * load(g.emissions + emission + j));
          store(before + at, load(before + at) * weight);
        }
        store(g.largest + i * kLanes, largest);
      }
      if (stage.moves) multiply_all(g, k, g.transposes, slopes, g.messages);
    }
  }

  static constexpr int states_at_once() {
    int count = kFitting < 16 ? kFitting : 16;
    while (kChunkStates % count != 0) --count;
    return count;
  }

  static void add_products(const Segment<Real>& g, const std::int32_t* items, int count,
                           Real* matrix) {
    constexpr int kRows = states_at_once();
    const Size row = row_of(g.row);
    for (Size column = 0; column < row; column += kChunk) {
      for (Size state = 0; state < g.states; state += kRows) {
        const Real *left = g.beliefs + state * kGroup, *right = g.predictions + column;
        Vector sums[kRows][kCount] = {};
        for (int n = 0; n < count; ++n) {
          const Size at = items[n] * row;
          OMLE_UNROLL
          for (int r = 0; r < kRows; ++r) {
            const Vector factor = spread(left + at + r * kGroup);
            OMLE_UNROLL
            for (int v = 0; v < kCount; ++v) sums[r][v] += factor * load(right + at + v * kLanes);
          }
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

  static Loops<Real> loops(Size states) {
    const int row = static_cast<int>((states * kGroup + kChunk - 1) / kChunk * kChunk);
    return {kGroup, kLanes, row, kTiled, forward, backward, finish, add_products};
  }
};

// A group of models whose row is at most four vectors.
template <class Real, int kGroup, int kCount = 1>
Loops<Real> grouped(Size states) {
  constexpr int kLanes = kVectorBytes / sizeof(Real);
  if constexpr (kCount < 4) {
    if (states * kGroup > kCount * kLanes) return grouped<Real, kGroup, kCount + 1>(states);
  }
  return Kernel<Real, kLanes, kGroup, kCount, false>::loops(states);
}

// One model: in the shortest vector that holds its states, or else in the chunks that pad least.
template <class Real, int kLanes = 16 / sizeof(Real)>
Loops<Real> single(Size states) {
  if (states <= kLanes) return Kernel<Real, kLanes, 1, 1, false>::loops(states);
  if constexpr (kLanes * sizeof(Real) < kVectorBytes) {
    return single<Real, 2 * kLanes>(states);
  } else {
    const Loops<Real> odd = Kernel<Real, kLanes, 1, 3, true>::loops(states);
    const Loops<Real> even = Kernel<Real, kLanes, 1, 2, true>::loops(states);
    if constexpr (kRegisters == 32) {
      if (even.row <= odd.row && even.row % (4 * kLanes) == 0) {
        return Kernel<Real, kLanes, 1, 4, true>::loops(states);
      }
    }
    return odd.row <= even.row ? odd : even;
  }
}

}  // namespace

template <class Real>
Loops<Real> choose_loops(Size states, Size models) {
  constexpr int kLanes = kVectorBytes / sizeof(Real), kSmall = 16 / sizeof(Real),
                kLarge = 2 * kSmall;
  if constexpr (kLarge <= kLanes) {
    if (models > kSmall && states * kLarge <= 4 * kLanes) return grouped<Real, kLarge>(states);
  }
  if (2 * models > kSmall && models > 1 && states * kSmall <= 4 * kLanes)
    return grouped<Real, kSmall>(states);
  return single<Real>(states);
}

template Loops<float> choose_loops(Size, Size);
template Loops<double> choose_loops(Size, Size);

}  // namespace omle::OMLE_ISA
