// A model that does not name its classes is taken to have them in sorted order. This refuses that
// guess where the model's answers contradict it.
#pragma once

#include "data/loader.hpp"
#include "train/trainer_state.hpp"

namespace onnxgrad {

/// Whether the order of the loader's classes is such a guess, about a model that may have learned
/// one.
bool is_order_guessed(Trainer::State& state, const data::Loader& loader,
                      const data::Wanted& wanted);
/// It never says which order would fit, since an order that came from the labels would flatter
/// every score.
void check_class_order(const data::Loader& loader, const Confusion& confusion);

}  // namespace onnxgrad
