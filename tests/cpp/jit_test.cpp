// Machine code against the interpreter, which other tests check against references.
#include "cpu/expression/vector_ir.hpp"
#include "passes/loss_scaling.hpp"
#include "support.hpp"

namespace onnxgrad::testing {
namespace {

using namespace ir;

class JitLoops : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!contains(cpu::available_isas(), cpu::Isa::Avx2)) GTEST_SKIP() << "there is no AVX2";
  }

  /// With a tolerance of 0, each number must be the same.
  static void compare(const Build& build, const std::vector<Tensor>& inputs, double tolerance = 0) {
    for (const cpu::Isa isa : cpu::available_isas()) {
      if (cpu::simd_for(isa).has_jit) compare(cpu::simd_for(isa), build, inputs, tolerance);
    }
  }
  static void compare(const cpu::Simd& simd, const Build& build, const std::vector<Tensor>& inputs,
                      double tolerance) {
    cpu::Simd without = simd;
    without.has_jit = false;
    const cpu::CpuDevice device(simd);
    const std::unique_ptr<Program> program = compile(build, inputs, device);
    EXPECT_TRUE(std::ranges::any_of(program->schedule().launches, [&](const Launch& launch) {
      const std::optional<cpu::VectorIr> code = cpu::to_vector_ir({launch, simd, 1}, simd.lanes);
      return code && cpu::generate_x86(*code).run != nullptr;
    }));
    const std::vector<Tensor> found = run(build, inputs, device);
    const std::vector<Tensor> wanted = run(build, inputs, cpu::CpuDevice(without));
    const auto same = [](double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); };
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (tolerance > 0) expect_close(found[i], wanted[i], tolerance);
      EXPECT_TRUE(tolerance > 0 || std::ranges::equal(found[i].to_vector<double>(),
                                                      wanted[i].to_vector<double>(), same))
          << i;
    }
  }

  Tensor draw(const Shape& shape) { return random_tensor(generator_, shape, -3, 3); }

  /// Among them, operands meet in every combination of awkward numbers.
  Tensor awkward(int64_t period) {
    const std::array<float, 10> numbers{0,   -0.0F,  1,        -1,        0.5F,
                                        100, -1e30F, INFINITY, -INFINITY, NAN};
    Tensor tensor = draw({4099});
    for (int64_t i = 0; i < 1000; ++i) tensor.data<float>()[i] = numbers[i / period % 10];
    return tensor;
  }

 private:
  std::mt19937 generator_;
};

TEST_F(JitLoops, EachOperationInEachType) {
  using enum ScalarOp;
  for (const DType dtype : {DType::Float32, DType::Float16, DType::BFloat16}) {
    const std::vector<Tensor> inputs = as_type({awkward(1), awkward(10), awkward(100)}, dtype);
    for (const ScalarOp op :
         {Neg,  Abs,  Relu, Floor, Ceil, Sqrt, Exp, Expm1, Log, Log1p, Tanh, Sigmoid,  Erf, Round,
          Asin, Acos, Atan, Add,   Sub,  Mul,  Div, Max,   Min, Equal, Less, LessEqual}) {
      SCOPED_TRACE(info(op).name);
      compare(
          [&](const Values& x) {
            return Values{info(op).operands == 1 ? elementwise(op, {x[0]})
                                                 : elementwise(op, {x[0], x[1]})};
          },
          inputs);
    }
    compare(
        [](const Values& x) {
          return Values{clamp(x[0], x[1], x[2]), select(x[0] < x[1], x[2], 2)};
        },
        inputs);
    compare([&](const Values& x) { return Values{widen(cast(x[0] * x[1], dtype)) * 3}; },
            as_type(inputs, DType::Float32));
  }
  compare([](const Values& x) { return Values{select(x[0], x[1], -x[1])}; },
          {(awkward(1)).astype(DType::Bool), awkward(10)});
}

