// The copy counts as loaded from bytes, so its checkpoints hold all of its weights.
#include "onnxgrad/model_copy.hpp"

#include <nlohmann/json.hpp>

#include "train/folder/model_folder.hpp"
#include "train/model_state.hpp"

namespace onnxgrad {

using LoadedWeights = std::vector<std::pair<uint32_t, std::string>>;

ModelCopy copy_of(const Model& model) {
  ModelCopy copy{model.to_bytes(), {}};
  Model::State& state = model.state();
  state.use([&] {
    const LoadOptions& options = state.loaded_with;
    nlohmann::json settings{{"device", options.device},
                            {"tf32", options.tf32},
                            {"task", options.task},
                            {"head", state.head},
                            {"conv", {options.conv.partials, options.conv.algorithm}}};
    if (const auto& head = state.new_head)
      settings["new_head"] = {head->classes, head->is_pooled, head->keeps_positions};
    if (const auto& folder = state.folder) {
      settings["path"] =
          (folder->is_from_folder ? folder->root : folder->root / folder->graphs[0]).string();
      settings["loaded_weights"] =
          LoadedWeights(folder->loaded_weights.begin(), folder->loaded_weights.end());
    }
    const std::vector<uint8_t> bytes = nlohmann::json::to_cbor(settings);
    copy.settings.assign(bytes.begin(), bytes.end());
  });
  return copy;
}

Model model_from(const ModelCopy& copy) try {
  const nlohmann::json settings = nlohmann::json::from_cbor(copy.settings);
  const nlohmann::json& conv = settings.at("conv");
  Model model = load_bytes(copy.graph, {.device = settings.at("device"),
                                        .conv = {conv.at(0), conv.at(1)},
                                        .tf32 = settings.at("tf32"),
                                        .task = settings.at("task")});
  Model::State& state = model.state();
  settings.at("head").get_to(state.head);
  if (settings.contains("new_head"))
    state.new_head = {settings["new_head"].at(0), 0, settings["new_head"].at(1),
                      settings["new_head"].at(2)};
  if (std::error_code ignored; std::filesystem::exists(settings.value("path", ""), ignored)) {
    state.folder = std::make_shared<ModelFolder>(settings.value("path", ""));
    const LoadedWeights loaded = settings.at("loaded_weights");
    state.folder->loaded_weights.insert(loaded.begin(), loaded.end());
  }
  return model;
} catch (const nlohmann::json::exception&) {
  fail("the copy of a model is damaged");
}

}  // namespace onnxgrad
