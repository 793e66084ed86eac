// Cross-entropy, and finding the logits under a model's last activation.
#pragma once

#include "train/losses/losses.hpp"

namespace onnxgrad {

/// If `y` is a node that `matches`, seen through views and casts: its operand, through the same.
ir::Value before_final(ir::Value y, const std::function<bool(const ir::Node&)>& matches);

/// `y`, with a final softmax or sigmoid that is spelled out in arithmetic as the primitive.
ir::Value with_final_activation(ir::Value y);

struct Logits {
  ir::Value value;
  int axis;
};
/// What feeds a final Softmax or LogSoftmax, arranged as `y` is.
std::optional<Logits> final_softmax(ir::Value y);

/// Fills in the option `axis`, if that is open.
Score cross_entropy_score(const LossInputs& given);

}  // namespace onnxgrad
