// The part of the report that shows where a model goes wrong: figures for each class, the confusion
// matrix, and the worst samples themselves.
#pragma once

#include "train/fit/epoch_metrics.hpp"

namespace onnxgrad {

/// `findings` are from a pass over some of `loader`, which `note` describes. It runs the model on
/// the worst samples, so the caller must not hold its mutex.
std::string findings_page(Trainer::State& state, const data::Loader& loader,
                          const Findings& findings, const std::string& note);

}  // namespace onnxgrad
