// Views of a call's arrays. Nothing checks the episodes beforehand, so every length is read through
// `Episodes::steps`, and every code and action through `at_most`.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "loops.h"

namespace omle {

// The index, or `last` if it is larger or negative.
inline Size at_most(Size index, Size last) { return std::min<std::uint64_t>(index, last); }

// One emission table among those that share the last axis. Its symbols have three parts, such as
// observation, reward and ending. A code is a number in base `radix`, in which a digit equal to
// `size` means that the part was not observed. The last code means that nothing was.
struct Channel {
  Size size[3], radix[3];
  Size column, code;  // where its columns and its codes begin

  Size columns() const { return size[0] * size[1] * size[2]; }
  Size blank() const { return radix[0] * radix[1] * radix[2] - 1; }

  // The columns whose sum is a code's probability. The blank has none, and probability 1.
  void columns_of(Size code, std::vector<Size>& result) const {
    result.clear();
    if (code == blank()) return;
    if (radix[1] * radix[2] == 1) return result.push_back(column + code);
    Size from[3], to[3];
    for (int part = 2; part >= 0; code /= radix[part--]) {
      const Size digit = code % radix[part];
      from[part] = digit < size[part] ? digit : 0;
      to[part] = digit < size[part] ? digit + 1 : size[part];
    }
    for (Size i = from[0]; i < to[0]; ++i) {
      for (Size j = from[1]; j < to[1]; ++j) {
        for (Size k = from[2]; k < to[2]; ++k)
          result.push_back(column + (i * size[1] + j) * size[2] + k);
      }
    }
  }
};

template <class Real>
double probability(const Real* row, const std::vector<Size>& columns) {
  double sum = columns.empty();
  for (Size column : columns) sum += row[column];
  return sum;
}

// The sizes of one model's tables:
//   initial [states], first [states, first_columns], transition [steps, actions, states, states],
//   emission [emission_steps, emission_actions, origins, states, columns],
//   evidence [states, episodes, length + 1], or none,
// where an axis of size 1 is shared, and there are several origins if emissions are by move.
struct Shape {
  Size states, first_columns, steps, actions, emission_steps, emission_actions, origins, columns;
  std::vector<Channel> first_channels, channels;
  Size evidence_line;  // its entries for one state

  bool by_move() const { return origins > 1; }
  Size longest() const { return std::max(steps, emission_steps); }
  Size codes() const { return channels.back().code + channels.back().blank() + 1; }
  Size first_codes() const {
    return first_channels.back().code + first_channels.back().blank() + 1;
  }
  Size first_size() const { return states * first_columns; }
  Size transition_size() const { return steps * actions * states * states; }
  Size emission_size() const {
    return emission_steps * emission_actions * origins * states * columns;
  }
  Size size() const { return states + first_size() + transition_size() + emission_size(); }

  Size transition_at(Size step, Size action) const {
    return (std::min(step, steps - 1) * actions + action) * states * states;
  }
  Size emission_at(Size step, Size action) const {
    const Size table = std::min(step, emission_steps - 1) * emission_actions;
    return (table + std::min(action, emission_actions - 1)) * origins * states * columns;
  }
};

// The tables, or the gradients, of consecutive models.
template <class Real>
struct Tables {
  Real *initial, *first, *transition, *emission;

  // Those of `models` models in one piece of memory.
  static Tables within(Real* memory, const Shape& shape, Size models) {
    Real* first = memory + models * shape.states;
    Real* transition = first + models * shape.first_size();
    return {memory, first, transition, transition + models * shape.transition_size()};
  }

  Tables from(const Shape& shape, Size model) const {
    return {initial + model * shape.states, first + model * shape.first_size(),
            transition + model * shape.transition_size(), emission + model * shape.emission_size()};
  }

  void clear(const Shape& shape, Size models) const {
    zip(*this, shape, models, [](Real& entry, Real) { entry = 0; });
  }

  // Calls `visit` on each entry of so many models, together with that of `other`.
  template <class Other, class Visit>
  void zip(const Tables<Other>& other, const Shape& shape, Size models, Visit visit) const {
    auto table = [&](Real* ours, Other* theirs, Size size) {
      for (Size i = 0; i < models * size; ++i) visit(ours[i], theirs[i]);
    };
    table(initial, other.initial, shape.states);
    table(first, other.first, shape.first_size());
    table(transition, other.transition, shape.transition_size());
    table(emission, other.emission, shape.emission_size());
  }
};

// first [episodes, channels], symbols [episodes, length, channels] and actions [episodes, length],
// all integers of `bytes` bytes, and steps [episodes].
struct Episodes {
  const void *first, *symbols, *actions;
  const std::int32_t* lengths;
  Size length, bytes;

  Size steps(Size episode) const { return std::clamp<Size>(lengths[episode], 0, length); }

  // Calls `use(first, symbols, actions)` with pointers of the right type.
  template <class Use>
  void typed(Use use) const {
    auto as = [&](auto zero) {
      using Pointer = const decltype(zero)*;
      use(Pointer(first), Pointer(symbols), Pointer(actions));
    };
    bytes == 1 ? as(std::int8_t{}) : bytes == 2 ? as(std::int16_t{}) : as(std::int32_t{});
  }
};

// What one thread takes at a time: some episodes under a group of models.
template <class Real>
struct Task {
  const Shape* shape;
  Tables<const Real> tables;
  Size models;
  Episodes episodes;
  Size begin, end;
  const Real* weights;  // of episode n under model m at m * weight_stride + n
  Size weight_stride;

  Real* scores;  // likewise, or null
  Size score_stride;
  Tables<Real> gradient;  // overwritten, or null
  double totals[8];

  const Real* evidence;  // or null
  Real* by_evidence;     // written for these episodes, or null

  Size evidence_at(Size model, Size episode) const {
    return model * shape->states * shape->evidence_line + episode * (episodes.length + 1);
  }

  Real weight(Size model, Size episode) const { return weights[model * weight_stride + episode]; }

  bool needs(Size episode) const {
    bool needed = scores != nullptr || weights[episode] != 0;
    for (Size m = 1; weight_stride != 0 && m < models; ++m) needed |= weight(m, episode) != 0;
    return needed;
  }

  // Stores a score if they are wanted, and returns its part of the total.
  double record(Size model, Size episode, double score) const {
    if (scores) scores[model * score_stride + episode] = static_cast<Real>(score);
    return weight(model, episode) == 0 ? 0 : weight(model, episode) * score;
  }
};

}  // namespace omle
