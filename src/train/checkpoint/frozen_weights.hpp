// A checkpoint leaves out each frozen parameter that is still as the model's file has it, which
// under LoRA is nearly all. It keeps their checksums, so that it is refused over other weights.
#pragma once

#include <set>

#include "data/arrays/safetensors.hpp"
#include "train/trainer_state.hpp"

namespace onnxgrad {

/// Adds each weight to `contents`, or its checksum to the metadata.
void store_weights(const Trainer::State& state, data::Safetensors& contents);

/// Gives `contents` the model's own tensors for those that it left out, after which it has all that
/// a file of format 1 has. Returns their names.
std::set<std::string> add_frozen_weights(const Model::State& model, data::Safetensors& contents);

/// Rewrites the checkpoint that a trainer of the model last saved or restored with its frozen
/// weights in it, before the file that holds those is replaced. In checkpoint.cpp. The caller holds
/// the model's mutex.
void complete_last_checkpoint(const Model::State& model);

}  // namespace onnxgrad
