// Elementary functions and conversions, over their whole range.
#include <limits>

#include "support.hpp"

namespace onnxgrad::testing {
namespace {

using namespace ir;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

std::vector<float> all_magnitudes() {
  std::vector<float> values{0, kInfinity, -kInfinity, std::numeric_limits<float>::quiet_NaN()};
  for (int i = -4000; i <= 4000; ++i) {
    const auto size = static_cast<float>(std::pow(10.0, i / 110.0));
    values.insert(values.end(),
                  {size, -size, static_cast<float>(i) / 500, static_cast<float>(i) / 47});
  }
  return values;
}

TEST(Scalar, FunctionsAreRightToAFewUlps) {
  const std::vector<float> x = all_magnitudes();
  const Tensor input = Tensor::from({std::ssize(x)}, x);
  for (const ScalarOp op :
       {ScalarOp::Exp, ScalarOp::Log, ScalarOp::Tanh, ScalarOp::Sigmoid, ScalarOp::Erf,
        ScalarOp::Expm1, ScalarOp::Log1p, ScalarOp::Sin, ScalarOp::Cos, ScalarOp::Sqrt,
        ScalarOp::Floor, ScalarOp::Ceil, ScalarOp::Round, ScalarOp::Relu, ScalarOp::Asin,
        ScalarOp::Acos, ScalarOp::Atan}) {
    const Build build = [&](const Values& values) { return Values{elementwise(op, {values[0]})}; };
    // In float64, these are the C library's.
    const std::vector<float> exact =
        run(build, {input.astype(DType::Float64)})[0].to_vector<float>();
    on_every_isa([&](const Device& device) {
      const std::vector<float> found = run(build, {input}, device)[0].to_vector<float>();
      for (size_t i = 0; i < x.size(); ++i) {
        const bool close = found[i] == exact[i] || (std::isnan(found[i]) && std::isnan(exact[i])) ||
                           std::abs(found[i] - exact[i]) <= 4e-7 * std::abs(exact[i]) + 2e-38;
        ASSERT_TRUE(close) << info(op).name << " of " << x[i] << " is " << found[i] << ", not "
                           << exact[i];
      }
    });
  }
}

TEST(Scalar, PowersAreRightToAnUlpAndExactWhereTheyCanBe) {
  if (test_gpu()) GTEST_SKIP() << "a GPU's powers are its library's";
  std::vector<float> bases = all_magnitudes();
  for (int i = 0; i < 100; ++i) bases.push_back(1 + static_cast<float>(i - 50) * 0x1p-23F);
  const std::vector<float> exponents{0,  1,    -1,  2,     3,    -4,  0.5F,      1.7F,      -0.75F,
                                     31, -126, 127, 1e-9F, 3e6F, NAN, kInfinity, -kInfinity};
  const std::vector<Tensor> inputs{Tensor::from({std::ssize(bases)}, bases),
                                   Tensor::from({std::ssize(exponents), 1}, exponents)};
  const Build build = [](const Values& x) { return Values{pow(x[0], x[1])}; };
  on_every_isa([&](const Device& device) {
    const std::vector<float> found = run(build, inputs, device)[0].to_vector<float>();
    for (size_t i = 0; i < found.size(); ++i) {
      const double base = bases[i % bases.size()], exponent = exponents[i / bases.size()];
      const double exact = std::pow(base, exponent);
      const auto nearest = static_cast<float>(exact);
      const double allowed = (nearest == exact ? 0 : 6.1e-8 * std::abs(exact)) + 1.2e-38;
      ASSERT_TRUE(found[i] == nearest || (std::isnan(found[i]) && std::isnan(exact)) ||
                  std::abs(found[i] - exact) <= allowed)
          << base << " to the " << exponent << " is " << found[i] << ", not " << exact;
    }
  });
}

TEST(Scalar, VectorCastsRoundAsTheScalarOnesDo) {
  std::vector<float> x = all_magnitudes();
  for (int i = 0; i < 4096; ++i) x.push_back(1 + static_cast<float>(i) / 4096);  // With all ties.
  const Tensor input = Tensor::from({std::ssize(x)}, x);
  for (const DType dtype :
       {DType::BFloat16, DType::Float16, DType::Float8E4M3FN, DType::Float8E5M2, DType::Bool}) {
    const std::vector<float> exact = input.astype(dtype).to_vector<float>();
    const Build build = [&](const Values& values) {
      return Values{cast(cast(values[0], dtype), DType::Float32)};
    };
    on_every_isa([&](const Device& device) {
      const std::vector<float> found = run(build, {input}, device)[0].to_vector<float>();
      for (size_t i = 0; i < x.size(); ++i) {
        ASSERT_TRUE(found[i] == exact[i] || (std::isnan(found[i]) && std::isnan(exact[i])))
            << name_of(dtype) << " of " << x[i] << " is " << found[i] << ", not " << exact[i];
      }
    });
  }
}

TEST(Scalar, IntegerDivisionNeverTraps) {
  constexpr int64_t kLowest = std::numeric_limits<int64_t>::min();
  const std::vector<Tensor> outputs = run(
      [](const Values& x) {
        return Values{x[0] / x[1], x[0] % x[1]};
      },
      {Tensor::from<int64_t>({3}, {7, kLowest, -7}), Tensor::from<int64_t>({3}, {0, -1, 2})});
  EXPECT_EQ(outputs[0].to_vector<int64_t>(), (std::vector<int64_t>{0, kLowest, -3}));
  EXPECT_EQ(outputs[1].to_vector<int64_t>(), (std::vector<int64_t>{0, 0, -1}));
}

TEST(Scalar, TheCallersDenormalsAreLeftAlone) {
  run([](const Values& x) { return Values{x[0] * x[0]}; }, {Tensor::scalar(DType::Float32, 2)});
  const volatile float smallest = std::numeric_limits<float>::min();
  EXPECT_GT(smallest / 4, 0);
}

}  // namespace
}  // namespace onnxgrad::testing
