// What each episode of a block does at each stage: the places of its matrix and its emission row.
//
// Time is counted in turns. Turn 0 is the first observation, and each later one is a step, or as
// many steps as an operator covers. A turn has a stage for each channel.
#pragma once

#include <numeric>
#include <utility>
#include <vector>

#include "rows.h"

namespace omle {

struct Episode {
  std::int32_t index, steps, turns;
  std::int32_t offset = 0;  // for a piece, the steps before it; it then has no first observation
};

template <class Real>
class Schedule {
 public:
  std::vector<Stage> stages;
  std::vector<std::int32_t> matrix, emission, order, run_ends, ends;  // as in `Segment`

  // Plans the turns from `begin` to `end` of some episodes, which come longest first.
  void plan(const Task<Real>& task, Rows<Real>& rows, const Episode* episodes, int width,
            Size begin, Size end) {
    const Size channels = task.shape->channels.size();
    width_ = width, stages.resize((end - begin) * channels);
    grow(matrix, stages.size() * width), grow(emission, stages.size() * width), grow(ends, width);
    for (Size turn = begin, k = 0, live = width; turn < end; ++turn) {
      while (episodes[live - 1].turns <= turn) --live;
      for (Size c = 0; c < channels; ++c)
        stages[k++] = {int(live), turn > 0 && c == 0, turn == 0 || !rows.merged,
                       task.evidence && c + 1 == channels};
    }
    for (int i = 0; i < width; ++i)
      ends[i] = int((std::min<Size>(episodes[i].turns, end) - begin) * channels);
    task.episodes.typed([&](auto* first, auto* symbols, auto* actions) {
      if (begin == 0) find_first(task, rows, episodes, first);
      if (rows.merged)
        find_operators(task, rows, episodes, begin, end, symbols, actions);
      else
        find_steps(task, rows, episodes, begin, end, symbols, actions);
    });
  }

  // Fills `order` with each stage's episodes, by matrix, and `run_ends`.
  void sort_stages(Size matrices) {
    grow(order, stages.size() * width_), grow(run_ends, order.size());
    for (Size k = 0; k < Size(stages.size()); ++k) {
      if (matrices == 1) {
        std::iota(&order[k * width_], &order[k * width_] + width_, 0);
        run_ends[k * width_] = stages[k].live;
        continue;
      }
      sort(k, k + 1, matrices, &order[k * width_]);
      for (std::size_t i = 0; i < used_.size(); ++i)
        run_ends[k * width_ + starts_[i]] = starts_[i + 1];
    }
  }

  // Calls `visit(matrix, items, count)` for each matrix that is used. It overwrites `order`.
  template <class Visit>
  void each_matrix(Size matrices, Visit visit) {
    sort(0, stages.size(), matrices, order.data());
    for (std::size_t i = 0; i < used_.size(); ++i)
      visit(used_[i], &order[starts_[i]], starts_[i + 1] - starts_[i]);
  }

 private:
  template <class Integer>
  void find_first(const Task<Real>& task, Rows<Real>& rows, const Episode* episodes,
                  const Integer* first) {
    const Size channels = task.shape->channels.size(), width = width_;
    const std::int32_t* places = rows.emissions.places.data();
    for (Size c = 0; c < channels; ++c) {
      const Size start = task.shape->first_channels[c].code,
                 blank = task.shape->first_channels[c].blank();
      for (Size i = 0; i < width; ++i) {
        const Size key =
            start +
            (episodes[i].offset ? blank : at_most(first[episodes[i].index * channels + c], blank));
        emission[c * width + i] = places[key] < 0 ? rows.build_emission(key) : places[key];
      }
    }
  }

