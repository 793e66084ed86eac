// A file's matching is kept, since an export over the model's own folder changes its values.
#include "train/folder/twins.hpp"

#include "core/checksum.hpp"
#include "core/narrow.hpp"
#include "core/paging.hpp"
#include "core/shape.hpp"
#include "onnx/edit/encoder_decoder.hpp"
#include "onnx/parameters/constant_kinds.hpp"
#include "onnx/parameters/parameter_rules.hpp"
#include "train/folder/model_folder.hpp"

namespace onnxgrad {
namespace {

uint32_t checksum_of_values(const Tensor& values) {
  return crc_of(widened(values), crc_of(fmt::format("{}", values.shape())));
}

/// Of the weights that had equal values, as untrained norms have: the one with the tensor's name,
/// or else one that a node of the same name reads.
std::vector<std::string> likeliest(const Model::State& model, std::vector<std::string> names,
                                   const std::string& name, const onnx::Weight* own) {
  if (contains(names, name)) return {name};
  if (names.size() < 2 || own == nullptr) return names;
  std::erase_if(names, [&](const std::string& other) {
    const onnx::Weight* weight = model.weights.find(other);
    return weight == nullptr || other.starts_with(onnx::kEncoderPrefix) ||
           std::ranges::find_first_of(weight->readers, own->readers) == weight->readers.end();
  });
  return names;
}

ModelFolder::Sources match_weights(const Model::State& model, const Model::State& graph,
                                   std::string_view prefix) {
  ModelFolder::Sources sources;
  for (const onnx::Candidate& each : onnx::list_constants(graph.proto.graph)) {
    const Tensor& values = each.proto->tensor;
    const onnx::Weight* own = graph.weights.find(each.name);
    // A tensor that is no weight here may still be one in the graph that was trained.
    if (!is_float(values.dtype()) ||
        (own == nullptr && (values.size() < 2 || onnx::is_uniform(values))))
      continue;
    for (const bool is_transposed : {false, true}) {
      if (sources.contains(each.name) || (is_transposed && values.rank() != 2)) break;
      std::vector<std::string> names;
      for (auto [entry, end] = model.folder->loaded_weights.equal_range(
               checksum_of_values(is_transposed ? onnx::transposed(values) : values));
           entry != end; ++entry)
        names.push_back(entry->second);
      names = likeliest(model, names, std::string(prefix) + each.name, own);
      if (names.size() == 1) sources[each.name] = {names[0], is_transposed};
    }
    if (own != nullptr && own->kind == onnx::Weight::Parameter && !sources.contains(each.name))
      fail(
          "its weight \"{}\" matches none of those that are trained, so it could not be kept up to "
          "date: export the folder again, or move this file away",
          each.name);
  }
  return sources;
}

}  // namespace

void note_loaded_weights(Model::State& model) {
  ModelFolder& folder = *model.folder;
  if (folder.graphs.size() + folder.twins.size() == 1) return;
  for (const onnx::Weight& weight : model.weights.all())
    folder.loaded_weights.emplace(checksum_of_values(weight.storage()), weight.name);
}

Model with_trained_weights(Model::State& model, const std::filesystem::path& file,
                           const onnx::ModelProto& trained) {
  ModelFolder& folder = *model.folder;
  return within(file.string(), [&] {
    Tensors values;
    for (const onnx::Candidate& each : onnx::list_constants(trained.graph))
      values[each.name] = each.proto->tensor;
    for (const onnx::Adapter& adapter : model.adapters) {
      if (values.contains(adapter.up))
        fail(
            "it cannot take the adapter \"{}\", which is not merged: in a folder of several "
            "graphs, LoRA needs float weights that are not shared, and `export`",
            adapter.up);
    }
    if (model.new_head) fail("it cannot take a new head: train one graph, by naming its file");
    int64_t allowance = 0;  // Its own weights are only compared.
    const auto graph = std::make_shared<Model::State>(
        file.string(), onnx::read_model(folder.root / file, allowance),
        LoadOptions{.conv = model.conv, .max_memory = model.loaded_with.max_memory});
    if (!folder.sources.contains(file)) {
      const bool is_encoder = folder.graphs.size() == 2 && file == folder.graphs[0];
      ModelFolder::Sources found =
          match_weights(model, *graph, is_encoder ? onnx::kEncoderPrefix : "");
      folder.sources[file] = std::move(found);
    }
    const ModelFolder::Sources& sources = folder.sources.at(file);
    for (const onnx::Candidate& each : onnx::list_constants(graph->proto.graph)) {
      const auto source = sources.find(each.name);
      if (source == sources.end()) continue;
      const auto& [name, is_transposed] = source->second;
      Tensor value = values[name];
      if (is_transposed) value = onnx::transposed(value);
      if (!value.defined() || value.shape() != each.proto->tensor.shape())
        fail("it needs the weight \"{}\", which the model no longer has", name);
      Tensor& own = each.proto->tensor;
      // A weight may be held in a wider type than the file's, and is then saturated when written.
      const bool is_weight = graph->weights.find(*each.proto) != nullptr;
      own = copy_on_demand(value, is_weight ? value.dtype() : own.dtype(), own.strides());
    }
    return Model(graph);
  });
}

}  // namespace onnxgrad
