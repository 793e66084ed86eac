// A checkpoint may hold parameters that this release would leave out.
#pragma once

#include "train/trainer_state.hpp"

namespace onnxgrad {

/// Makes parameters of those among `stored`, and trains them as the trainer's options say. It is
/// undone at its end, unless it was kept.
class Adoption {
 public:
  Adoption(Trainer::State& state, const Tensors& stored);
  ~Adoption();
  Adoption(const Adoption&) = delete;
  Adoption& operator=(const Adoption&) = delete;

  void keep() { is_kept_ = true; }

 private:
  Trainer::State& state_;
  std::vector<std::string> names_;
  size_t trained_before_;
  bool is_kept_ = false;
};

}  // namespace onnxgrad