  // The number of steps in an operator becomes a constant, so that the loop over them unrolls.
  template <Size kMerged = kMostMerged, class Integer>
  __attribute__((noinline)) void find_operators(const Task<Real>& task, Rows<Real>& rows,
                                                const Episode* episodes, Size begin, Size end,
                                                const Integer* symbols, const Integer* actions) {
    if constexpr (kMerged > 1) {
      if (rows.merged < kMerged)
        return find_operators<kMerged - 1>(task, rows, episodes, begin, end, symbols, actions);
    }
    const Shape& shape = *task.shape;
    const Size width = width_, base = rows.base, codes = shape.codes(),
               length = task.episodes.length;
    const Size last_action = shape.actions - 1, last_step = shape.longest() - 1,
               from = std::max<Size>(begin, 1);
    const std::int32_t* places = rows.matrices.places.data();
    for (Size i = 0; i < width; ++i) {
      const Integer *seen = symbols + episodes[i].index * length + episodes[i].offset,
                    *taken = actions + episodes[i].index * length + episodes[i].offset;
      const Size stop = std::min<Size>(episodes[i].steps, (end - 1) * kMerged);
      std::int32_t* out = matrix.data() + (from - begin) * width + i;
      for (Size step = (from - 1) * kMerged; step < stop; step += kMerged, out += width) {
        Size key = 0;
        for (Size k = 0; k < kMerged && step + k < stop; ++k) {
          key = key * base + at_most(seen[step + k], codes - 1) + 1;
          if (last_action > 0) key += at_most(taken[step + k], last_action) * codes;
        }
        if (kMerged == 1) key += std::min(step, last_step) * (last_action + 1) * codes;
        *out = places[key] < 0 ? rows.build_matrix(key) : places[key];
      }
    }
  }

  template <class Integer>
  void find_steps(const Task<Real>& task, Rows<Real>& rows, const Episode* episodes, Size begin,
                  Size end, const Integer* symbols, const Integer* actions) {
    const Shape& shape = *task.shape;
    const Size width = width_, channels = shape.channels.size(), codes = shape.codes(),
               from = std::max<Size>(begin, 1);
    const Size last_action = shape.actions - 1, last_move = shape.steps - 1,
               last_emission = shape.emission_steps - 1;
    const Size by_step = shape.emission_actions * codes,
               by_action = shape.emission_actions > 1 ? codes : 0;
    const std::int32_t *matrices = rows.matrices.places.data(),
                       *emissions = rows.emissions.places.data();
    for (Size i = 0; i < width; ++i) {
      const Size start = episodes[i].index * task.episodes.length + episodes[i].offset,
                 stop = std::min<Size>(episodes[i].steps, end - 1);
      for (Size c = 0; c < channels; ++c) {
        const Size first = shape.first_codes() + shape.channels[c].code,
                   blank = shape.channels[c].blank();
        const Size item = ((from - begin) * channels + c) * width + i;
        std::int32_t *own_emission = emission.data() + item, *own_matrix = matrix.data() + item;
        const Integer *taken = actions + start, *seen = symbols + start * channels + c;
        auto find = [&](auto stationary) {
          for (Size step = from - 1, at = 0; step < stop; ++step, at += channels * width) {
            const Size action = at_most(taken[step], last_action);
            Size row = first + action * by_action + at_most(seen[step * channels], blank),
                 move = action;
            if (!stationary) {
              row += std::min(step, last_emission) * by_step;
              move += std::min(step, last_move) * (last_action + 1);
            }
            own_emission[at] = emissions[row] < 0 ? rows.build_emission(row) : emissions[row];
            own_matrix[at] = matrices[move] < 0 ? rows.build_matrix(move) : matrices[move];
          }
        };
        shape.longest() == 1 ? find(std::true_type{}) : find(std::false_type{});
      }
    }
  }

  // A counting sort of some stages' items, counted from the first of those stages. Its cost does
  // not grow with the matrices that they do not use.
  void sort(Size begin, Size end, Size matrices, std::int32_t* sorted) {
    auto each_item = [&, width = width_](auto visit) {
      for (Size k = begin; k < end; ++k) {
        const std::int32_t *own = &matrix[k * width], offset = int((k - begin) * width);
        for (int i = 0, live = stages[k].moves ? stages[k].live : 0; i < live; ++i)
          visit(own[i], offset + i);
      }
    };
    grow(counts_, matrices), used_.clear(), starts_.assign(1, 0);
    std::int32_t* counts = counts_.data();
    each_item([&](int place, int) {
      if (counts[place]++ == 0) used_.push_back(int{place});
    });
    for (int place : used_)
      starts_.push_back(starts_.back() + std::exchange(counts[place], starts_.back()));
    each_item([&](int place, int item) { sorted[counts[place]++] = item; });
    for (int place : used_) counts_[place] = 0;
  }

  Size width_;
  std::vector<std::int32_t> counts_, used_, starts_;
};

}  // namespace omle
