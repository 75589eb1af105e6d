// Evidence comes as logarithms, with a line of steps for each state. The loops take probabilities,
// with a row for each step.
#pragma once

#include "loops.h"
#include "vectors.h"

namespace omle::OMLE_ISA {

template <class Real>
struct Evidence : Vectors<Real, kVectorBytes / sizeof(Real), 1> {
  static constexpr int kLanes = kVectorBytes / sizeof(Real);
  using V = Vectors<Real, kLanes, 1>;
  using Vector = typename V::Vector;

  static double exponentiate(const Real* logs, Size stride, int states, int steps, Real* lines,
                             Size line_stride) {
    double sum = 0;
    for (int at = 0; at < steps; at += kLanes) {
      const auto mask = V::first_lanes(steps - at);
      Vector top = V::all(-V::kInfinity);
      for (Size s = 0; s < states; ++s)
        top = V::max(V::load_any(logs + s * stride + at, mask), top);
      top = top == -V::kInfinity ? Vector{} : top;
      for (Size s = 0; s < states; ++s) {
        V::store(lines + s * line_stride + at,
                 V::exp(V::load_any(logs + s * stride + at, mask) - top));
      }
      sum += V::sum(top)[0];
    }
    return sum;
  }

  static void transpose(const Real* from, Size from_stride, int rows, int columns, Real* to,
                        Size to_stride) {
    constexpr int kSide = 16 / sizeof(Real);
    using Small = Vectors<Real, kSide, 1>;
    for (Size r = 0; r < rows; r += kSide) {
      for (Size c = 0; c < columns; c += kSide) {
        typename Small::Vector square[kSide];
        OMLE_UNROLL
        for (int i = 0; i < kSide; ++i) square[i] = Small::load(from + (r + i) * from_stride + c);
        Small::transpose(square);
        OMLE_UNROLL
        for (int i = 0; i < kSide; ++i) Small::store(to + (c + i) * to_stride + r, square[i]);
      }
    }
  }
};

}  // namespace omle::OMLE_ISA
