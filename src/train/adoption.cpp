// New weights join the end of a trainer's lists.
#include "train/adoption.hpp"

namespace onnxgrad {

Adoption::Adoption(Trainer::State& state, const Tensors& stored)
    : state_(state), trained_before_(state.trained.size()) {
  onnx::Weights& weights = state.model.weights;
  std::vector<const onnx::Weight*> trained = state.trained;
  for (const onnx::Exclusion& each : weights.exclusions()) {
    if (!stored.contains(each.name)) continue;
    const onnx::Weight& weight = state.model.weight_named(each.name);
    if (weight.kind != onnx::Weight::Other || contains(trained, &weight)) continue;
    names_.push_back(each.name);
    if (!is_trained(weight, state.model, state.options)) continue;
    // Their buckets of gradients have been laid out.
    if (state.replicas != nullptr)
      fail("it has trained \"{}\", which replicas must name in trainable", each.name);
    trained.push_back(&weight);
  }
  if (trained.size() > trained_before_) state.train_more(std::move(trained));
  for (const std::string& name : names_) weights.mark_as(name, onnx::Weight::Parameter);
}

Adoption::~Adoption() {
  if (is_kept_) return;
  for (const std::string& name : names_) state_.model.weights.mark_as(name, onnx::Weight::Other);
  if (state_.trained.size() > trained_before_) state_.train_fewer(trained_before_);
}

}  // namespace onnxgrad
