// The supervised contrastive loss.
#pragma once

#include "train/losses/loss_term.hpp"

namespace onnxgrad {

/// `mask` may be absent.
Score contrastive_score(const Contrastive& options, ir::Value output, ir::Value mask,
                        ir::Value labels);

}  // namespace onnxgrad
