// What the vector loops take. They are compiled once for each instruction set, so they see only
// plain pointers: an inline function shared with other code could be linked in the wrong form.
//
// A row holds a number for each state and each of a group of models, with the models varying
// fastest, padded to whole vectors. A matrix is a row for each state.
//
// An episode is a chain of stages. A stage may multiply the belief by a matrix, may multiply it by
// an emission row, and then rescales it by a power of two. A step has a stage for each channel,
// unless its emission is part of the matrix; then a stage may cover several steps. A step's last
// stage also multiplies by its row of evidence, if there is any.
#pragma once

#include <cstdint>
#include <limits>

namespace omle {

using Size = std::int64_t;

constexpr double kLog2 = 0.6931471805599453;

// Underflow loses at most the smallest normal number from a belief, and the backward message says
// what that loss is worth. While every message is below kTrusted, it is far below rounding error.
template <class Real>
constexpr Real kTrusted = Real{0x1p-42} / std::numeric_limits<Real>::min();

// How the episodes of a stage are multiplied by their matrices: each alone, or sorted so that those
// that share one go together. Runs are for rows of one vector, and tiles for any.
enum class Style { kAlone, kRuns, kTiles };

struct Stage {
  int live;  // episodes that have not ended, which come first
  bool moves, emits, observes;
};

// Some consecutive stages of a block of episodes. Episode i at stage k is item k * width + i.
template <class Real>
struct Segment {
  int states, row, width, count;
  Size matrix_size, stride;  // of a matrix, and between its rows
  const Stage* stages;

  // By item.
  const std::int32_t* matrix;
  const std::int32_t* emission;
  const std::int32_t* order;     // a stage's episodes, sorted by matrix, unless each is alone
  const std::int32_t* run_ends;  // where a matrix's episodes begin in that order, where they end
  Real* evidence;                // a row: probabilities; later, the gradient by their logarithms
  Real* beliefs;                 // a row: the belief before the stage
  Real* predictions;  // a row: that times the matrix; later, the gradient of that product
  Real* scales;       // a number for each model

  // By episode.
  const std::int32_t* ends;  // its number of stages here
  Real* messages;            // a row
  Real* weights;             // a number for each model
  Real* scores;              // a number for each model
  Real* exponents;  // for each model: the base-2 logarithm of all that rescaling has divided by
  Real* steepest;   // for each model: the largest scale
  Real* largest;    // a vector: the largest message

  // By the indices in `matrix` and `emission`. Tiles can do without transposes.
  const Real *matrices, *transposes, *emissions;
  Real *matrix_gradients, *emission_gradients;
};

template <class Real>
struct Loops {
  int group;  // models in a row
  int lanes;  // numbers in a vector
  int row;    // numbers in a row
  Style style;

  // Starts from the rows `start`, which are `stride` apart. Episodes from `going` on end here, and
  // get a score and their first backward message. If none does, `exponents` may be null.
  void (*forward)(const Segment<Real>&, const Real* start, Size stride, int going);
  // Adds to the gradients, but for those of tiles' matrices, and to that of `start` unless it is
  // null.
  void (*backward)(const Segment<Real>&, Real* start_gradient);
  // For tiles: adds the outer products of some items' beliefs and product gradients to one matrix.
  void (*add_outer_products)(const Segment<Real>&, const std::int32_t* items, int count,
                             Real* matrix);
  // For episodes alone: sum += left × right.
  void (*add_matrix_product)(const Real* left, const Real* right, int states, Real* sum);

  // Fills a line for each state from logarithms that are `stride` apart, with each step's largest
  // made 1. Returns the sum of the logarithms that this divides by. Lines are whole vectors.
  double (*exponentiate)(const Real* logs, Size stride, int states, int steps, Real* lines,
                         Size line_stride);
  // Of whole squares of 16 bytes a side, so it rounds both sizes up.
  void (*transpose)(const Real* from, Size from_stride, int rows, int columns, Real* to,
                    Size to_stride);
};

// The loops that suit so many states and models, in each instruction set. The style is a wish,
// which counts for one model with few states.
#define OMLE_DECLARE_LOOPS(name)                                   \
  namespace name {                                                 \
  template <class Real>                                            \
  Loops<Real> choose_loops(Size states, Size models, Style style); \
  }
OMLE_DECLARE_LOOPS(portable)
OMLE_DECLARE_LOOPS(avx2)
OMLE_DECLARE_LOOPS(avx512)

}  // namespace omle
