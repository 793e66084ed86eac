// A loss of any kind, which is a mean over a batch. losses.hpp has a struct for each kind that has
// plain options, which converts to this.
#pragma once

#include <string_view>

#include "onnxgrad/model.hpp"
#include "onnxgrad/options.hpp"

#pragma GCC visibility push(default)
namespace onnxgrad {

struct WeightedLoss;
using LossSum = std::vector<WeightedLoss>;

/// For updates from gradients that are computed elsewhere.
struct NoLoss {};

/// The mean of another model's first output. Its inputs are the trained model's tensors of the same
/// names, and else the batch's arrays. Its own weights are not trained.
struct LossGraph {
  Model model;
};

struct Loss {
  Loss();
  Loss(std::string kind, OptionValues given);
  // NOLINTBEGIN(google-explicit-constructor): each of these is a loss.
  Loss(NoLoss none);
  Loss(const LossGraph& given);
  Loss(LossSum sum);
  // NOLINTEND(google-explicit-constructor)

  /// Such as "auto" or "cross_entropy". The last three constructors give "none", "graph" and "sum".
  std::string name;
  /// Those that are left out have their defaults.
  OptionValues options;
  std::optional<Model> graph;
  LossSum terms;
};

struct WeightedLoss {
  double weight;
  Loss loss;
};

/// Such as "auto", "cross_entropy" or "mse", with its defaults.
Loss loss_named(std::string_view name);
/// Whether `fit` gives a model the head that its data needs, under that loss.
bool may_get_head(const Loss& loss);
inline std::string_view name_of(const Loss& loss) { return loss.name; }

}  // namespace onnxgrad
#pragma GCC visibility pop
