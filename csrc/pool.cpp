// How the pool's threads take tasks, wait and sleep.
#include "pool.h"

#include <chrono>

#if defined(_MSC_VER)
#include <intrin.h>
#endif
#ifndef _WIN32
#include <unistd.h>
#endif

namespace unspool {
namespace {

using namespace std::chrono_literals;

// Spinning bridges the caller's work between two steps, since waking a thread costs tens of microseconds. It is also
// longer than most tasks: past it, the thread that we wait for has probably lost its core and could use ours.
constexpr auto kSpin = 300us;
// Until then, a worker offers its core to others but stays awake.
constexpr auto kWorkerPatience = 1ms;

long process_id() {
#ifdef _WIN32
  return 0;
#else
  return getpid();
#endif
}

void relax() {
#if defined(_MSC_VER) && defined(_M_X64)
  _mm_pause();
#elif defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Spins for `spin`, then yields until `patience` is up. Returns whether the wait is over.
template <class Ready>
bool wait_briefly(const Ready& ready, std::chrono::microseconds spin, std::chrono::microseconds patience) {
  std::chrono::steady_clock::time_point start;
  for (bool timing = false;; timing = true) {
    for (int turn = 0; turn < 64; ++turn) {
      if (ready()) return true;
      relax();
    }
    const auto now = std::chrono::steady_clock::now();
    if (!timing) start = now;
    if (now - start > patience) return false;
    if (now - start >= spin) std::this_thread::yield();
  }
}

}  // namespace

Pool::Pool(int threads)
    : shares_(threads),
      process_(process_id()),
      spin_(unsigned(threads) > std::thread::hardware_concurrency() ? 0us : kSpin) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { work(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

bool Pool::orphaned() const { return process_ != process_id(); }

void Pool::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
    ++job_;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void Pool::start(int tasks, const void* body, Call call) {
  body_ = body;
  call_ = call;
  unfinished_.store(tasks, std::memory_order_relaxed);
  const uint64_t count = shares_.size();
  for (uint64_t thread = 0; thread < count; ++thread) {
    const uint64_t begin = (tasks * thread + count - 1) / count, end = (tasks * (thread + 1) + count - 1) / count;
    shares_[thread].range.store(end << 32 | begin, std::memory_order_release);
  }
  ++job_;
  if (sleepers_ > 0) {
    {
      std::lock_guard lock(mutex_);
    }  // A worker that has counted itself is waiting by the time that we get this.
    wake_.notify_all();
  }
  drain(0);
  const auto done = [this] { return unfinished_.load(std::memory_order_acquire) == 0; };
  if (wait_briefly(done, spin_, kSpin)) return;
  std::unique_lock lock(mutex_);
  caller_sleeps_ = true;
  finished_.wait(lock, [this] { return unfinished_ == 0; });
  caller_sleeps_ = false;
}

// Holding a task keeps its job from ending, so `call_` and `body_` are that job's even for a worker that comes late.
void Pool::drain(int thread) {
  int done = 0;
  for (int offset = 0; offset < threads(); ++offset) {
    std::atomic<uint64_t>& range = shares_[(thread + offset) % threads()].range;
    for (uint64_t seen = range.load(std::memory_order_relaxed); static_cast<uint32_t>(seen) < seen >> 32;) {
      const uint64_t rest = offset ? seen - (uint64_t{1} << 32) : seen + 1;
      if (!range.compare_exchange_weak(seen, rest, std::memory_order_acquire, std::memory_order_relaxed)) continue;
      call_(body_, static_cast<int>(offset ? rest >> 32 : seen & 0xffffffff), thread);
      ++done;
      seen = rest;
    }
  }
  if (done && unfinished_.fetch_sub(done) == done && thread && caller_sleeps_) {
    {
      std::lock_guard lock(mutex_);
    }
    finished_.notify_one();
  }
}

void Pool::work(int thread) {
  for (uint64_t seen = 0;;) {
    const auto news = [&] { return job_ != seen; };
    if (!wait_briefly(news, spin_, kWorkerPatience)) {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, news);
      --sleepers_;
    }
    seen = job_;
    if (stopping_) return;
    drain(thread);
  }
}

}  // namespace unspool
