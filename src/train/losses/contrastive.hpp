// Losses on the cosines between embeddings, and the pooling that makes those.
#pragma once

#include "train/losses/losses.hpp"

namespace onnxgrad {

inline const std::vector<std::string> kPoolings{"mean", "cls", "last"};

/// Pools an output to [samples, features]. Texts are [samples, positions, features], and images
/// are channels-first. `mask` may be absent.
ir::Value pooled(const std::string& pooling, ir::Value x, ir::Value mask);
/// Divides each row by its length.
ir::Value unit_vectors(ir::Value x);

/// Khosla et al., "Supervised Contrastive Learning", 2020.
Score contrastive_score(const LossInputs& given);
/// The output has the first text of each of B samples, then the second of each, and so on. Labels
/// [B] are the scores of pairs. Labels [B, texts] number the texts, so that equal ones are known.
Score ranking_score(const LossInputs& given);

}  // namespace onnxgrad
