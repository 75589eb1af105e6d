// A block of episodes that advance together, so that their steps overlap in the processor and
// share matrices. A block too long for the cache is cut into segments, and the backward pass
// recomputes each segment from the belief at its start.
#pragma once

#include <cmath>
#include <utility>
#include <vector>

#include "rows.h"

namespace omle {

template <class Real>
class Block {
 public:
  Rows<Real> rows;

  void reset(const Task<Real>& task, const Loops<Real>& loops) {
    task_ = &task, loops_ = loops, channels_ = task.shape->channels.size(), summed_ = 0;
    rows.reset(task, loops);
  }

  // How many episodes of so many steps make a block.
  int width_for(Size steps) const {
    if (loops_.tiled) return 96;
    return static_cast<int>(std::clamp<Size>(kBlockBytes / step_bytes() / (steps + 1), 8, 64));
  }

  // Scores some episodes, which come longest first.
  void forward(const std::int32_t* episodes, int count) {
    episodes_ = episodes, count_ = count;
    const Size row = loops_.row, lanes = loops_.lanes;
    grow(messages_, count * row), grow(weights_, count * loops_.group), grow(logarithm_, lanes);
    largest_.assign(count * lanes, 0), scores_.assign(count * loops_.group, 0);
    cuts_.clear(), saved_.clear();
    for (int i = 0; i < count; ++i)
      saved_.insert(saved_.end(), rows.initial.begin(), rows.initial.end());
    for (Cut cut{-1, 0, count, 0}; cut.width > 0;) {
      const Size most = std::max<Size>(kSegmentBytes / step_bytes() / cut.width, 8);
      cut.end = std::min(cut.begin + most, steps(0));
      cuts_.push_back(cut);
      const Segment<Real> segment = run_forward(cut);
      const int going = live(cut.end, cut.width);
      for (int i = 0; i < cut.width; ++i) {
        const Size stages = (std::min(steps(i), cut.end) - cut.begin) * channels_;
        const Real* last = segment.beliefs + (stages * cut.width + i) * row;
        if (i < going) saved_.insert(saved_.end(), last, last + row);
        if (i >= going) loops_.finish(last, loops_.row, logarithm_.data(), &messages_[i * row]);
        for (Size m = 0; m < loops_.group; ++m) {
          scores_[i * loops_.group + m] +=
              kLog2 * exponents_[i * lanes + m] + (i < going ? 0 : logarithm_[m]);
        }
      }
      cut = {cut.end, 0, going, cut.saved + cut.width * row};
    }
  }

  double score(int i, Size model) const { return scores_[i * loops_.group + model]; }

  // The largest of an episode's scales and, after `backward`, of its messages.
  Real largest(int i, Size model) const {
    Real result = 0;
    for (Size j = model; j < loops_.lanes; j += loops_.group)
      result = std::max(result, largest_[i * loops_.lanes + j]);
    return result;
  }

  // Whether `largest` is below a limit for every episode and model.
  bool all_below(Real limit) const {
    int above = 0;
    for (Real value : largest_) above += value >= limit;
    return above == 0;
  }

  // Runs the backward pass, and adds the gradient under `weight(i, model)` if the task wants it.
  template <class Weight>
  void backward(Weight weight) {
    const Size row = loops_.row, group = loops_.group;
    for (int i = 0; i < count_; ++i) {
      for (Size m = 0; m < group; ++m)
        weights_[i * group + m] = m < task_->models ? weight(i, m) : 0;
    }
    for (auto cut = cuts_.rbegin(); cut != cuts_.rend(); ++cut) {
      const Segment<Real> segment = cut == cuts_.rbegin() ? view(*cut) : run_forward(*cut);
      loops_.backward(segment);
      if (task_->gradient.initial) add_products(segment);
    }
    for (int i = 0; i < count_; ++i) {
      for (Size j = 0; j < row; ++j) {
        rows.initial_gradient[j] +=
            weights_[i * group + (j & (group - 1))] * messages_[i * row + j];
      }
    }
  }

  Size bytes() const {
    return sizeof(Real) * (2 * beliefs_.size() + saved_.size() + 3 * rows.transposes.size());
  }

 private:
  static constexpr Size kBlockBytes = 1 << 17, kSegmentBytes = 1 << 22;
  static constexpr Size kSummed = 1 << 13;  // items in a running sum
  static constexpr int kProducts = 64;      // items whose rows stay in the fastest cache
  static constexpr double kLog2 = 0.6931471805599453;

  // A segment: its steps, its episodes, and where the beliefs before it are saved.
  struct Cut {
    Size begin, end;
    int width;
    Size saved;
  };

  template <class Vector>
  static void grow(Vector& vector, Size size) {
    if (Size(vector.size()) < size) vector.resize(size);
  }
  Size step_bytes() const { return channels_ * (2 * loops_.row * sizeof(Real) + 16); }
  Size steps(int i) const { return task_->episodes.steps(episodes_[i]); }
  int live(Size step, int at_most) const {
    while (at_most > 0 && steps(at_most - 1) <= step) --at_most;
    return at_most;
  }

