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
  Buffer<Real>
      messages;  // a row for each: after `forward` at its end, and after `backward` at its start
  Buffer<Real> last;  // a row for each: the belief at its end, if `forward` was given starts

  void reset(const Task<Real>& task, const Loops<Real>& loops, Size steps) {
    task_ = &task, loops_ = loops, channels_ = task.shape->channels.size(), summed_ = 0;
    rows.reset(task, loops, steps);
  }

  std::int32_t turns_for(Size steps) const {
    const Size merged = std::max<Size>(rows.merged, 1);
    return std::int32_t((steps + 2 * merged - 1) / merged);
  }

  // How many episodes of so many turns make a block.
  int width_for(Size turns) const {
    const Size shared = 8 * task_->shape->actions, fitting = kBlockBytes / turn_bytes() / turns;
    if (loops_.style == Style::kTiles)
      return int(std::clamp<Size>(shared, 66, rows.in_place ? 264 : 132));
    if (loops_.style == Style::kRuns)
      return int(std::clamp<Size>(16 * fitting, std::min<Size>(shared, 128), 128));
    return int(std::clamp<Size>(fitting, 8, 64));
  }

  // Fills `scores` for some episodes, which come longest first. They begin with the rows `starts`
  // if there are any, and else with the model's first belief.
  void forward(const Episode* episodes, int count, const Real* starts = nullptr) {
    const Size row = loops_.row, lanes = loops_.lanes, group = loops_.group;
    episodes_ = episodes, starts_ = starts, cuts_.clear(), saved_.clear();
    grow(messages, count * row), grow(scores, count * group), grow(weights, count * group);
    largest_.assign(count * lanes, 0), steepest_.assign(count * group + kSpare, 0),
        shifts_.assign(count * group, 0);
    for (Cut cut{0, 0, count, 0}; cut.width > 0;) {
      const Size most = std::max<Size>(
          (loops_.style == Style::kAlone ? 1 : 4) * kSegmentBytes / turn_bytes() / cut.width, 8);
      cut.end = std::min<Size>(cut.begin + most, episodes[0].turns);
      int going = 0;
      while (going < cut.width && episodes[going].turns > cut.end) ++going;
      cuts_.push_back(cut);
      const Segment<Real> segment = run_forward(cut, going, true);
      for (Size i = going; starts && i < cut.width; ++i) {
        grow(last, count * row);
        std::copy_n(segment.beliefs + (segment.ends[i] * Size{cut.width} + i) * row, row,
                    &last[i * row]);
      }
      if (cut.begin == 0) earlier_.assign(going * group, 0);
      for (Size at = 0; cut.begin > 0 && at < (cut.width - going) * group; ++at) {
        scores[going * group + at] += static_cast<Real>(kLog2 * earlier_[going * group + at]);
      }
      for (Size at = 0; at < going * group; ++at) earlier_[at] += exponents_[at];
      cut = {cut.end, 0, going, Size(saved_.size())};
      const Real* reached = segment.beliefs + Size{segment.count} * segment.width * row;
      saved_.insert(saved_.end(), reached, reached + going * row);
    }
  }

  // Adds the gradient under `weights` to `rows`, except that by any given starts.
  void backward() {
    for (auto cut = cuts_.rbegin(); cut != cuts_.rend(); ++cut) {
      const Segment<Real> segment =
          cut == cuts_.rbegin() ? view(*cut) : run_forward(*cut, cut->width, false);
      loops_.backward(segment,
                      cut->begin == 0 && !starts_ ? rows.initial_gradient.data() : nullptr);
      if (loops_.style == Style::kTiles && task_->gradient.initial) add_outer_products(segment);
      if (task_->by_evidence) write_posteriors(*cut);
      summed_ += Size{segment.count} * segment.width;
      const Size entries = rows.transposes.size() + rows.emissions.values.size();
      if (summed_ > std::max(kSummed, 16 * entries / loops_.row)) {
        rows.matrices.set_aside(), rows.emissions.set_aside(), summed_ = 0;
      }
    }
  }

  // What `scores` lack, since each step's evidence was divided by its largest entry.
  double shift(Size i, Size model) const { return shifts_[i * loops_.group + model]; }

  // Whether an episode's scales and, after `backward`, its messages are all below a limit.
  bool below(Real limit, int i, Size model) const {
    bool result = !(steepest_[i * loops_.group + model] >= limit);
    for (Size j = model; j < loops_.lanes; j += loops_.group)
      result &= !(largest_[i * loops_.lanes + j] >= limit);
    return result;
  }

  // The same for every episode and model.
  bool all_below(Real limit) const {
    int above = 0;
    for (Real value : largest_) above |= value >= limit;
    for (Real value : steepest_) above |= value >= limit;
    return !above;
  }

  Size bytes() const {
    return sizeof(Real) *
           (2 * beliefs_.size() + evidence_.size() + 2 * rows.emissions.values.size() +
            saved_.size() + 4 * rows.transposes.size());
  }

 private:
  static constexpr Size kBlockBytes = 1 << 15, kSegmentBytes = 1 << 22;
  static constexpr Size kSummed = 1 << 13;  // items in a running sum
  static constexpr int kProducts = 64;      // items whose rows stay in the fastest cache
  static constexpr Size kSpare = 16;        // numbers past an array's end, to fill a vector
  static constexpr Size kStretch = 64;      // turns of evidence that are laid out at a time

  // A segment: its turns, its episodes, and where the beliefs before it are saved.
  struct Cut {
    Size begin, end;
    int width;
    Size saved;
  };

  Size turn_bytes() const {
    return channels_ * ((task_->evidence ? 3 : 2) * loops_.row * sizeof(Real) + 16);
  }

  Segment<Real> view(const Cut& cut) {
    return {int(task_->shape->states),
            loops_.row,
            cut.width,
            int(schedule_.stages.size()),
            rows.matrices.size,
            rows.in_place ? task_->shape->states : loops_.row,
            schedule_.stages.data(),
            schedule_.matrix.data(),
            schedule_.emission.data(),
            schedule_.order.data(),
            schedule_.run_ends.data(),
            evidence_.data(),
            beliefs_.data(),
            predictions_.data(),
            scales_.data(),
            schedule_.ends.data(),
            messages.data(),
            weights.data(),
            scores.data(),
            exponents_.data(),
            steepest_.data(),
            largest_.data(),
            rows.values(),
            rows.in_place ? nullptr : rows.transposes.data(),
            rows.emissions.values.data(),
            rows.gradients(),
            rows.emissions.gradients.data()};
  }

  Segment<Real> run_forward(const Cut& cut, int going, bool scoring) {
    const Size items = (cut.end - cut.begin) * channels_ * cut.width, row = loops_.row;
    grow(beliefs_, (items + cut.width) * row), grow(predictions_, items * row),
        grow(scales_, items * loops_.group);
    grow(exponents_, cut.width * loops_.group + kSpare);
    schedule_.plan(*task_, rows, episodes_, cut.width, cut.begin, cut.end);
    if (loops_.style != Style::kAlone) schedule_.sort_stages(rows.places());
    if (task_->evidence) read_evidence(cut, scoring);
    Segment<Real> segment = view(cut);
    if (!scoring) segment.exponents = nullptr;
    const Real* starts = cut.begin > 0 ? &saved_[cut.saved] : starts_;
    loops_.forward(segment, starts ? starts : rows.initial.data(), starts ? row : 0, going);
    return segment;
  }

  // Calls `visit(i, observation, turns, rows)` for each stretch of each episode of a segment. The
  // rows of its evidence are `turn_size(cut)` apart.
  template <class Visit>
  void each_stretch(const Cut& cut, Visit visit) {
    for (Size i = 0; i < cut.width; ++i) {
      const Size end = std::min<Size>(cut.end, episodes_[i].turns), offset = episodes_[i].offset;
      for (Size turn = std::max<Size>(cut.begin, offset > 0); turn < end; turn += kStretch)
        visit(i, offset + turn, int(std::min(kStretch, end - turn)), evidence(cut, turn, i));
    }
  }
  Real* evidence(const Cut& cut, Size turn, Size i) {
    return &evidence_[(((turn - cut.begin + 1) * channels_ - 1) * cut.width + i) * loops_.row];
  }
  Size turn_size(const Cut& cut) const { return channels_ * cut.width * loops_.row; }

  void read_evidence(const Cut& cut, bool scoring) {
    const Shape& shape = *task_->shape;
    const Size group = loops_.group;
    grow(evidence_, (cut.end - cut.begin + 3) * turn_size(cut));  // `transpose` rounds up
    lines_.assign(loops_.row * kStretch, 0);
    if (cut.begin == 0) std::fill_n(evidence(cut, 0, 0), cut.width * loops_.row, 1);  // for pieces
    each_stretch(cut, [&](Size i, Size turn, int turns, Real* own) {
      for (Size m = 0; m < group; ++m) {
        const Size at = task_->evidence_at(std::min(m, task_->models - 1), episodes_[i].index);
        const double shift =
            loops_.exponentiate(task_->evidence + at + turn, shape.evidence_line, int(shape.states),
                                turns, &lines_[m * kStretch], group * kStretch);
        if (scoring) shifts_[i * group + m] += shift;
      }
      loops_.transpose(lines_.data(), kStretch, loops_.row, turns, own, turn_size(cut));
    });
  }

  void write_posteriors(const Cut& cut) {
    const Shape& shape = *task_->shape;
    each_stretch(cut, [&](Size i, Size turn, int turns, const Real* posteriors) {
      loops_.transpose(posteriors, turn_size(cut), turns, loops_.row, lines_.data(), kStretch);
      for (Size m = 0; m < task_->models; ++m) {
        Real* to = task_->by_evidence + task_->evidence_at(m, episodes_[i].index) + turn;
        for (Size s = 0; s < shape.states; ++s)
          std::copy_n(&lines_[(s * loops_.group + m) * kStretch], turns,
                      to + s * shape.evidence_line);
      }
    });
  }

  void add_outer_products(const Segment<Real>& segment) {
    schedule_.each_matrix(rows.places(), [&](int place, const std::int32_t* items, int count) {
      for (int at = 0; at < count; at += kProducts) {
        loops_.add_outer_products(segment, items + at, std::min(kProducts, count - at),
                                  rows.gradients() + place * rows.matrices.size);
      }
    });
  }

  const Task<Real>* task_;
  Loops<Real> loops_;
  const Episode* episodes_;
  const Real* starts_;
  Size channels_, summed_;
  Schedule<Real> schedule_;
  std::vector<Cut> cuts_;
  std::vector<double> earlier_;  // the exponents of the segments so far
  std::vector<double> shifts_;
  Buffer<Real> evidence_, lines_;
  Buffer<Real> beliefs_, predictions_, scales_, saved_, exponents_, steepest_, largest_;
};

}  // namespace omle
