// The Builder, operators of one's own, and the plans of the models that they make.
#include "onnxgrad/onnxgrad.hpp"
#include "support.hpp"
#include "train/model_state.hpp"

namespace onnxgrad::testing {
namespace {

using Floats = std::vector<float>;

std::string error_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

#define EXPECT_ERROR(statement, text) \
  EXPECT_PRED_FORMAT2(::testing::IsSubstring, text, error_of([&] { statement; }))

/// `y = make(x * w)`, with w = [1, 2, 3].
Model weighted(const std::function<Symbol(const Symbol&)>& make,
               const std::map<std::string, int64_t>& opsets = {}) {
  Builder builder(opsets);
  const Symbol x = builder.input("x", DType::Float32, {3});
  builder.output("y", make(x * builder.initializer("w", Tensor::from({3}, Floats{1, 2, 3}))), {3});
  return builder.build();
}

const Tensors kOnes{{"x", Tensor::from({3}, Floats{1, 1, 1})}};

CustomKernel power_kernel() {
  CustomKernel kernel;
  kernel.output_types = [](const auto& inputs, const auto&) { return inputs; };
  kernel.run = [](const auto& inputs, const auto& outputs, const NodeAttributes& attributes) {
    const Floats x = inputs[0].template to_vector<float>();
    if (std::get<int64_t>(attributes.at("n")) < 0) throw std::domain_error("n is negative");
    for (size_t i = 0; i < x.size(); ++i) {
      outputs[0].template data<float>()[i] =
          std::pow(x[i], static_cast<float>(std::get<int64_t>(attributes.at("n"))));
    }
  };
  kernel.gradient = [](const Symbols& inputs, const Symbols&, const Symbols& arriving,
                       const NodeAttributes& attributes) {
    const int64_t n = std::get<int64_t>(attributes.at("n"));
    return Symbols{arriving[0] * static_cast<double>(n) *
                   call("test.Power", inputs, {{"n", n - 1}})};
  };
  return kernel;
}

TEST(Builder, MakesAModelThatRunsAndReloads) {
  Model model = weighted([](const Symbol& x) {
    return 1 - call("LeakyRelu", {-x}, {{"alpha", 0.5}}) / 2;
  });
  EXPECT_EQ(model.parameter_names(), std::vector<std::string>{"w"});
  EXPECT_EQ(to_string(model.outputs()[0]), "float32 [3]");
  EXPECT_EQ(load_bytes(model.to_bytes()).run(kOnes)["y"].to_vector<float>(),
            (Floats{1.25, 1.5, 1.75}));
}

TEST(Builder, RefusesWhatCannotBeOneGraph) {
  Builder first, second;
  const Symbol x = first.input("x", DType::Int64, {});
  EXPECT_ERROR(first.input("x", DType::Float32, {}), "already a tensor \"x\"");
  EXPECT_ERROR(x + second.input("z", DType::Int64, {}), "another graph");
  EXPECT_ERROR(second.output("y", x, {}), "another graph");
  EXPECT_ERROR(x * 0.5, "0.5 does not fit int64");
  EXPECT_ERROR(call("Relu", {Symbol()}), "needs an input");
  EXPECT_ERROR(first.build(), "no graph with outputs");
}

TEST(Shapes, BroadcastAsInNumPy) {
  EXPECT_EQ(broadcast_shapes({3, 1}, {2, 1, 4}), (Shape{2, 3, 4}));
  EXPECT_EQ(broadcast_shapes({2, 1, 4}, {0, 1}), (Shape{2, 0, 4}));
  EXPECT_EQ(broadcast_shapes({}, {1, 5}), (Shape{1, 5}));
  EXPECT_ERROR(broadcast_shapes({1, 2, 1}, {7, 4, 3, 5}), "[1, 2, 1] and [7, 4, 3, 5] do not");
}

TEST(CustomOperators, AKernelAndItsGradient) {
  register_op("test", "Power", power_kernel(), {.dtypes = {DType::Float32}});
  Model model = weighted([](const Symbol& x) { return call("test.Power", {x}, {{"n", 3}}); });
  EXPECT_EQ(model.run(kOnes)["y"].to_vector<float>(), (Floats{1, 8, 27}));
  EXPECT_EQ(model.vjp(kOnes, {{"y", kOnes.at("x")}})["w"].to_vector<float>(), (Floats{3, 12, 27}));
  const auto in_halves = [](const Symbol& x) {
    return call("test.Power", {call("Cast", {x}, {{"to", 10}})}, {{"n", 3}});
  };
  EXPECT_ERROR(weighted(in_halves).run(kOnes),
               "(Power): input 0 is float16, but it takes only float32");
}

TEST(CustomOperators, AKernelThatThrowsInTheBackwardPassChangesNothing) {
  register_op("test", "Power", power_kernel());
  Builder builder;
  const Tensor start = Tensor::from({3}, Floats{1, 2, 3});
  const Symbol hidden = builder.input("x", DType::Float32, {3}) * builder.initializer("w", start);
  builder.output("y", call("test.Power", {hidden}, {{"n", 0}}) * builder.initializer("head", start),
                 {3});
  const Model model = builder.build();
  EXPECT_ERROR(Trainer(model, {.loss = Output{"y"}}).step(kOnes), "(Power): n is negative");
  EXPECT_TRUE(identical(model.get("head"), start));
}

TEST(CustomOperators, AKernelWithoutAGradientRunsButDoesNotTrain) {
  CustomKernel kernel = power_kernel();
  kernel.gradient = nullptr;
  register_op("test", "Opaque", kernel);
  Model model = weighted([](const Symbol& x) { return call("test.Opaque", {x}, {{"n", 2}}); });
  EXPECT_EQ(model.run(kOnes)["y"].to_vector<float>(), (Floats{1, 4, 9}));
  EXPECT_ERROR(model.vjp(kOnes, {{"y", kOnes.at("x")}}), "(Opaque): its kernel has no gradient");
}

class Plans : public ::testing::Test {
 protected:
  const Program& plan(const std::function<Symbol(const Symbol&)>& make,
                      const Shape& shape = {1, 4, 32, 32}) {
    Builder builder;
    const Symbol x = builder.input("x", DType::Float32, {shape.begin(), shape.end()});
    builder.output("y", make(x), {});
    Model& model = models_.emplace_back(builder.build());
    model.run({{"x", Tensor::zeros(DType::Float32, shape)}});
    return model.state().programs.latest();
  }