  Segment<Real> view(const Cut& cut) {
    return {int(task_->shape->states),
            loops_.row,
            cut.width,
            int(stages_.size()),
            stages_.data(),
            matrix_.data(),
            emission_.data(),
            order_.data(),
            beliefs_.data(),
            predictions_.data(),
            scales_.data(),
            messages_.data(),
            weights_.data(),
            exponents_.data(),
            largest_.data(),
            rows.matrices.values.data(),
            rows.transposes.data(),
            rows.emissions.values.data(),
            rows.emissions.gradients.data()};
  }

  Segment<Real> run_forward(const Cut& cut) {
    const Size items = (cut.end - cut.begin) * channels_ * cut.width, row = loops_.row;
    grow(matrix_, items), grow(emission_, items), grow(order_, items), grow(moving_, items);
    grow(beliefs_, (items + cut.width) * row), grow(predictions_, items * row),
        grow(scales_, items * loops_.group);
    exponents_.assign(cut.width * loops_.lanes, 0);
    task_->episodes.typed([&](auto... arrays) { look_up(cut, arrays...); });
    std::copy_n(&saved_[cut.saved], cut.width * row, beliefs_.data());
    const Segment<Real> segment = view(cut);
    loops_.forward(segment);
    return segment;
  }

  // Lists the stages, and finds each item's matrix and emission row.
  template <class Integer>
  void look_up(const Cut& cut, const Integer* first, const Integer* symbols,
               const Integer* actions) {
    const Shape& shape = *task_->shape;
    const Size channels = channels_, length = task_->episodes.length;
    stages_.resize((cut.end - cut.begin) * channels), moving_count_ = 0;
    int going = cut.width;
    for (Size step = cut.begin, k = 0; step < cut.end; ++step) {
      going = live(step, going);
      for (Size c = 0; c < channels; ++c, ++k) {
        const Channel& channel = (step < 0 ? shape.first_channels : shape.channels)[c];
        const bool moves = step >= 0 && c == 0;
        stages_[k] = {going, moves, step < 0 || !shape.by_move()};
        const auto by_symbol = rows.emission_keys(step, c), by_move = rows.matrix_keys(step);
        const std::int32_t base = static_cast<std::int32_t>(k * cut.width);
        for (int i = 0; i < going; ++i) {
          const Size n = episodes_[i], at = n * length + step;
          const Size action = step < 0 ? 0 : shape.clamped_action(actions[at]);
          const Size code =
              channel.clamped(step < 0 ? first[n * channels + c] : symbols[at * channels + c]);
          emission_[base + i] = rows.emission(by_symbol.of(action, code), {step, action, c, code});
          if (!moves) continue;
          matrix_[base + i] = rows.matrix(by_move.of(action, code), {step, action, c, code});
          moving_[moving_count_ + i] = base + i;
        }
        if (moves && loops_.tiled) {
          sort_by_matrix(&moving_[moving_count_], going, &order_[base]);
          for (int i = 0; i < going; ++i) order_[base + i] -= base;
        }
        if (moves) moving_count_ += going;
      }
    }
  }

  // A counting sort, whose cost does not grow with the matrices that these items do not use.
  // Afterwards `used_` lists the matrices, and `ends_` where the items of each end.
  void sort_by_matrix(const std::int32_t* items, Size count, std::int32_t* sorted) {
    grow(counts_, rows.matrices.sources.size());
    used_.clear(), ends_.clear();
    for (Size i = 0; i < count; ++i) {
      if (counts_[matrix_[items[i]]]++ == 0) used_.push_back(matrix_[items[i]]);
    }
    std::int32_t end = 0;
    for (std::int32_t matrix : used_) ends_.push_back(end += std::exchange(counts_[matrix], end));
    for (Size i = 0; i < count; ++i) sorted[counts_[matrix_[items[i]]]++] = items[i];
    for (std::int32_t matrix : used_) counts_[matrix] = 0;
  }

  void add_products(const Segment<Real>& segment) {
    sort_by_matrix(moving_.data(), moving_count_, order_.data());
    for (std::size_t i = 0; i < used_.size(); ++i) {
      Real* matrix = &rows.matrices.gradients[used_[i] * rows.matrix_size()];
      for (int at = i == 0 ? 0 : ends_[i - 1]; at < ends_[i]; at += kProducts) {
        loops_.add_products(segment, &order_[at], std::min(kProducts, ends_[i] - at), matrix);
      }
    }
    summed_ += moving_count_ + segment.width;
    const Size entries = rows.transposes.size() + rows.emissions.values.size();
    if (summed_ > std::max(kSummed, 16 * entries / loops_.row)) {
      rows.matrices.set_aside(), rows.emissions.set_aside(), summed_ = 0;
    }
  }

  const Task<Real>* task_;
  Loops<Real> loops_;
  const std::int32_t* episodes_;
  int count_;
  Size channels_, moving_count_, summed_;
  std::vector<Cut> cuts_;
  std::vector<Stage> stages_;
  std::vector<std::int32_t> matrix_, emission_, order_, moving_, counts_, used_, ends_;
  std::vector<double> scores_;
  Buffer<Real> beliefs_, predictions_, scales_, saved_, messages_, weights_, exponents_, largest_,
      logarithm_;
};

}  // namespace omle
