// Reads a model's pixel scale from three sources, the most reliable first: the graph's first
// operators, its metadata, and a config file beside it.
#include "train/defaults/pixels.hpp"

#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>

#include "data/images/image_samples.hpp"
#include "onnx/edit/editing.hpp"
#include "train/folder/model_folder.hpp"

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
PreprocessorConfig config_beside(const Model::State& model, bool is_given) {
  if (!model.folder) return {};
  std::vector<std::filesystem::path> folders{
      (model.folder->root / model.folder->graphs[0]).parent_path()};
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

/// A height and a width, from one number, a list that ends in both, or an object that names them.
std::vector<int64_t> sides_in(const nlohmann::json& size) {
  const bool is_named = size.contains("height") && size.contains("width"),
             is_listed = size.is_array() && size.size() >= 2;
  const nlohmann::json one = size.contains("shortest_edge") ? size["shortest_edge"] : size;
  const nlohmann::json height = is_named    ? size["height"]
                                : is_listed ? size[size.size() - 2]
                                            : one,
                       width = is_named    ? size["width"]
                               : is_listed ? size.back()
                                           : one;
  if (!height.is_number() || !width.is_number() || height < 1 || width < 1) return {};
  return {height.get<int64_t>(), width.get<int64_t>()};
}

bool bounds_both_sides(const nlohmann::json& config) {
  return config.contains("max_size") ||
         config.value("size", nlohmann::json()).contains("longest_edge");
}

/// The resizing and the centre crop, as transformers' image processors and timm do them.
void find_geometry(const nlohmann::json& config, data::Preprocessing& found) {
  const auto entry = [&](const char* key) { return config.value(key, nlohmann::json()); };
  const nlohmann::json size = config.contains("input_size") ? entry("input_size") : entry("size");
  const std::vector<int64_t> resized = sides_in(size), cropped = entry("do_center_crop") == false
                                                                     ? Shape()
                                                                     : sides_in(entry("crop_size"));
  if (resized.empty() || bounds_both_sides(config)) return;
  found.image_size = cropped.empty() ? resized : cropped;
  double share =
      std::min(static_cast<double>(found.image_size[0]) / static_cast<double>(resized[0]), 1.0);
  bool covers = size.contains("shortest_edge") || (size.is_number() && !cropped.empty());
  if (entry("crop_pct").is_number()) {
    // ConvNeXt's processor stretches from 384 pixels on.
    const bool is_large = !config.contains("input_size") && resized[0] >= 384;
    share = is_large ? 1 : entry("crop_pct").get<double>();
    covers = !is_large && entry("crop_mode") != "squash";
  }
  found.image_fit = {
      covers ? "cover" : "stretch",
      entry("resample") == 3 || entry("interpolation") == "bicubic" ? "bicubic" : "bilinear"};
  if (covers || share < 1) found.image_crop = {share};
}

}  // namespace

std::vector<int64_t> size_within_config(const Model::State& model, data::ImageSize image) {
  const nlohmann::json config = config_beside(model, true).values,
                       size = config.value("size", nlohmann::json());
  const std::vector<int64_t> shortest = sides_in(size);
  if (!bounds_both_sides(config) || shortest.empty()) return {};
  const std::vector<int64_t> longest =
      sides_in(config.contains("max_size") ? config["max_size"] : size["longest_edge"]);
  const auto height = static_cast<double>(image.height), width = static_cast<double>(image.width);
  const double scale =
      std::min({2.0, static_cast<double>(shortest[0]) / std::min(height, width),
                longest.empty() ? 2 : static_cast<double>(longest[0]) / std::max(height, width)});
  return {std::max<int64_t>(std::llround(height * scale), 1),
          std::max<int64_t>(std::llround(width * scale), 1)};
}

void find_image_settings(const Model::State& model, const Dataset& dataset, data::Wanted& wanted) {
  const ValueInfo* input = data::image_input_of(wanted.inputs);
  if (input == nullptr || !wanted.preprocessing.mean.empty()) return;
  const bool is_given = !dataset.mean.empty() || !dataset.std.empty();
  const PreprocessorConfig config = config_beside(model, is_given);
  if (wanted.preprocessing.image_size.empty()) {
    // Ultralytics notes the size that a model was exported for, even if its axes are open.
    wanted.preprocessing.image_size =
        sides_in(nlohmann::json::parse(onnx::metadata_of(model.proto, "imgsz"), nullptr, false));
    if (onnx::metadata_of(model.proto, "task") == "classify")
      wanted.preprocessing.image_fit = {"cover"};
    find_geometry(config.values, wanted.preprocessing);
  }
  if (onnx::metadata_of(model.proto, "Image.BitmapPixelFormat") == "Bgr8" ||
      config.values.value("do_flip_channel_order",
                          config.values.value("do_flip_channels", nlohmann::json())) == true)
    wanted.preprocessing.channels = data::kBgr;
  if (is_given || input->dtype == DType::UInt8) return;
  std::optional<PixelScale> scale = scale_from_graph(model, input->name);
  if (!scale) scale = scale_from_metadata(model.proto);
  if (!scale) scale = scale_from_file(config);
  if (!scale) return;
  wanted.preprocessing.mean = scale->mean;
  wanted.preprocessing.std = scale->deviation;
}

}  // namespace onnxgrad
