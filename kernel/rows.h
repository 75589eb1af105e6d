// The matrices and emission rows that a task's episodes use, in the loops' layout, with their
// gradients. Each is built when first met, so a call costs little for the rows that never occur.
//
// An emission row's key counts the first codes, and then the codes of each step and action.
// A matrix is a transition, whose key counts steps and actions, or else an operator: a transition
// times the emission of a code. Operators of one step have keys 1 to `base`, and the operator of
// several steps has those as its digits.
//
// Transitions that are each used only a few times are not worth laying out. Tiles read those
// where they are, and add their gradients straight to the task's.
#pragma once

#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "inputs.h"
#include "pool.h"

namespace omle {

constexpr Size kMostMerged = 6;

// The steps that an operator should cover, or 0 for none. It must fit the cache with its like, and
// be used enough to repay building it.
template <class Real>
Size steps_to_merge(const Shape& shape, const Loops<Real>& loops, Size length, Size steps) {
  constexpr Size kCacheBytes = 800'000;
  Size best = shape.by_move();
  if (loops.style != Style::kAlone || shape.longest() > 1 || shape.channels.size() > 1 ||
      shape.evidence_line)
    return best;
  const Size observed = shape.actions * std::max<Size>(shape.channels[0].columns(), 2);
  const Size bytes = 3 * sizeof(Real) * loops.row * shape.states;
  for (Size k = 2, count = observed * observed; k <= std::min(kMostMerged, length);
       ++k, count *= observed) {
    if (count * bytes > kCacheBytes || count * (shape.states + 4) * k * (k - 1) > steps ||
        std::pow(shape.actions * shape.codes(), k) > steps)
      break;
    best = k;
  }
  return best;
}

// Whether so many steps use each transition too seldom to repay laying it out.
inline bool seldom_used(const Shape& shape, Size steps, Size uses) {
  return !shape.by_move() && steps < uses * shape.steps * shape.actions;
}

template <class Real>
class Rows {
 public:
  Pool<Real> matrices, emissions;
  Buffer<Real> transposes, initial, initial_gradient;
  bool in_place;    // whether the matrices are the model's own, whose places are their keys
  Size merged;      // steps in an operator; 0 if the matrices are transitions
  Size base;        // operators of one step
  Real least_move;  // a bound below on the chance of any move, given where it leads

  void reset(const Task<Real>& task, const Loops<Real>& loops, Size steps) {
    const Shape& shape = *task.shape;
    task_ = &task, loops_ = loops, least_move = !shape.by_move();
    base = shape.longest() * shape.actions * shape.codes();
    merged = steps_to_merge(shape, loops, task.episodes.length, steps);
    in_place = loops.style == Style::kTiles && seldom_used(shape, steps, kUsesToLayOut);
    Size keys = merged ? 1 : shape.steps * shape.actions;
    for (Size k = 0; k < merged; ++k) keys = keys * base + 1;
    matrices.reset(
        keys, in_place ? shape.states * shape.states : loops.row * Size{loops.row / loops.group});
    const Size later = merged ? 0 : shape.emission_steps * shape.emission_actions * shape.codes();
    emissions.reset(shape.first_codes() + later, loops.row);
    transposes.clear(), initial.assign(loops.row, 0), initial_gradient.assign(loops.row, 0);
    for (Size m = 0; m < loops.group; ++m) {
      for (Size s = 0; s < shape.states; ++s)
        initial[s * loops.group + m] = normal(model(m).initial[s]);
    }
  }

  // More than the place of any matrix so far.
  Size places() const { return in_place ? matrices.places.size() : matrices.keys.size(); }
  const Real* values() const {
    return in_place ? task_->tables.transition : matrices.values.data();
  }
  Real* gradients() { return in_place ? task_->gradient.transition : matrices.gradients.data(); }

  __attribute__((noinline)) std::int32_t build_emission(Size key) {
    const std::int32_t place = emissions.append(key);
    const Source source = emission_source(key);
    const Size states = task_->shape->states, group = loops_.group;
    for (Size m = 0; m < group; ++m) {
      const Real* table = (source.first ? model(m).first : model(m).emission) + source.at;
      Real* row = emissions.value(place) + m;
      for (Size s = 0; s < states; ++s) row[s * group] = columns_.empty();
      for (Size column : columns_) {
        for (Size s = 0; s < states; ++s) row[s * group] += table[s * source.stride + column];
      }
    }
    Real* row = emissions.value(place);
    for (Size j = 0, size = loops_.row; j < size; ++j) row[j] = normal(row[j]);
    return place;
  }

  __attribute__((noinline)) std::int32_t build_matrix(Size key) {
    if (in_place) {
      const Real* matrix = values() + key * matrices.size;
      if (!task_->gradient.initial)
        least_move = std::min(least_move, *std::min_element(matrix, matrix + matrices.size));
      return matrices.places[key] = static_cast<std::int32_t>(key);
    }
    const auto [left, right] = factors(key);
    const std::int32_t place = matrices.append(key);
    grow(transposes, matrices.values.size());
    Real *matrix = matrices.value(place), *transpose = transposed(place);
    if (left >= 0) {
      const int states = static_cast<int>(task_->shape->states);
      std::fill_n(transpose, states * loops_.row, 16 * kLeast);  // for what underflows
      loops_.add_matrix_product(matrices.value(left), matrices.value(right), states, matrix);
      loops_.add_matrix_product(transposed(right), transposed(left), states, transpose);
      return place;
    }
    Real least = least_move;
    each_entry(key, loops_.group,
               [&](Size at, Size across, Real move, const Real* emitted, Size, Size) {
                 matrix[at] = transpose[across] =
                     merged ? normal(move, probability(emitted, columns_)) : normal(move);
                 least = std::min(least, move);
               });
    least_move = least;
    return place;
  }

