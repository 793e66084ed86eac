// One term of a trainer's objective. It finds the tensors and labels that its loss reads, resolves
// an automatic loss, and adds the loss to a step's graph.
#pragma once

#include "graph/graph.hpp"
#include "onnx/io/proto.hpp"
#include "train/losses/losses.hpp"

namespace onnxgrad {

/// What is known of the labels beyond their shape.
struct LabelEvidence {
  /// The labels under a key: those of the whole data set if they are at hand, or else the batch's.
  std::function<Tensor(const std::string& key)> labels;
  /// The label of each class, if those are not 0, 1, 2 and so on.
  std::vector<int64_t> class_values;
  bool goes_by_type = false;  // If set, float labels are always a regression target.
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
  /// Whether its labels can be classes.
  bool takes_classes() const;
  /// The task that the loss stands for. It is known once the loss has been built.
  std::string_view task() const { return task_; }
  /// The label that the loss skips.
  int64_t ignore_index() const;
  /// Whether the data decides if labels are shifted for next-token prediction.
  bool finds_shift() const { return finds_shift_; }

  /// `read` has a value for each of `reads()`, and `given` for each of `keys()`. The first call
  /// settles an automatic loss and the class axis.
  Score build(const ir::Values& read, const ir::Values& given, int64_t samples,
              ir::Value random_key, const LabelEvidence& evidence);

 private:
  void find_output(const onnx::GraphProto& graph);
  ir::Value lower_graph(const ir::Values& read, const ir::Values& given,
                        ir::Value random_key) const;

  Loss loss_;
  std::string_view task_;
  bool is_linear_classifier_ = false, finds_shift_ = false;
  ValueInfo output_;
  std::vector<std::string> reads_, keys_;
};

}  // namespace onnxgrad
