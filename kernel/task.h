// Runs one task: the fast pass over its blocks, then the exact pass where that cannot be trusted.
#pragma once

#include <cmath>
#include <vector>

#include "block.h"
#include "exact.h"

namespace omle {

// Its memory is kept between tasks, so that a small call allocates next to nothing.
template <class Real>
class Worker {
 public:
  void run(Task<Real>& task, const Loops<Real>& loops) {
    episodes_.clear();
    for (Size n = task.begin; n < task.end; ++n) {
      if (task.needs(n)) episodes_.push_back(static_cast<std::int32_t>(n));
    }
    auto longer = [&](Size a, Size b) { return task.episodes.steps(a) > task.episodes.steps(b); };
    if (!std::is_sorted(episodes_.begin(), episodes_.end(), longer)) {
      std::stable_sort(episodes_.begin(), episodes_.end(), longer);
    }
    untrusted_.assign(episodes_.size(), 0);
    // An episode that fails in the backward pass has already added to the gradient.
    if (!fast_pass(task, loops)) fast_pass(task, loops);
    if (task.gradient.initial) block_.rows.write_gradients();
    if (std::any_of(untrusted_.begin(), untrusted_.end(), [](int bits) { return bits != 0; }))
      exact_pass(task);
    if (block_.bytes() > kKeptBytes) *this = {};
  }

 private:
  static constexpr Size kKeptBytes = 1 << 25;

  // Returns whether the gradient holds trusted episodes only.
  bool fast_pass(Task<Real>& task, const Loops<Real>& loops) {
    block_.reset(task, loops);
    std::fill_n(task.totals, task.models, 0);
    // No message exceeds a scale over the least entry of a matrix, and none exceeds one over the
    // episode's probability. Either bound spares a call without a gradient the backward pass.
    const double likely = -std::log(kTrusted<Real>);
    bool clean = true;
    for (Size begin = 0, size = episodes_.size(); begin < size;) {
      const std::int32_t* episodes = &episodes_[begin];
      std::uint8_t* untrusted = &untrusted_[begin];
      const int count =
          int(std::min<Size>(block_.width_for(task.episodes.steps(*episodes)), size - begin));
      auto each = [&](auto visit) {
        for (int i = 0; i < count; ++i) {
          for (Size m = 0; m < task.models; ++m) visit(i, m);
        }
      };
      auto check = [&](bool added) {
        if (block_.all_below(kTrusted<Real>)) return;
        each([&](int i, Size m) {
          const bool fails =
              block_.largest(i, m) >= kTrusted<Real> && !std::isnan(block_.score(i, m));
          if (fails && added && !(untrusted[i] >> m & 1)) clean = false;
          untrusted[i] |= fails << m;
        });
      };

      block_.forward(episodes, count);
      check(false);
      bool backward = task.gradient.initial != nullptr;
      if (!backward && !(task.shape->channels.size() == 1 &&
                         block_.all_below(kTrusted<Real> * block_.rows.least_move))) {
        each([&](int i, Size m) { backward |= block_.score(i, m) < likely; });
      }
      if (backward) {
        block_.backward(
            [&](int i, Size m) { return untrusted[i] >> m & 1 ? 0 : task.weight(m, episodes[i]); });
        check(task.gradient.initial != nullptr);
      }
      each([&](int i, Size m) {
        if (!(untrusted[i] >> m & 1)) task.record(m, episodes[i], block_.score(i, m));
      });
      begin += count;
    }
    return clean;
  }

  void exact_pass(Task<Real>& task) {
    for (Size m = 0; m < task.models; ++m) {
      Exact<Real> exact(task, m);
      for (std::size_t i = 0; i < episodes_.size(); ++i) {
        if (untrusted_[i] >> m & 1) task.record(m, episodes_[i], exact.score(episodes_[i]));
      }
      exact.write_gradients();
    }
  }

  Block<Real> block_;
  std::vector<std::int32_t> episodes_;
  std::vector<std::uint8_t> untrusted_;  // for each of `episodes_`, a bit for each model
};

}  // namespace omle
