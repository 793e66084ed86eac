// A fixture for the CPU's kernels on operands that are large enough for their blocked and threaded
// paths.
#pragma once

#include "onnxgrad/threads.hpp"
#include "support.hpp"

namespace onnxgrad::testing {

using namespace ir;
using X = const Values&;

class KernelTest : public ::testing::Test {
 protected:
  void TearDown() override { set_threads(0); }

  std::vector<Tensor> draw(const std::vector<Shape>& shapes, DType dtype = DType::Float32) {
    std::vector<Tensor> tensors;
    tensors.reserve(shapes.size());
    for (const Shape& shape : shapes) tensors.push_back(random_tensor(generator_, shape));
    return as_type(tensors, dtype);
  }

  /// On each instruction set with vectors, with the same bits on any number of threads.
  /// A `forced` kernel runs whatever it can, and must be in the program.
  static void expect_results(const Build& build, const std::vector<Tensor>& inputs,
                             const std::vector<Tensor>& expected, double tolerance, int rounds = 1,
                             std::string_view forced = {}) {
    for (const cpu::Isa isa : cpu::available_isas()) {
      if (isa == cpu::Isa::Portable) continue;
      SCOPED_TRACE(cpu::simd_for(isa).name);
      const cpu::CpuDevice device(cpu::simd_for(isa), forced);
      if (!forced.empty()) {
        EXPECT_GT(count_kernels(*compile(build, inputs, device), forced), 0) << forced;
      }
      set_threads(1);
      const std::vector<Tensor> found = run(build, inputs, device);
      for (size_t i = 0; i < found.size(); ++i) expect_close(found[i], expected[i], tolerance);
      set_threads(3);
      for (int round = 0; round < rounds; ++round)
        EXPECT_TRUE(std::ranges::equal(run(build, inputs, device), found, identical));
    }
  }

 private:
  std::mt19937 generator_;
};

}  // namespace onnxgrad::testing
