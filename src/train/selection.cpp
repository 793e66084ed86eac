// Matching glob patterns against weights and the nodes that read them.
#include "train/selection.hpp"

#include <fnmatch.h>

namespace onnxgrad {
namespace {

bool matches(const Patterns& patterns, const std::vector<std::string>& names) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) {
    return std::ranges::any_of(names, [&](const std::string& name) {
      return pattern == name || fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
    });
  });
}

std::vector<std::string> names_of(const onnx::Weight& weight) {
  std::vector<std::string> names = weight.readers;
  names.push_back(weight.name);
  return names;
}

}  // namespace

bool is_selected(const std::vector<std::string>& names, const Patterns& trainable,
                 const Patterns& frozen) {
  return (trainable.empty() || matches(trainable, names)) && !matches(frozen, names);
}

std::vector<const onnx::Weight*> select_weights(Model::State& model, const Patterns& trainable,
                                                const Patterns& frozen) {
  for (const std::string& name : trainable) {
    if (model.weights.is_float_constant(name)) model.weight_named(name);
  }
  std::vector<const onnx::Weight*> candidates;
  std::vector<std::string> names;
  for (const onnx::Weight& weight : model.weights.all()) {
    if (weight.kind == onnx::Weight::Parameter ||
        (weight.kind == onnx::Weight::Other && contains(trainable, weight.name))) {
      candidates.push_back(&weight);
      names.push_back(weight.name);
    }
  }
  // A model that lacks weights because it is of another kind is refused as that.
  if (candidates.empty()) model.inputs_for({model.proto.graph.outputs[0].name});
  if (candidates.empty()) fail("it has nothing to train: no float weight leads to an output");
  for (const Patterns* patterns : {&trainable, &frozen}) {
    for (const std::string& pattern : *patterns) {
      const auto hits = [&](const onnx::Weight* weight) {
        return matches({pattern}, names_of(*weight));
      };
      if (std::ranges::any_of(candidates, hits)) continue;
      fail(
          "the {} pattern \"{}\" matches no parameter, and no node that reads one: the parameters "
          "are {}",
          patterns == &frozen ? "frozen" : "trainable", pattern, quoted_list(names));
    }
  }
  std::erase_if(candidates, [&](const onnx::Weight* weight) {
    return !is_selected(names_of(*weight), trainable, frozen);
  });
  if (candidates.empty()) fail("it has nothing to train: every parameter is frozen");
  return candidates;
}

}  // namespace onnxgrad
