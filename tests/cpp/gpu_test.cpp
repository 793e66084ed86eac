// The CUDA device's arithmetic of layouts, and what its kernels do only at some sizes and types.
#include <bitset>

#include "cuda/launches/specs.hpp"
#include "cuda/launches/split.hpp"
#include "cuda/plan.hpp"
#include "cuda/tasks.hpp"
#include "support.hpp"

namespace onnxgrad::testing {
namespace {

using namespace ir;

View strided(const Shape& shape, const Strides& strides, int64_t offset = 0,
             DType dtype = DType::Float32) {
  return {1, offset, dtype, shape, strides};
}

TEST(Specs, InversesDivideExactly) {
  std::mt19937 generator(0);
  for (int i = 0; i < 100000; ++i) {
    const uint64_t divisor = std::max<uint64_t>(generator() >> (1 + i % 31), 1);
    const auto [multiplier, shift] = cuda::inverse_of(static_cast<int64_t>(divisor));
    const uint64_t any = generator() >> 1, multiple = any / divisor * divisor;
    for (const uint64_t x :
         {any, multiple, std::max<uint64_t>(multiple, 1) - 1, (uint64_t{1} << 31) - 1})
      ASSERT_EQ(static_cast<uint32_t>((x * multiplier >> 32) + x) >> shift, x / divisor);
  }
}

TEST(Specs, MatricesAreTakenAsTheyLieOrNotAtAll) {
  using Matrix = cuda::MatmulSpec::Matrix;
  constexpr DType kFloat = DType::Float32;
  EXPECT_EQ(cuda::matrix_of(strided({5, 8}, {12, 1})), (Matrix{kFloat, true, 12, 0, 16}));
  EXPECT_EQ(cuda::matrix_of(strided({5, 8}, {1, 6})), (Matrix{kFloat, false, 6, 0, 8}));
  EXPECT_EQ(cuda::matrix_of(strided({2, 3, 5, 8}, {120, 40, 8, 1}, 3)),
            (Matrix{kFloat, true, 8, 40, 4}));
  EXPECT_EQ(cuda::matrix_of(strided({4, 1, 8}, {0, 77, 1})), (Matrix{kFloat, true, 8, 0, 16}));
  EXPECT_EQ(cuda::matrix_of(strided({1, 8}, {0, 3})), (Matrix{kFloat, false, 3, 0, 4}));
  for (const View& view :
       {strided({5, 8}, {16, 2}), strided({5, 8}, {0, 1}), strided({5, 8}, {-8, 1}),
        strided({2, 5, 8}, {-40, 8, 1}), strided({2, 3, 5, 8}, {120, 8, 24, 1})})
    EXPECT_FALSE(cuda::matrix_of(view));
}

TEST(Specs, AConvolutionIsPaddedEvenlyWhereItCanBe) {
  const auto spec = [](int64_t before, int64_t length, int64_t positions) {
    const View image = cuda::dense_view(DType::Float32, {2, length, 3});
    const View weight = cuda::dense_view(DType::Float32, {3, 3, 5});
    const View output = cuda::dense_view(DType::Float32, {2, positions, 5});
    return cuda::conv_spec(
        Op::Conv, {{3}, {2}, {1}, {before}},
        {cuda::image_as_onnx(image), cuda::weight_as_onnx(weight), cuda::image_as_onnx(output)},
        false);
  };
  EXPECT_EQ(spec(1, 8, 4)->pads_after, (Shape{0, 1}));
  EXPECT_EQ(spec(0, 8, 4)->pads_after, (Shape{0, 1}));
  EXPECT_EQ(spec(0, 8, 3)->pads_after, (Shape{0, 0}));
  EXPECT_EQ(spec(1, 8, 4)->operands[1],
            (cuda::Operand{DType::Float32, {5, 3, 1, 3}, {9, 1, 9, 3}}));
  EXPECT_FALSE(spec(-1, 8, 3));
  EXPECT_FALSE(spec(0, 8, 2));
}

TEST(Specs, GridsStayWithinTheLimitsAndCoverAll) {
  for (const int64_t kept : {1, 3, 64, 1000, 1 << 24}) {
    for (const int64_t reduced : {1, 2, 100, 4096, 1 << 16}) {
      for (const View& target :
           {strided({kept, reduced}, {1, 0}), strided({reduced, kept}, {0, 1})}) {
        const cuda::Split split(target, 4);
        const cuda::Grid grid = split.grid;
        EXPECT_LE(grid.threads_x * grid.threads_y, 256);
        EXPECT_LE(grid.blocks_y, 65535);
        EXPECT_GE(grid.blocks_x *
                      (split.reduces_innermost ? grid.threads_y : grid.threads_x * split.width),
                  kept);
      }
    }
  }
}

TEST(Tasks, ThoseThatClashKeepTheirOrderAndOthersNeedNot) {
  constexpr int kTasks = 200;
  const std::array<char, 200> memory{};
  for (const int lanes : {1, 3, kTasks}) {
    std::mt19937 generator(lanes);
    std::vector<std::vector<cuda::Access>> accesses(kTasks);
    cuda::TaskList list;
    for (auto& own : accesses) {
      for (const bool writes : {false, true, false})
        own.push_back({&memory[generator() % 190], static_cast<int64_t>(generator() % 6), writes});
      list.add(nullptr, own);
    }
    const std::vector<cuda::Task> tasks = list.take(lanes, true);
    std::vector<std::bitset<kTasks>> follows(kTasks), must_follow(kTasks);
    for (int task = 0; task < kTasks; ++task) {
      for (const int earlier : tasks[task].after) follows[task] |= follows[earlier];
      for (const int earlier : tasks[task].after) EXPECT_FALSE(follows[task][earlier]);
      for (const int earlier : tasks[task].after) follows[task].set(earlier);
      for (int earlier = 0; earlier < task; ++earlier) {
        for (int pair = 0; pair < 9; ++pair) {
          const cuda::Access &a = accesses[task][pair / 3], &b = accesses[earlier][pair % 3];
          const int64_t gap = static_cast<const char*>(b.start) - static_cast<const char*>(a.start);
          if ((a.writes || b.writes) &&
              std::max<int64_t>(gap, 0) < std::min(a.bytes, gap + b.bytes))
            must_follow[task].set(earlier) |= must_follow[earlier];
        }
      }
      ASSERT_EQ(lanes == kTasks ? follows[task] : follows[task] & must_follow[task],
                must_follow[task]);
    }
  }
}

class Gpu : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!test_gpu()) GTEST_SKIP();
  }

  static void expect_as_on_cpu(const Build& build, const std::vector<Tensor>& inputs,
                               double tolerance, const cuda::Options& options = {}) {
    const std::vector<Tensor> expected = run(build, inputs),
                              found = run(build, inputs, *test_gpu(options));
    for (size_t i = 0; i < expected.size(); ++i) {
      SCOPED_TRACE(i);
      EXPECT_TRUE(tolerance != 0 || identical(found[i], expected[i]));
      if (tolerance != 0) expect_close(found[i], expected[i], tolerance);
    }
  }

  std::mt19937 generator_{0};
};

