// The host call that sorts.
#include "graph/builders/host_calls.hpp"
#include "kernel_test.hpp"

namespace onnxgrad::testing {
namespace {

using Sorting = KernelTest;

TEST_F(Sorting, ThreadsSortSetsOfRowsOfAnyType) {
  constexpr int64_t kSets = 21, kLength = 130, kWidth = 2;
  const std::array<double, 8> keys{-INFINITY, -2, -0.0, 0, 1, INFINITY, NAN, -NAN};
  const std::array<int, 8> ranks{0, 1, 2, 2, 3, 4, 5, 5};
  for (const DType dtype : {DType::Float32, DType::Float64, DType::Float16, DType::Int64}) {
    std::mt19937 generator(0);
    std::vector<double> values;
    std::vector<std::array<int, kWidth>> rows(kSets * kLength);
    for (auto& row : rows) {
      for (int& rank : row) {
        const size_t index = is_float(dtype) ? generator() % 8 : 1 + generator() % 4;
        values.push_back(keys[index]);
        rank = ranks[index];
      }
    }
    const Tensor input = Tensor::from({3, kSets / 3, kLength, kWidth}, values).astype(dtype);
    for (const auto& [count, descending] : {std::pair{kLength, false}, {3, true}, {40, true}}) {
      std::vector<int64_t> expected, order(kLength);
      for (auto set = rows.begin(); set != rows.end(); set += kLength) {
        std::iota(order.begin(), order.end(), 0);
        std::ranges::stable_sort(order, [&, down = descending](int64_t a, int64_t b) {
          return down ? set[b] < set[a] : set[a] < set[b];
        });
        expected.insert(expected.end(), order.begin(), order.begin() + count);
      }
      const Build build = [&, wanted = count, down = descending](X x) {
        return Values{sorted_order(x[0], wanted, down)};
      };
      expect_results(build, {input}, {Tensor::from({3, kSets / 3, count}, expected)}, 0);
    }
  }
}

}  // namespace
}  // namespace onnxgrad::testing
