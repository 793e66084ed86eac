// Convolution over shifted rows, in every layout and whatever it costs. Small whole numbers add up
// exactly in any order.
#include "cpu/conv/implicit_gemm.hpp"

#include "onnxgrad/threads.hpp"
#include "support.hpp"

namespace onnxgrad::testing {
namespace {

using namespace ir;
using X = const Values&;

int64_t between(std::mt19937& generator, int64_t low, int64_t high) {
  return low + static_cast<int64_t>(generator() % (high - low + 1));
}

class InAnyLayout : public cpu::CpuDevice {
 public:
  explicit InAnyLayout(std::mt19937& generator)
      : CpuDevice(cpu::simd_for(cpu::Isa::Amx)), generator_(generator) {}

  Target target() const override {
    Target own = CpuDevice::target();
    own.takes_prologue = [](const Launch& /*step*/) { return false; };
    return own;
  }
  std::unique_ptr<Kernel> prepare(const Launch& launch, int workers) const override {
    const bool is_weight = launch.op == Op::ConvWeightGrad;
    if (!is_weight && launch.op != Op::Conv && launch.op != Op::ConvDataGrad)
      return CpuDevice::prepare(launch, workers);
    const cpu::KernelSpec spec{launch, cpu::simd_for(cpu::Isa::Amx), workers};
    const cpu::ConvGeometry geometry = cpu::geometry_of(launch);
    std::vector<cpu::ImplicitGemm> phases;
    for (const auto& axes : cpu::combinations(geometry.phases)) {
      cpu::ImplicitGemm::Ways ways{};
      for (size_t axis = 0; axis < axes.size(); ++axis) {
        if (axes[axis].taps == 0 || (is_weight && !cpu::has_bf16_operands(launch)))
          return cpu::gemm_kernel(spec, cpu::im2col_gemms(spec));
        const std::vector<cpu::ImplicitGemm::Way> all =
            cpu::ImplicitGemm::ways_along(launch, axes, axis);
        ways[axis] = all[generator_() % all.size()];
      }
      phases.emplace_back(spec, cpu::im2col_gemm(spec, geometry, axes), axes, ways);
    }
    ++kernels;
    return is_weight ? cpu::implicit_gemm_weight_kernel(spec, std::move(phases[0]))
                     : cpu::implicit_gemm_kernel(spec, std::move(phases));
  }

  mutable int kernels = 0;

 private:
  std::mt19937& generator_;
};

class ImplicitGemmOnAmx : public ::testing::Test {
 protected:
  void SetUp() override {
    if (cpu::available_isas().back() != cpu::Isa::Amx) GTEST_SKIP() << "This CPU has no AMX";
  }
  void TearDown() override { set_threads(0); }

  Tensor whole_numbers(const Shape& shape) {
    return random_tensor(generator, shape, -2.9, 2.9).astype(DType::Int32).astype(DType::Float32);
  }