TEST_F(Gpu, AScatterOfManyUpdatesCombinesThemInChunks) {
  // Whole numbers add up exactly in any order.
  const auto whole = [&](const Shape& shape, double end, DType dtype = DType::Float32) {
    return random_tensor(generator_, shape, 0, end).astype(DType::Int64).astype(dtype);
  };
  for (const double entries : {1, 3, 40}) {
    for (const Combiner combiner : {Combiner::Sum, Combiner::Replace}) {
      expect_as_on_cpu(
          [&](const Values& x) { return Values{scatter(x[0], x[1], x[2], 1, combiner)}; },
          {whole({2, 41, 3}, 1000), whole({2500}, entries, DType::Int64),
           whole({2, 2500, 3}, 1000)},
          0);
    }
  }
}

TEST_F(Gpu, IntegersWrapAndConvertAsOnTheCpu) {
  using enum ScalarOp;
  const std::vector<double> ends{0,   1,    -1,    2,    -3,    7,      63, 64,
                                 200, -128, 70000, 1e19, -1e19, 0x1p63, NAN};
  for (const DType dtype : {DType::Int64, DType::UInt64, DType::Int8, DType::UInt16}) {
    SCOPED_TRACE(name_of(dtype));
    const Build build = [&](const Values& x) {
      const Value a = cast(x[0], dtype), b = transpose_matrix(a);
      Values results{-a, abs(a), cast(a, DType::Float32), cast(cast(a, DType::Int4), DType::Int32),
                     reduce(Combiner::Max, a, {0})};
      for (const ScalarOp op :
           {Add, Sub, Mul, Div, Remainder, Pow, Min, BitXor, ShiftLeft, ShiftRight, Less})
        results.push_back(elementwise(op, {a, b}));
      return results;
    };
    expect_as_on_cpu(build, {Tensor::from({std::ssize(ends), 1}, ends)}, 0);
  }
}

