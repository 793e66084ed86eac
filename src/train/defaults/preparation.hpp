// All that `fit` works out before its first batch.
#pragma once

#include "data/loader.hpp"
#include "train/trainer_state.hpp"

namespace onnxgrad {

/// The data of a run, in batches of the size that was given or chosen.
struct RunData {
  data::Loader training;
  std::optional<data::Loader> validation;
  std::vector<std::string> choices;  // Each in a line, for the user.
  int64_t epochs = 1;
};

/// Opens the data, and fits the model to it: its head, LoRA over quantized weights, the scale of
/// its pixels and of its columns. A run that is resumed has all that from its checkpoint. Under
/// `options.progress`, it says what it chose.
RunData prepare_run(Trainer::State& state, const Data& data, const FitOptions& options);

}  // namespace onnxgrad
