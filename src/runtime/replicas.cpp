// A barrier is two all-gathers: of the messages' lengths, and then of the messages. Each message is
// a status byte, the purpose, a newline and the text.
#include "runtime/replicas.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>
#include <thread>

#include "core/fail.hpp"
#include "core/platform/plugin.hpp"
#include "core/platform/process.hpp"

namespace onnxgrad {
namespace {

constexpr size_t kLongestBroadcast = size_t{1} << 30;

Transport& start_mpi() {
  void* entry = nullptr;
  try {
    entry = plugin_entry("mpi");
  } catch (const Error& error) {
    fail(
        "training on replicas needs MPI ({}). On Debian or Ubuntu, run `sudo apt-get install "
        "openmpi-bin libopenmpi-dev`, and then build or install onnxgrad again",
        error.what());
  }
  Transport* const transport = reinterpret_cast<Transport* (*)()>(entry)();
  if (transport == nullptr) fail("this program has finalized MPI");
  return *transport;
}

double patience() {
  const char* given = std::getenv("ONNXGRAD_TIMEOUT");
  const double seconds = given == nullptr ? 1800 : std::strtod(given, nullptr);
  if (!(seconds > 0)) fail("ONNXGRAD_TIMEOUT must be a positive number of seconds");
  return seconds;
}

Transport::Ranges end_to_end(const std::vector<int>& counts) {
  Transport::Ranges ranges{counts, counts};
  std::exclusive_scan(counts.begin(), counts.end(), ranges.starts.begin(), 0);
  return ranges;
}

}  // namespace

Replicas::Replicas(Transport& transport)
    : transport_(transport), process_(process_id()), timeout_seconds_(patience()) {}

Replicas& Replicas::world() {
  static Replicas* const instance = [] {
    patience();
    auto* const replicas = new Replicas(start_mpi());
    std::atexit([] { world().leave(); });
    return replicas;
  }();
  return *instance;
}

void Replicas::leave() {
  if (process_id() != process_ || !transport_.is_open()) return;
  // A thread that is still exchanging would never finish.
  if (!mutex_.try_lock()) return transport_.abort();
  timeout_seconds_ = INFINITY;
  if (!has_ended_) exchange_status(Status::Leaving, "", "");
  transport_.close();
}

void Replicas::wait_until(const std::function<bool()>& is_done) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = Clock::now();
  while (!is_done()) {
    const double waited = std::chrono::duration<double>(Clock::now() - start).count();
    waited < 0.005 ? std::this_thread::yield()
                   : std::this_thread::sleep_for(std::chrono::microseconds(50));
    if (waited < timeout_seconds_) continue;
    fmt::print(stderr,
               "error: replica {} has waited {} s for the others. ONNXGRAD_TIMEOUT sets that\n",
               rank(), timeout_seconds_);
    transport_.abort();
  }
}

void Replicas::wait_for_gathering() {
  wait_until([&] { return transport_.is_done(Transport::Gathering); });
}

std::vector<std::string> Replicas::exchange_status(Status status, std::string_view purpose,
                                                   std::string_view text) {
  const std::string own = fmt::format("{}{}\n{}", static_cast<char>(status), purpose, text);
  std::vector<int> lengths(size(), static_cast<int>(own.size()));
  transport_.all_gather(lengths.data(), end_to_end(std::vector(size(), 1)), sizeof(int));
  wait_for_gathering();
  const Transport::Ranges ranges = end_to_end(lengths);
  std::string all(ranges.starts.back() + lengths.back(), ' ');
  own.copy(&all[ranges.starts[rank()]], own.size());
  transport_.all_gather(all.data(), ranges, 1);
  wait_for_gathering();

  std::vector<std::string> texts;
  std::string failure, mismatch;
  were_interrupted_ = true;
  bool is_interrupted = false;
  for (int other = 0; other < size(); ++other) {
    const auto theirs = std::string_view(all).substr(ranges.starts[other], lengths[other]);
    const auto state = static_cast<Status>(theirs[0]);
    const std::string_view aim = theirs.substr(1, theirs.find('\n', 1) - 1);
    texts.emplace_back(theirs.substr(aim.size() + 2));
    has_ended_ = has_ended_ || state == Status::Leaving;
    is_interrupted = is_interrupted || state == Status::Interrupted;
    were_interrupted_ =
        were_interrupted_ && (state == Status::Well || state == Status::Interrupted);
    if (state != Status::Well && failure.empty()) {
      failure = state == Status::Failed
                    ? fmt::format("replica {}: {}", other, texts.back())
                    : fmt::format("replica {} has {}", other,
                                  state == Status::Leaving ? "ended" : "stopped");
    } else if (aim != purpose && mismatch.empty()) {
      mismatch =
          fmt::format("the replicas are out of step: replica {} is at {}, but replica {} at {}",
                      rank(), purpose, other, aim);
    }
  }
  were_interrupted_ = were_interrupted_ && is_interrupted;
  fault_ = failure.empty() ? mismatch : failure;
  return texts;
}

std::vector<std::string> Replicas::gather(std::string_view purpose, std::string_view text) {
  if (has_ended_) fail("a replica has ended");
  std::vector<std::string> texts = exchange_status(Status::Well, purpose, text);
  if (!fault_.empty()) fail("{}", fault_);
  return texts;
}

void Replicas::barrier(std::string_view purpose) { gather(purpose, ""); }

void Replicas::tell(Status status, std::string_view cause) {
  if (fault_.empty() && !has_ended_) exchange_status(status, "", cause);
}

std::unique_lock<std::recursive_mutex> Replicas::take_transport() {
  if (transport_.is_open() && !transport_.allows_this_thread()) {
    fail(
        "MPI's thread level does not allow this: start it with MPI_Init_thread and "
        "MPI_THREAD_SERIALIZED, or with MPI_THREAD_FUNNELED and train on the main thread");
  }
  if (process_id() != process_) fail("a forked child is not one of the replicas");
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) fail("another thread is using the replicas");
  if (has_ended_ || !transport_.is_open()) fail("a replica has ended");
  return lock;
}

void Replicas::together(std::string_view purpose, const std::function<void()>& work) {
  const std::unique_lock lock = take_transport();
  fault_.clear();
  try {
    work();
  } catch (const Error& error) {
    tell(Status::Failed, error.what());
    throw;
  } catch (const std::bad_alloc&) {
    tell(Status::Failed, "out of memory");
    throw;
  } catch (...) {
    tell(Status::Interrupted, "");
    throw;
  }
  barrier(fmt::format("the end of {}", purpose));
}

void Replicas::broadcast(std::string_view purpose, const std::vector<std::span<char>>& memory) {
  barrier(purpose);
  for (const std::span<char> bytes : memory) {
    for (size_t done = 0; done < bytes.size(); done += kLongestBroadcast)
      transport_.broadcast(&bytes[done],
                           static_cast<int>(std::min(kLongestBroadcast, bytes.size() - done)));
  }
  wait_for_gathering();
}

}  // namespace onnxgrad
