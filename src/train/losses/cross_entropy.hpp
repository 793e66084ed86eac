// Cross-entropy, and finding the logits under a model's last activation.
#pragma once

#include "train/losses/losses.hpp"

namespace onnxgrad {

/// Strips a final activation. If `y` comes from a node that `matches`, through any reshapes,
/// transposes and casts, returns that node's operand, arranged as `y` is. Else it is absent.
ir::Value before_final(ir::Value y, const std::function<bool(const ir::Node&)>& matches);

/// Returns `y`, with a final softmax or sigmoid that is written out in arithmetic replaced by the
/// primitive.
ir::Value with_final_activation(ir::Value y);

struct Logits {
  ir::Value value;
  int axis;
};
/// What feeds a final Softmax or LogSoftmax, arranged as `y` is.
std::optional<Logits> final_softmax(ir::Value y);

/// Fills in the option `axis`, if that is open.
/// scikit-learn's binary classifiers output [1 - p, p] from a sigmoid. This rewrites such a pair as
/// a softmax, so that cross-entropy can find its logits.
ir::Value as_softmax(ir::Value output, bool has_opposite_logits);
/// Logits whose softmax is the probability of each class, with the classes last, whatever
/// activation `output` ends in. Unless a softmax says otherwise, they lie along `axis`.
ir::Value class_logits(ir::Value output, int axis);

Score cross_entropy_score(const LossInputs& given);

}  // namespace onnxgrad
