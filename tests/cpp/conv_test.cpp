// Which kernel a convolution gets, and each one's blocks and epilogues.
#include "kernel_test.hpp"

namespace onnxgrad::testing {
namespace {

using Convolutions = KernelTest;

TEST_F(Convolutions, WinogradInSeveralBlocksOfTilesChannelsAndFilters) {
  // The first has fewer tiles than filters, and the second more.
  for (const int64_t batch : {18, 40}) {
    const auto build_for = [](bool direct) -> Build {
      return [=](X x) {
        Window window{{3, 3}, {1, 1}, {1, 1}, {1, 1}};
        window.direct = direct;
        const Value y = conv(x[0], x[1], window, {7, 6});
        const Values gradients = differentiate({{y, x[2]}}, {x[0], x[1]});
        return Values{y, sum(y, {0, 1, 2}), gradients[0], gradients[1]};
      };
    };
    const std::vector<Tensor> inputs =
        draw({{batch, 7, 6, 136}, {3, 3, 136, 131}, {batch, 7, 6, 131}});
    const cpu::CpuDevice forcing(cpu::default_simd(), "winograd");
    EXPECT_EQ(count_kernels(*compile(build_for(false), inputs, forcing), "winograd"), 3);
    EXPECT_EQ(count_kernels(*compile(build_for(true), inputs, forcing), "winograd"), 0);
    expect_results(build_for(false), inputs, run(build_for(true), inputs), 2e-5, 1, "winograd");
  }
}

TEST_F(Convolutions, SumsThatJoinAConvolutionKeepTheirBits) {
  struct Case {
    int64_t batch, size, channels, filters, side, stride, groups;
  };
  for (const Case& c : {Case{8, 8, 256, 64, 3, 1, 1},
                        {2, 32, 48, 32, 3, 1, 1},
                        {4, 8, 100, 70, 5, 1, 1},
                        {4, 16, 100, 70, 3, 2, 1},
                        {4, 16, 200, 96, 1, 1, 1},
                        {4, 16, 128, 128, 3, 1, 4},
                        {4, 32, 96, 96, 3, 1, 96}}) {
    SCOPED_TRACE(::testing::Message() << c.channels << " " << c.side << " " << c.groups);
    const int64_t result = c.size / c.stride, pad = c.side / 2;
    const Build build = [&](X x) {
      const Window window{{c.side, c.side}, {c.stride, c.stride}, {1, 1}, {pad, pad}, c.groups};
      Values products{conv(x[0], x[1], window, {result, result})};
      std::ranges::copy(differentiate({{products[0], x[2]}}, {x[0], x[1]}),
                        std::back_inserter(products));
      for (Value& product : products) product = sum(product * product, {0, 1, 2});
      return products;
    };
    const std::vector<Tensor> inputs = draw({{c.batch, c.size, c.size, c.channels},
                                             {c.side, c.side, c.channels / c.groups, c.filters},
                                             {c.batch, result, result, c.filters}});
    const std::vector<Tensor> apart = run(build, inputs, cpu::device(), {.fuse = false});
    // Threads that share totals do not collide each time.
    expect_results(build, inputs, apart, 2e-5, 5);
  }
}

TEST_F(Convolutions, AVeryLargeWindowTakesNoHugeScratch) {
  const Build build = [](X x) {
    return Values{conv(x[0], x[1], {{13, 13}, {1, 1}, {1, 1}, {6, 6}}, {32, 32})};
  };
  set_threads(2);
  EXPECT_LT(compile(build, draw({{2, 32, 32, 128}, {13, 13, 128, 128}}))->arena_bytes(), 16 << 20);
}

TEST_F(Convolutions, TheCostModelPicksWinogradOnlyForManyChannels) {
  const auto kernels_for = [&](int64_t channels, int64_t groups, std::string_view name) {
    const Build build = [=](X x) {
      return Values{conv(x[0], x[1], {{3, 3}, {1, 1}, {1, 1}, {1, 1}, groups}, {28, 28})};
    };
    const std::vector<Tensor> inputs = draw({{4, 28, 28, channels}, {3, 3, channels / groups, 64}});
    return count_kernels(*compile(build, inputs, cpu::CpuDevice(cpu::simd_for(cpu::Isa::Portable))),
                         name);
  };
  EXPECT_EQ(kernels_for(64, 1, "winograd"), 1);
  EXPECT_EQ(kernels_for(3, 1, "im2col"), 1);
  EXPECT_EQ(kernels_for(64, 2, "im2col"), 1);
  EXPECT_EQ(kernels_for(64, 64, "depthwise"), 1);
}

}  // namespace
}  // namespace onnxgrad::testing
