// Releases differ in which constants they take for parameters. A trainer follows its checkpoint.
#pragma once

#include "train/trainer_state.hpp"

namespace onnxgrad {

/// The weights that a checkpoint of this trainer holds.
std::vector<const onnx::Weight*> stored_weights(const Trainer::State& state);

/// Makes the trainer hold and train the constants that the writer of `stored` did. It is undone at
/// its end, unless it was kept.
class Migration {
 public:
  Migration(Trainer::State& state, const Tensors& stored);
  ~Migration();
  Migration(const Migration&) = delete;
  Migration& operator=(const Migration&) = delete;

  void keep() { before_.reset(); }

 private:
  Trainer::State& state_;
  std::optional<Trainer::State::Choice> before_;
};

}  // namespace onnxgrad
