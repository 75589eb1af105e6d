// The forward and backward loops, compiled once for each instruction set as namespace OMLE_ISA.
#include "loops.h"

#include "products.h"

namespace omle::OMLE_ISA {
namespace {

// A row is kCount vectors, or if kTiled any number of chunks of kCount vectors.
template <class Real, int kLanes, int kGroup, int kCount, bool kTiled>
struct Kernel : Products<Real, kLanes, kGroup, kCount> {
  using P = Products<Real, kLanes, kGroup, kCount>;
  using Vector = typename P::Vector;
  using P::add, P::all, P::load, P::max, P::min, P::spread, P::store, P::kChunk;

  // The floor is more than underflow can take from a message, which so stays an upper bound. The
  // cap keeps an untrusted message finite, so that a weight of 0 removes it.
  static constexpr Real kFloor = std::numeric_limits<Real>::min() * Real{0x1p16};
  static constexpr Real kCap = 2 * kTrusted<Real>;

  static OMLE_INLINE Size row_of(const Segment<Real>& g) { return kTiled ? g.row : kChunk; }

  template <bool kMoves, bool kEmits>
  static OMLE_INLINE void forward_stage(const Segment<Real>& g, Size first, int live) {
    const Size row = row_of(g);
    Real *before = g.beliefs + first * row, *after = before + g.width * row;
    Real* predicted = !kMoves ? before : kEmits ? g.predictions + first * row : after;
    if constexpr (kMoves && kTiled)
      P::multiply_tiles(g, first, live, g.matrices, before, predicted);
    for (Size i = 0, at = 0; i < live; ++i, at += row) {
      const Real* emitted = kEmits ? g.emissions + g.emission[first + i] * row : nullptr;
      if constexpr (kMoves && !kTiled) {
        P::multiply(before + at, g.matrices + g.matrix[first + i] * P::kMatrix, g.states,
                    predicted + at);
      }
      auto mass = [&](Size j) {
        return kEmits ? load(predicted + at + j) * load(emitted + j) : load(predicted + at + j);
      };
      Vector total = mass(0);
      for (Size j = kLanes; j < row; j += kLanes) total += mass(j);
      const Vector scale = P::scale(P::sum(total));
      for (Size j = 0; j < row; j += kLanes) store(after + at + j, mass(j) * scale);
      P::store_group(g.scales + (first + i) * kGroup, scale);
      add(g.exponents + i * kLanes, P::exponent(scale));
      store(g.largest + i * kLanes, max(scale, load(g.largest + i * kLanes)));
    }
  }

  template <bool kMoves, bool kEmits>
  static OMLE_INLINE void backward_stage(const Segment<Real>& g, Size first, int live) {
    const Size row = row_of(g);
    Real *before = g.beliefs + first * row, *slopes = g.predictions + first * row;
    const Real* predicted = kMoves ? slopes : before;
    Real* earlier = kMoves ? slopes : g.messages;
    for (Size i = 0, at = 0; i < live; ++i, at += row) {
      const Size emission = kEmits ? g.emission[first + i] * row : 0;
      const Vector scale = spread(g.scales + (first + i) * kGroup);
      const Vector weight = spread(g.weights + i * kGroup);
      Vector largest = load(g.largest + i * kLanes);
      for (Size j = 0; j < row; j += kLanes) {
        Vector message = min((load(g.messages + at + j) + kFloor) * scale, all(kCap));
        largest = max(message, largest);
        if constexpr (kEmits) {
          add(g.emission_gradients + emission + j, load(predicted + at + j) * weight * message);
          message *= load(g.emissions + emission + j);
        }
        store(earlier + at + j, message);
        if constexpr (kMoves && kTiled) store(before + at + j, load(before + at + j) * weight);
      }
      store(g.largest + i * kLanes, largest);
      if constexpr (kMoves && !kTiled) {
        const Size matrix = g.matrix[first + i] * P::kMatrix;
        P::add_outer_product(before + at, slopes + at, weight, g.states,
                             g.matrix_gradients + matrix);
        P::multiply(slopes + at, g.transposes + matrix, g.states, g.messages + at);
      }
    }
    if constexpr (kMoves && kTiled)
      P::multiply_tiles(g, first, live, g.transposes, slopes, g.messages);
  }

  static void forward(const Segment<Real>& segment, const Real* start, Size stride, int going) {
    const Segment<Real> g = segment;
    const Size row = row_of(g);
    for (Size i = 0; i < g.width; ++i) {
      for (Size j = 0; j < row; j += kLanes)
        store(g.beliefs + i * row + j, load(start + i * stride + j));
    }
    for (Size k = 0; k < g.count; ++k) {
      const auto [live, moves, emits] = g.stages[k];
      if (!moves)
        forward_stage<false, true>(g, k * g.width, live);
      else if (emits)
        forward_stage<true, true>(g, k * g.width, live);
      else
        forward_stage<true, false>(g, k * g.width, live);
    }
    for (Size i = going; i < g.width; ++i) {
      const Real* last = g.beliefs + (Size{g.ends[i]} * g.width + i) * row;
      Vector total = load(last);
      for (Size j = kLanes; j < row; j += kLanes) total += load(last + j);
      total = P::sum(total);
      P::store_group(g.scores + i * kGroup,
                     P::log(total) + Real(kLog2) * load(g.exponents + i * kLanes));
      for (Size j = 0; j < row; j += kLanes) store(g.messages + i * row + j, 1 / total);
    }
  }

  static void backward(const Segment<Real>& segment, Real* start_gradient) {
    const Segment<Real> g = segment;
    const Size row = row_of(g);
    for (Size k = g.count - 1; k >= 0; --k) {
      const auto [live, moves, emits] = g.stages[k];
      if (!moves)
        backward_stage<false, true>(g, k * g.width, live);
      else if (emits)
        backward_stage<true, true>(g, k * g.width, live);
      else
        backward_stage<true, false>(g, k * g.width, live);
    }
    for (Size j = 0; start_gradient && j < row; j += kLanes) {
      Vector sum{};
      for (Size i = 0; i < g.width; ++i)
        sum += spread(g.weights + i * kGroup) * load(g.messages + i * row + j);
      add(start_gradient + j, sum);
    }
  }

  static Loops<Real> loops(Size states) {
    const int row = static_cast<int>((states * kGroup + kChunk - 1) / kChunk * kChunk);
    if constexpr (kTiled) {
      return {kGroup, kLanes, row, true, forward, backward, P::add_outer_products, nullptr};
    } else {
      return {kGroup, kLanes, row, false, forward, backward, nullptr, P::add_matrix_product};
    }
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
