// The forward and backward loops, compiled once for each instruction set as namespace OMLE_ISA.
#include "loops.h"

#include "evidence.h"
#include "products.h"

namespace omle::OMLE_ISA {
namespace {

// A row is kCount vectors, or any number of them if that is 0.
template <class Real, int kLanes, int kGroup, int kCount, Style kStyle>
struct Kernel : Vectors<Real, kLanes, kGroup> {
  using P = Vectors<Real, kLanes, kGroup>;
  using Short = ShortRows<Real, kLanes, kGroup, kCount>;
  using Sorted =
      std::conditional_t<kStyle == Style::kRuns, Runs<Real, kLanes>, Tiles<Real, kLanes>>;
  using Vector = typename P::Vector;
  using P::add, P::all, P::load, P::max, P::min, P::spread, P::store;

  // The floor is more than underflow can take from a message, which so stays an upper bound. The
  // cap keeps an untrusted message finite, so that a weight of 0 removes it.
  static constexpr Real kFloor = std::numeric_limits<Real>::min() * Real{0x1p16};
  static constexpr Real kCap = 2 * kTrusted<Real>;

  static OMLE_INLINE Size row_of(const Segment<Real>& g) {
    return kCount ? kCount * kLanes : g.row;
  }

  // The flags are of type bool, or constants.
  template <class Moves, class Emits, class Observes>
  static OMLE_INLINE void forward_stage(const Segment<Real>& g, Size first, int live, Moves moves,
                                        Emits emits, Observes observes) {
    const Size row = row_of(g);
    Real *before = g.beliefs + first * row, *after = before + g.width * row;
    Real* predicted = !moves ? before : emits || observes ? g.predictions + first * row : after;
    if constexpr (kStyle != Style::kAlone) {
      if (moves) Sorted::multiply(g, first, live, g.matrices, before, predicted);
    }
    for (Size i = 0, at = 0; i < live; ++i, at += row) {
      const Real* emitted = emits ? g.emissions + g.emission[first + i] * row : nullptr;
      if constexpr (kStyle == Style::kAlone) {
        if (moves)
          Short::multiply(before + at, g.matrices + g.matrix[first + i] * Short::kMatrix, g.states,
                          predicted + at);
      }
      auto mass = [&](Size j) {
        Vector value = load(predicted + at + j);
        if (emits) value *= load(emitted + j);
        if (observes) value *= load(g.evidence + first * row + at + j);
        return value;
      };
      Vector total = mass(0);
      for (Size j = kLanes; j < row; j += kLanes) total += mass(j);
      const Vector scale = P::scale(P::sum(total));
      for (Size j = 0; j < row; j += kLanes) store(after + at + j, mass(j) * scale);
      P::store_group(g.scales + (first + i) * kGroup, scale);
    }
  }

  // Fills `exponents` and raises `steepest`, for a whole vector of episodes at a time.
  static OMLE_INLINE void count_scales(const Segment<Real>& g) {
    constexpr int kWide = kVectorBytes / sizeof(Real);
    using Wide = Vectors<Real, kWide, 1>;
    for (Size at = 0; at < g.width * kGroup; at += kWide) {
      typename Wide::Vector exponent{}, steepest = Wide::load(g.steepest + at);
      for (Size k = 0; k < g.count && g.stages[k].live * kGroup > at; ++k) {
        const auto scale = Wide::load_any(g.scales + k * g.width * kGroup + at,
                                          Wide::first_lanes(g.stages[k].live * kGroup - at));
        exponent += scale == 0 ? scale : Wide::exponent(scale),
            steepest = Wide::max(scale, steepest);
      }
      Wide::store(g.exponents + at, exponent), Wide::store(g.steepest + at, steepest);
    }
  }

  template <class Moves, class Emits, class Observes>
  static OMLE_INLINE void backward_stage(const Segment<Real>& g, Size first, int live, Moves moves,
                                         Emits emits, Observes observes) {
    const Size row = row_of(g);
    Real *before = g.beliefs + first * row, *slopes = g.predictions + first * row;
    const Real* predicted = moves ? slopes : before;
    Real* earlier = moves ? slopes : g.messages;
    for (Size i = 0, at = 0; i < live; ++i, at += row) {
      const Size emission = emits ? g.emission[first + i] * row : 0;
      const Vector scale = spread(g.scales + (first + i) * kGroup);
      const Vector weight = spread(g.weights + i * kGroup);
      Vector largest = load(g.largest + i * kLanes);
      if constexpr (kStyle == Style::kRuns) __builtin_prefetch(before + at);
      for (Size j = 0; j < row; j += kLanes) {
        Vector message = min((load(g.messages + at + j) + kFloor) * scale, all(kCap));
        largest = max(message, largest);
        if (observes) message *= load(g.evidence + first * row + at + j);
        if (emits) {
          add(g.emission_gradients + emission + j, load(predicted + at + j) * weight * message);
          message *= load(g.emissions + emission + j);
        }
        if (observes)
          store(g.evidence + first * row + at + j, load(predicted + at + j) * weight * message);
        store(earlier + at + j, message);
        if (moves && kStyle == Style::kTiles)
          store(before + at + j, load(before + at + j) * weight);
      }
      store(g.largest + i * kLanes, largest);
      if constexpr (kStyle == Style::kAlone) {
        if (!moves) continue;
        const Size matrix = g.matrix[first + i] * Short::kMatrix;
        Short::add_outer_product(before + at, slopes + at, weight, g.states,
                                 g.matrix_gradients + matrix);
        Short::multiply(slopes + at, g.transposes + matrix, g.states, g.messages + at);
      }
    }
    if (!moves) return;
    if constexpr (kStyle == Style::kRuns) Sorted::add_outer_products(g, first, live);
    if constexpr (kStyle == Style::kTiles) {
      if (!g.transposes) return Sorted::multiply_across(g, first, live, slopes, g.messages);
    }
    if constexpr (kStyle != Style::kAlone)
      Sorted::multiply(g, first, live, g.transposes, slopes, g.messages);
  }

