// Runs one task: the fast pass over its blocks, then the exact pass where that cannot be trusted.
#pragma once

#include <cmath>
#include <vector>

#include "block.h"
#include "exact.h"
#include "pieces.h"

namespace omle {

// Its memory is kept between tasks, so that a small call allocates next to nothing.
template <class Real>
class Worker {
 public:
  void run(Task<Real>& task, const Loops<Real>& loops) {
    const Size steps = list_episodes(task);
    untrusted_.assign(episodes_.size(), 0), tries_ = untrusted_, any_untrusted_ = false;
    if (task.by_evidence) clear_unused_posteriors(task);
    // An episode that fails in the backward pass, or as pieces, has already added to the gradient.
    for (bool clean = false; !clean;) clean = fast_pass(task, loops, steps);
    if (task.gradient.initial) block_.rows.write_gradients();
    for (Size m = 0; any_untrusted_ && m < task.models; ++m) exact_pass(task, m);
  }

  Size bytes() const { return block_.bytes() + episodes_.size() * sizeof(Episode); }

 private:
  static constexpr Size kFew = 8;  // episodes of like length, which are enough to fill a block

  // Lists the episodes that are needed, longest first, and returns their number of steps.
  Size list_episodes(const Task<Real> task) {
    Size count = 0, total = 0;
    episodes_.resize(task.end - task.begin);
    for (Size n = task.begin; n < task.end; ++n) {
      if (!task.needs(n)) continue;
      episodes_[count++] = {std::int32_t(n), std::int32_t(task.episodes.steps(n)), 0};
      total += task.episodes.steps(n);
    }
    episodes_.resize(count);
    auto longer = [](const Episode& a, const Episode& b) { return a.steps > b.steps; };
    if (!std::is_sorted(episodes_.begin(), episodes_.end(), longer))
      std::stable_sort(episodes_.begin(), episodes_.end(), longer);
    return total;
  }

  static void clear_unused_posteriors(const Task<Real>& task) {
    for (Size n = task.begin; n < task.end; ++n) {
      const Size used = task.needs(n) ? task.episodes.steps(n) + 1 : 0;
      for (Size line = 0; line < task.models * task.shape->states; ++line) {
        Real* own = task.by_evidence + task.evidence_at(0, n) + line * task.shape->evidence_line;
        std::fill(own + used, own + task.episodes.length + 1, 0);
      }
    }
  }

  // Returns whether the gradient holds trusted episodes only.
  bool fast_pass(Task<Real>& task, const Loops<Real>& loops, Size steps) {
    if (task.gradient.initial) task.gradient.clear(*task.shape, task.models);
    block_.reset(task, loops, steps);
    std::fill_n(task.totals, task.models, 0);
    Episode last{0, -1, 0};
    for (Episode& episode : episodes_) {
      if (episode.steps != last.steps) last = {0, episode.steps, block_.turns_for(episode.steps)};
      episode.turns = last.turns;
    }
    const Size size = episodes_.size(), group = loops.group;
    bool clean = true;
    for (Size begin = 0, count; begin < size; begin += count) {
      const Episode* episodes = &episodes_[begin];
      std::uint8_t* untrusted = &untrusted_[begin];
      const bool alone = begin + kFew > size || episodes[kFew - 1].steps < episodes->steps / 2;
      if (alone && !*untrusted && Pieces<Real>::suit(*task.shape, episodes->steps, tries_[begin])) {
        count = 1;
        if (!pieces_.run(task, loops, block_, *episodes, tries_[begin]))
          ++tries_[begin], clean = false;
        for (Size m = 0; m < task.models; ++m)
          task.totals[m] += task.record(m, episodes->index, pieces_.scores[m]);
        continue;
      }
      count = std::min<Size>(block_.width_for(episodes->turns), size - begin);
      block_.forward(episodes, int(count));
      find_untrusted(task, group, count, untrusted);
      if (task.gradient.initial || !bounded(task, group, count)) {
        for (Size m = 0; m < group; ++m) {
          const Real* weights = task.weights + std::min(m, task.models - 1) * task.weight_stride;
          Real* own = &block_.weights[m];
          for (Size i = 0; i < count; ++i)
            own[i * group] = untrusted[i] >> m & 1 ? 0 : weights[episodes[i].index];
        }
        block_.backward();
        if (find_untrusted(task, group, count, untrusted) && task.gradient.initial) clean = false;
      }
      for (Size m = 0; m < task.models; ++m) {
        const Real* scores = &block_.scores[m];
        double total = 0;
        for (Size i = 0; i < count; ++i) {
          if (!(untrusted[i] >> m & 1))
            total += task.record(m, episodes[i].index, scores[i * group] + block_.shift(i, m));
        }
        task.totals[m] += total;
      }
    }
    return clean;
  }

  // Whether the block's messages are small without being computed: none exceeds a scale over the
  // least chance of a move, and none exceeds one over the episode's probability.
  bool bounded(const Task<Real>& task, Size group, Size count) const {
    if (task.shape->channels.size() == 1 && !task.evidence &&
        block_.all_below(kTrusted<Real> * block_.rows.least_move))
      return true;
    const Real likely = -std::log(kTrusted<Real>);
    return std::none_of(&block_.scores[0], &block_.scores[0] + count * group,
                        [&](Real score) { return score < likely; });
  }

  // Marks the block's episodes whose scales or messages are too large. Returns whether any is new.
  bool find_untrusted(const Task<Real>& task, Size group, Size count, std::uint8_t* untrusted) {
    if (block_.all_below(kTrusted<Real>)) return false;
    bool found = false;
    for (int i = 0; i < count; ++i) {
      for (Size m = 0; m < task.models; ++m) {
        if (untrusted[i] >> m & 1 || block_.below(kTrusted<Real>, i, m) ||
            std::isnan(block_.scores[i * group + m]))
          continue;
        untrusted[i] |= 1 << m, found = any_untrusted_ = true;
      }
    }
    return found;
  }

  void exact_pass(Task<Real>& task, Size model) {
    Exact<Real> exact(task, model);
    for (std::size_t i = 0; i < episodes_.size(); ++i) {
      const Size n = episodes_[i].index;
      if (untrusted_[i] >> model & 1) task.totals[model] += task.record(model, n, exact.score(n));
    }
    exact.write_gradients();
  }

  Block<Real> block_;
  Pieces<Real> pieces_;
  std::vector<Episode> episodes_;
  std::vector<std::uint8_t> untrusted_;  // for each of `episodes_`, a bit for each model
  std::vector<std::uint8_t> tries_;      // for each, how often it has failed as pieces
  bool any_untrusted_;
};

}  // namespace omle
