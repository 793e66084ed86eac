// Making a model node by node.
#pragma once

#include "onnxgrad/model.hpp"
#include "onnxgrad/symbol.hpp"

#pragma GCC visibility push(default)
namespace onnxgrad {

/// Nodes are added by `call` and by arithmetic on the symbols that it gives.
class Builder {
 public:
  /// The version of each domain. The standard one is "", and 19 unless given. Others are 1.
  explicit Builder(const std::map<std::string, int64_t>& opsets = {});

  Symbol input(const std::string& name, DType dtype, const std::vector<Dimension>& shape);
  /// Copies `value`.
  Symbol initializer(const std::string& name, const Tensor& value);
  void output(const std::string& name, const Symbol& value, const std::vector<Dimension>& shape);

  /// Each call gives a model of its own.
  Model build(const LoadOptions& options = {}) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace onnxgrad
#pragma GCC visibility pop
