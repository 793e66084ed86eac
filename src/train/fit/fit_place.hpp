// How far a call of `fit` has come. With the trainer's state, it is all that going on needs.
#pragma once

#include <cmath>

#include "onnxgrad/trainer.hpp"

namespace onnxgrad {

/// Of one pass over data.
struct Totals {
  int64_t batches = 0;
  std::vector<double> terms;  // For each term of the loss: its sum, and what it is a mean over.
  double correct = 0, counted = 0;
  bool had_no_loss = false;  // In some skipped step.
};

/// How often each pair of an actual and a predicted class came up.
using Confusion = std::map<std::pair<int64_t, int64_t>, int64_t>;

struct FitPlace {
  int64_t batch_size = 0, batch_count = 0;  // Both are 0 unless the data is whole arrays.
  std::optional<uint32_t> data_checksum;
  Totals epoch;  // The one under way.
  std::vector<Metrics> history;
  double lowest = INFINITY;
  int64_t best_epoch = 0;
  Tensors best;
};

}  // namespace onnxgrad
