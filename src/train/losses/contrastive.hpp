// The supervised contrastive loss (Khosla et al., "Supervised Contrastive Learning", 2020).
#pragma once

#include "train/losses/losses.hpp"

namespace onnxgrad {

Score contrastive_score(const LossInputs& given);

}  // namespace onnxgrad
