// Reads a model's pixel scale from three sources, the most reliable first: the graph's first
// operators, its metadata, and a config file beside it.
#include "train/defaults/pixels.hpp"

#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>

#include "onnx/edit/editing.hpp"

namespace onnxgrad {
namespace {

/// The graph may begin with x * gain + offset, which says what range it takes.
std::optional<PixelScale> scale_from_graph(const Model::State& model, std::string name) {
  const onnx::Wiring wiring(model.proto.graph);
  onnx::Constants constants(model.proto, model.weights, evaluator_on(model.device.host()));
  double gain = 1, offset = 0;
  for (const onnx::NodeProto& node : model.proto.graph.nodes) {
    if (!contains(node.inputs, name) || node.is("Shape")) continue;
    const auto entry = onnx::registry().find(node);
    const bool is_first = node.inputs[0] == name;
    if (node.is("Add") || node.is("Mul") || (is_first && (node.is("Sub") || node.is("Div")))) {
      const std::string& other = node.inputs[is_first ? node.inputs.size() - 1 : 0];
      if (!wiring.is_constant(other)) break;
      const ir::Value constant = constants[other];
      const std::vector<double> values = constant.graph().known(constant).to_vector<double>();
      const double value =
          std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
      const double factor = node.is("Mul") ? value : node.is("Div") ? 1 / value : 1;
      gain *= factor;
      offset = offset * factor + (node.is("Add") ? value : node.is("Sub") ? -value : 0);
    } else if (!entry || !is_first ||
               (entry->role(0) != onnx::Role::Moved && !node.is("Resize") && !node.is("Pad") &&
                !node.is("Gather"))) {
      break;
    }
    name = node.outputs[0];
  }
  const double centre = -offset / gain;
  if (gain > 0 && (gain < 1.0 / 30 || centre > 2)) return kBytes;
  return gain > 30 || centre > 0.05 ? std::optional(kUnit) : std::nullopt;
}

std::optional<PixelScale> scale_from_metadata(const onnx::ModelProto& model) {
  const std::string range = onnx::metadata_of(model, "Image.NominalPixelRange");  // ONNX's own key.
  if (range == "NominalRange_0_255") return kBytes;
  if (range == "Normalized_1_1") return kSigned;
  const bool is_from_ultralytics =
      !onnx::metadata_of(model, "names").empty() && !onnx::metadata_of(model, "task").empty();
  return range == "Normalized_0_1" || is_from_ultralytics ? std::optional(kUnit) : std::nullopt;
}

/// transformers' preprocessor_config.json, or timm's config.json, without what is null in it.
struct PreprocessorConfig {
  std::filesystem::path path;
  nlohmann::json values = nlohmann::json::object();
};

/// Reads the config in the model's folder, or above a folder named "onnx". A damaged one is an
/// error, unless the caller has given the scale (`is_given`).
PreprocessorConfig config_beside(const onnx::ModelProto& model, bool is_given) {
  if (model.files.empty()) return {};
  std::vector<std::filesystem::path> folders{model.files[0].parent_path()};
  if (folders[0].filename() == "onnx") folders.push_back(folders[0].parent_path());
  for (const std::filesystem::path& folder : folders) {
    for (const std::string_view name : {"preprocessor_config.json", "config.json"}) {
      std::ifstream file(folder / name);
      if (!file) continue;
      nlohmann::json whole = nlohmann::json::parse(file, nullptr, false);
      // Any program may have a config.json.
      const bool is_for_images = name != "config.json";
      if (!whole.is_object() && is_for_images && !is_given)
        fail("{} cannot be read: it is no JSON object. Mend it, or give --mean and --std",
             (folder / name).string());
      if (whole.contains("pretrained_cfg")) whole = nlohmann::json(whole["pretrained_cfg"]);
      if (!whole.is_object() ||
          (!is_for_images && !whole.contains("input_size") && !whole["mean"].is_array()))
        continue;
      PreprocessorConfig config{folder / name};
      config.values.merge_patch(whole);
      return config;
    }
  }
  return {};
}

std::optional<PixelScale> scale_from_file(const PreprocessorConfig& file) try {
  const nlohmann::json& config = file.values;
  const auto numbers = [&](const char* key, const char* other, double fallback) {
    const nlohmann::json given = config.value(key, config.value(other, nlohmann::json()));
    if (given.is_null() || !config.value("do_normalize", true)) return std::vector{fallback};
    std::vector<double> values =
        given.is_array() ? given.get<std::vector<double>>() : std::vector{given.get<double>()};
    if (!values.empty() && std::ranges::count(values, values[0]) == std::ssize(values))
      values.resize(1);
    return values;
  };
  if (!config.contains("mean") && !config.contains("image_mean") && !config.contains("do_rescale"))
    return std::nullopt;
  PixelScale scale{numbers("image_mean", "mean", 0), numbers("image_std", "std", 1)};
  const double range =
      config.value("do_rescale", true) ? 255 * config.value("rescale_factor", 1.0 / 255) : 255;
  // EfficientNet's processor may subtract 1 from the pixels, and divide by the deviation twice.
  for (double& mean : scale.mean) mean += config.value("rescale_offset", false) ? 1 : 0;
  for (double& deviation : scale.deviation)
    deviation *= config.value("include_top", false) ? deviation : 1;
  for (std::vector<double>* values : {&scale.mean, &scale.deviation}) {
    for (double& value : *values) value /= std::abs(range - 1) < 1e-6 ? 1 : range;
  }
  return scale;
} catch (const nlohmann::json::exception& error) {
  fail("{} cannot be read: {}. Mend it, or give --mean and --std", file.path.string(),
       error.what());
}

}  // namespace

void find_pixel_scale(const Model::State& model, const Data& data, data::Wanted& wanted) {
  const std::optional<Dataset> dataset = data::dataset_of(data);
  std::error_code ignored;
  if (!dataset || !is_directory(dataset->path, ignored) || wanted.inputs.size() != 1 ||
      !wanted.preprocessing.mean.empty())
    return;
  const bool is_given = !dataset->mean.empty() || !dataset->std.empty();
  const PreprocessorConfig config = config_beside(model.proto, is_given);
  if (onnx::metadata_of(model.proto, "Image.BitmapPixelFormat") == "Bgr8" ||
      config.values.value("do_flip_channel_order",
                          config.values.value("do_flip_channels", nlohmann::json())) == true)
    wanted.preprocessing.channels = data::kBgr;
  if (is_given || wanted.inputs[0].dtype == DType::UInt8) return;
  std::optional<PixelScale> scale = scale_from_graph(model, wanted.inputs[0].name);
  if (!scale) scale = scale_from_metadata(model.proto);
  if (!scale) scale = scale_from_file(config);
  if (!scale) return;
  wanted.preprocessing.mean = scale->mean;
  wanted.preprocessing.std = scale->deviation;
}

}  // namespace onnxgrad
