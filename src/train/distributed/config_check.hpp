// Refusing replicas that were not started alike.
#pragma once

#include "onnxgrad/trainer.hpp"
#include "runtime/replicas.hpp"
#include "train/model_state.hpp"

namespace onnxgrad {

/// Each has a name, and a value on one line.
using Config = std::vector<std::pair<std::string, std::string>>;

/// Meets, and names the first in which a replica differs from rank 0.
void check_same_config(Replicas& replicas, const Config& config);

/// All but the values of the weights.
Config config_of(const Model::State& model, const TrainerOptions& options,
                 const std::vector<const onnx::Weight*>& trained);
Config config_of(const FitOptions& options);
std::string digest_of(const Tensors& batch);

}  // namespace onnxgrad
