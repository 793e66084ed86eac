// Attention's kernel against its definition in float64, at the sizes where it cuts its work apart.
#include "onnxgrad/threads.hpp"
#include "support.hpp"

namespace onnxgrad::testing {
namespace {

using namespace ir;

struct Sizes {
  int64_t heads, queries, keys, width, value_width;
};

/// The result and all four gradients. With `is_causal`, early queries see no late key.
Build attention_with_gradients(bool is_causal, double ratio) {
  return [=](const Values& x) {
    Graph& graph = x[0].graph();
    const int64_t queries = x[0].size(-2), keys = x[1].size(-2);
    const Value visible = iota(graph, {keys}) * queries <= iota(graph, {queries, 1}) * keys;
    const Value y = attention({x[0],
                               x[1],
                               x[2],
                               is_causal ? visible : Value(),
                               x[3],
                               scalar(graph, DType::Int64, 3),
                               scalar(graph, DType::Float32, ratio),
                               {0.5, -INFINITY}});
    Values all = differentiate({{y, x[4]}}, {x[0], x[1], x[2], x[3]});
    all.push_back(y);
    return all;
  };
}

std::vector<Tensor> inputs_of(const Sizes& sizes, const Shape& bias, std::mt19937& generator) {
  const auto [heads, queries, keys, width, value_width] = sizes;
  return {random_tensor(generator, {heads, queries, width}),
          random_tensor(generator, {heads, keys, width}),
          random_tensor(generator, {heads, keys, value_width}), random_tensor(generator, bias),
          random_tensor(generator, {heads, queries, value_width})};
}

void expect_as_defined(const Build& build, const std::vector<Tensor>& given) {
  for (const auto& [dtype, tolerance] :
       {std::pair(DType::Float32, 2e-5), {DType::BFloat16, 2e-2}}) {
    SCOPED_TRACE(name_of(dtype));
    const std::vector<Tensor> inputs = as_type(given, dtype);
    const std::vector<Tensor> exact = run(build, as_type(inputs, DType::Float64));
    on_every_isa([&, most = tolerance](const Device& device) {
      const std::vector<Tensor> found = run(build, inputs, device);
      for (size_t i = 0; i < exact.size(); ++i) {
        SCOPED_TRACE(i);
        expect_close(found[i], exact[i], most);
      }
    });
  }
}

TEST(Attention, OfRandomSizesAndMasks) {
  std::mt19937 generator(0);
  const auto up_to = [&](int64_t most) { return 1 + static_cast<int64_t>(generator() % most); };
  for (int round = 0; round < 16; ++round) {
    const Sizes sizes{up_to(3), up_to(150), 1 + up_to(150), up_to(40), up_to(40)};
    const Shape bias{round % 2 == 0 ? sizes.heads : 1, round % 3 == 0 ? 1 : sizes.queries,
                     sizes.keys};
    SCOPED_TRACE(round);
    expect_as_defined(attention_with_gradients(round % 4 < 2, round < 8 ? 0 : 0.25),
                      inputs_of(sizes, bias, generator));
  }
}

TEST(Attention, OfManyWideKeysIsMadeInSlabs) {
  std::mt19937 generator(0);
  expect_as_defined(attention_with_gradients(true, 0),
                    inputs_of({1, 170, 610, 160, 16}, {610}, generator));
}

TEST(Attention, OfOneLongHeadIsMadeInPartsThatNoThreadCountChanges) {
  std::mt19937 generator(0);
  const Build build = attention_with_gradients(true, 0.25);
  const std::vector<Tensor> inputs = inputs_of({1, 1030, 70, 9, 16}, {1030, 70}, generator);
  expect_as_defined(build, inputs);
  set_threads(1);
  const std::vector<Tensor> alone = run(build, inputs);
  set_threads(3);
  const std::vector<Tensor> together = run(build, inputs);
  set_threads(0);
  for (size_t i = 0; i < alone.size(); ++i) expect_close(together[i], alone[i], 0);
}

}  // namespace
}  // namespace onnxgrad::testing
