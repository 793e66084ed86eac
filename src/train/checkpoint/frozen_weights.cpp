// The metadata "frozen" is a JSON object, with the CRC-32 of each weight under its name.
#include "train/checkpoint/frozen_weights.hpp"

#include <nlohmann/json.hpp>
#include <unordered_set>

#include "core/checksum.hpp"
#include "core/narrow.hpp"
#include "core/text.hpp"
#include "train/checkpoint/migration.hpp"

namespace onnxgrad {

void store_weights(const Trainer::State& state, data::Safetensors& contents) {
  const std::unordered_set<const onnx::Weight*> trained(state.trained.begin(), state.trained.end());
  nlohmann::json frozen;
  for (const onnx::Weight* weight : stored_weights(state)) {
    if (weight->kind == onnx::Weight::Parameter && !weight->was_trained &&
        !trained.contains(weight) && is_utf8(weight->name)) {
      frozen[weight->name] = crc_of(widened(weight->storage()));
    } else {
      contents.tensors[weight->name] = weight->storage();
    }
  }
  if (!frozen.empty()) contents.metadata["frozen"] = frozen.dump();
}

std::set<std::string> add_frozen_weights(const Model::State& model, data::Safetensors& contents) {
  std::set<std::string> names;
  if (!contents.metadata.contains("frozen")) return names;
  const auto frozen = nlohmann::json::parse(contents.metadata.at("frozen"), nullptr, false);
  if (!frozen.is_object()) fail("it is damaged: its metadata cannot be read");
  for (const auto& entry : frozen.items()) {
    const onnx::Weight* weight = model.weights.find(entry.key());
    if (weight == nullptr) fail("it is from another model: it has the weight \"{}\"", entry.key());
    if (entry.value() != crc_of(widened(weight->storage())))
      fail(
          "it is from another model: it was trained over another \"{}\", which it does not hold. "
          "Load the model that the run started from",
          entry.key());
    // A tied weight shares memory with one that restoring may overwrite.
    contents.tensors[entry.key()] =
        weight->leader != nullptr ? weight->storage().clone() : weight->storage();
    names.insert(entry.key());
  }
  return names;
}

}  // namespace onnxgrad
