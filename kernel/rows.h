// The matrices and emission rows that a task's episodes use, in the loops' layout, with their
// gradients. Each is built when first met, so a call costs little for the rows that never occur.
#pragma once

#include <limits>
#include <new>
#include <vector>

#include "inputs.h"

namespace omle {

template <class T>
struct Aligned {
  using value_type = T;
  Aligned() = default;
  template <class U>
  Aligned(const Aligned<U>&) {}
  T* allocate(std::size_t count) {
    return static_cast<T*>(operator new(count * sizeof(T), std::align_val_t{64}));
  }
  void deallocate(T* memory, std::size_t) { operator delete(memory, std::align_val_t{64}); }
  bool operator==(const Aligned&) const { return true; }
  bool operator!=(const Aligned&) const { return false; }
};

template <class Real>
using Buffer = std::vector<Real, Aligned<Real>>;

template <class Real>
class Rows {
 public:
  // Where a matrix or an emission row comes from. Step -1 is the first observation.
  struct Source {
    Size step, action, channel, code;
  };

  // Entries of one kind, and the place of each among them by a key; -1 until it is built.
  struct Pool {
    std::vector<std::int32_t> places;
    std::vector<Source> sources;
    Buffer<Real> values, gradients, earlier;

    void reset(Size keys) {
      places.assign(keys, -1);
      sources.clear(), values.clear(), gradients.clear(), earlier.clear();
    }
    Real* append(Size key, Source source, Size size) {
      places[key] = static_cast<std::int32_t>(sources.size());
      sources.push_back(source);
      values.resize(values.size() + size), gradients.resize(values.size());
      return values.data() + values.size() - size;
    }
    // Moves the gradients aside, so that no running sum grows long enough to lose precision.
    void set_aside() {
      earlier.resize(gradients.size());
      for (std::size_t i = 0; i < earlier.size(); ++i) earlier[i] += gradients[i], gradients[i] = 0;
    }
    void take_back() {
      for (std::size_t i = 0; i < earlier.size(); ++i) gradients[i] += earlier[i];
    }
  };

  Pool matrices, emissions;
  Buffer<Real> transposes, initial;
  std::vector<double> initial_gradient;
  Real least_move;  // the smallest entry of any matrix

  void reset(const Task<Real>& task, const Loops<Real>& loops) {
    task_ = &task, group_ = loops.group, row_ = loops.row;
    const Shape& shape = *task.shape;
    auto codes = [](const Channel& last) { return last.code + last.blank() + 1; };
    first_codes_ = codes(shape.first_channels.back()), codes_ = codes(shape.channels.back());
    const Size tables = shape.emission_steps * shape.emission_actions;
    emissions.reset(1 + first_codes_ + (shape.by_move() ? 0 : tables * codes_));
    const Size steps = shape.by_move() ? std::max(shape.steps, shape.emission_steps) : shape.steps;
    matrices.reset(steps * shape.actions * (shape.by_move() ? codes_ : 1));
    last_step_ = steps - 1, least_move = 1;
    transposes.clear(), initial.assign(row_, 0), initial_gradient.assign(row_, 0);
    for (Size m = 0; m < group_; ++m) {
      for (Size s = 0; s < shape.states; ++s) initial[s * group_ + m] = normal(model(m).initial[s]);
    }
    emission(0, {-1, 0, 0, shape.first_channels[0].blank()});
  }

  Size matrix_size() const { return row_ * (row_ / group_); }

  // A key is `base + action * by_action + code * by_code`.
  struct Keys {
    Size base, by_action, by_code;
    Size of(Size action, Size code) const { return base + action * by_action + code * by_code; }
  };

  Keys matrix_keys(Size step) const {
    const Shape& shape = *task_->shape;
    const Size codes = shape.by_move() ? codes_ : 1;
    return {std::min(step, last_step_) * shape.actions * codes, codes, shape.by_move()};
  }

  // Key 0 is a row of ones, for a stage whose matrix includes the emission.
  Keys emission_keys(Size step, Size channel) const {
    const Shape& shape = *task_->shape;
    if (step < 0) return {1 + shape.first_channels[channel].code, 0, 1};
    if (shape.by_move()) return {0, 0, 0};
    const Size table = std::min(step, shape.emission_steps - 1) * shape.emission_actions;
    return {1 + first_codes_ + table * codes_ + shape.channels[channel].code,
            shape.emission_actions > 1 ? codes_ : 0, 1};
  }

  std::int32_t matrix(Size key, Source source) {
    if (matrices.places[key] < 0) build_matrix(key, source);
    return matrices.places[key];
  }

  std::int32_t emission(Size key, Source source) {
    if (emissions.places[key] < 0) build_emission(key, source);
    return emissions.places[key];
  }

