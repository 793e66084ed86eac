// A model as plain bytes, from which an independent copy is made, also in another process.
#pragma once

#include "onnxgrad/model.hpp"

#pragma GCC visibility push(default)
namespace onnxgrad {

struct ModelCopy {
  std::string graph;     // As `Model::to_bytes` gives it.
  std::string settings;  // CBOR: how it was loaded, and from where.
};

ModelCopy copy_of(const Model& model);
/// It has the original's side files, if its folder is still there.
Model model_from(const ModelCopy& copy);

}  // namespace onnxgrad
#pragma GCC visibility pop