TEST_F(Gpu, EveryCodeOfEveryByteTypeIsReadAndWrittenAsOnTheCpu) {
  for (const DType dtype :
       {DType::Float4E2M1, DType::Float6E2M3, DType::Float6E3M2, DType::Float8E8M0}) {
    SCOPED_TRACE(name_of(dtype));
    Tensor codes(dtype, {(1 << bits_of(dtype)) - (dtype == DType::Float8E8M0 ? 3 : 0)});
    std::iota(codes.data<uint8_t>(), codes.data<uint8_t>() + codes.size(),
              dtype == DType::Float8E8M0 ? 1 : 0);
    const Build build = [&](const Values& x) {
      const Value wide = cast(x[0], DType::Float32);
      return Values{wide, cast(wide * 1.25, dtype), cast(wide * 1.5, dtype)};
    };
    expect_as_on_cpu(build, {codes}, 0);
  }
}

TEST_F(Gpu, StateFollowsTheProgramsOfSeveralDevices) {
  const Tensor whole = Tensor::zeros(DType::Float32, {64}), part = whole.view({16}, {1}, 32);
  const auto add_one = [](const Tensor& state, const Device& device) {
    const Build build = [&](const Values& x) {
      const Value old = x[0].graph().state(state);
      old.graph().assign(old, old + x[0]);
      return Values{};
    };
    const std::vector<Tensor> one{Tensor::scalar(DType::Float32, 1)};
    return
        [one, arena = std::make_shared<Arena>(device),
         program = std::shared_ptr(compile(build, one, device))] { program->run(one, {}, *arena); };
  };
  const std::shared_ptr<const Device> first = test_gpu(), second = test_gpu();
  const std::array steps{add_one(part, *first), add_one(whole, *second), add_one(whole, *first),
                         add_one(part, cpu::device())};
  for (const int step : {0, 0, 0, 1, 0, 2, 2, 2, 1, 3, 2, 0, 3}) steps[step]();
  EXPECT_EQ(whole.to_vector<float>()[31], 6);
  EXPECT_EQ(whole.to_vector<float>()[32], 13);
}

TEST_F(Gpu, WideIndicesGiveTheSame) {
  const Build build = [](const Values& x) {
    const Value pooled = max_pool(x[0], {{2, 2}, {2, 2}, {1, 1}, {0, 0}}, {8, 8}).value;
    const Value y = softmax(gather(pooled, x[1], 0), 1);
    return Values{sum(y * y, {0, 2}), differentiate({{y, y}}, {x[0]})[0]};
  };
  expect_as_on_cpu(
      build, {random_tensor(generator_, {3, 16, 16, 32}), Tensor::from<int64_t>({3}, {2, 0, 2})},
      2e-5, {.wide_from = 0});
}

TEST_F(Gpu, AttentionOfManyScoresIsMadeSomeHeadsAtATime) {
  const Build build = [](const Values& x) {
    Graph& graph = x[0].graph();
    const Value heads = transpose(x[0], {0, 2, 1, 3});
    const Value y = attention({heads,
                               heads,
                               heads,
                               {},
                               x[1],
                               scalar(graph, DType::Int64, 5),
                               scalar(graph, DType::Float32, 0.25),
                               {0.05}});
    const Values slopes = differentiate({{y, y}}, x);
    return Values{y, slopes[0], slopes[1]};
  };
  expect_as_on_cpu(
      build, {random_tensor(generator_, {2, 20, 5, 130}), random_tensor(generator_, {2, 1, 1, 20})},
      2e-5, {.most_scores = 1200});
}

/// The result, and the gradients of half its square.
Values with_slopes(Value y, const Values& x) {
  Values all = differentiate({{y, y}}, x);
  all.push_back(y);
  return all;
}

TEST_F(Gpu, AttentionInTilesOfEachWidthAndType) {
  const Build build = [](const Values& x) {
    const Value visible = iota(x[0].graph(), {70}) <= iota(x[0].graph(), {130, 1});
    const Value y =
        attention({transpose(x[0], {1, 0, 2}), x[1], x[2], visible, {}, {}, {}, {0.5, -INFINITY}});
    return with_slopes(y, x);
  };
  for (const auto& [dtype, tolerance] :
       {std::pair(DType::Float32, 2e-5), {DType::BFloat16, 0.03}, {DType::Float16, 0.004}}) {
    for (const int64_t width : {20, 64, 128}) {
      SCOPED_TRACE(fmt::format("{} {}", dtype, width));
      expect_as_on_cpu(build,
                       as_type({random_tensor(generator_, {130, 2, width}),
                                random_tensor(generator_, {2, 70, width}),
                                random_tensor(generator_, {2, 70, width})},
                               dtype),
                       tolerance);
    }
  }
}

