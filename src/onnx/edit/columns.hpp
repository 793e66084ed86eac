// Encodes a table's columns with nodes inside the model. The model then takes one number for each
// column, so that any runtime can feed it: the number itself, a category's position in its list, or
// a date in days since 1970. A missing value is NaN.
#pragma once

#include "onnx/parameters/weights.hpp"

namespace onnxgrad::onnx {

struct ColumnEncoding {
  std::vector<std::string> categories{};  // Each gets an input of the first layer (one-hot).
  std::string date_format{};              // As for strptime.
  /// Of a date, in days. Each gives a sine and a cosine, so that a layer can learn the season.
  std::vector<double> periods{};
  double mean = 0, deviation = 1;  // A missing number becomes the mean.
  bool has_gaps = false;
  std::string unit{};  // It may follow each number, as in "12 kg".

  bool is_number() const { return categories.empty() && date_format.empty(); }
};
using ColumnEncodings = std::vector<ColumnEncoding>;

/// Whether matmuls, each with a weight of its own, are all that read `input`.
bool can_fit_first_layer(const GraphProto& graph, const Weights& weights, const std::string& input);
/// Whether the layers cannot read these columns from `input` as they are.
bool need_expanding(const ColumnEncodings& columns, const ValueInfo& input);
/// Adds the nodes that fill gaps, and those that expand the columns if they need it. The first
/// layer then gets new weights, unless it has the encoded width already. Returns that width, or 0
/// if nothing was expanded. It does nothing to a model that has such nodes.
int64_t encode_columns(ModelProto& model, Weights& weights, const std::string& input,
                       const ColumnEncodings& columns, uint64_t seed);

/// The name of an input's value once its gaps are filled, and the other way round.
std::string after_filling(const GraphProto& graph, const std::string& input);
std::string before_filling(const GraphProto& graph, const std::string& value);

}  // namespace onnxgrad::onnx
