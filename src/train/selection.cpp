// Matching glob patterns against weights and the nodes that read them.
#include "train/selection.hpp"

#include <algorithm>
#include <cmath>

#include "core/text.hpp"
#include "onnx/edit/ties.hpp"
#include "onnx/parameters/parameter_rules.hpp"
#include "onnx/parameters/undo_deduplication.hpp"
#include "options/schema.hpp"

namespace onnxgrad {
namespace {

bool matches(const Patterns& patterns, const std::vector<std::string>& names) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) {
    return std::ranges::any_of(names, [&](const std::string& name) {
      return pattern == name || matches_glob(pattern, name);
    });
  });
}

std::vector<std::string> names_of(const onnx::Weight& weight) {
  std::vector<std::string> names = weight.readers;
  names.push_back(weight.name);
  return names;
}

bool names_it(const std::string& pattern, const onnx::Exclusion& left_out) {
  return matches({pattern}, {left_out.name}) || matches({pattern}, left_out.readers);
}

bool matches_exclusion(const std::string& pattern, const Model::State& model) {
  return std::ranges::any_of(model.weights.exclusions(),
                             [&](const auto& each) { return names_it(pattern, each); });
}

/// The constants that `trainable` names exactly, or by a pattern that matches no parameter.
std::vector<const onnx::Weight*> promote_named(Model::State& model, const Patterns& trainable) {
  std::vector<const onnx::Weight*> named;
  for (const std::string& pattern : trainable) {
    const auto is_meant = [&](const onnx::Weight& weight) {
      return weight.kind == onnx::Weight::Parameter && matches({pattern}, names_of(weight));
    };
    if (model.weights.is_float_constant(pattern)) {
      named.push_back(&model.weight_named(pattern));
    } else if (pattern != "*" && std::ranges::none_of(model.weights.all(), is_meant)) {
      for (const onnx::Exclusion& each : model.weights.exclusions()) {
        if (each.can_be_trained && names_it(pattern, each))
          named.push_back(&model.weight_named(each.name, each.readers));
      }
    }
  }
  return named;
}

template <class Weights>
void require_match(const char* kind, const std::string& pattern, const Weights& weights) {
  std::vector<std::string> names;
  for (const onnx::Weight* weight : weights) {
    if (matches({pattern}, names_of(*weight))) return;
    names.push_back(weight->name);
  }
  fail(
      "the {} pattern \"{}\" matches no parameter, and no node that reads one: the parameters are "
      "{}",
      kind, pattern, choices_for(pattern, names));
}

/// Patterns for the names that have `part` between their dots or slashes, as in PEFT's "q_proj".
Patterns as_part_of_name(const std::string& part) {
  std::string middle;
  for (const char letter : part) middle += letter == '.' ? "[./]" : std::string(1, letter);
  return {"*[./]" + middle + "[./]*", middle + "[./]*", "*[./]" + middle};
}

std::vector<onnx::Layer> select_layers(const Model::State& model, const LoRA& lora) {
  check_fields(lora);
  std::vector<onnx::Layer> layers =
      onnx::find_layers(model.proto, model.weights, evaluator_on(model.device.host()));
  std::vector<std::string> names;
  for (const onnx::Layer& layer : layers)
    names.push_back(onnx::is_made_up(layer.names[0]) ? layer.names.back() : layer.names[0]);
  Patterns targets;
  for (const std::string& pattern : lora.targets) {
    const auto is_matched = [&](const Patterns& patterns) {
      return std::ranges::any_of(
          layers, [&](const onnx::Layer& layer) { return matches(patterns, layer.names); });
    };
    const Patterns own = is_matched({pattern}) ? Patterns{pattern} : as_part_of_name(pattern);
    targets.insert(targets.end(), own.begin(), own.end());
    if (!is_matched(own)) {
      fail("the LoRA target \"{}\" matches no MatMul, Gemm or Conv with a weight: those have {}",
           pattern, choices_for(pattern, names));
    }
  }
  std::erase_if(layers, [&](const onnx::Layer& layer) {
    if (!targets.empty()) return !matches(targets, layer.names);
    return layer.is_shared || layer.groups > 1 || contains(model.head, layer.names[0]);
  });
  if (layers.empty())
    fail("it has no MatMul, Gemm or Conv with a weight of its own for LoRA to adapt{}",
         model.head.empty() ? "" : ", but for the new head");
  return layers;
}

