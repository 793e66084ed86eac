// A CSV file as a model's inputs and labels.
#pragma once

#include "data/samples.hpp"

namespace onnxgrad::data {

/// If no input is wanted, it only reads the labels.
Samples open_table(const Dataset& dataset, const Wanted& wanted);

}  // namespace onnxgrad::data
