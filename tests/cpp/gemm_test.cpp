// The blocked GEMM and the small-M one: their tasks, their split-K and their epilogues.
#include "kernel_test.hpp"

namespace onnxgrad::testing {
namespace {

using Gemms = KernelTest;

TEST_F(Gemms, TheNumberOfThreadsChangesNoBit) {
  // Through an epilogue with sums, straight to the result, and by split-K.
  const Build sums = [](X x) {
    const Value y = relu(matmul(x[0], x[1]));
    return Values{y, reduce(Combiner::Sum, y, {0})};
  };
  const Build plain = [](X x) { return Values{matmul(x[0], x[1])}; };
  for (const auto& [build, rows, depth, columns] :
       {std::tuple{sums, 700, 1400, 250}, {plain, 700, 1400, 256}, {sums, 330, 5000, 200}}) {
    const std::vector<Tensor> inputs = draw({{rows, depth}, {depth, columns}});
    set_threads(1);
    const std::vector<Tensor> alone = run(build, inputs);
    for (const int threads : {2, 3, 5, 7}) {
      set_threads(threads);
      EXPECT_TRUE(std::ranges::equal(run(build, inputs), alone, identical)) << threads;
    }
  }
}

TEST_F(Gemms, ShortTasksShareAPackedOperand) {
  const Build build = [](X x) {
    const Value y = matmul(x[0], x[1]);
    return Values{y, sum(y, {0})};
  };
  const std::vector<Tensor> inputs = draw({{300, 400}, {400, 450}});
  expect_results(build, inputs, run(build, as_type(inputs, DType::Float64)), 2e-5);
}

TEST_F(Gemms, ProductsOfFewRowsInPiecesOfColumnsAndDepth) {
  const auto check = [&](const Shape& a, const Shape& b, bool is_transposed) {
    SCOPED_TRACE(::testing::PrintToString(std::tuple{a, b, is_transposed}));
    const Build build = [&](X x) {
      const Value y = matmul(x[0], is_transposed ? transpose_matrix(x[1]) : x[1]);
      return Values{y, sum(y * y, {y.rank() - 2})};
    };
    const std::vector<Tensor> inputs = draw({a, b});
    expect_results(build, inputs, run(build, as_type(inputs, DType::Float64)), 2e-5);
  };
  for (const auto& [m, k, n] : {std::array<int64_t, 3>{1, 3301, 67},
                                {2, 65, 2101},
                                {4, 701, 403},
                                {7, 1601, 1},
                                {16, 530, 261}}) {
    check({m, k}, {k, n}, false);
    check({m, k}, {n, k}, true);
  }
  for (int64_t rows = 1; rows <= 17; ++rows) check({rows, 565}, {23, 565}, true);
  check({2, 5, 170}, {2, 170, 330}, false);
  check({2, 5, 170}, {2, 330, 170}, true);
}

TEST_F(Gemms, OnlyFewRowsGetTheSmallMKernel) {
  const Build build = [](X x) { return Values{matmul(x[0], x[1])}; };
  EXPECT_EQ(count_kernels(*compile(build, draw({{1, 700}, {700, 403}})), "small-m-gemm"), 1);
  EXPECT_EQ(count_kernels(*compile(build, draw({{17, 700}, {700, 403}})), "gemm"), 1);
}

}  // namespace
}  // namespace onnxgrad::testing
