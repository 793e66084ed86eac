// Losses. Each is a mean over a batch.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "onnxgrad/model.hpp"

#pragma GCC visibility push(default)
namespace onnxgrad {

// In each, an empty `output` is the first float output, and `labels` is the batch's key.

/// Takes class indices or class probabilities. It trains on what feeds a final Softmax or
/// LogSoftmax.
struct CrossEntropy {
  std::string output{};
  std::string labels = "labels";
  int64_t ignore_index = -100;
  double label_smoothing = 0;
  std::vector<double> weight{};  // For each class.
  std::optional<int> axis{};     // Of the classes. By default, the one that fits the labels.
  int64_t shift = 0;             // Each position predicts the label this many places later.
  bool finds_shift = false;      // Predicts the next token where the automatic loss would.
};

/// Takes logits, or trains on what feeds a final Sigmoid.
struct BinaryCrossEntropy {
  std::string output{};
  std::string labels = "labels";
};

struct MSE {
  std::string output{};
  std::string labels = "labels";
};

struct L1 {
  std::string output{};
  std::string labels = "labels";
};

struct Huber {
  std::string output{};
  std::string labels = "labels";
  double delta = 1;
};

/// A tensor that the graph computes, or the mean of its elements.
struct Output {
  std::string name;
};

/// Chosen from the model's last activation and from the labels. A language model whose labels are
/// absent, or are its input ids, predicts the next token.
struct AutomaticLoss {
  std::string output{};
  std::string labels = "labels";
};

/// For updates from gradients that are computed elsewhere.
struct NoLoss {};

/// For embeddings: samples with equal labels are drawn together, and the others of the batch pushed
/// away, by the supervised contrastive loss on their cosines.
struct Contrastive {
  std::string output{};
  std::string labels = "labels";
  double temperature = 0.05;
  /// For an output with positions: "mean", over those that an input "attention_mask" leaves, or
  /// "cls" for the first.
  std::string pooling = "mean";
};

/// The mean of another model's first output. Its inputs are the trained model's tensors of the same
/// names, and else the batch's arrays. Its own weights are not trained.
struct LossGraph {
  Model model;
};

struct WeightedLoss;
using LossSum = std::vector<WeightedLoss>;

using Loss = std::variant<AutomaticLoss, NoLoss, CrossEntropy, BinaryCrossEntropy, MSE, L1, Huber,
                          Output, Contrastive, LossGraph, LossSum>;

struct WeightedLoss {
  double weight;
  Loss loss;
};

/// "auto", "cross_entropy", "binary_cross_entropy", "mse", "l1", "huber" or "contrastive".
Loss loss_named(std::string_view name);
std::string_view name_of(const Loss& loss);

}  // namespace onnxgrad
#pragma GCC visibility pop
