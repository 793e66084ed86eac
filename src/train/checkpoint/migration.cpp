// A migration does not change which tensors this release takes for the model's parameters. It
// changes only which of them the trainer trains and stores.
#include "train/checkpoint/migration.hpp"

#include <nlohmann/json.hpp>
#include <unordered_set>

#include "train/preprocessing.hpp"

namespace onnxgrad {
namespace {

constexpr std::array kScalingKeys{"input_scaling", "output_scaling"};  // By Scaling::Side.

std::string as_json(const nlohmann::json& value) {
  return value.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace

std::vector<const onnx::Weight*> stored_weights(const Trainer::State& state) {
  std::vector<const onnx::Weight*> weights;
  for (const onnx::Weight& weight : state.model.weights.all()) {
    if (state.model.weights.find(weight.name) != &weight || weight.leader != nullptr) continue;
    const auto known = state.is_stored.find(&weight);
    // Other constants count only while they are trained.
    if (known != state.is_stored.end()
            ? known->second
            : weight.kind != onnx::Weight::Other || contains(state.trained, &weight))
      weights.push_back(&weight);
  }
  return weights;
}

void describe_edits(const Trainer::State& state, std::map<std::string, std::string>& metadata) {
  if (const std::optional<onnx::NewHead>& head = state.model.new_head) {
    metadata["head"] = as_json({{"classes", head->classes},
                                {"pooled", head->is_pooled},
                                {"positions", head->keeps_positions},
                                {"weights", state.model.head}});
  }
  if (!state.has_old_defaults) metadata["defaults"] = "2";
  if (state.has_own_lora) metadata["lora"] = "chosen";
  for (const auto side : {onnx::Scaling::Input, onnx::Scaling::Output}) {
    if (const auto found = onnx::scaling_of(state.model.proto.graph, side)) {
      metadata[kScalingKeys[side]] = as_json({{"tensor", found->tensor},
                                              {"mean", found->mean},
                                              {"deviation", found->deviation},
                                              {"later_axes", found->later_axes}});
    }
  }
}

Migration::Migration(Trainer::State& state, const data::Safetensors& stored)
    : state_(state),
      undo_model_(state.model.snapshot()),
      before_(choice_of(state, state.trained, state.is_stored)),
      recipe_(state.recipe),
      has_own_lora_(state.has_own_lora) {
  before_.optimizer_memory = state.optimizer_memory;
  try {
    repeat_edits(stored);
    follow_weights(stored.tensors);
    state.strategy->join();
  } catch (const nlohmann::json::exception&) {
    undo();
    fail("it is damaged: its metadata cannot be read");
  } catch (...) {
    undo();
    throw;
  }
}

void Migration::repeat_edits(const data::Safetensors& stored) {
  Model::State& model = state_.model;
  const auto& metadata = stored.metadata;
  for (const auto side : {onnx::Scaling::Input, onnx::Scaling::Output}) {
    if (metadata.contains(kScalingKeys[side])) {
      const auto given = nlohmann::json::parse(metadata.at(kScalingKeys[side]));
      scalings_.push_back({side, given.at("tensor"), given.at("mean"), given.at("deviation"),
                           given.at("later_axes")});
    }
  }
  if (metadata.contains(kPreprocessingKeys.back()) && !metadata.contains("series_window")) {
    has_changed_ = true;
    encode_columns(state_, parse_encodings(metadata.at(kPreprocessingKeys.back())));
  }
  has_old_defaults_ = !metadata.contains("defaults");
  // An older checkpoint tells of a new head only by the names of its classes.
  if (has_old_defaults_ && metadata.contains("class_names") && !model.new_head) {
    const auto classes = std::ssize(nlohmann::json::parse(metadata.at("class_names")));
    if (classes > 1 &&
        classes != std::max<int64_t>(outputs_per_sample(model, "").value_or(classes), 2)) {
      has_changed_ = true;
      replace_head(state_, {classes});
    }
  }
  if (metadata.contains("head") && !model.new_head) {
    const auto head = nlohmann::json::parse(metadata.at("head"));
    const auto is_there = [&](const std::string& name) {
      const onnx::Weight* weight = model.weights.find(name);
      return contains(state_.trained, weight) && stored.tensors.contains(name) &&
             stored.tensors.at(name).shape() == weight->storage().shape();
    };
    if (!std::ranges::all_of(head.at("weights").get<std::vector<std::string>>(), is_there)) {
      has_changed_ = true;
      replace_head(state_, {head.at("classes"), 0, head.at("pooled"), head.at("positions")});
    }
  }
  if (metadata.contains("lora") && !state_.options.lora) {
    has_changed_ = state_.has_own_lora = true;
    state_.options.lora.emplace();
    reselect(state_);
  }
}

void Migration::follow_weights(const Tensors& stored) {
  Model::State& model = state_.model;
  const uint64_t edits = model.edits;
  model.remove_adapters([&](const onnx::Adapter& adapter) {
    return adapter.adapts_weight && !stored.contains(adapter.up);
  });
  for (const onnx::Exclusion& each : model.weights.exclusions()) {
    if (each.can_be_trained && stored.contains(each.name))
      model.weight_named(each.name, each.readers);
  }
  const std::vector<const onnx::Weight*> listed = stored_weights(state_);
  const std::unordered_set<const onnx::Weight*> held(listed.begin(), listed.end());
  std::vector<const onnx::Weight*> trained = state_.trained;
  std::erase_if(trained, [&](const onnx::Weight* weight) {
    return model.weights.find(weight->name) != weight;
  });
  std::map<const onnx::Weight*, bool> is_stored = state_.is_stored;
  for (const onnx::Weight& weight : model.weights.all()) {
    const bool is_wanted = stored.contains(weight.name);
    if (model.weights.find(weight.name) != &weight || is_wanted == held.contains(&weight)) continue;
    if (is_wanted && weight.leader != nullptr) {
      model.weights.follow(weight, nullptr);
    } else if (!is_wanted && stored.contains(weight.split_from) &&
               model.weights.find(weight.split_from) != nullptr) {
      model.weights.follow(weight, model.weights.find(weight.split_from));
    } else if (weight.hash_in_file &&
               // A weight that the checkpoint leaves out had the model file's value. If it differs
               // from that here, or the caller has asked to train it, the checkpoint is from
               // another run.
               (is_wanted ||
                (weight.is_as_in_file() && !contains(state_.options.trainable, weight.name)))) {
      is_stored[&weight] = is_wanted;
    } else {
      continue;
    }
    ++model.edits;
    std::erase(trained, &weight);
    if (is_wanted && weight.kind != onnx::Weight::Statistic &&
        is_trained(weight, model, state_.options))
      trained.push_back(&weight);
  }
  if (model.edits == edits) return;
  has_changed_ = true;
  WeightChoice choice = choice_of(state_, std::move(trained), std::move(is_stored));
  swap_choice(state_, choice);
}

void Migration::keep() {
  Model::State& model = state_.model;
  for (const auto side : {onnx::Scaling::Input, onnx::Scaling::Output}) {
    if (!onnx::scaling_of(model.proto.graph, side)) continue;
    onnx::remove_scaling(model.proto, model.weights, side);
    ++model.edits;
  }
  for (const onnx::Scaling& scaling : scalings_) {
    onnx::set_scaling(model.proto, model.weights, scaling);
    ++model.edits;
  }
  if (std::exchange(state_.has_old_defaults, has_old_defaults_) != has_old_defaults_) {
    follow_model(state_);
    ++model.edits;
  }
  has_changed_ = false;
  undo_model_ = nullptr;  // It holds the memory of weights whose type has changed since.
  for (const onnx::Weight* weight : state_.trained) state_.model.weights.mark_as_trained(*weight);
}

void Migration::undo() {
  if (!std::exchange(has_changed_, false)) return;
  undo_model_();
  swap_choice(state_, before_);
  state_.has_own_lora = has_own_lora_;
  state_.recipe = recipe_;
  follow_model(state_);
  follow_recipe(state_);
}

// NOLINTNEXTLINE(bugprone-exception-escape): undo only repeats calls that have succeeded.
Migration::~Migration() { undo(); }

}  // namespace onnxgrad