  // Adds the gradients to the task's, which are laid out as the models' tables are.
  void write_gradients() {
    const Shape& shape = *task_->shape;
    const Tables<Real> out = task_->gradient;
    matrices.take_back(), emissions.take_back();
    for (Size place = matrices.keys.size(); place-- > 0;) {
      const Real* slopes = matrices.gradient(place);
      if (const auto [left, right] = factors(matrices.keys[place]); left >= 0) {
        loops_.add_matrix_product(slopes, transposed(right), int(shape.states),
                                  matrices.gradient(left));
        loops_.add_matrix_product(transposed(left), slopes, int(shape.states),
                                  matrices.gradient(right));
        continue;
      }
      each_entry(matrices.keys[place], task_->models,
                 [&](Size at, Size, Real move, const Real* emitted, Size move_at, Size emitted_at) {
                   out.transition[move_at] +=
                       slopes[at] * static_cast<Real>(probability(emitted, columns_));
                   for (Size column : columns_)
                     out.emission[emitted_at + column] += slopes[at] * move;
                 });
    }
    for (std::size_t place = 0; place < emissions.keys.size(); ++place) {
      const Source source = emission_source(emissions.keys[place]);
      for (Size m = 0; m < task_->models; ++m) {
        Real* table =
            (source.first ? out.from(shape, m).first : out.from(shape, m).emission) + source.at;
        const Real* slopes = emissions.gradient(place) + m;
        const Size states = shape.states, group = loops_.group;
        for (Size column : columns_) {
          for (Size s = 0; s < states; ++s) table[s * source.stride + column] += slopes[s * group];
        }
      }
    }
    for (Size m = 0; m < task_->models; ++m) {
      for (Size s = 0; s < shape.states; ++s)
        out.initial[m * shape.states + s] += initial_gradient[s * loops_.group + m];
    }
  }

 private:
  static constexpr Real kLeast = std::numeric_limits<Real>::min();
  static constexpr Size kUsesToLayOut = 64;

  // The places of an operator's earlier steps and of its last one, or -1 if it has only one.
  std::pair<Size, Size> factors(Size key) {
    if (merged < 2 || key <= base) return {-1, -1};
    auto place = [&](Size part) {
      return matrices.places[part] < 0 ? build_matrix(part) : matrices.places[part];
    };
    const Size left = place((key - 1) / base);
    return {left, place((key - 1) % base + 1)};
  }

  // Calls `visit` for each entry of a matrix of one step, with its places there and in the
  // transpose, its transition and emissions, and their places among the task's tables.
  template <class Visit>
  void each_entry(Size key, Size models, Visit visit) {
    const Shape& shape = *task_->shape;
    const Size table = merged ? (key - 1) / shape.codes() : key, step = table / shape.actions,
               action = table % shape.actions;
    shape.channels[0].columns_of(merged ? (key - 1) % shape.codes() : shape.channels[0].blank(),
                                 columns_);
    const Size states = shape.states, row = loops_.row, group = loops_.group,
               columns = shape.columns;
    const Size by_origin = shape.by_move() ? states * columns : 0;
    const Tables<const Real> tables = task_->tables;
    for (Size m = 0; m < models; ++m) {
      const Size own = std::min(m, task_->models - 1);
      const Size moves = own * shape.transition_size() + shape.transition_at(step, action);
      const Size emitted = own * shape.emission_size() + shape.emission_at(step, action);
      for (Size s = 0; s < states; ++s) {
        for (Size t = 0; t < states; ++t) {
          const Size move_at = moves + s * states + t,
                     emitted_at = emitted + s * by_origin + t * columns;
          visit(s * row + t * group + m, t * row + s * group + m, tables.transition[move_at],
                tables.emission + emitted_at, move_at, emitted_at);
        }
      }
    }
  }

  struct Source {
    bool first;
    Size at, stride;  // of state 0 in the table, and between states
  };

  // Where an emission row comes from. It fills `columns_` too.
  Source emission_source(Size key) {
    const Shape& shape = *task_->shape;
    const bool first = key < shape.first_codes();
    const Size later = key - shape.first_codes(), code = first ? key : later % shape.codes();
    auto channel = (first ? shape.first_channels : shape.channels).begin();
    while (code > channel->code + channel->blank()) ++channel;
    channel->columns_of(code - channel->code, columns_);
    if (first) return {true, 0, shape.first_columns};
    return {false, later / shape.codes() * shape.states * shape.columns, shape.columns};
  }

  // Spare lanes repeat the last model.
  Tables<const Real> model(Size lane) const {
    return task_->tables.from(*task_->shape, std::min(lane, task_->models - 1));
  }
  Real* transposed(Size place) { return &transposes[place * matrices.size]; }

  // A positive probability is rounded up to a normal number, and never down to 0, so that the
  // backward message does not overlook a path.
  static Real normal(Real a) { return a > 0 && a < kLeast ? kLeast : a; }
  static Real normal(double a, double b) {
    return static_cast<Real>(a * b < kLeast && a > 0 && b > 0 ? kLeast : a * b);
  }

  const Task<Real>* task_;
  Loops<Real> loops_;
  std::vector<Size> columns_;
};

}  // namespace omle