  // Calls `run(moves, emits, observes)`, with constants for the flags of the quickest stages.
  template <class Run>
  static OMLE_INLINE void specialised(Stage stage, Run run) {
    constexpr std::true_type yes;
    constexpr std::false_type no;
    if (stage.observes) return run(stage.moves, stage.emits, yes);
    if (!stage.moves) return run(no, yes, no);
    stage.emits ? run(yes, yes, no) : run(yes, no, no);
  }

  static void forward(const Segment<Real>& segment, const Real* start, Size stride, int going) {
    const Segment<Real> g = segment;
    const Size row = row_of(g);
    for (Size i = 0; i < g.width; ++i) {
      for (Size j = 0; j < row; j += kLanes)
        store(g.beliefs + i * row + j, load(start + i * stride + j));
    }
    for (Size k = 0; k < g.count; ++k) {
      specialised(g.stages[k], [&](auto moves, auto emits, auto observes) OMLE_INLINED {
        forward_stage(g, k * g.width, g.stages[k].live, moves, emits, observes);
      });
    }
    if (g.exponents) count_scales(g);
    for (Size i = going; i < g.width; ++i) {
      const Real* last = g.beliefs + (Size{g.ends[i]} * g.width + i) * row;
      Vector total = load(last);
      for (Size j = kLanes; j < row; j += kLanes) total += load(last + j);
      total = P::sum(total);
      P::store_group(g.scores + i * kGroup,
                     P::log(total) + Real(kLog2) * spread(g.exponents + i * kGroup));
      for (Size j = 0; j < row; j += kLanes) store(g.messages + i * row + j, 1 / total);
    }
  }

  static void backward(const Segment<Real>& segment, Real* start_gradient) {
    const Segment<Real> g = segment;
    const Size row = row_of(g);
    for (Size k = g.count - 1; k >= 0; --k) {
      specialised(g.stages[k], [&](auto moves, auto emits, auto observes) OMLE_INLINED {
        backward_stage(g, k * g.width, g.stages[k].live, moves, emits, observes);
      });
    }
    for (Size j = 0; start_gradient && j < row; j += kLanes) {
      Vector sum{};
      for (Size i = 0; i < g.width; ++i)
        sum += spread(g.weights + i * kGroup) * load(g.messages + i * row + j);
      add(start_gradient + j, sum);
    }
  }

  static Loops<Real> loops(Size states) {
    const int row = kCount ? kCount * kLanes : int((states + kLanes - 1) / kLanes * kLanes);
    Loops<Real> result{kGroup,
                       kLanes,
                       row,
                       kStyle,
                       forward,
                       backward,
                       nullptr,
                       nullptr,
                       Evidence<Real>::exponentiate,
                       Evidence<Real>::transpose};
    if constexpr (kStyle == Style::kTiles) result.add_outer_products = Sorted::add_outer_products;
    if constexpr (kStyle == Style::kAlone) result.add_matrix_product = Short::add_matrix_product;
    return result;
  }
};

// A group of models whose row is at most four vectors.
template <class Real, int kGroup, int kCount = 1>
Loops<Real> grouped(Size states) {
  constexpr int kLanes = kVectorBytes / sizeof(Real);
  if constexpr (kCount < 4) {
    if (states * kGroup > kCount * kLanes) return grouped<Real, kGroup, kCount + 1>(states);
  }
  return Kernel<Real, kLanes, kGroup, kCount, Style::kAlone>::loops(states);
}

// One model: in the shortest vector that holds its states, or else in tiles.
template <class Real, int kLanes = 16 / sizeof(Real)>
Loops<Real> single(Size states, Style style) {
  if constexpr (kLanes * sizeof(Real) < kVectorBytes) {
    if (states > kLanes) return single<Real, 2 * kLanes>(states, style);
  } else if (states > kLanes || style == Style::kTiles) {
    return Kernel<Real, kLanes, 1, 0, Style::kTiles>::loops(states);
  } else if constexpr (kLanes >= 16) {
    if (style == Style::kRuns) return Kernel<Real, kLanes, 1, 1, Style::kRuns>::loops(states);
  }
  return Kernel<Real, kLanes, 1, 1, Style::kAlone>::loops(states);
}

}  // namespace

template <class Real>
Loops<Real> choose_loops(Size states, Size models, Style style) {
  constexpr int kLanes = kVectorBytes / sizeof(Real), kSmall = 16 / sizeof(Real),
                kLarge = 2 * kSmall;
  if constexpr (kLarge <= kLanes) {
    if (models > kSmall && states * kLarge <= 4 * kLanes) return grouped<Real, kLarge>(states);
  }
  if (2 * models > kSmall && models > 1 && states * kSmall <= 4 * kLanes)
    return grouped<Real, kSmall>(states);
  return single<Real>(states, style);
}

template Loops<float> choose_loops(Size, Size, Style);
template Loops<double> choose_loops(Size, Size, Style);

}  // namespace omle::OMLE_ISA
