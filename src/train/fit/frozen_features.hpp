// What frozen layers make of a sample is the same in each epoch, if nothing random comes before
// them. So `fit` computes these features once, and its steps start from them.
#pragma once

#include "data/loader.hpp"
#include "train/trainer_state.hpp"

namespace onnxgrad {

class FrozenFeatures {
 public:
  explicit FrozenFeatures(Trainer::State& state) : state_(state) {}
  ~FrozenFeatures() { state_.inputs.features.clear(); }
  FrozenFeatures(const FrozenFeatures&) = delete;
  FrozenFeatures& operator=(const FrozenFeatures&) = delete;

  /// A loader with the same rows, whose batches have the features and the labels, and zeros as
  /// inputs. It is `loader` itself if nothing can be kept. Call it anew for each epoch, since a
  /// callback may have changed the frozen layers.
  const data::Loader& of(const data::Loader& loader, bool is_for_training,
                         const std::function<void()>& between_steps);

 private:
  std::optional<data::Loader> computed(const data::Loader& loader, bool is_for_training,
                                       const std::function<void()>& between_steps) const;

  Trainer::State& state_;
  std::tuple<uint64_t, uint64_t, std::vector<const onnx::Weight*>> version_;  // Of the model.
  std::map<const data::Loader*, std::optional<data::Loader>> kept_;
};

}  // namespace onnxgrad
