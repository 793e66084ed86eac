// Transpositions, and results that are streamed past the caches.
#include "kernel_test.hpp"

namespace onnxgrad::testing {
namespace {

using LargeCopies = KernelTest;

TEST_F(LargeCopies, ResultsThatPassTheCachesArriveWhole) {
  cpu::Simd interpreting = cpu::default_simd();
  interpreting.has_jit = false;
  const Build scaled = [](X x) { return Values{x[0] * x[1]}; };
  const Build product = [](X x) { return Values{matmul(x[0], x[1])}; };
  const Build by_columns = [](X x) { return Values{matmul(x[0], x[1]) * x[2] + x[3]}; };
  for (const auto& [build, inputs] : {std::pair{scaled, draw({{2100003}, {}})},
                                      {scaled, draw({{175001, 24}, {24}}, DType::BFloat16)},
                                      {product, draw({{2100, 1}, {1, 1008}})},
                                      {product, draw({{2100, 1}, {1, 1001}})},
                                      {by_columns, draw({{2100, 1}, {1, 1008}, {1008}, {1008}})}}) {
    expect_results(build, inputs, run(build, inputs, cpu::CpuDevice(interpreting)), 0);
  }
}

TEST_F(LargeCopies, ACopyTransposesAnyNumberOfChannels) {
  for (const int64_t channels : {2, 3, 4, 5, 37}) {
    const Build build = [](X x) { return Values{transpose_matrix(x[0])}; };
    const std::vector<Tensor> inputs = draw({{3, channels, 9001}});
    expect_results(build, inputs, run(build, as_type(inputs, DType::Float64)), 0);
  }
}

TEST_F(LargeCopies, ACopyPutsAxesInAnyOrder) {
  for (const DType dtype : {DType::Float32, DType::BFloat16}) {
    const std::vector<Tensor> inputs = draw({{3, 270, 5, 37}}, dtype);
    Axes order{0, 1, 2, 3};
    while (std::ranges::next_permutation(order).found) {
      const Build build = [&](X x) { return Values{transpose(flip(x[0], 2), order)}; };
      expect_results(build, inputs, run(build, as_type(inputs, DType::Float64)), 0);
    }
  }
}

}  // namespace
}  // namespace onnxgrad::testing