  static int64_t count(const Program& program, ir::Op op) {
    return std::ranges::count(program.schedule().launches, op, &ir::Launch::op);
  }
  static Symbol scale(const Symbol& x, double factor) {
    return call("ai.graphcore.Scale", {x}, {{"scale", factor}});
  }
  static Symbol softmax(const Symbol& x) { return call("Softmax", {x}); }

 private:
  std::deque<Model> models_;
};

TEST_F(Plans, AScaleRunsInPlaceAndWithOneCostsNothing) {
  const auto between = [&](double factor) -> const Program& {
    return plan([&](const Symbol& x) { return softmax(scale(softmax(x), factor)); });
  };
  EXPECT_EQ(between(1).schedule().launches.size() + 1, between(3).schedule().launches.size());
  const MemoryPlan& memory = between(3).memory_plan();
  EXPECT_EQ(memory.buffers.size(), 3);
  for (const auto& [buffer, offset] : memory.buffers) EXPECT_EQ(offset, memory.buffers[0].second);
}

TEST_F(Plans, EqualNodesMergeAndEqualKernelsArePreparedOnce) {
  const auto pair = [&](double second) -> const Program& {
    return plan([&](const Symbol& x) { return softmax(scale(x, 2)) + softmax(scale(x, second)); });
  };
  EXPECT_EQ(count(pair(2), ir::Op::Softmax), 1);
  EXPECT_EQ(count(pair(3), ir::Op::Softmax), 2);
  const auto chain = [&](int length) -> const Program& {
    return plan([&](Symbol x) {
      for (int i = 0; i < length; ++i) x = softmax(scale(x, 2));
      return x;
    });
  };
  EXPECT_EQ(count(chain(9), ir::Op::Softmax), 9);
  EXPECT_EQ(chain(9).kernel_count(), chain(1).kernel_count());
}

TEST_F(Plans, OneHotsOfOtherDepthsOrAxesAreNotEqual) {
  const auto softmaxes = [&](int64_t depth, int64_t axis) {
    return count(
        plan(
            [&](const Symbol& x) {
              const auto hot = [&](int64_t classes, int64_t along) {
                const Symbols inputs{x, x.constant(static_cast<double>(classes)),
                                     x.constant(Tensor::from({2}, Floats{0, 1}))};
                return call("ReduceSum", {softmax(call("OneHot", inputs, {{"axis", along}}))});
              };
              return hot(4, 1) + hot(depth, axis);
            },
            {4}),
        ir::Op::Softmax);
  };
  EXPECT_EQ(softmaxes(4, -1), 1);
  EXPECT_EQ(softmaxes(5, 1), 2);
  EXPECT_EQ(softmaxes(4, 0), 2);
}

TEST_F(Plans, ConvOptionsCountWhenNodesAreCompared) {
  const auto convs = [&](const NodeAttributes& options) {
    return count(plan([&](const Symbol& x) {
                   const Symbol weight = x.constant(Tensor::zeros(DType::Float32, {4, 4, 3, 3}));
                   return call("Conv", {x, weight}) + call("Conv", {x, weight}, options);
                 }),
                 ir::Op::Conv);
  };
  EXPECT_EQ(convs({{"__algorithm", "auto"},
                   {"__partials_type", "float"},
                   {"__available_memory_proportion", 0.5}}),
            1);
  EXPECT_EQ(convs({{"__algorithm", "direct"}}), 2);
  EXPECT_EQ(convs({{"__partials_type", "half"}}), 2);
}

}  // namespace
}  // namespace onnxgrad::testing
