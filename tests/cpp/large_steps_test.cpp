// The paths that the CPU takes only for large steps.
#include "graph/builders/host_calls.hpp"
#include "onnxgrad/threads.hpp"
#include "support.hpp"

namespace onnxgrad::testing {
namespace {

using namespace ir;
using X = const Values&;

class LargeSteps : public ::testing::Test {
 protected:
  void TearDown() override { set_threads(0); }

  std::vector<Tensor> draw(const std::vector<Shape>& shapes, DType dtype = DType::Float32) {
    std::vector<Tensor> tensors;
    tensors.reserve(shapes.size());
    for (const Shape& shape : shapes) tensors.push_back(random_tensor(generator_, shape));
    return as_type(tensors, dtype);
  }

  /// On each instruction set with vectors, with the same bits on any number of threads.
  static void expect_results(const Build& build, const std::vector<Tensor>& inputs,
                             const std::vector<Tensor>& expected, double tolerance,
                             int rounds = 1) {
    for (const cpu::Isa isa : cpu::available_isas()) {
      if (isa == cpu::Isa::Portable) continue;
      SCOPED_TRACE(cpu::simd_for(isa).name);
      const cpu::CpuDevice device(cpu::simd_for(isa));
      set_threads(1);
      const std::vector<Tensor> found = run(build, inputs, device);
      for (size_t i = 0; i < found.size(); ++i) expect_close(found[i], expected[i], tolerance);
      set_threads(3);
      for (int round = 0; round < rounds; ++round)
        EXPECT_TRUE(std::ranges::equal(run(build, inputs, device), found, identical));
    }
  }

  static int64_t count_prologues(const Program& program) {
    return std::ranges::count_if(program.schedule().launches,
                                 [](const Launch& launch) { return launch.prologue.size > 0; });
  }