TEST_F(Gpu, AttentionSkipsOnlyTilesThatHaveNoWeight) {
  // A causal mask, and padding as a bias. The last sample is all padding, so it sees every key
  // alike.
  const Build build = [](const Values& x) {
    const Value key = iota(x[0].graph(), {140}), visible = key <= iota(x[0].graph(), {140, 1});
    const Value padding = select(key < x[3], scalar(x[0].graph(), DType::Float32, 0), -3e38);
    return with_slopes(
        attention({x[0], x[1], x[2], {}, select(visible, padding, -3e38), {}, {}, {0.5}}),
        {x[0], x[1], x[2]});
  };
  const auto heads = [&] { return random_tensor(generator_, {3, 2, 140, 16}); };
  std::vector inputs{heads(), heads(), heads(), Tensor::from<int64_t>({3, 1, 1, 1}, {140, 50, 0})};
  expect_as_on_cpu(build, inputs, 2e-5);

  // A value that is skipped is never read.
  const std::vector<Tensor> before = run(build, inputs, *test_gpu());
  inputs[2].data<float>()[(2 * 140 + 100) * 16] = NAN;
  EXPECT_TRUE(identical(run(build, inputs, *test_gpu()).back(), before.back()));
}

TEST_F(Gpu, AttentionOfValuesAtTheEndsOfFloat32) {
  const Build build = [](const Values& x) {
    return Values{attention({x[0], x[1], x[2], {}, {}, {}, {}, {.zero_if_undefined = true}})};
  };
  const std::vector inputs{random_tensor(generator_, {40, 16}, 0.01, 0.1),
                           random_tensor(generator_, {40, 16}),
                           random_tensor(generator_, {40, 16})};
  inputs[0].data<float>()[50] = NAN;
  inputs[1].data<float>()[50] = -INFINITY;
  inputs[1].data<float>()[99] = std::numeric_limits<float>::lowest();
  expect_as_on_cpu(build, inputs, 2e-5);
}

TEST_F(Gpu, ALongFilterDoesNotGetACopyOfEachWindow) {
  const Build build = [](const Values& x) {
    return Values{conv(x[0], x[1], {{1024}, {1}, {1}, {0}}, {6977})};
  };
  const std::vector inputs{random_tensor(generator_, {2, 8000, 1}),
                           random_tensor(generator_, {1024, 1, 16})};
  const std::shared_ptr<const Device> gpu = test_gpu();
  EXPECT_LT(compile(build, inputs, *gpu)->arena_bytes(), 2 * 6977 * 1024 * sizeof(float));
}

TEST_F(Gpu, AnLstmStaysInItsBlockAtEachSizeAndBatch) {
  const Build build = [](const Values& x) {
    const Recurred result = lstm(x[0], x[1] * 0.2, x[2], x[3]);
    return with_slopes(result.hidden + result.last_cell, x);
  };
  for (const auto& [batch, size] : {std::pair(3, 128), {161, 12}, {161, 100}, {2, 40}}) {
    SCOPED_TRACE(size);
    expect_as_on_cpu(
        build,
        {random_tensor(generator_, {3, batch, 4L * size}),
         random_tensor(generator_, {4L * size, size}), random_tensor(generator_, {batch, size}),
         random_tensor(generator_, {batch, size})},
        2e-5);
  }
}

TEST_F(Gpu, LargeNarrowProductsOfOddSizes) {
  expect_as_on_cpu(
      [](const Values& x) { return with_slopes(matmul(x[0], x[1]), x); },
      as_type({random_tensor(generator_, {515, 513}), random_tensor(generator_, {513, 517})},
              DType::BFloat16),
      0.01);
}

TEST_F(Gpu, LargeNarrowImagesGoEightChannelsAtATime) {
  const Build build = [](const Values& x) {
    const Window window{{3, 3}, {1, 1}, {1, 1}, {1, 1}, 32};
    const Value y = conv(x[0], x[1], window, {64, 64});
    return with_slopes(sum_pool(y, {{3, 3}, {2, 2}, {1, 1}, {1, 1}}, {32, 32}), x);
  };
  expect_as_on_cpu(build,
                   as_type({random_tensor(generator_, {4, 64, 64, 32}),
                            random_tensor(generator_, {3, 3, 1, 32})},
                           DType::BFloat16),
                   0.02);
}

}  // namespace
}  // namespace onnxgrad::testing
