// Seeded random graphs, with their gradients and an update of state, compiled in different ways.
#include "onnxgrad/threads.hpp"
#include "passes/slice_pushdown.hpp"
#include "support.hpp"

namespace onnxgrad::testing {
namespace {

using namespace ir;

class RandomGraph {
 public:
  RandomGraph(Graph& graph, std::mt19937& generator, Values values)
      : graph_(graph), generator_(generator), values_(std::move(values)) {}

  /// Every value has four axes, and stays near [-1, 1].
  void grow() {
    const Value x = any();
    const int axis = below(4);
    const Value y = next(x, axis);
    if (y.size() <= 100000) values_.push_back(y);
  }
  Value any() { return values_[std::max(below(values_.size()), below(values_.size()))]; }

 private:
  int below(size_t limit) { return static_cast<int>(generator_() % limit); }
  Value constant(const Shape& shape) {
    return graph_.constant(random_tensor(generator_, shape).astype(values_[0].dtype()));
  }
  /// Positions along an axis of that size. They may be a constant, state, or computed in the run.
  Value indices(const Shape& shape, int64_t size) {
    const Tensor drawn =
        random_tensor(generator_, shape, 0, static_cast<double>(size) - 0.5).astype(DType::Int64);
    const int kind = below(4);
    if (kind < 2) return kind == 0 ? graph_.constant(drawn) : graph_.state(drawn);
    return (graph_.state(drawn) + 1) % static_cast<double>(size);
  }

  /// Another value that broadcasts to `x`.
  Value partner(Value x) {
    for (int tries = 0; tries < 6; ++tries) {
      const Value other = any();
      const auto fits = [](int64_t own, int64_t wanted) { return own == 1 || own == wanted; };
      if (std::ranges::equal(other.shape(), x.shape(), fits)) return other;
      if (other.size() == x.size()) return reshape(other, x.shape());
    }
    return constant({x.size(3)});
  }

  Value next(Value x, int axis) {
    const Window window{{2, 3}, {1 + below(2), 1}, {1, 1}, {0, 1}};
    const Shape positions{ceil_div(x.size(1), window.strides[0]), x.size(2)};
    Window depthwise = window;
    depthwise.groups = x.size(3);
    const Value rows = reshape(x, {x.size(0) * x.size(1), x.size(2) * x.size(3)});
    const Value picks = indices({rows.size(0)}, rows.size(0));
    switch (below(34)) {
      case 0: return tanh(x);
      case 1: return sigmoid(x) * x;
      case 2:
      case 3: return (x + partner(x)) * 0.5;
      case 4:
      case 5: return x * partner(x);
      case 6: return select(constant(x.shape()) > 0, x, partner(x));
      case 7: return move_axis(x, axis, below(4));
      case 8: return reshape(x, {x.size(1), x.size(0), x.size(3), x.size(2)});
      case 9: return slice(x, axis, x.size(axis) / 3, ceil_div(x.size(axis), 2));
      case 10: return flip(x, axis);
      case 11: return concat({x, broadcast_to(partner(x), x.shape())}, axis);
      case 12: return mean(x, {axis});
      case 13: return x - mean(x, {0, 1, 2});
      case 14: return softmax(x, axis);
      case 15: return normalize(x, partner(x), {}, {{axis}, 1}).y;
      case 16: return matmul(x, constant({x.size(3), 16})) / static_cast<double>(x.size(3));
      case 17:
        return matmul(x, transpose_matrix(broadcast_to(partner(x), x.shape()))) /
               static_cast<double>(x.size(3));
      case 18:
        return conv(x, constant({2, 3, x.size(3), 8}), window, positions) /
               static_cast<double>(x.size(3));
      case 19: return sum_pool(x, window, positions) / 4;
      case 20: return max_pool(x, window, positions).value;
      case 21: return conv(x, constant({2, 3, 1, x.size(3)}), depthwise, positions) / 2;
      case 22:
        return conv(x, constant({3, 3, x.size(3), 24}), {{3, 3}, {1, 1}, {1, 1}, {1, 1}},
                    positions_of(x)) /
               static_cast<double>(x.size(3) + 4);
      case 23: return gather(x, indices({1 + below(9)}, x.size(axis)), axis);
      case 24: return tanh(reshape(gather(rows, picks, 0), x.shape()) + x);
      case 25: return reshape(scatter(rows, picks, sin(rows), 0, Combiner::Sum), x.shape()) / 2;
      case 26: return gather_along(x, indices(x.shape(), x.size(axis)), axis);
      case 27: return x - reduce(Combiner::Max, x, {axis});
      case 28: return pad_axis(x, axis, below(3), below(3), 0.5);
      case 29: return slice(x, axis, 0, ceil_div(x.size(axis), 2), 2);
      case 30: return repeat_each(x, axis, 2);
      case 31: return cumulative(x, axis, operator+, 0) / static_cast<double>(x.size(axis));
      case 32:
        return attention({x, broadcast_to(partner(x), x.shape()), x, {}, {}, {}, {}, {0.25}});
      default: return normalize(x, constant({x.size(3)}), {}, {{0, 1, 2}, 1}).y;
    }
  }

