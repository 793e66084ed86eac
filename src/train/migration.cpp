// Only the trainer changes. The model's parameters stay those that this release finds.
#include "train/migration.hpp"

namespace onnxgrad {

std::vector<const onnx::Weight*> stored_weights(const Trainer::State& state) {
  std::vector<const onnx::Weight*> weights;
  for (const onnx::Weight& weight : state.model.weights.all()) {
    if (state.model.weights.find(weight.name) != &weight) continue;
    const auto known = state.is_stored.find(&weight);
    // Other constants count only while they are trained.
    if (known != state.is_stored.end()
            ? known->second
            : weight.kind != onnx::Weight::Other || contains(state.trained, &weight))
      weights.push_back(&weight);
  }
  return weights;
}

Migration::Migration(Trainer::State& state, const Tensors& stored) : state_(state) {
  for (const onnx::Exclusion& each : state.model.weights.exclusions()) {
    if (each.can_be_trained && stored.contains(each.name))
      state.model.weight_named(each.name, each.readers);
  }
  const std::vector<const onnx::Weight*> held = stored_weights(state);
  std::vector<const onnx::Weight*> trained = state.trained;
  std::map<const onnx::Weight*, bool> is_stored = state.is_stored;
  for (const onnx::Weight& weight : state.model.weights.all()) {
    const bool is_wanted = stored.contains(weight.name);
    if (!weight.hash_in_file || is_wanted == contains(held, &weight)) continue;
    // What the writer left out had the file's value. One that has lost it, or that the caller has
    // asked to train, makes this another run.
    if (!is_wanted && (!weight.is_as_in_file() || contains(state.options.trainable, weight.name)))
      continue;
    is_stored[&weight] = is_wanted;
    if (!is_trained(weight, state.model, state.options)) continue;
    if (state.replicas != nullptr) {  // Their buckets of gradients have been laid out.
      fail("it has {}trained \"{}\", so replicas must name that in {}", is_wanted ? "" : "not ",
           weight.name, is_wanted ? "trainable" : "frozen");
    }
    std::erase(trained, &weight);
    if (is_wanted) trained.push_back(&weight);
  }
  if (is_stored == state.is_stored) return;
  before_ = state.choice_of(std::move(trained), std::move(is_stored));
  state.exchange(*before_);
}

Migration::~Migration() {
  if (before_) state_.exchange(*before_);
}

}  // namespace onnxgrad
