// Narrow floats in kernels: conversions, products of pairs, tallies, and what the plan stores.
#include "core/narrow.hpp"

#include <bit>
#include <set>

#include "passes/loss_scaling.hpp"
#include "passes/precision.hpp"
#include "support.hpp"

namespace onnxgrad::testing {
namespace {

using namespace ir;
using X = const Values&;

bool same_number(float a, float b) {
  return std::isnan(a) ? std::isnan(b) : std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b);
}

// The scalar conversions are held to ml_dtypes by the Python tests.
TEST(Narrow, VectorConversionsMatchTheScalarOnes) {
  for (const DType dtype : {DType::Float16, DType::BFloat16, DType::Float8E4M3FN,
                            DType::Float8E4M3FNUZ, DType::Float8E5M2, DType::Float8E5M2FNUZ}) {
    SCOPED_TRACE(name_of(dtype));
    std::vector<float> values{INFINITY, -INFINITY, 1e30F, -1e-30F};
    for (int code = 0; code < 1 << 8 * size_of(dtype); code += size_of(dtype) == 1 ? 1 : 7) {
      const float low = decode_narrow(dtype, code);
      const float middle = low + (low - decode_narrow(dtype, std::max(code - 1, 0))) / 2;
      for (const float x :
           {low, middle, std::nextafter(middle, 0.0F), std::nextafter(middle, 2 * middle)}) {
        if (std::fpclassify(x) != FP_SUBNORMAL) values.push_back(x);
      }
    }
    const Build round_trip = [&](X x) {
      return Values{cast(x[0], dtype), widen(cast(x[0], dtype))};
    };
    on_every_isa([&](const Device& device) {
      for (const Tensor& output :
           run(round_trip, {Tensor::from({std::ssize(values)}, values)}, device)) {
        const std::vector<float> found = output.to_vector<float>();
        for (size_t i = 0; i < values.size(); ++i) {
          ASSERT_PRED2(same_number, found[i], decode_narrow(dtype, encode_narrow(dtype, values[i])))
              << values[i];
        }
      }
    });
  }
}

/// What the instruction does, so that its operands' layout is checked on any CPU.
void multiply_pairs_slowly(const cpu::MicrokernelArgs& job) {
  const cpu::Simd& simd = cpu::default_simd();
  for (int64_t row = 0; row < job.m; ++row) {
    for (int64_t column = 0; column < job.n; ++column) {
      const int64_t panel = column / simd.panel_columns * simd.panel_columns;
      const int64_t width = std::min(round_up(job.n - panel, simd.lanes), simd.panel_columns);
      float total = job.accumulate ? job.c[row * job.ldc + column] : 0;
      for (int64_t k = 0; k < job.k; ++k) {
        const auto a =
            std::bit_cast<uint32_t>(job.a[row * job.a_row_stride + k * job.a_depth_stride]);
        const auto b = std::bit_cast<uint32_t>(job.b[panel * job.k + k * width + column - panel]);
        total += std::bit_cast<float>(a << 16) * std::bit_cast<float>(b << 16) +
                 std::bit_cast<float>(a & 0xFFFF0000) * std::bit_cast<float>(b & 0xFFFF0000);
      }
      job.c[row * job.ldc + column] = total;
    }
  }
}

TEST(Narrow, ProductsOfPairsAndOfOperandsRoundedWhilePacking) {
  cpu::Simd simulated = cpu::default_simd();
  simulated.amx = {};
  simulated.multiply_pairs = multiply_pairs_slowly;
  std::mt19937 generator(0);
  const auto check = [&](const Shape& a, const Shape& b,
                         const std::function<Value(Value, Value)>& product) {
    SCOPED_TRACE(::testing::PrintToString(a));
    const std::vector<Tensor> inputs{random_tensor(generator, a), random_tensor(generator, b)};
    const Build build = [&](X x) {
      return Values{product(cast(x[0], DType::BFloat16), cast(x[1], DType::BFloat16))};
    };
    const std::vector<Tensor> halves = as_type(inputs, DType::BFloat16);
    const Tensor expected =
        run([&](X x) { return Values{product(x[0], x[1])}; }, as_type(halves, DType::Float32))[0];
    const auto test = [&](const Device& device) {
      for (const auto& given : {inputs, halves})
        expect_close(run(build, given, device)[0], expected, 1e-5);
    };
    test(cpu::CpuDevice(simulated));
    on_every_isa(test);
  };
  const auto plain = [](Value a, Value b) { return matmul(a, b, DType::Float32); };
  for (const auto& [m, k, n] : {std::array<int64_t, 3>{1, 1, 1},
                                {1, 7, 3},
                                {50, 64, 90},
                                {13, 801, 21},
                                {60, 1, 5},
                                {5, 1700, 9},
                                {3, 107, 75}}) {
    check({m, k}, {k, n}, plain);
    check({k, m}, {n, k},
          [&](Value a, Value b) { return plain(transpose_matrix(a), transpose_matrix(b)); });
  }
  const Window window{{3, 3}, {2, 1}, {1, 1}, {1, 1}};
  check({2, 9, 7, 5}, {3, 3, 5, 19}, [&](Value a, Value b) {
    return conv(a, b, window, {5, 7}, DType::Float32);
  });
  check({2, 5, 7, 19}, {3, 3, 5, 19}, [&](Value a, Value b) {
    return conv_data_grad(a, b, window, {9, 7}, DType::Float32);
  });
  check({3, 9, 7, 5}, {3, 5, 7, 19},
        [&](Value a, Value b) { return conv_weight_grad(a, b, window, DType::Float32); });
  check({2, 9, 7, 1}, {3, 3, 1, 19}, [&](Value a, Value b) {
    return conv(a, b, window, {5, 7}, DType::Float32);
  });
  const Window same{{3, 3}, {1, 1}, {1, 1}, {1, 1}};
  check({4, 8, 8, 32}, {3, 3, 32, 32}, [&](Value a, Value b) {
    return conv(a, b, same, {8, 8}, DType::Float32);
  });
  const Window depthwise{{3, 3}, {1, 1}, {1, 1}, {1, 1}, 6};
  check({2, 5, 5, 6}, {3, 3, 1, 6}, [&](Value a, Value b) {
    return conv(a, b, depthwise, {5, 5}, DType::Float32);
  });
}

TEST(Narrow, AProductOfFewRowsReadsOrRoundsToFloat16) {
  std::mt19937 generator(0);
  for (const bool is_transposed : {false, true}) {
    const auto build_for = [&](DType dtype) -> Build {
      return [=](X x) {
        const Value right = cast(x[1], dtype);
        return Values{matmul(cast(x[0], dtype), is_transposed ? transpose_matrix(right) : right,
                             DType::Float32)};
      };
    };
    const std::vector<Tensor> inputs{random_tensor(generator, {3, 107}),
                                     random_tensor(generator, {107, 107})};
    const std::vector<Tensor> halves = as_type(inputs, DType::Float16);
    const Tensor expected = run(build_for(DType::Float64), halves)[0];
    on_every_isa([&](const Device& device) {
      for (const auto& given : {inputs, halves})
        expect_close(run(build_for(DType::Float16), given, device)[0], expected, 1e-5);
    });
  }
}

TEST(OverflowCount, CountsEachLargeElementOnceAndNoPadding) {
  std::mt19937 generator(0);
  for (const int64_t size : {1, 7, 70, 50001}) {
    const Tensor x = random_tensor(generator, {size});
    x.data<float>()[0] = size == 7 ? INFINITY : NAN;
    const auto expected =
        std::ranges::count_if(x.to_vector<float>(), [](float v) { return !(std::abs(2 * v) < 1); });
    // The doubled value is cheap, so both of its readers compute it.
    const Build build = [](X inputs) {
      const Value doubled = 2 * inputs[0];
      const Values readers{sum_all(exp(doubled)), softmax(doubled + 1, 0)};
      return Values{count_large(doubled.graph(), {doubled}, 1),
                    count_large(doubled.graph(), {inputs[0]}, 0.5), readers[0], readers[1]};
    };
    on_every_isa([&](const Device& device) {
      for (const bool fuse : {true, false}) {
        const std::vector<Tensor> found = run(build, {x}, device, {.fuse = fuse});
        EXPECT_EQ(found[0].item(), expected);
        EXPECT_EQ(found[1].item(), expected);
      }
    });
  }
}

TEST(OverflowCount, RunsInsideTheKernelThatMakesItsOperand) {
  const Tensor square = Tensor::zeros(DType::Float16, {64, 64});
  const auto program = compile(
      [](X x) {
        const Value product = matmul(x[0], x[0]);
        const Value y = tanh(product);
        return Values{y, count_large(y.graph(), {product, y}, 1)};
      },
      {square});
  const Launch& first = program->schedule().launches[0];
  EXPECT_EQ(first.op, Op::MatMul);
  EXPECT_EQ(first.expression.overflow_counts.size(), 2);
  EXPECT_EQ(first.expression.stores.size(), 1);
}

TEST(Precision, ActivationsAreStoredNarrowAndWeightsAreNotCopied) {
  const Tensor square = Tensor::zeros(DType::Float32, {128, 128});
  const auto program = [&](const std::optional<Narrowing>& how) {
    return compile(
        [&](X x) {
          Values weights;
          Value y = x[0];
          for (int layer = 0; layer < 3; ++layer)
            y = tanh(matmul(y, weights.emplace_back(y.graph().state(square.clone()))));
          const Values gradients = differentiate({{y, x[0]}}, weights);
          return how ? narrow(gradients, *how) : gradients;
        },
        {square});
  };
  const size_t wide_bytes = program({})->activation_bytes();
  for (const Narrowing how :
       {Narrowing{DType::BFloat16, false}, {DType::Float16, false}, {DType::BFloat16, true}}) {
    const auto narrowed = program(how);
    if (!how.eight_bit_products) {
      EXPECT_EQ(narrowed->activation_bytes(), wide_bytes / 2);
    }
    for (const Launch& launch : narrowed->schedule().launches) {
      if (launch.op != Op::MatMul) continue;
      const DType second = launch.inputs[1].seen_as();
      if (!how.eight_bit_products) {
        EXPECT_EQ(launch.inputs[0].seen_as(), how.dtype);
        EXPECT_EQ(second, how.dtype);
      } else if (launch.phase == Phase::Forward) {
        EXPECT_EQ(launch.inputs[0].dtype, DType::Float8E4M3FN);
        EXPECT_EQ(second, DType::Float8E4M3FN);
      } else {
        EXPECT_EQ((std::set{launch.inputs[0].dtype, second}),
                  (std::set{DType::Float8E4M3FN, DType::Float8E5M2}));
      }
    }
  }
}

}  // namespace
}  // namespace onnxgrad::testing
