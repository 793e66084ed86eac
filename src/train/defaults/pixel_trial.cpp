// Finds a model's pixel normalisation by trial: it runs the model, before any training, on a sample
// of the images under each of the usual scales, and keeps the best.
#include <cmath>

#include "core/interrupt.hpp"
#include "train/defaults/learned.hpp"
#include "train/defaults/pixels.hpp"
#include "train/fit/epoch_metrics.hpp"

namespace onnxgrad {
namespace {

constexpr int64_t kTrialSamples = 128;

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

/// The name of the tensor that a new head reads, or else of the output that the loss reads.
std::string features_of(const Trainer::State& state) {
  for (const onnx::NodeProto& node : state.model.proto.graph.nodes) {
    if (!state.model.head.empty() && contains(node.inputs, state.model.head[0]))
      return node.inputs[0];
  }
  return state.objective.judged()->output().name;
}

/// The values of the tensor `name` for all of the loader's samples, concatenated.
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

/// The likeliest come first.
std::vector<PixelScale> usual_scales(const data::Loader& loader, Age age) {
  return loader.samples().preprocessing.mean.size() == 1
             ? std::vector{kUnit, kSigned, kMnist, kBytes}
         : age == Age::Learned ? std::vector{kImageNet, kSigned, kUnit, kBytes, kCenteredBytes}
                               : std::vector{kUnit, kImageNet, kSigned, kBytes, kCenteredBytes};
}

}  // namespace

bool take_likeliest_pixel_scale(const Model::State& model, data::Loader& loader) {
  if (!loader.samples().rescaled || age_of(model) != Age::Learned) return false;
  const PixelScale scale = usual_scales(loader, Age::Learned)[0];
  loader.rescale(scale.mean, scale.deviation);
  return true;
}

bool try_pixel_scales(Trainer::State& state, data::Loader& loader) {
  if (!loader.samples().rescaled || state.objective.judged() == nullptr) return false;
  const Age age =
      state.model.use([&] { return state.steps > 0 ? Age::Fresh : age_of(state.model); });
  if (age == Age::Fresh) return false;
  // A later one must be clearly better.
  const std::vector<PixelScale> scales = usual_scales(loader, age);
  const data::Loader sample = loader.some(kTrialSamples);
  const auto scaled = [&](const PixelScale& scale) {
    data::Loader changed = sample;
    changed.rescale(scale.mean, scale.deviation);
    return changed;
  };
  const std::string& key = state.objective.judged()->keys()[0];
  const Tensor given = sample.array(key);
  if (!given.defined() || given.rank() != 1 || is_float(given.dtype())) {
    // Without one class for each image, only the loss can judge, and only under the model's own
    // head.
    std::vector<double> losses;
    for (size_t i = 0; !state.model.new_head && i < scales.size(); ++i)
      losses.push_back(metrics_of(state, evaluated(state, scaled(scales[i]), nullptr)).at("loss") *
                       (i > 0 ? 1.25 : 1));
    const PixelScale& best = scales[std::ranges::min_element(losses) - losses.begin()];
    loader.rescale(best.mean, best.deviation);
    return !losses.empty();
  }
  const std::vector<int64_t> labels = given.to_vector<int64_t>();
  int64_t commonest = 0;
  for (const int64_t label : labels)
    commonest = std::max<int64_t>(commonest, std::ranges::count(labels, label));
  const double chance = static_cast<double>(commonest) / static_cast<double>(labels.size());

  // A head that already knows these classes is the best judge, by its accuracy. If it is new, or
  // near chance, score each scale by how well the features separate the classes.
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
    // Pixels from 0 to 255 make any model more confident, so a lower loss is no evidence for them.
    const bool is_surer = chosen && age == Age::Learned && !losses.empty() &&
                          losses[i] < losses[*chosen] && scales[i].deviation != kBytes.deviation;
    if (!chosen || is_surer) chosen = i;
  }
  loader.rescale(scales[chosen.value_or(0)].mean, scales[chosen.value_or(0)].deviation);
  return true;
}

}  // namespace onnxgrad
