// What the compiler makes of a graph, seen in its steps and its memory plan.
#include <numeric>

#include "passes/loss_scaling.hpp"
#include "runtime/program_cache.hpp"
#include "support.hpp"

namespace onnxgrad::testing {
namespace {

using namespace ir;
using X = const Values&;

const Tensor kSquare = Tensor::zeros(DType::Float32, {256, 256});

int64_t count_steps(const Program& program, Op op) {
  return std::ranges::count(program.schedule().launches, op, &Launch::op);
}

TEST(Plan, ALayerIsOneKernel) {
  const auto program = compile([](X x) { return Values{relu(matmul(x[0], x[1]) + x[2])}; },
                               {kSquare, kSquare, kSquare});
  EXPECT_EQ(program->schedule().launches.size(), 1);
  EXPECT_EQ(program->memory_plan().bytes, 0);
}

TEST(Plan, DeadAndEqualNodesAndViewsCostNothing) {
  const auto program = compile(
      [](X x) {
        softmax(x[0], 0);
        const Value same = transpose_matrix(transpose_matrix(x[0] * 1));
        return Values{matmul(x[0], transpose_matrix(x[0])) + matmul(same, transpose_matrix(same))};
      },
      {kSquare});
  EXPECT_EQ(program->schedule().launches.size(), 1);
}

TEST(Plan, AChainRunsInOneBuffer) {
  const Build chain = [](X x) { return Values{sum_all(softmax(exp(softmax(tanh(x[0]), 1)), 1))}; };
  const size_t bytes = kSquare.bytes();
  EXPECT_LT(compile(chain, {kSquare})->memory_plan().bytes, bytes + 1024);
  EXPECT_GE(compile(chain, {kSquare}, cpu::device(), {.in_place = false})->memory_plan().bytes,
            2 * bytes);
}

TEST(Plan, AnActivationIsMadeAgainAndNotKept) {
  const Build build = [](X x) {
    const Value hidden = matmul(x[0], x[1]);
    const Value y = matmul(hidden * erf(hidden), x[2]);
    return differentiate({{y, x[0]}}, {x[1], x[2]});
  };
  std::mt19937 generator(0);
  const std::vector<Tensor> inputs(3, random_tensor(generator, kSquare.shape(), -0.1, 0.1));
  EXPECT_EQ(compile(build, inputs)->activation_bytes(), kSquare.bytes());
  EXPECT_TRUE(std::ranges::equal(run(build, inputs),
                                 run(build, inputs, cpu::device(), {.fuse = false}), identical));
}

TEST(Plan, NoWorkIsDoneBelowTheLowestSource) {
  const auto products = [](size_t source) {
    const Build build = [&](X x) {
      const Value y = matmul(tanh(matmul(x[0], x[1])), x[2]);
      return differentiate({{y, y}}, {x[source]});
    };
    return count_steps(*compile(build, {kSquare, kSquare, kSquare}), Op::MatMul);
  };
  EXPECT_EQ(products(2), 3);
  EXPECT_EQ(products(1), 4);
}

TEST(Plan, TheTurnsOfALoopShareOneProductForTheirWeight) {
  constexpr int kTurns = 5;
  // The weight is given once, or once for each turn.
  const Build build = [](X x) {
    const Values weights(x.begin() + 1, x.end());
    Value state = x[0];
    for (size_t i = 0; i < kTurns; ++i) state = tanh(matmul(state, weights[i % weights.size()]));
    const Values parts = differentiate({{state, state}}, weights);
    return Values{std::accumulate(parts.begin() + 1, parts.end(), parts[0])};
  };
  std::mt19937 generator(0);
  const Tensor start = random_tensor(generator, {3, 32});
  const Tensor weight = random_tensor(generator, {32, 32}, -0.3, 0.3);
  std::vector<Tensor> apart(1 + kTurns, weight);
  apart[0] = start;
  EXPECT_EQ(count_steps(*compile(build, {start, weight}), Op::MatMul), 2 * kTurns);
  expect_close(run(build, {start, weight})[0], run(build, apart)[0], 1e-5);
}

TEST(Plan, AWeightIsUpdatedByTheKernelThatMakesItsGradient) {
  const auto program = compile(
      [](X x) {
        Graph& graph = x[0].graph();
        const Value weight = graph.state(kSquare.clone());
        const Value gradient = differentiate({{matmul(x[0], weight), x[1]}}, {weight})[0];
        graph.phase = Phase::Update;
        graph.assign(weight, weight - 0.1 * gradient);
        return Values{};
      },
      {kSquare, kSquare});
  EXPECT_EQ(program->schedule().launches.size(), 1);
  EXPECT_TRUE(program->memory_plan().buffers.empty());
}

TEST(Plan, NoWeightIsCopiedForAProductThatCouldWait) {
  const Tensor narrow = Tensor::zeros(DType::Float32, {256, 32});
  const auto program = compile(
      [&](X x) {
        Graph& graph = x[0].graph();
        const Values weights{graph.state(Tensor::zeros(DType::Float32, {32, 256})),
                             graph.state(narrow)};
        const Value hidden = matmul(x[0], weights[0]);
        const Value y = matmul(hidden * erf(hidden), weights[1]);
        const Values gradients = differentiate({{y, y}}, weights);
        graph.phase = Phase::Update;
        for (size_t i = 0; i < 2; ++i) graph.assign(weights[i], weights[i] - 0.1 * gradients[i]);
        return Values{};
      },
      {narrow});
  for (const Launch& launch : program->schedule().launches)
    EXPECT_FALSE(launch.op == Op::Elementwise && launch.expression.size == narrow.size());
}

TEST(Plan, UpdatesThatWaitForAllGradientsKeepOnlyThose) {
  constexpr int kWeights = 40;
  const auto program = compile(
      [](X x) {
        Graph& graph = x[0].graph();
        Values gradients;
        for (int i = 0; i < kWeights; ++i) gradients.push_back(matmul(x[0], graph.state(kSquare)));
        graph.phase = Phase::Update;
        graph.commit_if = equal(count_large(graph, gradients, INFINITY), 0);
        for (const Value gradient : gradients) {
          const Value weight = graph.state(kSquare.clone()), average = graph.state(kSquare.clone());
          const Value next = 0.9 * average + select(graph.commit_if, gradient, 0);
          graph.assign(average, next);
          graph.assign(weight, weight - next);
        }
        return Values{};
      },
      {kSquare});
  EXPECT_LT(program->memory_plan().bytes, (kWeights + 1) * kSquare.bytes());
  EXPECT_EQ(std::ranges::count_if(program->schedule().launches,
                                  [](const Launch& launch) { return launch.expression.size > 1; }),
            2 * kWeights);
}

TEST(Plan, ATiedEmbeddingHasNoDenseGradient) {
  const Tensor table = Tensor::zeros(DType::Float32, {8192, 256});
  const auto program = compile(
      [&](X x) {
        Graph& graph = x[0].graph();
        const Value weight = graph.state(table);
        const Value y = matmul(tanh(gather(weight, x[0], 0)), transpose_matrix(weight));
        const Value gradient = differentiate({{y, y}}, {weight})[0];
        graph.phase = Phase::Update;
        graph.assign(weight, weight - gradient * gradient);
        return Values{};
      },
      {Tensor::zeros(DType::Int64, {16})});
  EXPECT_LT(program->memory_plan().bytes, table.bytes() / 2);
}

TEST(Plan, StateIsWrittenOnlyAfterEveryCheck) {
  const Tensor counter = Tensor::scalar(DType::Float32, 1);
  const Build build = [&](X x) {
    const Value state = x[0].graph().state(counter);
    x[0].graph().assign(state, state + 1);
    check_within(sum_all(matmul(x[0], x[0])), 1, 2, "it is {}");
    return Values{};
  };
  EXPECT_THROW(run(build, {kSquare}), Error);
  EXPECT_EQ(counter.item(), 1);
}

TEST(Cache, CompilesOnceForEachShapeAndEachOutcomeOfItsGuards) {
  ProgramCache cache(cpu::device());
  Arena arena(cpu::device());
  int builds = 0;
  const auto result = [&](int64_t size, int64_t count) {
    std::vector<Tensor> outputs;
    const std::vector<Tensor> inputs{Tensor::zeros(DType::Float32, {size}),
                                     Tensor::from<int64_t>({}, {count})};
    cache.run("", inputs, outputs, arena, [&](Graph& graph, X x) {
      ++builds;
      graph.output(sum_all(slice(x[0] + 1, 0, 0, static_cast<int64_t>(graph.known(x[1]).item()))));
    });
    return outputs[0].item();
  };
  for (int round = 0; round < 3; ++round) {
    EXPECT_EQ(result(5, 2), 2);
    EXPECT_EQ(result(5, 3), 3);
    EXPECT_EQ(result(6, 3), 3);
  }
  EXPECT_EQ(builds, 3);
  for (int64_t size = 10; size < 200; ++size) result(size, 1);
  EXPECT_LE(cache.size(), 64);
}

}  // namespace
}  // namespace onnxgrad::testing
