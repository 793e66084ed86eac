// Adam moves each element by about its learning rate in a step. So each tensor's rate is a fraction
// (`share`) of its own root mean square, as in Adafactor's relative step sizes (Shazeer and Stern,
// 2018). That makes it immune to how an exporter has scaled the weights, as by folding norms into
// them. All layers move at once, so the fraction shrinks with their number.
#include "train/defaults/recipe.hpp"

#include <algorithm>
#include <cmath>

#include "core/shape.hpp"
#include "train/defaults/learned.hpp"

namespace onnxgrad {
namespace {

// These were found on convolutional nets, vision transformers, text encoders, language models and
// MLPs. bench/defaults.py checks them against a grid.
constexpr double kFreshShare = 0.3, kLearnedShare = 0.008;  // Each over sqrt(layers).
constexpr double kShallowShare = 0.75;  // Over layers^2: shallow nets bear much larger steps.
constexpr double kBatchNormBoost = 5;   // A trained batch norm undoes changes of scale and mean.
constexpr double kLoraBoost = 16;       // A product of low-rank factors moves that much less.
constexpr double kUsualSize = 0.05;     // The root mean square of a pretrained weight.
constexpr double kHighestRate = 0.02;
constexpr double kUsualUpdates = 200;

double median_of(std::vector<double> values, double fallback) {
  if (values.empty()) return fallback;
  std::ranges::sort(values);
  return values[(values.size() - 1) / 2];
}

/// The untrained weights at the end of a pretrained model: a new head, and all weights from the
/// first of its trailing freshly initialised layers on.
std::set<const onnx::Weight*> fresh_end(const Model::State& model) {
  std::vector<const onnx::Weight*> order;
  onnx::each_node(model.proto.graph, [&](const onnx::NodeProto& node) {
    for (const std::string& name : node.inputs) {
      if (const onnx::Weight* weight = model.weights.find(name)) order.push_back(weight);
    }
  });
  auto start = order.end();
  for (auto weight = order.end(); weight != order.begin();) {
    if (!is_layer_weight(**--weight)) continue;
    if (!contains(model.head, (*weight)->name) && age_of(**weight) != Age::Fresh) break;
    start = weight;
  }
  std::set<const onnx::Weight*> fresh(start, order.end());
  for (const std::string& name : model.head) fresh.insert(model.weights.find(name));
  return fresh;
}

bool trains_batch_norms(const Model::State& model,
                        const std::vector<const onnx::Weight*>& trained) {
  return std::ranges::any_of(model.proto.graph.nodes, [&](const onnx::NodeProto& node) {
    return node.is("BatchNormalization") && node.inputs.size() > 1 &&
           contains(trained, model.weights.find(node.inputs[1]));
  });
}

}  // namespace

Recipe choose_recipe(const Model::State& model, const std::vector<const onnx::Weight*>& trained) {
  const Age age = age_of(model);
  Recipe recipe{.is_pretrained = age == Age::Learned};
  const std::set<const onnx::Weight*> fresh =
      age == Age::Learned ? fresh_end(model) : std::set<const onnx::Weight*>();
  std::vector<double> sizes, layer_sizes;
  double adapters = 0;
  for (const onnx::Weight* weight : trained) {
    sizes.push_back(typical_size(*weight));
    // A layer that starts at or near zero must still reach the size that its width calls for.
    if (age != Age::Learned && is_layer_weight(*weight) &&
        (age == Age::Fresh || sizes.back() == 0)) {
      const Tensor& values = weight->storage();
      const int64_t width = std::max(values.shape()[0], values.size() / values.shape()[0]);
      sizes.back() = std::max(sizes.back(), 0.4 / std::sqrt(static_cast<double>(width)));
    }
    if (is_layer_weight(*weight) && !fresh.contains(weight) && sizes.back() > 0)
      layer_sizes.push_back(sizes.back());
    adapters += weight->kind == onnx::Weight::Adapter ? 0.5 : 0;
  }
  // Biases and norms alone change a model far less than its layers do.
  const double layers = std::max({static_cast<double>(layer_sizes.size()) + adapters,
                                  static_cast<double>(trained.size()) / 16, 1.0});
  const double usual = median_of(layer_sizes, 2 * kUsualSize);
  const double fresh_share = kFreshShare / std::sqrt(layers);
  double share = fresh_share;
  if (age != Age::Fresh) {
    share = std::min(std::max(kLearnedShare / std::sqrt(layers), kShallowShare / (layers * layers)),
                     fresh_share / 2);
    if (trains_batch_norms(model, trained)) share = std::min(share * kBatchNormBoost, fresh_share);
  }
  std::vector<double> rates, body_rates;
  for (size_t i = 0; i < trained.size(); ++i) {
    const onnx::Weight& weight = *trained[i];
    double rate = 0;
    if (weight.kind == onnx::Weight::Adapter) {
      const onnx::Adapter& first = model.adapters.front();
      rate = kLoraBoost * share * kUsualSize *
             std::min(2 * static_cast<double>(first.rank) / first.alpha, 4.0);
    } else if (fresh.contains(&weight)) {
      rate = fresh_share * std::max(is_layer_weight(weight) ? sizes[i] : 0, kUsualSize / 2);
    } else if (is_layer_weight(weight) && sizes[i] > 0) {
      rate = share * std::clamp(sizes[i], usual / 8, usual * 8);
    } else {
      rate = share * std::clamp(sizes[i], usual, usual * 4);
    }
    rates.push_back(std::min(rate, kHighestRate));
    if (!fresh.contains(&weight) && (is_layer_weight(weight) || layer_sizes.empty()))
      body_rates.push_back(rates.back());
  }
  recipe.base_lr = median_of(body_rates, median_of(rates, 0));
  for (size_t i = 0; i < trained.size(); ++i) {
    // Round to a power of two, since weights with equal factors share their update kernels.
    const double factor = std::exp2(std::round(std::log2(rates[i] / recipe.base_lr)));
    if (factor != 1) recipe.factors[trained[i]->name] = factor;
  }
  return recipe;
}

double Recipe::step_lr() const {
  return std::min(base_lr / 2, optimizer_named("adamw").options.number("lr"));
}

void Recipe::plan(std::optional<int64_t> updates, int64_t samples_per_update) {
  decays = updates.has_value();
  warmup = updates ? std::min<int64_t>(*updates / 10, 500) : 0;
  if (!updates) {
    peak_lr = step_lr();
    return;
  }
  // A shorter run gets a higher rate, but a pretrained model never more than base_lr, lest it
  // forget what it knows. Updates from fewer than 8 samples are noisy, and get a lower rate.
  const double haste =
      std::pow(kUsualUpdates / static_cast<double>(std::max<int64_t>(*updates, 1)), 0.25);
  const double calm =
      samples_per_update > 0 ? std::sqrt(static_cast<double>(samples_per_update) / 8) : 1;
  peak_lr = base_lr * std::clamp(haste, 0.25, is_pretrained ? 1.0 : 2.0) * std::min(calm, 1.0);
}

LrSchedule Recipe::schedule() const {
  return decays ? LrSchedule(Linear{peak_lr, std::nullopt, warmup}) : LrSchedule();
}

}  // namespace onnxgrad
