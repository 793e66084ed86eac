// Checks that all replicas were started with the same model and options.
#pragma once

#include "onnxgrad/trainer.hpp"
#include "runtime/replicas.hpp"
#include "train/model_state.hpp"

namespace onnxgrad {

/// Pairs of a setting's name and its value as one line of text.
using Config = std::vector<std::pair<std::string, std::string>>;

/// A collective. Fails with the name of the first setting in which a replica differs from rank 0.
void check_same_config(Replicas& replicas, const Config& config);

/// Describes the model and the options. The weights' values are left out, as rank 0 broadcasts
/// them.
Config config_of(const Model::State& model, const TrainerOptions& options,
                 const std::vector<const onnx::Weight*>& trained);
Config config_of(const FitOptions& options);
std::string digest_of(const Tensors& batch);

}  // namespace onnxgrad
