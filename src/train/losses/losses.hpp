// The kinds of loss, each a function from an output and its labels to graph code.
#pragma once

#include "graph/graph.hpp"
#include "onnx/io/proto.hpp"
#include "onnxgrad/loss.hpp"
#include "options/schema.hpp"

namespace onnxgrad {

constexpr int64_t kIgnoredLabel = -100;  // By default, as in PyTorch.

struct Score {
  ir::Value loss;
  ir::Value weight;  // The denominator of the loss's mean, such as the count of valid labels.
  /// For each position, in int64, and absent unless there are classes. An ignored label is -1.
  ir::Value predicted, actual;
  /// The task that such a loss stands for, which measures what is `observed`.
  std::string_view task{};
  ir::Values observed{};
  ir::Value of_samples{};  // Each sample's own loss, if it has one.
};

struct LossInputs {
  /// A loss may fill in an option that is unset, as cross-entropy does its axis.
  OptionValues& options;
  const ValueInfo& declared;  // What the file says of the output.
  ir::Value output, labels;
  /// The other tensors that it reads: those of LossKind::reads, or for Groups any attention mask.
  ir::Values others;
  int64_t samples;
};

struct LossKind : Kind {
  /// What the labels are. Classes get names, accuracy and a head. Quantities may be standardised.
  /// Groups only say which samples belong together.
  enum Labels : uint8_t { None, Classes, Quantities, Groups };
  Labels labels;
  /// It is null for "auto", which becomes another kind at the first batch.
  Score (*score)(const LossInputs&);
  /// If it reads more than one output: their names, given the one that it would read by default.
  std::vector<std::string> (*reads)(const onnx::GraphProto&, const std::string& output) = nullptr;
};

const LossKind& loss_kind(std::string_view name);
/// Validates `loss`, fills in the defaults of its options and converts each to its declared type.
/// Likewise for its terms.
Loss completed(Loss loss);

/// `loss`, completed, with those of its options that `source` gives another value than its default.
Loss with_options_of(const Loss& source, Loss loss);

/// The mean of losses that a graph has computed, weighted by the number of samples.
Score mean_over_samples(ir::Value losses, int64_t samples);
/// The mean of each sample's `losses`. Absent unless axis 0 holds that many.
ir::Value mean_of_each(ir::Value losses, int64_t samples);
/// What feeds a final Sigmoid, or absent.
ir::Value sigmoid_operand(ir::Value y);

}  // namespace onnxgrad
