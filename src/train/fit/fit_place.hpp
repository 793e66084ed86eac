// The position that a call of `fit` has reached. With the trainer's state, it is all that resuming
// needs.
#pragma once

#include <cmath>

#include "onnxgrad/trainer.hpp"

namespace onnxgrad {

/// Running totals of one pass over the data.
struct Totals {
  int64_t batches = 0;
  std::vector<double> terms;  // For each term of the loss: its sum, and its mean's denominator.
  double correct = 0, counted = 0;
  bool had_no_loss = false;  // Some skipped step had a loss that was not finite.
};

/// How often each pair of an actual and a predicted class came up.
using Confusion = std::map<std::pair<int64_t, int64_t>, int64_t>;

struct FitPlace {
  int64_t batch_size = 0, batch_count = 0;  // Both are 0 unless the data is whole arrays.
  std::optional<uint32_t> data_checksum;
  Totals epoch;  // The one under way.
  std::vector<Metrics> history;
  double lowest = INFINITY;  // The best epoch's loss, on the validation data if there is any.
  int64_t best_epoch = 0;
  Tensors best;  // That epoch's weights, under keep_best or patience.
};

}  // namespace onnxgrad
