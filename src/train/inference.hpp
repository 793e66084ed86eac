// Runs a model in inference mode, with further graph code after it, for the library's own use.
#pragma once

#include "onnx/lower/lowering.hpp"
#include "train/model_state.hpp"

namespace onnxgrad {

/// Lowers the tensors `reads`, and returns the values that `finish` makes of them. `purpose` tells
/// apart the programs of different `finish`es. Arrays that are no inputs are ignored. The caller
/// must not hold the model's mutex.
std::vector<Tensor> infer_all(Model::State& model, const std::string& purpose,
                              const Tensors& inputs, const std::vector<std::string>& reads,
                              const std::function<ir::Values(onnx::Lowering&)>& finish);

/// The same for one value.
inline Tensor infer(Model::State& model, const std::string& purpose, const Tensors& inputs,
                    const std::vector<std::string>& reads,
                    const std::function<ir::Value(onnx::Lowering&)>& finish) {
  return infer_all(model, purpose, inputs, reads,
                   [&](onnx::Lowering& lowering) { return ir::Values{finish(lowering)}; })[0];
}

}  // namespace onnxgrad