 private:
  std::mt19937 generator_;
};

/// It waits for a sum over all of `x`, as a batch norm does.
Value centered(Value x) {
  return relu(x - stop_gradient(reduce(Combiner::Max, x, axis_range(0, x.rank() - 1))) * 0.25);
}

TEST_F(LargeSteps, APrologueGivesWhatAStoredValueWould) {
  for (const auto& [channels, dtype] : {std::pair<int64_t, DType>{64, DType::Float32},
                                        {61, DType::Float32},
                                        {64, DType::BFloat16},
                                        {61, DType::Float16}}) {
    const Window window{{3, 3}, {2, 2}, {1, 1}, {1, 1}, channels};
    const Build depthwise = [&](X x) {
      const Value y = conv(centered(x[0]), x[1], window, {25, 22});
      return Values{y, differentiate({{y, y}}, {x[1]})[0]};
    };
    const Build pool = [&](X x) {
      return Values{max_pool(centered(x[0]), window, {25, 22}).value};
    };
    const Build dense = [](X x) {
      const Value y = matmul(centered(reshape(x[0], {4400, x[0].size(3)})), x[2]);
      return Values{y, differentiate({{y, y}}, {x[2]})[0]};
    };
    const std::vector<Tensor> inputs =
        draw({{2, 50, 44, channels}, {3, 3, 1, channels}, {channels, 10}}, dtype);
    for (const auto& [build, readers] : {std::pair{depthwise, 2}, {pool, 1}, {dense, 2}}) {
      SCOPED_TRACE(::testing::Message() << channels << " " << name_of(dtype) << " " << readers);
      EXPECT_EQ(count_prologues(*compile(build, inputs)), readers);
      const std::vector<Tensor> stored = run(build, inputs, cpu::device(), {.fuse = false});
      EXPECT_TRUE(std::ranges::equal(run(build, inputs), stored, identical));
      if (dtype == DType::Float32) expect_results(build, inputs, stored, 1e-5);
    }
  }
}

TEST_F(LargeSteps, APrologueMakesAWideTransposedOperandInShortTasks) {
  const Build build = [](X x) { return Values{matmul(transpose(centered(x[0]), {1, 0}), x[1])}; };
  for (const int64_t width : {576, 250}) {
    const std::vector<Tensor> inputs = draw({{1100, width}, {1100, 96}});
    EXPECT_EQ(count_prologues(*compile(build, inputs)), 1);
    expect_results(build, inputs, run(build, inputs, cpu::device(), {.fuse = false}), 1e-5);
  }
}

TEST_F(LargeSteps, RowsThatAreHandedOverKeepTheirBits) {
  // Through the expression with its sums, straight to the result, and in splits of the depth.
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

TEST_F(LargeSteps, SmallGroupsTakeAPrologueAndAddUpTheirParts) {
  for (const int64_t size : {2, 8, 16}) {
    const Build build = [&](X x) {
      const Window window{{3, 3}, {2, 2}, {1, 1}, {1, 1}, 64 / size};
      const Value y = conv(centered(x[0]), x[1], window, {25, 22});
      return Values{y, differentiate({{y, y}}, {x[1]})[0]};
    };
    const std::vector<Tensor> inputs = draw({{2, 50, 44, 64}, {3, 3, size, 64}});
    EXPECT_EQ(count_prologues(*compile(build, inputs)), 2);
    expect_results(build, inputs, run(build, as_type(inputs, DType::Float64)), 2e-5);
  }
}

TEST_F(LargeSteps, AValueIsStoredIfItCanJoinItsMakerOrAReaderNeedsItWhole) {
  const std::vector<Tensor> inputs = draw({{4400, 64}, {64, 64}, {64}});
  const Build joins = [](X x) { return Values{matmul(relu(matmul(x[0], x[1]) + x[2]), x[1])}; };
  const Build whole = [](X x) {
    return Values{matmul(centered(x[0]), x[1]), softmax(centered(x[0]), 1)};
  };
  for (const Build& build : {joins, whole}) EXPECT_EQ(count_prologues(*compile(build, inputs)), 0);
}

TEST_F(LargeSteps, APrologueReadsStateBeforeItIsUpdated) {
  const std::vector<Tensor> inputs = draw({{4400, 64}, {64, 64}, {64}});
  const Build build = [&](X x) {
    const Value scale = x[0].graph().state(inputs[2].clone());
    const Value y = matmul(centered(x[0]) * scale, x[1]);
    const Values gradients = differentiate({{y, y}}, {scale, x[1]});
    x[0].graph().phase = Phase::Update;
    x[0].graph().assign(scale, scale - gradients[0]);
    return Values{gradients[1]};
  };
  EXPECT_EQ(count_prologues(*compile(build, inputs)), 2);
  expect_close(run(build, inputs)[0], run(build, inputs, cpu::device(), {.fuse = false})[0], 1e-5);
}

TEST_F(LargeSteps, ResultsThatPassTheCachesArriveWhole) {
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

TEST_F(LargeSteps, WinogradInSeveralBlocksOfTilesChannelsAndFilters) {
  // The first has fewer tiles than filters, and the second more.
  for (const int64_t batch : {18, 40}) {
    const auto build_for = [](bool direct) -> Build {
      return [=](X x) {
        Window window{{3, 3}, {1, 1}, {1, 1}, {1, 1}};
        window.direct = direct;
        const Value y = conv(x[0], x[1], window, {7, 6});
        const Values gradients = differentiate({{y, x[2]}}, {x[0], x[1]});
        return Values{y, sum(y, {0, 1, 2}), gradients[0], gradients[1]};
      };
    };
    const std::vector<Tensor> inputs =
        draw({{batch, 7, 6, 136}, {3, 3, 136, 131}, {batch, 7, 6, 131}});
    expect_results(build_for(false), inputs, run(build_for(true), inputs), 2e-5);
  }
}

TEST_F(LargeSteps, SumsThatJoinAConvolutionKeepTheirBits) {
  struct Case {
    int64_t batch, size, channels, filters, side, stride, groups;
  };
  for (const Case& c : {Case{8, 8, 256, 64, 3, 1, 1},
                        {2, 32, 48, 32, 3, 1, 1},
                        {4, 8, 100, 70, 5, 1, 1},
                        {4, 16, 100, 70, 3, 2, 1},
                        {4, 16, 200, 96, 1, 1, 1},
                        {4, 16, 128, 128, 3, 1, 4},
                        {4, 32, 96, 96, 3, 1, 96}}) {
    SCOPED_TRACE(::testing::Message() << c.channels << " " << c.side << " " << c.groups);
    const int64_t result = c.size / c.stride, pad = c.side / 2;
    const Build build = [&](X x) {
      const Window window{{c.side, c.side}, {c.stride, c.stride}, {1, 1}, {pad, pad}, c.groups};
      Values products{conv(x[0], x[1], window, {result, result})};
      std::ranges::copy(differentiate({{products[0], x[2]}}, {x[0], x[1]}),
                        std::back_inserter(products));
      for (Value& product : products) product = sum(product * product, {0, 1, 2});
      return products;
    };
    const std::vector<Tensor> inputs = draw({{c.batch, c.size, c.size, c.channels},
                                             {c.side, c.side, c.channels / c.groups, c.filters},
                                             {c.batch, result, result, c.filters}});
    const std::vector<Tensor> apart = run(build, inputs, cpu::device(), {.fuse = false});
    // Threads that share totals do not collide each time.
    expect_results(build, inputs, apart, 2e-5, 5);
  }
}

TEST_F(LargeSteps, AVeryLargeWindowTakesNoHugeScratch) {
  const Build build = [](X x) {
    return Values{conv(x[0], x[1], {{13, 13}, {1, 1}, {1, 1}, {6, 6}}, {32, 32})};
  };
  set_threads(2);
  EXPECT_LT(compile(build, draw({{2, 32, 32, 128}, {13, 13, 128, 128}}))->arena_bytes(), 16 << 20);
}

TEST_F(LargeSteps, ShortTasksShareAPackedOperand) {
  const Build build = [](X x) {
    const Value y = matmul(x[0], x[1]);
    return Values{y, sum(y, {0})};
  };
  const std::vector<Tensor> inputs = draw({{300, 400}, {400, 450}});
  expect_results(build, inputs, run(build, as_type(inputs, DType::Float64)), 2e-5);
}

TEST_F(LargeSteps, ProductsOfFewRowsInPiecesOfColumnsAndDepth) {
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

TEST_F(LargeSteps, ThreadsShareTheProductsOfAWideRecurrence) {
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

TEST_F(LargeSteps, ThreadsSortSetsOfRowsOfAnyType) {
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

TEST_F(LargeSteps, ACopyTransposesAnyNumberOfChannels) {
  for (const int64_t channels : {2, 3, 4, 5, 37}) {
    const Build build = [](X x) { return Values{transpose_matrix(x[0])}; };
    const std::vector<Tensor> inputs = draw({{3, channels, 9001}});
    expect_results(build, inputs, run(build, as_type(inputs, DType::Float64)), 0);
  }
}

TEST_F(LargeSteps, ACopyPutsAxesInAnyOrder) {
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
