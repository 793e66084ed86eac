// Running small graphs on seeded data.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "cpu/cpu_device.hpp"
#include "cuda/cuda_device.hpp"
#include "graph/builders.hpp"
#include "onnxgrad/error.hpp"
#include "passes/autodiff/autodiff.hpp"
#include "runtime/program.hpp"

namespace onnxgrad::testing {

using Build = std::function<ir::Values(const ir::Values&)>;

inline Tensor random_tensor(std::mt19937& generator, const Shape& shape, double low = -1,
                            double high = 1) {
  Tensor tensor(DType::Float32, shape);
  auto* values = tensor.data<float>();
  for (int64_t i = 0, size = tensor.size(); i < size; ++i) {
    values[i] = static_cast<float>(low + (high - low) * static_cast<double>(generator()) * 0x1p-32);
  }
  return tensor;
}

inline std::vector<Tensor> as_type(std::vector<Tensor> tensors, DType dtype) {
  for (Tensor& tensor : tensors) tensor = tensor.astype(dtype);
  return tensors;
}

inline std::unique_ptr<Program> compile(const Build& build, const std::vector<Tensor>& inputs,
                                        const Device& device = cpu::device(),
                                        const CompileOptions& options = {}) {
  auto graph = std::make_unique<ir::Graph>(evaluator_on(device.host()));
  ir::Values values;
  for (const Tensor& input : inputs) values.push_back(graph->input(input));
  for (const ir::Value output : build(values)) graph->output(output);
  return std::make_unique<Program>(std::move(graph), device, options);
}

/// How many launches have the kernel of that name.
inline int64_t count_kernels(const Program& program, std::string_view name) {
  int64_t count = 0;
  for (size_t i = 0; i < program.schedule().launches.size(); ++i)
    count += program.kernel_of(i) != nullptr && program.kernel_of(i)->name == name ? 1 : 0;
  return count;
}

/// The arena starts full of NaN, so that reading what was never written shows.
inline std::vector<Tensor> run(const Build& build, const std::vector<Tensor>& inputs,
                               const Device& device = cpu::device(),
                               const CompileOptions& options = {}) {
  const std::unique_ptr<Program> program = compile(build, inputs, device, options);
  Arena arena(device);
  if (&device == &device.host())
    std::fill_n(arena.reserve(program->arena_bytes()), program->arena_bytes(), std::byte{0xFF});
  std::vector<Tensor> outputs;
  program->prepare_outputs(outputs);
  EXPECT_FALSE(program->run(inputs, outputs, arena));
  return outputs;
}

/// `tolerance` is a share of the largest expected element.
inline void expect_close(const Tensor& actual, const Tensor& expected, double tolerance) {
  ASSERT_EQ(actual.shape(), expected.shape());
  const std::vector<double> found = actual.to_vector<double>();
  const std::vector<double> wanted = expected.to_vector<double>();
  double largest = 1e-3;
  for (const double value : wanted) largest = std::max(largest, std::abs(value));
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (!(std::abs(found[i] - wanted[i]) <= tolerance * largest)) {
      FAIL() << "element " << i << " is " << found[i] << ", and not " << wanted[i];
    }
  }
}

/// The GPU that the variable TEST_DEVICE names, or null.
inline std::shared_ptr<const Device> test_gpu(const cuda::Options& options = {}) {
  const char* name = std::getenv("TEST_DEVICE");
  return name == nullptr ? nullptr : cuda::open_device(name, cpu::device(), options);
}

/// Or on the test's GPU instead.
template <class Test>
void on_every_isa(const Test& test) {
  if (const std::shared_ptr<const Device> gpu = test_gpu()) return test(*gpu);
  for (const cpu::Isa isa : cpu::available_isas()) {
    SCOPED_TRACE(cpu::simd_for(isa).name);
    test(cpu::CpuDevice(cpu::simd_for(isa)));
  }
}

}  // namespace onnxgrad::testing
