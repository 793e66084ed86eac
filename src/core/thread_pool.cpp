// Workers spin briefly for the next job, and then sleep.
#include "core/thread_pool.hpp"

#include <array>
#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "core/fail.hpp"
#include "core/platform/threads.hpp"
#include "onnxgrad/threads.hpp"

namespace onnxgrad {
namespace {

constexpr int kMostThreads = 1024;

/// Denormals are many times slower. The caller's own arithmetic must not change, hence the scope.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(read()) { write(saved_ | kBits); }
  ~FlushDenormals() { write(saved_); }
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kBits = 0x8040;  // MXCSR's flush-to-zero and denormals-are-zero.
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t bits) { _mm_setcsr(static_cast<unsigned>(bits)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kBits = 1 << 24;  // FPCR's flush-to-zero.
  static uint64_t read() {
    uint64_t bits = 0;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void write(uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }
#else
  static constexpr uint64_t kBits = 0;
  static uint64_t read() { return 0; }
  static void write(uint64_t /*bits*/) {}
#endif
  uint64_t saved_;
};

/// Spins until `done`, for at most `limit`. It yields now and then, in case the thread that it
/// waits for needs this very core.
template <class Done>
bool spin_until(const Done& done, std::chrono::microseconds limit) {
  if (done()) return true;
  const auto start = std::chrono::steady_clock::now();
  for (int round = 1; !done(); ++round) {
#if defined(__x86_64__)
    _mm_pause();
#endif
    if (round % 1024 != 0) continue;
    if (std::chrono::steady_clock::now() - start > limit) return false;
    std::this_thread::yield();
  }
  return true;
}

class Pool {
 public:
  /// Does nothing and returns false if another thread is using the pool.
  bool try_run(int64_t tasks, int workers, TaskFunction function, const void* context) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return false;
    caller_core_.store(current_core(), std::memory_order_relaxed);
    grow(workers);
    job_ = {function, context, std::min(workers, threads_)};
    for (int worker = 0; worker < job_.workers; ++worker) {
      queues_[worker].next.store(tasks * worker / job_.workers, std::memory_order_relaxed);
      queues_[worker].end = tasks * (worker + 1) / job_.workers;
    }
    open_ = true;
    ++generation_;
    generation_.notify_all();
    work(0);
    // A worker that comes late finds the job closed, so nobody waits for one to wake.
    open_ = false;
    spin_until([&] { return active_ == 0; }, std::chrono::hours(1 << 20));
    return true;
  }

 private:
  struct Job {
    TaskFunction function;
    const void* context;
    int workers;
  };
  struct alignas(64) Queue {
    std::atomic<int64_t> next;
    int64_t end;
  };

  void grow(int workers) {
    if (threads_ >= workers) return;
    start_threads([&] {
      for (; threads_ < workers; ++threads_) std::thread(&Pool::serve, this, threads_).detach();
    });
  }

  void work(int worker) {
    for (int turn = 0; turn < job_.workers; ++turn) {
      Queue& queue = queues_[(worker + turn) % job_.workers];
      while (queue.next.load(std::memory_order_relaxed) < queue.end) {
        const int64_t task = queue.next.fetch_add(1, std::memory_order_relaxed);
        if (task < queue.end) job_.function(job_.context, task, worker);
      }
    }
  }

  [[noreturn]] void serve(int worker) {
    const FlushDenormals flush;
    for (;;) {
      move_away(caller_core_.load(std::memory_order_relaxed), worker);
      const uint32_t seen = generation_;
      ++active_;
      const bool unneeded = open_ && worker >= job_.workers;
      if (!unneeded && open_ && worker < job_.workers) work(worker);
      --active_;
      const auto patience = std::chrono::microseconds(unneeded ? 0 : 1000);
      if (!spin_until([&] { return generation_ != seen; }, patience)) generation_.wait(seen);
    }
  }

  std::mutex mutex_;
  int threads_ = 1;  // The caller counts.
  Job job_{};
  std::atomic<int> caller_core_ = -1;
  std::atomic<bool> open_ = false;
  std::atomic<uint32_t> generation_ = 0;
  alignas(64) std::atomic<int> active_ = 0;
  std::array<Queue, kMostThreads> queues_{};
};

/// Never destroyed, since its threads run until the process ends. They do not survive a fork, so
/// the child starts over.
Pool& pool() {
  static Pool* const instance = [] {
    in_forked_child([] { new (&pool()) Pool; });
    return new Pool;
  }();
  return *instance;
}

std::atomic<int> chosen_threads = 0, sharers = 1;

int threads_for(int cores) {
  const int chosen = chosen_threads;
  return chosen > 0 ? chosen : std::clamp(cores / sharers, 1, kMostThreads);
}

}  // namespace

void share_cores(int processes) { sharers = processes; }

void run_tasks(int64_t tasks, int workers, TaskFunction function, const void* context) {
  const FlushDenormals flush;
  workers = static_cast<int>(std::min<int64_t>(workers, tasks));
  if (workers > 1 && pool().try_run(tasks, workers, function, context)) return;
  for (int64_t task = 0; task < tasks; ++task) function(context, task, 0);
#if defined(__x86_64__)
  _mm_sfence();  // Orders non-temporal stores. In the pool, its atomic operations do this.
#endif
}

void run_without_pool(int64_t tasks, int64_t most_threads,
                      const std::function<void(int64_t)>& work) {
  most_threads = std::min(most_threads, tasks);
  const int64_t count =
      most_threads > 1 ? std::min<int64_t>(most_threads, threads_for(usable_cores())) : 1;
  std::atomic<int64_t> next = 0;
  std::once_flag failed;
  std::exception_ptr error;
  const auto serve = [&, core = current_core()](int worker) {
    if (worker > 0) move_away(core, worker);
    try {
      for (int64_t task = next++; task < tasks; task = next++) work(task);
    } catch (...) {
      next = tasks;
      std::call_once(failed, [&] { error = std::current_exception(); });
    }
  };
  std::vector<std::jthread> threads;
  threads.reserve(count);
  start_threads([&] {
    for (int worker = 1; worker < count; ++worker) threads.emplace_back(serve, worker);
  });
  serve(0);
  threads.clear();
  if (error) std::rethrow_exception(error);
}

void set_threads(int count) {
  if (count < 0 || count > kMostThreads) {
    fail("the number of threads must be from 0 to {}, but is {}", kMostThreads, count);
  }
  chosen_threads = count;
}

int get_threads() {
  static const int cores = usable_cores();
  return threads_for(cores);
}

}  // namespace onnxgrad