  // Adds the gradients to the task's, which are laid out as the models' tables are.
  void write_gradients() {
    const Shape& shape = *task_->shape;
    matrices.take_back(), emissions.take_back();
    for (std::size_t i = 0; i < matrices.sources.size(); ++i) {
      write_matrix(matrices.sources[i], &matrices.gradients[i * matrix_size()]);
    }
    for (std::size_t i = 0; i < emissions.sources.size(); ++i) {
      const Source& source = emissions.sources[i];
      const Size stride = find_columns(source);
      for (Size m = 0; m < task_->models; ++m) {
        Real* table = emitted(task_->gradient.from(shape, m), source);
        for (Size s = 0; s < shape.states; ++s) {
          for (Size column : columns_)
            table[s * stride + column] += emissions.gradients[i * row_ + s * group_ + m];
        }
      }
    }
    for (Size m = 0; m < task_->models; ++m) {
      for (Size s = 0; s < shape.states; ++s) {
        task_->gradient.initial[m * shape.states + s] +=
            static_cast<Real>(initial_gradient[s * group_ + m]);
      }
    }
  }

 private:
  // Spare lanes repeat the last model.
  Tables<const Real> model(Size lane) const {
    return task_->tables.from(*task_->shape, std::min(lane, task_->models - 1));
  }

  // A positive probability is rounded up to a normal number, and never down to 0, so that the
  // backward message does not overlook a path.
  static Real normal(double a, double b = 1) {
    constexpr double kLeast = std::numeric_limits<Real>::min();
    return static_cast<Real>(a * b < kLeast && a > 0 && b > 0 ? kLeast : a * b);
  }

  // Fills `columns_`, and returns the distance between states in the table that they belong to.
  Size find_columns(const Source& source) {
    const Shape& shape = *task_->shape;
    (source.step < 0 ? shape.first_channels : shape.channels)[source.channel].columns_of(
        source.code, columns_);
    return source.step < 0 ? shape.first_columns : shape.columns;
  }

  template <class T>
  T* emitted(const Tables<T>& tables, const Source& source) const {
    if (source.step < 0) return tables.first;
    return tables.emission + task_->shape->emission_at(source.step, source.action);
  }

  __attribute__((noinline)) void build_emission(Size key, Source source) {
    Real* row = emissions.append(key, source, row_);
    const Size stride = find_columns(source);
    for (Size m = 0; m < group_; ++m) {
      const Real* table = emitted(model(m), source);
      for (Size s = 0; s < task_->shape->states; ++s)
        row[s * group_ + m] = normal(probability(table + s * stride, columns_));
    }
  }

  __attribute__((noinline)) void build_matrix(Size key, Source source) {
    const Shape& shape = *task_->shape;
    const Size states = shape.states, row = row_, group = group_, stride = shape.columns;
    Real* matrix = matrices.append(key, source, matrix_size());
    transposes.resize(matrices.values.size());
    Real* transpose = transposes.data() + (matrix - matrices.values.data());
    shape.by_move() ? void(find_columns(source)) : columns_.clear();
    Real least = least_move;
    for (Size m = 0; m < group; ++m) {
      const Real* moves = model(m).transition + shape.transition_at(source.step, source.action);
      const Real* table = emitted(model(m), source);
      for (Size s = 0; s < states; ++s) {
        for (Size t = 0, at = s * states; t < states; ++t, ++at) {
          const Real value =
              normal(moves[at], shape.by_move() ? probability(table + at * stride, columns_) : 1);
          matrix[s * row + t * group + m] = transpose[t * row + s * group + m] = value;
          least = std::min(least, value);
        }
      }
    }
    least_move = least;
  }

  void write_matrix(const Source& source, const Real* slopes) {
    const Shape& shape = *task_->shape;
    const Size states = shape.states, row = row_, group = group_, stride = shape.columns;
    const Size place = shape.transition_at(source.step, source.action);
    shape.by_move() ? void(find_columns(source)) : columns_.clear();
    for (Size m = 0; m < task_->models; ++m) {
      const Tables<Real> out = task_->gradient.from(shape, m);
      const Real *moves = model(m).transition + place, *table = emitted(model(m), source);
      Real *by_move = out.transition + place, *by_symbol = emitted(out, source);
      for (Size s = 0; s < states; ++s) {
        for (Size t = 0, at = s * states; t < states; ++t, ++at) {
          const Real slope = slopes[s * row + t * group + m];
          if (columns_.empty()) by_move[at] += slope;
          for (Size column : columns_) {
            by_move[at] += slope * table[at * stride + column];
            by_symbol[at * stride + column] += slope * moves[at];
          }
        }
      }
    }
  }

  const Task<Real>* task_;
  Size group_, row_, first_codes_, codes_, last_step_;
  std::vector<Size> columns_;
};

}  // namespace omle
