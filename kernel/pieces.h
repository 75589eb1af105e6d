// One long episode as pieces that advance side by side.
//
// Most chains forget. So the belief at a join is guessed from a short run-up to it, and the message
// from a short run after it. The guesses count only if each agrees, state by state and up to
// rounding, with what the whole piece on its other side then gives.
#pragma once

#include <cmath>
#include <vector>

#include "block.h"

namespace omle {

// The steps of a piece at each try, of which a run-up has a sixteenth in float32.
constexpr Size kPieceSteps[] = {2048, 16384};

template <class Real>
class Pieces {
 public:
  double scores[8];

  static bool suit(const Shape& shape, Size steps, int tries) {
    return tries < 2 && shape.longest() == 1 && steps >= 4 * kPieceSteps[tries];
  }

  // Fills `scores` and adds to the block's gradient. If it returns false, both are spoilt.
  bool run(const Task<Real>& task, const Loops<Real>& loops, Block<Real>& block, Episode whole,
           int tries) {
    const Size size = kPieceSteps[tries], run_up = size / 64 * sizeof(Real), row = loops.row;
    const Size count = (whole.steps + size - 1) / size;
    block_ = &block, whole_ = whole, states_ = task.shape->states, group_ = loops.group;
    beliefs_.assign((count + 1) * row, 0), messages_.assign((count + 1) * row, 0);
    for (Size k = 0; k <= count; ++k) std::fill_n(&messages_[k * row], states_ * group_, 1);
    std::copy_n(block.rows.initial.data(), row, beliefs_.data());

    in_blocks(1, count, size, -run_up, run_up, [&](Size k, int width) {
      block.forward(pieces_.data(), width, &messages_[k * row]);
      for (int i = 0; i < width; ++i) normalise(&block.last[i * row], &beliefs_[(k + i) * row]);
      return true;
    });
    in_blocks(1, count, size, 0, run_up, [&](Size k, int width) {
      block.forward(pieces_.data(), width, &messages_[k * row]);
      std::fill_n(block.weights.data(), width * group_, 0), block.backward();
      for (int i = 0; i < width; ++i)
        normalise(&block.messages[i * row], &messages_[(k + i) * row]);
      return true;
    });

    std::fill_n(scores, group_, 0);
    return in_blocks(0, count, size, 0, size, [&](Size k, int width) {
      block.forward(pieces_.data(), width, &beliefs_[k * row]);
      for (int i = 0; i < width; ++i) {
        const Size next = (k + i + 1) * row;
        if (k + i + 1 < count && !agrees(&block.last[i * row], &beliefs_[next])) return false;
        for (Size m = 0; m < group_; ++m) {
          scores[m] += block.scores[i * group_ + m] + block.shift(i, m);
          block.weights[i * group_ + m] = task.weight(std::min(m, task.models - 1), whole.index);
        }
        end_with(&messages_[next], &block.last[i * row], &block.messages[i * row]);
      }
      block.backward();
      for (int i = k == 0; i < width; ++i) {
        if (!agrees(&block.messages[i * row], &messages_[(k + i) * row])) return false;
      }
      for (Size j = 0; k == 0 && j < states_ * group_; ++j)
        block.rows.initial_gradient[j] += block.weights[j % group_] * block.messages[j];
      return block.all_below(kTrusted<Real>);
    });
  }

 private:
  static constexpr Real kTolerance = 64 * std::numeric_limits<Real>::epsilon();
  // A difference that underflow could have made, and which the messages' check therefore covers.
  static constexpr Real kSlack = std::numeric_limits<Real>::min() * Real{0x1p18};

  // Lists `steps` steps from `shift` past each join, and calls `visit(join, width)` for each block
  // of them while it returns true.
  template <class Visit>
  bool in_blocks(Size join, Size count, Size size, Size shift, Size steps, Visit visit) {
    for (int width; join < count; join += width) {
      width = int(std::min<Size>(block_->width_for(block_->turns_for(steps)), count - join));
      pieces_.clear();
      for (Size at = join * size + shift; Size(pieces_.size()) < width; at += size) {
        const auto own = std::int32_t(std::min(steps, whole_.steps - at));
        pieces_.push_back({whole_.index, own, block_->turns_for(own), std::int32_t(at)});
      }
      if (!visit(join, width)) return false;
    }
    return true;
  }

  double sum(const Real* row, Size model) const {
    double total = 0;
    for (Size s = 0; s < states_; ++s) total += row[s * group_ + model];
    return total;
  }

  void normalise(const Real* from, Real* to) const {
    for (Size m = 0; m < group_; ++m) {
      const double scale = 1 / sum(from, m);
      for (Size j = m; j < states_ * group_; j += group_) to[j] = Real(from[j] * scale);
    }
  }

  bool agrees(const Real* found, const Real* guess) const {
    for (Size m = 0; m < group_; ++m) {
      const double scale = 1 / sum(found, m);
      for (Size j = m; j < states_ * group_; j += group_) {
        if (!(std::abs(found[j] * scale - guess[j]) <= kTolerance * guess[j] + kSlack))
          return false;
      }
    }
    return true;
  }

  // The guess as a message to `belief`: an upper bound, whose product with it is 1.
  void end_with(const Real* guess, const Real* belief, Real* message) const {
    for (Size m = 0; m < group_; ++m) {
      double total = 0;
      for (Size j = m; j < states_ * group_; j += group_) total += double{belief[j]} * guess[j];
      for (Size j = m; j < states_ * group_; j += group_)
        message[j] = Real(std::fmin((guess[j] + kSlack) / total, 4 * kTrusted<Real>));
    }
  }

  Block<Real>* block_;
  Episode whole_;
  Size states_, group_;
  std::vector<Episode> pieces_;
  Buffer<Real> beliefs_, messages_;  // a row for each join: the guesses, which sum to 1
};

}  // namespace omle
