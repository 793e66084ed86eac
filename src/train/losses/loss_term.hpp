// One loss as graph code.
#pragma once

#include "graph/graph.hpp"
#include "onnx/io/proto.hpp"
#include "train/losses/losses.hpp"

namespace onnxgrad {

/// What is known of the labels beyond their shape.
struct LabelEvidence {
  /// As many as are at hand under a key: those of all the data, or else the batch's.
  std::function<Tensor(const std::string& key)> labels;
  /// The label of each class, if those are not 0, 1, 2 and so on.
  std::vector<int64_t> class_values;
  bool goes_by_type = false;  // Then labels in floats are a quantity, whatever their values.
};

class LossTerm {
 public:
  /// `loss` is `completed`, and is neither a sum nor NoLoss.
  LossTerm(Loss loss, const onnx::GraphProto& graph);

  const Loss& loss() const { return loss_; }
  /// The model's tensors that it reads, and the batch's keys.
  const std::vector<std::string>& reads() const { return reads_; }
  const std::vector<std::string>& keys() const { return keys_; }

  const ValueInfo& output() const { return output_; }
  LossKind::Labels labels() const;
  /// Whether its labels can be classes, and the one that it skips.
  bool takes_classes() const;
  int64_t ignore_index() const;
  /// Whether it is left to the data if a language model's labels are shifted.
  bool finds_shift() const { return finds_shift_; }

  /// There is a value for each of those names. The first call settles an automatic loss and the
  /// class axis.
  Score build(const ir::Values& read, const ir::Values& given, int64_t samples,
              ir::Value random_key, const LabelEvidence& evidence);

 private:
  void find_output(const onnx::GraphProto& graph);
  ir::Value lower_graph(const ir::Values& read, const ir::Values& given,
                        ir::Value random_key) const;

  Loss loss_;
  bool is_linear_classifier_ = false, finds_shift_ = false;
  ValueInfo output_;
  std::vector<std::string> reads_, keys_;
};

}  // namespace onnxgrad