/// Ties the two copies of each shared embedding. They stay apart if only one of the two is trained,
/// or if `trainable` names the copy exactly.
void tie_embeddings(Model::State& model, const TrainerOptions& options,
                    std::vector<const onnx::Weight*>& trained) {
  for (const auto& [table, copy, is_transposed] : onnx::find_shared_embeddings(model.weights)) {
    if (!contains(trained, table) && !contains(trained, copy)) continue;
    const bool are_one = contains(trained, table) && contains(trained, copy) &&
                         !contains(options.trainable, copy->name);
    model.weights.follow(*copy, are_one ? table : nullptr, is_transposed);
    ++model.edits;
  }
  std::erase_if(trained, [](const onnx::Weight* weight) { return weight->leader != nullptr; });
}

}  // namespace

bool is_mostly_quantized(const Model::State& model) {
  int64_t quantized = 0, floats = 0;
  for (const onnx::Candidate& each : onnx::list_constants(model.proto.graph)) {
    if (each.proto->tensor.rank() >= 2 && onnx::is_quantized_type(each.proto->dtype))
      quantized += each.proto->tensor.size();
  }
  for (const onnx::Weight& weight : model.weights.all()) {
    if (weight.kind == onnx::Weight::Parameter && weight.storage().rank() >= 2 &&
        !weight.is_table && !contains(model.head, weight.name))
      floats += weight.storage().size();
  }
  if (quantized <= 20 * floats) return false;
  const auto layers =
      onnx::find_layers(model.proto, model.weights, evaluator_on(model.device.host()));
  return std::ranges::any_of(layers, [&](const onnx::Layer& layer) {
    return !layer.is_shared && layer.groups == 1 && model.weights.find(layer.names[0]) == nullptr;
  });
}

bool is_selected(const std::vector<std::string>& names, const Patterns& trainable,
                 const Patterns& frozen) {
  return (trainable.empty() || matches(trainable, names)) && !matches(frozen, names);
}

bool is_trained(const onnx::Weight& weight, const Model::State& model,
                const TrainerOptions& options) {
  const std::vector<std::string> names = names_of(weight);
  const bool is_new =
      (options.lora && weight.kind == onnx::Weight::Adapter) || contains(model.head, weight.name);
  const bool is_wanted =
      is_new || (options.trainable.empty() ? !options.lora : matches(options.trainable, names));
  return is_wanted && !matches(options.frozen, names);
}

std::vector<const onnx::Weight*> select_weights(Model::State& model,
                                                const TrainerOptions& options) {
  const std::vector<const onnx::Weight*> named = promote_named(model, options.trainable);
  if (options.lora) {
    const std::vector<onnx::Layer> layers = select_layers(model, *options.lora);
    ++model.edits;
    onnx::add_adapters(model.proto, model.weights, model.adapters, layers,
                       {options.lora->rank, options.lora->alpha, options.seed});
  }
  std::vector<const onnx::Weight*> candidates;
  for (const onnx::Weight& weight : model.weights.all()) {
    if (weight.kind == onnx::Weight::Parameter || weight.kind == onnx::Weight::Adapter ||
        (weight.kind == onnx::Weight::Other && contains(named, &weight))) {
      candidates.push_back(&weight);
    }
  }
  // If unsupported operators are why it has no weights, `inputs_for` gives the better error.
  if (candidates.empty()) model.inputs_for({model.proto.graph.outputs[0].name});
  if (candidates.empty())
    fail(
        "it has nothing to train: no float weight leads to an output. Over quantized weights, LoRA "
        "can be trained");
  for (const std::string& pattern : options.trainable)
    require_match("trainable", pattern, candidates);
  for (const std::string& pattern : options.frozen) {
    if (!matches_exclusion(pattern, model)) require_match("frozen", pattern, candidates);
  }
  std::erase_if(candidates,
                [&](const onnx::Weight* weight) { return !is_trained(*weight, model, options); });
  if (candidates.empty()) fail("it has nothing to train: every parameter is frozen");
  tie_embeddings(model, options, candidates);
  return candidates;
}

std::vector<Grouped> group_weights(const Optimizer& optimizer, const Model::State& model,
                                   const std::vector<const onnx::Weight*>& trained) {
  std::vector<const onnx::Weight*> known;
  for (const onnx::Weight& weight : model.weights.all()) {
    if (weight.kind == onnx::Weight::Parameter || contains(trained, &weight))
      known.push_back(&weight);
  }
  std::vector<Grouped> grouped(trained.size(), {optimizer, std::nullopt});
  for (const auto& [pattern, changes] : optimizer.groups) {
    if (!matches_exclusion(pattern, model)) require_match("group", pattern, known);
    for (size_t i = 0; i < trained.size(); ++i) {
      if (!matches({pattern}, names_of(*trained[i]))) continue;
      for (const auto& [name, value] : changes) set_option(grouped[i].optimizer, name, value);
      if (changes.contains("lr")) grouped[i].lr = changes.at("lr");
    }
  }
  return grouped;
}

}  // namespace onnxgrad
