// The forward-backward pass in numbers that cannot underflow, one episode and model at a time.
// It is for the episodes whose fast result could not be trusted.
#pragma once

#include <cmath>
#include <limits>
#include <vector>

#include "inputs.h"

namespace omle {

// fraction × 2^(512 × exponent). So coarse an exponent seldom changes, which keeps sums cheap.
struct Wide {
  double fraction, exponent;

  Wide(double value = 0, double power = 0) : fraction(value), exponent(power) {
    while (fraction > 0 && fraction < 0x1p-256) fraction *= 0x1p512, --exponent;
    if (fraction > 0x1p256) fraction *= 0x1p-512, ++exponent;
  }
  static Wide exp(double log) {
    if (!std::isfinite(log)) return std::exp(log);
    const double power = std::round(log / (512 * kLog2));
    return {std::exp(std::clamp(log - power * 512 * kLog2, -200.0, 200.0)), power};
  }
  Wide operator*(const Wide& other) const {
    return {fraction * other.fraction, exponent + other.exponent};
  }
  void operator+=(const Wide& other) {
    if (other.fraction == 0) return;
    if (fraction == 0) return void(*this = other);
    const double top = std::max(exponent, other.exponent);
    *this = {in_units_of(top) + other.in_units_of(top), top};
  }
  double in_units_of(double power) const {
    if (exponent == power) return fraction;
    return std::ldexp(fraction, 512 * int(std::fmin(std::fmax(exponent - power, -4), 4)));
  }
  double log() const { return std::log(fraction) + 512 * kLog2 * exponent; }
};

template <class Real>
class Exact {
 public:
  Exact(const Task<Real>& task, Size model)
      : task_(task), shape_(*task.shape), model_(model), tables_(task.tables.from(shape_, model)) {}

  // The episode's score. Its weighted gradient is kept until `write_gradients`.
  double score(Size episode) {
    const Size states = shape_.states;
    const Size stages = (task_.episodes.steps(episode) + 1) * shape_.channels.size();
    beliefs_.assign(tables_.initial, tables_.initial + states);
    Wide total;
    for (Size k = 0; k < stages; ++k) {
      beliefs_.resize((k + 2) * states);
      const Wide* before = &beliefs_[k * states];
      Wide* after = &beliefs_[(k + 1) * states];
      each_path(episode, k, [&](Size s, Size t, Wide move, Wide emitted, Size, Size) {
        if (before[s].fraction != 0 && move.fraction != 0) after[t] += before[s] * move * emitted;
      });
      total = 0;
      for (Size t = 0; t < states; ++t) total += after[t] = after[t] * evidence(episode, k, t);
      if (!(total.fraction > 0)) return total.log();
    }
    const double weight = task_.weight(model_, episode);
    if (task_.gradient.initial && weight != 0) add_gradient(episode, stages, total, weight);
    return total.log();
  }

  void write_gradients() {
    if (sums_.empty()) return;
    task_.gradient.from(shape_, model_)
        .zip(Tables<double>::within(sums_.data(), shape_, 1), shape_, 1, [](Real& to, double sum) {
          to += static_cast<Real>(std::clamp(sum, -kLargest, kLargest));
        });
  }

 private:
  // The derivative by an entry of 0 can be beyond any float, and 0 times it must still be 0.
  static constexpr double kLargest = std::numeric_limits<Real>::max() * 1e-4;

  Size evidence_at(Size episode, Size stage, Size state) const {
    return task_.evidence_at(model_, episode) + state * shape_.evidence_line +
           stage / shape_.channels.size();
  }

  // It counts at the last stage of each step.
  Wide evidence(Size episode, Size stage, Size state) const {
    if (!task_.evidence || (stage + 1) % shape_.channels.size() != 0) return 1;
    return Wide::exp(task_.evidence[evidence_at(episode, stage, state)]);
  }

  // Calls `visit(s, t, move, emitted, move_at, emitted_at)` for each way through a stage, with
  // the two probabilities and their places in the tables. `move_at` is -1 if the state stays.
  template <class Visit>
  void each_path(Size episode, Size stage, Visit visit) {
    const Size channels = shape_.channels.size(), states = shape_.states;
    const Size step = stage / channels - 1, c = stage % channels;
    const Channel& channel = (step < 0 ? shape_.first_channels : shape_.channels)[c];
    Size code = 0, action = 0;
    task_.episodes.typed([&](auto* first, auto* symbols, auto* actions) {
      const Size at = episode * task_.episodes.length + step;
      code = step < 0 ? first[episode * channels + c] : symbols[at * channels + c];
      if (step >= 0) action = at_most(actions[at], shape_.actions - 1);
    });
    channel.columns_of(at_most(code, channel.blank()), columns_);
    const bool moves = step >= 0 && c == 0, by_move = moves && shape_.by_move();
    const Real* table = step < 0 ? tables_.first : tables_.emission;
    const Size stride = step < 0 ? shape_.first_columns : shape_.columns;
    const Size base = step < 0 ? 0 : shape_.emission_at(step, action);
    for (Size t = 0; t < states; ++t) {
      Size at = base + t * stride;
      Wide emitted = probability(table + at, columns_);
      if (!moves) visit(t, t, 1, emitted, -1, at);
      for (Size s = 0; moves && s < states; ++s) {
        const Size move_at = shape_.transition_at(step, action) + s * states + t;
        if (by_move)
          at = base + (s * states + t) * stride, emitted = probability(table + at, columns_);
        visit(s, t, tables_.transition[move_at], emitted, move_at, at);
      }
    }
  }

  void add_gradient(Size episode, Size stages, Wide total, double weight) {
    const Size states = shape_.states, channels = shape_.channels.size();
    sums_.resize(shape_.size());
    const auto sums = Tables<double>::within(sums_.data(), shape_, 1);
    auto weighted = [&](Wide slope) { return weight * std::min(slope.in_units_of(0), kLargest); };
    std::vector<Wide> later(states, Wide(1 / total.fraction, -total.exponent)), earlier(states);
    for (Size k = stages - 1; k >= 0; --k, later.swap(earlier)) {
      const Wide* before = &beliefs_[k * states];
      double* by_symbol = k < channels ? sums.first : sums.emission;
      earlier.assign(states, 0);
      for (Size t = 0; task_.evidence && k % channels == channels - 1 && t < states; ++t) {
        task_.by_evidence[evidence_at(episode, k, t)] =
            Real(weighted(before[states + t] * later[t]));
        later[t] = later[t] * evidence(episode, k, t);
      }
      each_path(episode, k, [&](Size s, Size t, Wide move, Wide emitted, Size move_at, Size at) {
        const Wide both = before[s] * later[t];
        if (move_at >= 0) sums.transition[move_at] += weighted(both * emitted);
        if (move.fraction == 0) return;
        earlier[s] += move * emitted * later[t];
        const double slope = weighted(both * move);
        for (Size column : columns_) by_symbol[at + column] += slope;
      });
    }
    for (Size s = 0; s < states; ++s) sums.initial[s] += weighted(later[s]);
  }

  const Task<Real>& task_;
  const Shape& shape_;
  const Size model_;
  const Tables<const Real> tables_;
  std::vector<Wide> beliefs_;
  std::vector<Size> columns_;
  std::vector<double> sums_;
};

}  // namespace omle