TEST_F(JitLoops, DenormalsThatAreOnlyMovedSurviveACast) {
  const Tensor tiny = Tensor::from({4096}, std::vector(4096, 1e-39F));
  compare(
      [](const Values& x) {
        return Values{cast(-x[0], DType::BFloat16), cast(abs(x[0]), DType::BFloat16),
                      cast(select(x[1] < 0, x[0], x[1]), DType::BFloat16)};
      },
      {tiny, draw({4096})});
}

TEST_F(JitLoops, BroadcastsSlicesAndSums) {
  for (const int64_t width : {8, 9, 16, 23, 24, 48, 58, 2051, 2056, 2064}) {
    const std::vector<Tensor> inputs{draw({3, 97, width}), draw({width}), draw({3, 1, width}),
                                     draw({3, 97, 1}), draw({3, 97, 2 * width})};
    const auto mixed = [&](const Values& x) {
      return (x[0] - x[1]) * x[2] + x[3] * slice(x[4], 2, 8, width);
    };
    compare(
        [&](const Values& x) {
          return Values{mixed(x), sum(mixed(x), {0, 1}), sum(mixed(x), {1})};
        },
        inputs);
    compare(
        [&](const Values& x) {
          return Values{sum(mixed(x), {2}), sum_all(mixed(x)), sum(mixed(x), {0, 2})};
        },
        inputs, 1e-5);
    for (const Axes& axes : {Axes{0, 1}, Axes{2}}) {
      compare(
          [&](const Values& x) {
            return Values{normalize(x[0], x[1], {}, {axes, 1e-5}).y};
          },
          inputs, 1e-6);
    }
  }
}

TEST_F(JitLoops, LanesBeyondARowReachNoSum) {
  for (const int64_t width : {9, 31}) {
    compare(
        [](const Values& x) {
          const Value y = 1 / (abs(x[0]) + abs(x[1]));  // Infinite for the zeros beyond the row.
          return Values{y, sum(y, {0}), sum(y, {1}), count_large(y.graph(), {y}, 1)};
        },
        {draw({301, width}), draw({width})}, 1e-5);
  }
}

TEST_F(JitLoops, RandomNumbersInAnyOrder) {
  for (const int64_t width : {7, 13, 24, 48, 2064}) {
    const std::vector<Tensor> inputs{draw({3, 104, width}), draw({3, width, 104}),
                                     Tensor::from({2}, std::vector<int64_t>{-5, 1 << 30})};
    const auto dropped = [](Value x, Value key) {
      return select(random_uniform(key, x.shape()) >= 0.3, x, 0);
    };
    compare(
        [&](const Values& x) {
          const Value twice = dropped(dropped(x[0], pick(x[2], 0, 0)), pick(x[2], 0, 1));
          return Values{twice, slice(dropped(x[0] + 1, pick(x[2], 0, 1)), 1, 5, 96) * 2,
                        dropped(transpose_matrix(x[1]), pick(x[2], 0, 0))};
        },
        inputs);
  }
}

TEST_F(JitLoops, ColumnsKeepTheirValuesAndSumsAfterAProduct) {
  for (const DType dtype : {DType::Float32, DType::BFloat16}) {
    for (const int64_t width : {24, 29, 48, 112}) {
      compare(
          [](const Values& x) {
            const Value y = relu(matmul(x[0], x[1]) * x[2] + x[3]);
            const Value wide = cast(y, DType::Float64);
            return Values{y, sum(wide, {0}), sum(wide * wide, {0})};
          },
          as_type({draw({301, 9}), draw({9, width}), draw({width}), draw({width})}, dtype), 1e-12);
    }
  }
}

TEST_F(JitLoops, MoreArraysThanRegistersAfterAProduct) {
  std::vector<Tensor> inputs{draw({70, 20}), draw({20, 1200})};
  for (int i = 0; i < 14; ++i)
    inputs.push_back(i % 3 == 0 ? draw({70, 1200}) : i % 3 == 1 ? draw({1200}) : draw({70, 1}));
  compare(
      [](const Values& x) {
        Value y = matmul(x[0], x[1]);
        for (size_t i = 2; i < x.size(); i += 2) y = y * x[i] + x[i + 1];
        return Values{y, sum(y, {0})};
      },
      inputs);
}

}  // namespace
}  // namespace onnxgrad::testing
