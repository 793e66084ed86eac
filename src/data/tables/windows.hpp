// Cuts a series in time into overlapping windows, each of which is a sample.
#pragma once

#include "data/samples.hpp"

namespace onnxgrad::data {

/// How a window fills a model's input.
struct WindowShape {
  int64_t steps;
  enum Layout : uint8_t { StepsFirst, ColumnsFirst, Flat } layout;
};

/// Nothing unless `input` is [batch, steps, columns] or [batch, columns, steps], or with
/// `may_be_flat` their product. `steps` is for an input that leaves them open.
std::optional<WindowShape> window_shape(const ValueInfo& input, int64_t columns, int64_t steps,
                                        bool may_be_flat);

/// The rows of a table, in order of time.
struct Series {
  Tensor values, labels;  // The labels may be undefined.
  /// How many rows after a window it forecasts. With 0, its label is that of its last row.
  int64_t horizon = 0;
};

/// Replaces each NaN by the last value before it, or at the start by the first one after it.
void carry_forward(const Tensor& values);
/// Sample i has the rows from i on. The windows share the series' memory.
Samples windows_of(const Series& series, WindowShape shape, const Wanted& wanted);

}  // namespace onnxgrad::data
