// Runs tasks on XLA's thread pool, with the same floating-point rules on every thread.
#pragma once

#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

#include "loops.h"
#include "xla/ffi/api/ffi.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace omle {

// While one lives, subnormal inputs are read as they are. x86 still flushes subnormal results,
// which are slow there. No answer depends on the flushing.
class FlushedResults {
 public:
#ifdef __x86_64__
  FlushedResults() { _mm_setcsr((saved_ | kFlushResults) & ~kFlushInputs); }
  ~FlushedResults() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kFlushResults = 0x8000, kFlushInputs = 0x40;
  const unsigned saved_ = _mm_getcsr();
#else
  FlushedResults() { std::fegetenv(&saved_), std::fesetenv(FE_DFL_ENV); }
  ~FlushedResults() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
#endif
};

// Calls `run(0)` to `run(count - 1)`, and returns false if memory ran out. The caller works too
// and waits only for tasks that have begun, so a busy pool cannot stall it.
template <class Run>
bool run_all(xla::ffi::ThreadPool& pool, Size helpers, Size count, const Run& run) {
  struct Progress {
    std::atomic<Size> begun{0}, done{0};
    std::atomic<bool> succeeded{true};
    std::mutex mutex;
    std::condition_variable finished;
  };
  const auto progress = std::make_shared<Progress>();
  auto work = [progress, count, run = &run] {
    [[maybe_unused]] const FlushedResults flushed;
    for (Size task; (task = progress->begun++) < count;) {
      try {
        (*run)(task);
      } catch (const std::bad_alloc&) {
        progress->succeeded = false;
      }
      if (++progress->done == count) {
        const std::lock_guard<std::mutex> lock(progress->mutex);
        progress->finished.notify_one();
      }
    }
  };
  for (Size i = 0; i < helpers; ++i) pool.Schedule(decltype(work)(work));
  work();
  // Waking from sleep takes as long as a small task.
  const auto patience = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
  while (progress->done < count && std::chrono::steady_clock::now() < patience)
    std::this_thread::yield();
  std::unique_lock<std::mutex> lock(progress->mutex);
  progress->finished.wait(lock, [&] { return progress->done == count; });
  return progress->succeeded;
}

}  // namespace omle
