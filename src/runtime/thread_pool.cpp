#include "runtime/thread_pool.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace tw::runtime {
namespace {

/// Enough that uneven blocks even out, and few enough that each range streams through memory.
constexpr int64_t kRangesPerThread = 16;

struct Job {
  Callback<void(int64_t, int64_t)> body;
  int64_t count;
  int64_t step;
  std::atomic<int64_t> next = 0;
  int helpers = 0;  ///< Guarded by the pool's mutex.

  bool has_work() const { return next < count; }
  void work() {
    for (int64_t first = next.fetch_add(step); first < count; first = next.fetch_add(step)) {
      body(first, std::min(first + step, count));
    }
  }
};

class Pool {
 public:
  /// A forked child has none of its parent's threads, so it starts a pool of its own. Pools are never destroyed.
  static Pool& get() {
    static std::atomic<Pool*> current = nullptr;
    Pool* pool = current;
    if (pool != nullptr && pool->process_ == getpid()) return *pool;
    auto fresh = std::make_unique<Pool>();
    if (!current.compare_exchange_strong(pool, fresh.get())) return *pool;
    pool = fresh.release();
    for (int i = 1; i < pool->threads_; ++i) std::thread([pool] { pool->help(); }).detach();
    return *pool;
  }

  void run(int64_t count, Callback<void(int64_t, int64_t)> body) {
    Job job{body, count, std::max<int64_t>(1, count / (threads_ * kRangesPerThread))};
    std::unique_lock lock(mutex_);
    jobs_.push_back(&job);
    lock.unlock();
    posted_.notify_all();
    job.work();
    lock.lock();
    std::erase(jobs_, &job);
    finished_.wait(lock, [&] { return job.helpers == 0; });
  }

 private:
  void help() {
    std::unique_lock lock(mutex_);
    for (;;) {
      const auto open = std::find_if(jobs_.begin(), jobs_.end(), [](const Job* job) { return job->has_work(); });
      if (open == jobs_.end()) {
        posted_.wait(lock);
        continue;
      }
      Job& job = **open;
      ++job.helpers;
      lock.unlock();
      job.work();
      lock.lock();
      if (--job.helpers == 0) finished_.notify_all();
    }
  }

  const pid_t process_ = getpid();
  const int threads_ = std::max(1, usable_cores());
  std::mutex mutex_;
  std::condition_variable posted_, finished_;
  std::vector<Job*> jobs_;
};

}  // namespace

int usable_cores() {
#ifdef __linux__
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::max(static_cast<int>(std::thread::hardware_concurrency()), 1);
}

void parallel_ranges(int64_t count, Callback<void(int64_t, int64_t)> body) {
  if (count == 1) body(0, 1);
  if (count > 1) Pool::get().run(count, body);
}

}  // namespace tw::runtime
