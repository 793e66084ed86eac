// Taking slices early changes the work, and no result.
#include "passes/slice_pushdown.hpp"

#include "support.hpp"

namespace onnxgrad::testing {
namespace {

using namespace ir;
using X = const Values&;

/// A transformer's layer on [2, 10, 8], with a learned bias.
Value encoded(X x, double ratio = 0) {
  Graph& graph = x[0].graph();
  const auto heads = [&](int weight) {
    return move_axis(split_axis(matmul(x[0], x[weight]), 2, 2), 2, 1);
  };
  const Value mixed = attention({heads(1),
                                 heads(2),
                                 heads(3),
                                 iota(graph, {10, 10}) % 3 > 0,
                                 x[5],
                                 scalar(graph, DType::Int64, 5),
                                 scalar(graph, DType::Float32, ratio),
                                 {0.5, -9}});
  const Value added = x[0] + matmul(join_axes(move_axis(mixed, 1, 2), 2), x[4]);
  const Value normal = normalize(added, x[6], {}, {{2}, 1e-3}).y;
  const Value hidden = tanh(matmul(normal, x[1]));
  return softmax(hidden - mean(hidden, {2}), 2);
}

class SlicePushdown : public ::testing::Test {
 protected:
  SlicePushdown() {
    std::mt19937 generator(0);
    for (const Shape& shape :
         std::vector<Shape>{{2, 10, 8}, {8, 8}, {8, 8}, {8, 8}, {8, 8}, {2, 10, 10}, {8}}) {
      inputs_.push_back(random_tensor(generator, shape));
    }
  }

  /// How many of the products have how many rows. Results and gradients must stay the same.
  std::map<int64_t, int> rows_of_products(const Build& build) const {
    const auto variant = [&](bool pushes, bool differentiates) -> Build {
      return [=, &build](X x) {
        Values results = build(x);
        std::vector<Value*> roots;
        std::vector<Seed> seeds;
        for (Value& result : results) roots.push_back(&result);
        if (pushes) push_slices_down(roots);
        for (const Value result : results) seeds.push_back({result, sin(result)});
        for (const Value gradient : differentiate(seeds, differentiates ? x : Values()))
          results.push_back(gradient);
        return results;
      };
    };
    const std::vector<Tensor> expected = run(variant(false, true), inputs_);
    const std::vector<Tensor> found = run(variant(true, true), inputs_);
    for (size_t i = 0; i < expected.size(); ++i) expect_close(found[i], expected[i], 1e-5);
    std::map<int64_t, int> counts;
    const std::unique_ptr<Program> program = compile(variant(true, false), inputs_);
    for (const Launch& launch : program->schedule().launches) {
      if (launch.op == Op::MatMul) ++counts[launch.product.shape[0]];
    }
    return counts;
  }

 private:
  std::vector<Tensor> inputs_;
};

using Counts = std::map<int64_t, int>;

TEST_F(SlicePushdown, OnlyKeysAndValuesAreMadeForTokensThatAreNotRead) {
  EXPECT_EQ(rows_of_products([](X x) { return Values{pick(encoded(x), 1, 0)}; }),
            (Counts{{2, 3}, {20, 2}}));
  EXPECT_EQ(rows_of_products([](X x) { return Values{slice(encoded(x), 1, 6, 3)}; }),
            (Counts{{6, 3}, {20, 2}}));
}

TEST_F(SlicePushdown, ACutOfTheBatchPassesEverything) {
  EXPECT_EQ(rows_of_products([](X x) { return Values{pick(encoded(x), 0, 1)}; }),
            (Counts{{10, 5}}));
}

TEST_F(SlicePushdown, DropoutDrawsTheSameNumbers) {
  EXPECT_EQ(rows_of_products([](X x) { return Values{pick(encoded(x, 0.25), 1, 9)}; }),
            (Counts{{2, 2}, {20, 3}}));
}

TEST_F(SlicePushdown, WhatIsNeededWholeIsMadeOnce) {
  const Build other_reader = [](X x) {
    const Value all = encoded(x);
    return Values{pick(all, 1, 0), all};
  };
  const Build other_cut = [](X x) {
    const Value all = encoded(x);
    return Values{pick(all, 1, 0), pick(all, 1, 1)};
  };
  const Build along_a_sum = [](X x) { return Values{pick(encoded(x), 2, 0)}; };
  const Build checked = [](X x) {
    const Value first = pick(encoded(x), 1, 0);
    check_within(first, 0, 1, "{}");
    return Values{first};
  };
  for (const Build& build : {other_reader, other_cut, along_a_sum, checked})
    EXPECT_EQ(rows_of_products(build), (Counts{{20, 5}}));
}

}  // namespace
}  // namespace onnxgrad::testing
