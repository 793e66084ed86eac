// Measures the machine's roofline: peak arithmetic, by multiply-adds that stay in registers, and
// peak memory bandwidth, by adding one large array to another.
#include <chrono>

#include "core/thread_pool.hpp"
#include "cpu/kernels.hpp"
#include "onnxgrad/threads.hpp"

namespace onnxgrad {
namespace {

/// The median rate over 15 rounds, in billions per second. `work(task)` runs one task, and returns
/// how many operations or bytes that was.
template <class Work>
double rate_of(int64_t tasks, const Work& work) {
  std::array<double, 15> rates{};
  std::vector<double> amounts(tasks);
  for (double& rate : rates) {
    const auto start = std::chrono::steady_clock::now();
    parallel_for(tasks, get_threads(),
                 [&](int64_t task, int /*worker*/) { amounts[task] = work(task); });
    rate =
        amounts[0] * static_cast<double>(tasks) /
        std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(rates);
  return rates[rates.size() / 2];
}

}  // namespace

Limits measure_limits() {
  constexpr int64_t kTaskFloats = 1 << 18, kTasks = 256;  // Far more than a cache holds.
  const cpu::Simd& simd = cpu::default_simd();
  const Tensor totals = Tensor::zeros(DType::Float32, {kTasks * kTaskFloats});
  // A clone, since pages that were never written would all map to the same physical zero page.
  const Tensor terms = totals.clone();
  return {rate_of(32 * get_threads(), [&](int64_t /*task*/) { return simd.run_peak_fma(400000); }),
          rate_of(kTasks, [&](int64_t task) {
            simd.sum_floats(totals.data<float>() + task * kTaskFloats,
                            terms.data<float>() + task * kTaskFloats, {1, kTaskFloats, 0, 1});
            return 3.0 * sizeof(float) * kTaskFloats;
          })};
}

}  // namespace onnxgrad
