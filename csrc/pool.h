// A pool of threads for jobs of a few microseconds.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace unspool {

// Each thread starts on its own consecutive share of a job's tasks, which keeps its reads sequential, and then takes
// from the far end of the others' shares. A job ends when its tasks are done, not when every thread has looked in, so
// a worker that is asleep or descheduled delays nothing that it has not begun.
class Pool {
 public:
  // The caller of `run` is one of the threads.
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return static_cast<int>(shares_.size()); }
  // Whether this is a copy in a forked process. Such a pool has no threads, and must be neither used nor destroyed.
  bool orphaned() const;

  // Calls body(task, thread) for every task. The body must not throw.
  template <class Body>
  void run(int tasks, const Body& body) {
    if (tasks <= 1 || threads() == 1) {
      for (int task = 0; task < tasks; ++task) body(task, 0);
      return;
    }
    start(tasks, &body,
          [](const void* erased, int task, int thread) { (*static_cast<const Body*>(erased))(task, thread); });
  }

 private:
  using Call = void (*)(const void*, int, int);
  struct alignas(128) Share {
    std::atomic<uint64_t> range{0};  // The next task in the low half, and the end in the high half.
  };

  void start(int tasks, const void* body, Call call);
  void drain(int thread);
  void work(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  const long process_;
  const std::chrono::microseconds spin_;  // Zero if there are more threads than processors.
  alignas(128) std::atomic<uint64_t> job_{0};
  const void* body_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::atomic<int> sleepers_{0};
  std::atomic<bool> caller_sleeps_{false};
  std::mutex mutex_;
  std::condition_variable wake_, finished_;
};

// A pool that several models take turns on, and that starts its threads again in a forked process.
class SharedPool {
 public:
  explicit SharedPool(int threads) : pool_(std::make_unique<Pool>(threads)) {}
  ~SharedPool() {
    if (pool_->orphaned()) static_cast<void>(pool_.release());
  }

  // Calls work(pool). The caller holds its cache's mutex, which keeps a fork from coming in between.
  template <class Work>
  void use(const Work& work) {
    std::lock_guard lock(mutex_);
    if (pool_->orphaned()) {
      auto fresh = std::make_unique<Pool>(pool_->threads());
      static_cast<void>(pool_.release());
      pool_ = std::move(fresh);
    }
    work(*pool_);
  }

 private:
  std::unique_ptr<Pool> pool_;
  std::mutex mutex_;
};

}  // namespace unspool
