// Adding operators.
#pragma once

#include <functional>

#include "onnxgrad/symbol.hpp"

#pragma GCC visibility push(default)
namespace onnxgrad {

struct OperatorOptions {
  /// The definition applies to files that import this version of its domain, or a later one that
  /// has no definition of its own.
  int64_t version = 1;
  /// The types that its inputs may have. With none listed, any.
  std::vector<DType> dtypes{};
};

/// An operator's outputs, written with other operators. Its gradient follows from theirs.
using Definition = std::function<Symbols(const Symbols& inputs, const NodeAttributes&)>;

struct TensorType {
  DType dtype;
  Shape shape;
};

/// An operator that computes on the CPU by itself. All of its inputs must be present.
struct CustomKernel {
  std::function<std::vector<TensorType>(const std::vector<TensorType>& inputs,
                                        const NodeAttributes&)>
      output_types;
  /// Fills `outputs`. All tensors are contiguous. If it throws, the step changes nothing.
  std::function<void(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
                     const NodeAttributes&)>
      run;
  /// One gradient for each input, or an absent one. It may call other kernels.
  std::function<Symbols(const Symbols& inputs, const Symbols& outputs,
                        const Symbols& output_gradients, const NodeAttributes&)>
      gradient{};
};

/// Adds an operator for the whole process, in place of any that was registered with the same
/// domain, name and version. Those that are built in cannot be replaced.
void register_op(const std::string& domain, const std::string& name, Definition definition,
                 const OperatorOptions& options = {});
void register_op(const std::string& domain, const std::string& name, CustomKernel kernel,
                 const OperatorOptions& options = {});

}  // namespace onnxgrad
#pragma GCC visibility pop
