// A loss as graph code.
#pragma once

#include "graph/graph.hpp"
#include "onnx/proto.hpp"
#include "onnxgrad/losses.hpp"

namespace onnxgrad {

/// Scalars. The last three add up over batches.
struct Score {
  ir::Value loss;
  ir::Value weight;            // What the loss is a mean over.
  ir::Value correct, counted;  // Absent unless there are classes.
};

class Objective {
 public:
  Objective(Loss loss, const onnx::GraphProto& graph);

  const Loss& loss() const { return loss_; }
  /// The tensor that it reads, and the batch's key. Either may be empty.
  const std::string& output() const { return output_.name; }
  const std::string& labels() const { return labels_; }

  /// The first call settles an automatic loss and the class axis.
  Score build(ir::Value output, ir::Value labels, int64_t samples);

 private:
  Loss loss_;
  bool is_linear_classifier_ = false;
  ValueInfo output_;
  std::string labels_;
};

}  // namespace onnxgrad
