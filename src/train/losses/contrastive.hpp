// The supervised contrastive loss.
#pragma once

#include "train/losses/losses.hpp"

namespace onnxgrad {

Score contrastive_score(const LossInputs& given);

}  // namespace onnxgrad
