// A scale is a mean and a deviation, for pixels from 0 to 1.
#include "train/defaults/pixels.hpp"

#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>

#include "core/interrupt.hpp"
#include "onnx/editing.hpp"
#include "train/defaults/learned.hpp"
#include "train/passes.hpp"

namespace onnxgrad {
namespace {

struct PixelScale {
  std::vector<double> mean, deviation;
};

const PixelScale kUnit{{0}, {1}}, kSigned{{0.5}, {0.5}}, kBytes{{0}, {1.0 / 255}},
    kImageNet{{0.485, 0.456, 0.406}, {0.229, 0.224, 0.225}},
    kCenteredBytes{kImageNet.mean, kBytes.deviation}, kMnist{{0.1307}, {0.3081}};

constexpr int64_t kTrialSamples = 128;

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

/// From transformers' preprocessor_config.json, or timm's config.json.
std::optional<PixelScale> scale_from_file(const std::filesystem::path& path) try {
  std::ifstream file(path);
  if (!file) return std::nullopt;
  const nlohmann::json whole = nlohmann::json::parse(file);
  const nlohmann::json& config = whole.contains("pretrained_cfg") ? whole["pretrained_cfg"] : whole;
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
  for (std::vector<double>* values : {&scale.mean, &scale.deviation}) {
    for (double& value : *values) value /= std::abs(range - 1) < 1e-6 ? 1 : range;
  }
  return scale;
} catch (const nlohmann::json::exception& error) {
  fail("{} cannot be read: {}. Mend it, or give --mean and --std", path.string(), error.what());
}

std::optional<PixelScale> scale_from_files(const onnx::ModelProto& model) {
  if (model.files.empty()) return std::nullopt;
  std::vector<std::filesystem::path> folders{model.files[0].parent_path()};
  if (folders[0].filename() == "onnx") folders.push_back(folders[0].parent_path());
  for (const std::filesystem::path& folder : folders) {
    for (const char* name : {"preprocessor_config.json", "config.json"}) {
      if (auto scale = scale_from_file(folder / name)) return scale;
    }
  }
  return std::nullopt;
}

/// The leave-one-out accuracy of the nearest class mean, by cosine, on features [samples, ...].
double separability(std::vector<double> x, const std::vector<int64_t>& labels) {
  const size_t count = labels.size(), width = x.size() / count;
  std::map<int64_t, std::vector<double>> sums;
  for (const int64_t label : labels) sums[label].resize(width);
  for (size_t j = 0; j < width; ++j) {
    double mean = 0;
    for (size_t i = 0; i < count; ++i) mean += x[i * width + j] / static_cast<double>(count);
    for (size_t i = 0; i < count; ++i) sums[labels[i]][j] += x[i * width + j] -= mean;
  }
  double right = 0;
  for (size_t i = 0; i < count; ++i) {
    std::pair<double, int64_t> best{-INFINITY, -1};
    for (const auto& [label, sum] : sums) {
      double along = 0, length = 0;
      for (size_t j = 0; j < width; ++j) {
        const double own = x[i * width + j], centre = sum[j] - (label == labels[i] ? own : 0);
        along += own * centre;
        length += centre * centre;
      }
      if (length > 0) best = std::max(best, {along / std::sqrt(length), label});
    }
    right += best.second == labels[i] ? 1 : 0;
  }
  return right / static_cast<double>(count);
}

/// What a new head reads, or else the output.
std::string features_of(const Trainer::State& state) {
  for (const onnx::NodeProto& node : state.model.proto.graph.nodes) {
    if (!state.model.head.empty() && contains(node.inputs, state.model.head[0]))
      return node.inputs[0];
  }
  return state.objective.judged()->output().name;
}

/// Of all the loader's samples, end to end.
std::vector<double> features_on(Trainer::State& state, data::Loader loader,
                                const std::string& name) {
  std::vector<double> all;
  loader.take_part(0, 1);
  for (const NextBatch next = loader.start({}); std::optional<Tensors> batch = next();) {
    poll_interrupt();
    batch->erase(state.objective.judged()->keys()[0]);
    const std::vector<double> own = state.owner.run(*batch, {name}).at(name).to_vector<double>();
    all.insert(all.end(), own.begin(), own.end());
  }
  return all;
}

/// Two standard errors of an accuracy on that many samples.
double noise_of(double accuracy, int64_t samples) {
  return 2 * std::sqrt(std::max(accuracy * (1 - accuracy), 0.05) / static_cast<double>(samples));
}

}  // namespace

void find_pixel_scale(const Model::State& model, const Data& data, data::Wanted& wanted) {
  const std::optional<Dataset> dataset = data::dataset_of(data);
  std::error_code ignored;
  if (!dataset || !is_directory(dataset->path, ignored) || wanted.inputs.size() != 1 ||
      !wanted.conventions.mean.empty() || !dataset->mean.empty() || !dataset->std.empty() ||
      wanted.inputs[0].dtype == DType::UInt8)
    return;
  std::optional<PixelScale> scale = scale_from_graph(model, wanted.inputs[0].name);
  if (!scale) scale = scale_from_metadata(model.proto);
  if (!scale) scale = scale_from_files(model.proto);
  if (!scale) return;
  wanted.conventions.mean = scale->mean;
  wanted.conventions.std = scale->deviation;
}

bool try_pixel_scales(Trainer::State& state, data::Loader& loader) {
  if (!loader.samples().rescaled || state.objective.judged() == nullptr) return false;
  const Age age =
      state.model.use([&] { return state.steps > 0 ? Age::Fresh : age_of(state.model); });
  if (age == Age::Fresh) return false;
  // The likeliest come first, and a later one must be clearly better.
  const bool is_grey = loader.samples().conventions.mean.size() == 1;
  const std::vector<PixelScale> scales =
      is_grey               ? std::vector{kUnit, kSigned, kMnist, kBytes}
      : age == Age::Learned ? std::vector{kImageNet, kSigned, kUnit, kBytes, kCenteredBytes}
                            : std::vector{kUnit, kImageNet, kSigned, kBytes, kCenteredBytes};
  const data::Loader sample = loader.some(kTrialSamples);
  const auto scaled = [&](const PixelScale& scale) {
    data::Loader changed = sample;
    changed.rescale(scale.mean, scale.deviation);
    return changed;
  };
  const std::string& key = state.objective.judged()->keys()[0];
  const std::vector<int64_t> labels = sample.array(key).to_vector<int64_t>();
  int64_t commonest = 0;
  for (const int64_t label : labels)
    commonest = std::max<int64_t>(commonest, std::ranges::count(labels, label));
  const double chance = static_cast<double>(commonest) / static_cast<double>(labels.size());

  // A head that knows these classes is the best judge. Else it is how well the features part them.
  std::vector<double> scores, losses;
  for (size_t i = 0; !state.model.new_head && i < scales.size(); ++i) {
    Metrics metrics = metrics_of(state, evaluated(state, scaled(scales[i]), nullptr));
    scores.push_back(metrics["accuracy"]);
    losses.push_back(metrics["loss"]);
  }
  if (scores.empty() || std::ranges::max(scores) < chance + 1.5 * noise_of(chance, sample.size())) {
    const std::string features = state.model.use([&] { return features_of(state); });
    scores.clear();
    losses.clear();
    for (const PixelScale& scale : scales)
      scores.push_back(separability(features_on(state, scaled(scale), features), labels));
  }
  const double best = std::ranges::max(scores);
  std::optional<size_t> chosen;
  for (size_t i = 0; i < scales.size(); ++i) {
    if (scores[i] < best - noise_of(best, sample.size())) continue;
    // Bytes make any model surer of itself, so a lower loss says nothing for them.
    const bool is_surer = chosen && age == Age::Learned && !losses.empty() &&
                          losses[i] < losses[*chosen] && scales[i].deviation != kBytes.deviation;
    if (!chosen || is_surer) chosen = i;
  }
  loader.rescale(scales[chosen.value_or(0)].mean, scales[chosen.value_or(0)].deviation);
  return true;
}

}  // namespace onnxgrad
