// Threads that share out a range of tasks, and sleep between calls.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace covidnets {

// Tasks are claimed, not assigned, and a call ends when its tasks are done. So a thread whose core
// is taken holds up only the tasks that it has begun.
class Pool {
 public:
  using Job = std::function<void(int thread, int first_task, int end_task)>;

  // The caller of `run` is thread 0.
  explicit Pool(int threads) : threads_(threads) {
    try {
      for (int thread = 1; thread < threads; ++thread)
        workers_.emplace_back(&Pool::serve, this, thread);
    } catch (...) {
      stop();
      throw;
    }
  }

  ~Pool() { stop(); }

  void run(int tasks, const Job& job) {
    if (tasks == 0) return;
    if (threads_ == 1 || tasks == 1) return job(0, 0, tasks);
    job_ = &job;
    unfinished_ = tasks_ = tasks;
    unclaimed_ = tasks;
    announce(posted_);
    work(0);
    await(finished_, [&] { return unfinished_ == 0; });
  }

 private:
  // The gap between two kernel calls lasts up to one task. Sleeping through it would delay
  // every one by the time that waking takes.
  static constexpr std::chrono::microseconds kPatience{250};

  template <class Ready>
  void await(std::condition_variable& event, Ready ready) {
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    while (std::chrono::steady_clock::now() < deadline) {
      if (ready()) return;
    }
    std::unique_lock lock(mutex_);
    event.wait(lock, ready);
  }

  void announce(std::condition_variable& event) {
    // Whoever found nothing ready under the lock is asleep by the time that we hold it.
    {
      std::lock_guard lock(mutex_);
    }
    event.notify_all();
  }

  void work(int thread) {
    for (int left = unclaimed_; left > 0; left = unclaimed_) {
      // Long runs suit the caches, and short last ones let the threads end together.
      const int count = std::max(1, left / (2 * threads_));
      if (!unclaimed_.compare_exchange_weak(left, left - count)) continue;
      (*job_)(thread, tasks_ - left, tasks_ - left + count);
      if ((unfinished_ -= count) == 0) announce(finished_);
    }
  }

  void serve(int thread) {
    while (!stopping_) {
      work(thread);
      await(posted_, [&] { return unclaimed_ > 0 || stopping_; });
    }
  }

  void stop() {
    stopping_ = true;
    announce(posted_);
    for (std::thread& worker : workers_) worker.join();
  }

  const int threads_;
  const Job* job_ = nullptr;
  int tasks_ = 0;
  std::atomic<int> unclaimed_{0}, unfinished_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable posted_, finished_;
  std::vector<std::thread> workers_;
};

}  // namespace covidnets
