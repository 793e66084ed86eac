// LSTM and GRU on several threads.
#include "kernel_test.hpp"

namespace onnxgrad::testing {
namespace {

using Recurrences = KernelTest;

TEST_F(Recurrences, ThreadsShareTheProductsOfAWideRecurrence) {
  for (const int64_t gates : {3, 4}) {
    const Build build = [&](X x) {
      const Value y = (gates == 3 ? gru : lstm)(x[0], x[1] * 0.1, x[2], x[3], {}).hidden;
      Values results = differentiate({{y, y}}, x);
      results.push_back(y);
      return results;
    };
    // One thread takes 13 samples alone, and three share the products.
    for (const int64_t n : {13, 1}) {
      const std::vector<Tensor> inputs =
          draw({{3, n, gates * 211}, {gates * 211, 211}, {n, 211}, {n, 211}});
      expect_results(build, inputs, run(build, as_type(inputs, DType::Float64)), 2e-5);
    }
  }
}

}  // namespace
}  // namespace onnxgrad::testing