  Graph& graph_;
  std::mt19937& generator_;
  Values values_;
};

/// The outputs, and then the states afterwards. A negative seed gives no backward pass, without
/// which more values are inlined.
std::vector<Tensor> results_of(int seed, const CompileOptions& options,
                               const Device& device = cpu::device(), DType dtype = DType::Float32) {
  std::mt19937 generator(seed);
  const Shape shape = seed % 4 == 0 ? Shape{4, 12, 16, 32}
                                    : Shape{2, 3, 1 + std::abs(seed) % 7, 4 + std::abs(seed) % 13};
  const auto draw = [&] { return random_tensor(generator, shape).astype(dtype); };
  const Tensor input = draw();
  const std::vector<Tensor> states{draw(), draw()};
  std::vector<Tensor> results = run(
      [&](const Values& x) {
        Graph& graph = x[0].graph();
        const Values sources{x[0], graph.state(states[0]), graph.state(states[1])};
        RandomGraph random(graph, generator, sources);
        for (int i = 0; i < 25; ++i) random.grow();
        Values outputs{random.any(), random.any(), random.any()};
        if (seed < 0) return outputs;
        std::vector<Seed> seeds;
        for (const Value output : outputs) seeds.push_back({output, sin(output)});
        const Values gradients = differentiate(seeds, sources);
        graph.phase = Phase::Update;
        if (gradients[0]) outputs.push_back(gradients[0]);
        // Each state's new value reads the other's old one.
        for (const size_t i : {1, 2}) {
          graph.assign(sources[i], gradients[i] ? sources[3 - i] - gradients[i] : sources[3 - i]);
        }
        return outputs;
      },
      {input}, device, options);
  results.insert(results.end(), states.begin(), states.end());
  return results;
}

/// The variable TEST_SEEDS asks for another number.
int seed_count(int usual) {
  const char* given = std::getenv("TEST_SEEDS");
  return given != nullptr ? std::stoi(given) : usual;
}

TEST(RandomGraphs, FusionAndInPlaceReuseChangeNothing) {
  for (int seed = -seed_count(100); seed < seed_count(300); ++seed) {
    SCOPED_TRACE(seed);
    const std::vector<Tensor> plain = results_of(seed, {.fuse = false, .in_place = false});
    const std::vector<Tensor> fused = results_of(seed, {.fuse = true, .in_place = false});
    // Fusion may split a sum in other places. Nothing else may differ at all.
    for (size_t i = 0; i < plain.size(); ++i) expect_close(fused[i], plain[i], 2e-5);
    EXPECT_TRUE(
        std::ranges::equal(results_of(seed, {.fuse = false, .in_place = true}), plain, identical));
    EXPECT_TRUE(
        std::ranges::equal(results_of(seed, {.fuse = true, .in_place = true}), fused, identical));
  }
}

/// In float64, coarse primitives run as their definitions, and no expression is machine code.
TEST(RandomGraphs, KernelsAgreeWithFloat64) {
  for (int seed = -seed_count(20); seed < seed_count(60); ++seed) {
    SCOPED_TRACE(seed);
    const std::vector<Tensor> found = results_of(seed, {});
    const std::vector<Tensor> exact =
        results_of(seed, {.fuse = false, .in_place = false}, cpu::device(), DType::Float64);
    for (size_t i = 0; i < exact.size(); ++i) expect_close(found[i], exact[i], 1e-4);
  }
}

TEST(RandomGraphs, SlicePushdownChangesNothing) {
  int changed = 0;
  for (unsigned seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 generator(seed);
    const Build build = [&](const Values& x) {
      RandomGraph random(x[0].graph(), generator, x);
      for (int i = 0; i < 12; ++i) random.grow();
      const Value whole = random.any();
      const auto axis = static_cast<int>(seed % 4);
      const Value late = slice(whole, axis, whole.size(axis) / 2, ceil_div(whole.size(axis), 3));
      Value early = late;
      push_slices_down({&early});
      changed += early.id() != late.id() ? 1 : 0;
      return Values{early, late, differentiate({{early, sin(early)}}, x)[0],
                    differentiate({{late, sin(late)}}, x)[0]};
    };
    const std::vector<Tensor> results = run(build, {random_tensor(generator, {2, 3, 4, 6})});
    for (const size_t i : {0, 2}) expect_close(results[i], results[i + 1], 2e-5);
  }
  EXPECT_GT(changed, 100);
}

TEST(RandomGraphs, TheGpuAgreesWithTheCpu) {
  const std::shared_ptr<const Device> gpu = test_gpu();
  if (!gpu) GTEST_SKIP();
  for (int seed = 0; seed < seed_count(3); ++seed) {
    SCOPED_TRACE(seed);
    const std::vector<Tensor> expected = results_of(seed, {}), found = results_of(seed, {}, *gpu);
    for (size_t i = 0; i < expected.size(); ++i) expect_close(found[i], expected[i], 2e-5);
    EXPECT_TRUE(std::ranges::equal(results_of(seed, {.in_place = false}, *gpu), found, identical));
  }
}

TEST(RandomGraphs, TheNumberOfThreadsChangesNoBit) {
  for (unsigned seed = 0; seed < 100; seed += 4) {
    set_threads(1);
    const std::vector<Tensor> alone = results_of(seed, {});
    for (const int threads : {2, 5}) {
      set_threads(threads);
      EXPECT_TRUE(std::ranges::equal(results_of(seed, {}), alone, identical)) << seed;
    }
  }
  set_threads(0);
}

}  // namespace
}  // namespace onnxgrad::testing
