// Values that are computed inside the kernels that read them.
#include "kernel_test.hpp"

namespace onnxgrad::testing {
namespace {

using Prologues = KernelTest;

int64_t count_prologues(const Program& program) {
  return std::ranges::count_if(program.schedule().launches,
                               [](const Launch& launch) { return launch.prologue.size > 0; });
}

/// It waits for a sum over all of `x`, as a batch norm does.
Value centered(Value x) {
  return relu(x - stop_gradient(reduce(Combiner::Max, x, axis_range(0, x.rank() - 1))) * 0.25);
}

TEST_F(Prologues, APrologueGivesWhatAStoredValueWould) {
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

TEST_F(Prologues, APrologueMakesAWideTransposedOperandInShortTasks) {
  const Build build = [](X x) { return Values{matmul(transpose(centered(x[0]), {1, 0}), x[1])}; };
  for (const int64_t width : {576, 250}) {
    const std::vector<Tensor> inputs = draw({{1100, width}, {1100, 96}});
    EXPECT_EQ(count_prologues(*compile(build, inputs)), 1);
    expect_results(build, inputs, run(build, inputs, cpu::device(), {.fuse = false}), 1e-5);
  }
}

TEST_F(Prologues, SmallGroupsTakeAPrologueAndAddUpTheirParts) {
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

TEST_F(Prologues, AValueIsStoredIfItCanJoinItsMakerOrAReaderNeedsItWhole) {
  const std::vector<Tensor> inputs = draw({{4400, 64}, {64, 64}, {64}});
  const Build joins = [](X x) { return Values{matmul(relu(matmul(x[0], x[1]) + x[2]), x[1])}; };
  const Build whole = [](X x) {
    return Values{matmul(centered(x[0]), x[1]), softmax(centered(x[0]), 1)};
  };
  for (const Build& build : {joins, whole}) EXPECT_EQ(count_prologues(*compile(build, inputs)), 0);
}

TEST_F(Prologues, APrologueReadsStateBeforeItIsUpdated) {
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

}  // namespace
}  // namespace onnxgrad::testing
