// The entry point that XLA calls. It checks the shapes, cuts the work into tasks and adds them up.
// omle_jax/inference/native.py describes the arrays.
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <memory>
#include <vector>

#include "task.h"
#include "threads.h"

namespace omle {
namespace {

namespace ffi = xla::ffi;
using Input = ffi::AnyBuffer;
using Output = ffi::Result<ffi::AnyBuffer>;

struct InstructionSet {
  const char* name;
  Loops<float> (*floats)(Size, Size, Style);
  Loops<double> (*doubles)(Size, Size, Style);

  auto chooser(float) const { return floats; }
  auto chooser(double) const { return doubles; }
};

// The widest that the processor has, unless OMLE_KERNEL names a narrower one.
const InstructionSet kInstructions = []() -> InstructionSet {
#ifdef OMLE_X86
  const char* setting = std::getenv("OMLE_KERNEL");
  auto asked = [&](const char* name) { return setting && std::strcmp(setting, name) == 0; };
  __builtin_cpu_init();
  if (!asked("portable") && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (!asked("avx2") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      return {"avx512", avx512::choose_loops<float>, avx512::choose_loops<double>};
    }
    return {"avx2", avx2::choose_loops<float>, avx2::choose_loops<double>};
  }
#endif
  return {"portable", portable::choose_loops<float>, portable::choose_loops<double>};
}();

// In vector operations, of which a core does a few in a nanosecond.
constexpr Size kLeastShare = 1'200'000, kLeastForThreads = 400'000;
constexpr Size kMostShares = 64;
constexpr Size kSampled = 512;        // episodes from which the work is judged
constexpr Size kKeptBytes = 1 << 25;  // of a thread's memory, between calls

struct Call {
  Shape shape;
  Size sets, table_sets, models, episodes;
  Input initial, first, transition, emission, evidence, first_codes, symbols, actions, steps,
      weights;
  Input totals, scores, by_initial, by_first, by_transition, by_emission, by_evidence;
};

// Short rows take tiles too if their transitions are not worth laying out, and runs if enough
// episodes share each one.
template <class Real>
Loops<Real> loops_for(const Call& call) {
  const Shape& shape = call.shape;
  const auto choose = kInstructions.chooser(Real{});
  const Loops<Real> loops = choose(shape.states, call.models, Style::kAlone);
  const Size length = call.actions.dimensions()[2], steps = call.episodes * length;
  if (seldom_used(shape, steps, 8)) return choose(shape.states, call.models, Style::kTiles);
  const bool shared = call.episodes * (1 + length / kPieceSteps[0]) >= 4 * shape.actions &&
                      steps_to_merge(shape, loops, length, steps) == 0;
  return shared ? choose(shape.states, call.models, Style::kRuns) : loops;
}

// Appends the tasks of one group of models, as shares of equal work, and returns that work. The
// shares follow from the sizes alone, so the result does not depend on the number of threads.
template <class Real>
Size add_shares(Task<Real> task, const Loops<Real>& loops, Size groups,
                std::vector<Task<Real>>& tasks) {
  const Shape& shape = *task.shape;
  auto cost = [&](Size n) { return task.needs(n) ? task.episodes.steps(n) + 2 : 0; };
  const Size count = task.end, stride = count / kSampled + 1, vectors = loops.row / loops.lanes;
  Size steps = 0, shares = 1;
  for (Size n = 0; n < count; n += stride) steps += cost(n);
  const Size work = steps * stride *
                    (3 * shape.states * vectors +
                     (20 + 10 * vectors) * (shape.channels.size() + (task.evidence ? 2 : 0)));
  // Each share has a gradient of its own and may lay out the tables, so the shares grow in size as
  // well as in number.
  const Size setup = (loops.style == Style::kTiles ? 4 : 50) * task.models * shape.size();
  while (shares < kMostShares &&
         2 * shares * std::max(setup, shares * groups * kLeastShare) <= work)
    shares *= 2;
  for (Size share = 1, n = 0, taken = 0; share <= shares; ++share) {
    task.begin = std::min(n, count);
    for (; n < count && taken * shares < steps * share; n += stride) taken += cost(n);
    task.end = share < shares ? std::min(n, count) : count;
    if (task.end > task.begin) tasks.push_back(task);
  }
  return work;
}

template <class Real>
ffi::Error run(ffi::ThreadPool& pool, const Call& call) {
  const Shape& shape = call.shape;
  auto data = [](const Input& array) { return static_cast<Real*>(array.untyped_data()); };
  const Tables<const Real> tables{data(call.initial), data(call.first), data(call.transition),
                                  data(call.emission)};
  const Tables<Real> gradient{data(call.by_initial), data(call.by_first), data(call.by_transition),
                              data(call.by_emission)};
  const bool wants_gradient = call.by_initial.element_count() > 0,
             wants_scores = call.scores.element_count() > 0;
  const Loops<Real> loops = loops_for<Real>(call);
  const Size groups = (call.models + loops.group - 1) / loops.group, count = call.episodes;
  const Size weighted = call.weights.dimensions()[1];

  std::vector<Task<Real>> tasks;
  std::vector<Size> owners;  // each task's first model, counted over all the sets
  Size work = 0;
  for (Size set = 0; set < call.sets; ++set) {
    auto of_set = [&](const Input& array) -> const void* {
      return static_cast<const char*>(array.untyped_data()) + array.size_bytes() / call.sets * set;
    };
    const Episodes episodes{
        of_set(call.first_codes),     of_set(call.symbols),
        of_set(call.actions),         static_cast<const std::int32_t*>(of_set(call.steps)),
        call.actions.dimensions()[2], Size(ffi::ByteWidth(call.actions.element_type()))};
    for (Size m = 0; m < call.models; m += loops.group) {
      const Size model = set * call.models + m;
      Task<Real> task{};
      task.shape = &shape, task.tables = tables.from(shape, call.table_sets > 1 ? model : m);
      task.models = std::min<Size>(loops.group, call.models - m);
      task.episodes = episodes, task.end = count;
      task.weights = data(call.weights) + (weighted > 1 ? model : set) * count;
      task.weight_stride = weighted > 1 ? count : 0;
      if (wants_scores) task.scores = data(call.scores) + model * count, task.score_stride = count;
      if (wants_gradient) task.gradient = gradient.from(shape, model);
      if (const Size size = shape.states * shape.evidence_line; size > 0) {
        task.evidence = data(call.evidence) + (call.table_sets > 1 ? model : m) * size;
        if (wants_gradient) task.by_evidence = data(call.by_evidence) + model * size;
      }
      work += add_shares(task, loops, groups, tasks);
      owners.resize(tasks.size(), model);
    }
  }

  std::vector<std::unique_ptr<Real[]>> spares(tasks.size());
  const Size helpers =
      work < kLeastForThreads ? 0 : std::min<Size>(pool.num_threads(), tasks.size()) - 1;
  const bool succeeded = run_all(pool, helpers, tasks.size(), [&](Size index) {
    Task<Real>& task = tasks[index];
    if (wants_gradient && task.begin > 0) {
      spares[index].reset(new Real[task.models * shape.size()]);
      task.gradient = Tables<Real>::within(spares[index].get(), shape, task.models);
    }
    static thread_local std::unique_ptr<Worker<Real>> kept;
    auto worker = kept ? std::move(kept) : std::make_unique<Worker<Real>>();
    worker->run(task, loops);
    if (worker->bytes() < kKeptBytes) kept = std::move(worker);
  });
  if (!succeeded) return {ffi::ErrorCode::kResourceExhausted, "the likelihood ran out of memory"};

  std::vector<double> totals(call.sets * call.models);
  for (std::size_t index = 0; index < tasks.size(); ++index) {
    const Task<Real>& task = tasks[index];
    for (Size m = 0; m < task.models; ++m) totals[owners[index] + m] += task.totals[m];
    if (!spares[index]) continue;
    gradient.from(shape, owners[index])
        .zip(task.gradient, shape, task.models, [](Real& sum, Real part) { sum += part; });
  }
  std::copy(totals.begin(), totals.end(), data(call.totals));
  return ffi::Error::Success();
}

// Six numbers a channel: the sizes of its parts, and then their radices.
std::vector<Channel> read_channels(ffi::Span<const Size> numbers, Size columns) {
  std::vector<Channel> channels;
  Size column = 0, code = 0;
  for (const Size* n = numbers.begin(); n + 6 <= numbers.end(); n += 6) {
    if (*std::min_element(n, n + 6) < 1) return {};
    channels.push_back({{n[0], n[1], n[2]}, {n[3], n[4], n[5]}, column, code});
    column += channels.back().columns(), code += channels.back().blank() + 1;
  }
  return column == columns ? channels : std::vector<Channel>{};
}

bool consistent(const Call& c) {
  const Shape& s = c.shape;
  auto is = [](const Input& array, ffi::DataType type, std::initializer_list<Size> sizes) {
    const auto actual = array.dimensions();
    return array.element_type() == type &&
           std::equal(actual.begin(), actual.end(), sizes.begin(), sizes.end());
  };
  const ffi::DataType real = c.initial.element_type(), integer = c.actions.element_type();
  auto are_tables = [&](const Input& initial, const Input& first, const Input& transition,
                        const Input& emission, Size sets, Size models) {
    return is(initial, real, {sets, models, s.states}) &&
           is(first, real, {sets, models, s.states, s.first_columns}) &&
           is(transition, real, {sets, models, s.steps, s.actions, s.states, s.states}) &&
           is(emission, real,
              {sets, models, s.emission_steps, s.emission_actions, s.origins, s.states, s.columns});
  };
  const Size channels = s.channels.size(), length = c.actions.dimensions()[2];
  return (real == ffi::F32 || real == ffi::F64) &&
         (integer == ffi::S8 || integer == ffi::S16 || integer == ffi::S32) &&
         std::min({c.episodes, channels, s.transition_size(), s.emission_size()}) > 0 &&
         Size(s.first_channels.size()) == channels &&
         (s.origins == 1 || (s.origins == s.states && channels == 1)) &&
         (s.emission_actions == 1 || s.emission_actions == s.actions) &&
         are_tables(c.initial, c.first, c.transition, c.emission, c.table_sets == 1 ? 1 : c.sets,
                    c.models) &&
         are_tables(c.by_initial, c.by_first, c.by_transition, c.by_emission, c.sets,
                    c.by_initial.element_count() ? c.models : 0) &&
         (s.evidence_line == 0 ||
          (is(c.evidence, real, {c.table_sets, c.models, s.states, c.episodes, length + 1}) &&
           is(c.by_evidence, real,
              {c.sets, c.by_initial.element_count() ? c.models : 0, s.states, c.episodes,
               length + 1}))) &&
         is(c.first_codes, integer, {c.sets, c.episodes, channels}) &&
         is(c.symbols, integer, {c.sets, c.episodes, length, channels}) &&
         is(c.actions, integer, {c.sets, c.episodes, length}) &&
         is(c.steps, ffi::S32, {c.sets, c.episodes}) &&
         (is(c.weights, real, {c.sets, 1, c.episodes}) ||
          is(c.weights, real, {c.sets, c.models, c.episodes})) &&
         is(c.totals, real, {c.sets, c.models}) &&
         is(c.scores, real, {c.sets, c.models, c.scores.element_count() ? c.episodes : 0});
}

ffi::Error likelihood(ffi::ThreadPool pool, ffi::Span<const Size> first_channels,
                      ffi::Span<const Size> channels, Input initial, Input first, Input transition,
                      Input emission, Input evidence, Input first_codes, Input symbols,
                      Input actions, Input steps, Input weights, Output totals, Output scores,
                      Output by_initial, Output by_first, Output by_transition, Output by_emission,
                      Output by_evidence) {
  const auto f = first.dimensions(), t = transition.dimensions(), e = emission.dimensions(),
             a = actions.dimensions();
  if (f.size() == 4 && t.size() == 6 && e.size() == 7 && a.size() == 3) {
    const Call call{
        {f[2], f[3], t[2], t[3], e[2], e[3], e[4], e[6], read_channels(first_channels, f[3]),
         read_channels(channels, e[6]), evidence.element_count() ? a[1] * (a[2] + 1) : 0},
        a[0],
        f[0],
        f[1],
        a[1],
        initial,
        first,
        transition,
        emission,
        evidence,
        first_codes,
        symbols,
        actions,
        steps,
        weights,
        *totals,
        *scores,
        *by_initial,
        *by_first,
        *by_transition,
        *by_emission,
        *by_evidence};
    if (consistent(call))
      return first.element_type() == ffi::F32 ? run<float>(pool, call) : run<double>(pool, call);
  }
  return ffi::Error::InvalidArgument("the likelihood's arrays do not match in shape or type");
}

}  // namespace
}  // namespace omle

#pragma GCC visibility push(default)

extern "C" const char* omle_instructions() { return omle::kInstructions.name; }

// clang-format off
XLA_FFI_DEFINE_HANDLER_SYMBOL(omle_likelihood, omle::likelihood,
    xla::ffi::Ffi::Bind().Ctx<xla::ffi::ThreadPool>()
        .Attr<xla::ffi::Span<const omle::Size>>("first_channels")
        .Attr<xla::ffi::Span<const omle::Size>>("channels")
        .Arg<omle::Input>().Arg<omle::Input>().Arg<omle::Input>().Arg<omle::Input>()  // tables
        .Arg<omle::Input>()                                                           // evidence
        .Arg<omle::Input>().Arg<omle::Input>().Arg<omle::Input>().Arg<omle::Input>()  // episodes
        .Arg<omle::Input>()                                                           // weights
        .Ret<omle::Input>().Ret<omle::Input>()                                        // totals, scores
        .Ret<omle::Input>().Ret<omle::Input>().Ret<omle::Input>().Ret<omle::Input>()  // gradient
        .Ret<omle::Input>());
// clang-format on

#pragma GCC visibility pop