  std::mt19937 generator;
};

TEST_F(ImplicitGemmOnAmx, AllPassesOfAnyWindowAreExact) {
  const InAnyLayout device(generator);
  constexpr int kRounds = 240;
  for (int round = 0; round < kRounds; ++round) {
    const auto draw = [&](int64_t low, int64_t high) { return between(generator, low, high); };
    const int64_t rank = draw(1, 3), samples = draw(1, 4);
    // Either the image is large, or the weight.
    const bool is_long = round % 4 == 0, is_wide = round % 4 == 1;
    Window window{{}, {}, {}, {}, draw(0, 3) == 0 ? draw(2, 3) : 1};
    Shape sizes, positions;
    for (int axis = 0; axis < rank; ++axis) {
      window.kernel.push_back(draw(1, rank == 3 ? 3 : 5));
      window.strides.push_back(draw(0, 1) == 0 ? 1 : draw(1, 3));
      window.dilations.push_back(draw(0, 2) > 0 ? 1 : draw(1, 3));
      window.pads.push_back(draw(-1, window.extent(axis)));
      positions.push_back(draw(1, is_long ? std::array{2000, 50, 14}[rank - 1] : 12 / rank + 3));
      const int64_t reach = (positions.back() - 1) * window.strides[axis] + window.extent(axis);
      sizes.push_back(std::max<int64_t>(reach - window.pads[axis] - draw(-1, 3), 1));
    }
    const int64_t channels = draw(1, is_wide ? 150 : 40), filters = draw(1, is_wide ? 290 : 40);
    Shape weight = window.kernel;
    weight.insert(weight.end(), {channels, filters * window.groups});
    const DType dtype = std::array{DType::BFloat16, DType::BFloat16, DType::BFloat16,
                                   DType::Float32, DType::Float16}[round % 5];
    const std::vector<Tensor> inputs = as_type(
        {whole_numbers(image_shape(samples, sizes, channels * window.groups)),
         whole_numbers(weight), whole_numbers(image_shape(samples, positions, weight.back()))},
        dtype);
    const Build build = [&](X x) {
      Values results;
      for (const Value y :
           {conv(x[0], x[1], window, positions), conv_data_grad(x[2], x[1], window, sizes),
            conv_weight_grad(x[0], x[2], window)}) {
        const Value signs = clamp(cast(y, DType::Float32), -1, 1);
        results.insert(results.end(), {y, sum(signs, axis_range(0, y.rank() - 1))});
      }
      return results;
    };
    SCOPED_TRACE(round);
    set_threads(1 + round % 3 * 2);
    const std::vector<Tensor> found = run(build, inputs, device);
    window.direct = true;
    const std::vector<Tensor> expected =
        run(build, inputs, cpu::CpuDevice(cpu::simd_for(cpu::Isa::Avx512)));
    for (size_t i = 0; i < found.size(); ++i) expect_close(found[i], expected[i], 0);
  }
  EXPECT_GT(device.kernels, 2 * kRounds);
}

TEST_F(ImplicitGemmOnAmx, ANaNThatNoWindowSeesReachesNothing) {
  const Window window{{3, 3}, {2, 2}, {1, 1}, {0, 0}};
  std::vector<Tensor> inputs{whole_numbers({2, 12, 12, 10}), whole_numbers({3, 3, 10, 20}),
                             whole_numbers({2, 5, 5, 20})};
  const Build build = [&](X x) {
    return Values{conv(x[0], x[1], window, {5, 5}), conv_weight_grad(x[0], x[2], window)};
  };
  const std::vector<Tensor> expected = run(build, as_type(inputs, DType::BFloat16));
  for (int64_t i = 0; i < inputs[0].size(); ++i) {
    if (i / 10 % 12 == 11 || i / 120 % 12 == 11) inputs[0].data<float>()[i] = NAN;
  }
  for (int round = 0; round < 20; ++round) {
    const std::vector<Tensor> found =
        run(build, as_type(inputs, DType::BFloat16), InAnyLayout(generator));
    for (size_t i = 0; i < found.size(); ++i) expect_close(found[i], expected[i], 0);
  }
}

TEST_F(ImplicitGemmOnAmx, WithTheDirectAlgorithmANaNReachesOnlyTheTapsThatSeeIt) {
  std::vector<Tensor> inputs{whole_numbers({2, 9, 9, 32}), whole_numbers({2, 9, 9, 32})};
  inputs[0].data<float>()[0] = NAN;
  const Build build = [&](X x) {
    return Values{conv_weight_grad(x[0], x[1], {{3, 3}, {1, 1}, {1, 1}, {1, 1}, 1, true})};
  };
  for (int round = 0; round < 20; ++round) {
    const Tensor found = run(build, as_type(inputs, DType::BFloat16), InAnyLayout(generator))[0];
    EXPECT_EQ(
        std::ranges::count_if(found.to_vector<float>(), [](float x) { return std::isnan(x); }),
        4 * 32);
  }
}

}  // namespace
}  // namespace onnxgrad::testing
