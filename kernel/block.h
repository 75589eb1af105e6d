// A block of episodes that advance together, so that their steps overlap in the processor and
// share matrices. A block too long for the cache is cut into segments, and the backward pass
// recomputes each segment from the belief at its start.
#pragma once

#include <vector>

#include "schedule.h"

namespace omle {

template <class Real>
class Block {
 public:
  Rows<Real> rows;
  Buffer<Real> scores, weights;  // of episode i under model m at i * group + m

  void reset(const Task<Real>& task, const Loops<Real>& loops, Size steps) {
    task_ = &task, loops_ = loops, channels_ = task.shape->channels.size(), summed_ = 0;
    rows.reset(task, loops, steps);
  }

  // How many episodes of so many turns make a block.
  int width_for(Size turns) const {
    if (loops_.tiled) return static_cast<int>(std::clamp<Size>(8 * task_->shape->actions, 66, 132));
    return static_cast<int>(std::clamp<Size>(kBlockBytes / turn_bytes() / turns, 8, 64));
  }

  // Fills `scores` for some episodes, which come longest first.
  void forward(const Episode* episodes, int count) {
    const Size row = loops_.row, lanes = loops_.lanes, group = loops_.group;
    episodes_ = episodes, cuts_.clear(), saved_.clear();
    grow(messages_, count * row), grow(scores, count * group), grow(weights, count * group);
    largest_.assign(count * lanes, 0);
    for (Cut cut{0, 0, count, 0}; cut.width > 0;) {
      const Size most =
          std::max<Size>((loops_.tiled ? 4 : 1) * kSegmentBytes / turn_bytes() / cut.width, 8);
      cut.end = std::min<Size>(cut.begin + most, episodes[0].turns);
      int going = 0;
      while (going < cut.width && episodes[going].turns > cut.end) ++going;
      cuts_.push_back(cut);
      const Segment<Real> segment = run_forward(cut, going);
      if (cut.begin == 0) earlier_.assign(going * group, 0);
      for (Size at = 0; cut.begin > 0 && at < (cut.width - going) * group; ++at) {
        scores[going * group + at] += static_cast<Real>(kLog2 * earlier_[going * group + at]);
      }
      for (Size at = 0; at < going * group; ++at)
        earlier_[at] += exponents_[at / group * lanes + at % group];
      cut = {cut.end, 0, going, Size(saved_.size())};
      const Real* last = segment.beliefs + Size{segment.count} * segment.width * row;
      saved_.insert(saved_.end(), last, last + going * row);
    }
  }

  // Adds the gradient under `weights` to `rows`.
  void backward() {
    for (auto cut = cuts_.rbegin(); cut != cuts_.rend(); ++cut) {
      const Segment<Real> segment =
          cut == cuts_.rbegin() ? view(*cut) : run_forward(*cut, cut->width);
      loops_.backward(segment, cut->begin == 0 ? rows.initial_gradient.data() : nullptr);
      if (loops_.tiled && task_->gradient.initial) add_outer_products(segment);
      summed_ += Size{segment.count} * segment.width;
      const Size entries = rows.transposes.size() + rows.emissions.values.size();
      if (summed_ > std::max(kSummed, 16 * entries / loops_.row)) {
        rows.matrices.set_aside(), rows.emissions.set_aside(), summed_ = 0;
      }
    }
  }

  // Whether an episode's scales and, after `backward`, its messages are all below a limit.
  bool below(Real limit, int i, Size model) const {
    bool result = true;
    for (Size j = model; j < loops_.lanes; j += loops_.group)
      result &= !(largest_[i * loops_.lanes + j] >= limit);
    return result;
  }

  // The same for every episode and model.
  bool all_below(Real limit) const {
    int above = 0;
    for (Real value : largest_) above |= value >= limit;
    return !above;
  }

  Size bytes() const {
    return sizeof(Real) * (2 * beliefs_.size() + saved_.size() + 4 * rows.transposes.size());
  }

 private:
  static constexpr Size kBlockBytes = 1 << 15, kSegmentBytes = 1 << 22;
  static constexpr Size kSummed = 1 << 13;  // items in a running sum
  static constexpr int kProducts = 64;      // items whose rows stay in the fastest cache

  // A segment: its turns, its episodes, and where the beliefs before it are saved.
  struct Cut {
    Size begin, end;
    int width;
    Size saved;
  };

  Size turn_bytes() const { return channels_ * (2 * loops_.row * sizeof(Real) + 16); }

  Segment<Real> view(const Cut& cut) {
    return {int(task_->shape->states),
            loops_.row,
            cut.width,
            int(schedule_.stages.size()),
            schedule_.stages.data(),
            schedule_.matrix.data(),
            schedule_.emission.data(),
            schedule_.order.data(),
            beliefs_.data(),
            predictions_.data(),
            scales_.data(),
            schedule_.ends.data(),
            messages_.data(),
            weights.data(),
            scores.data(),
            exponents_.data(),
            largest_.data(),
            rows.matrices.values.data(),
            rows.transposes.data(),
            rows.emissions.values.data(),
            rows.matrices.gradients.data(),
            rows.emissions.gradients.data()};
  }

  Segment<Real> run_forward(const Cut& cut, int going) {
    const Size items = (cut.end - cut.begin) * channels_ * cut.width, row = loops_.row;
    grow(beliefs_, (items + cut.width) * row), grow(predictions_, items * row),
        grow(scales_, items * loops_.group);
    exponents_.assign(cut.width * loops_.lanes, 0);
    schedule_.plan(*task_, rows, episodes_, cut.width, cut.begin, cut.end);
    if (loops_.tiled) schedule_.sort_stages(rows.matrices.keys.size());
    const Segment<Real> segment = view(cut);
    const bool first = cut.begin == 0;
    loops_.forward(segment, first ? rows.initial.data() : &saved_[cut.saved], first ? 0 : row,
                   going);
    return segment;
  }

  void add_outer_products(const Segment<Real>& segment) {
    schedule_.each_matrix(
        rows.matrices.keys.size(), [&](int place, const std::int32_t* items, int count) {
          for (int at = 0; at < count; at += kProducts) {
            loops_.add_outer_products(segment, items + at, std::min(kProducts, count - at),
                                      rows.matrices.gradient(place));
          }
        });
  }

  const Task<Real>* task_;
  Loops<Real> loops_;
  const Episode* episodes_;
  Size channels_, summed_;
  Schedule<Real> schedule_;
  std::vector<Cut> cuts_;
  std::vector<double> earlier_;  // the exponents of the segments so far
  Buffer<Real> beliefs_, predictions_, scales_, saved_, messages_, exponents_, largest_;
};

}  // namespace omle
