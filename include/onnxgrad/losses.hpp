// A struct for each kind of loss. `make generated` writes this file from
// src/train/losses/losses.cpp.
#pragma once

#include "onnxgrad/loss.hpp"

namespace onnxgrad {

/// Is chosen from the model's last activation and the labels. A language model whose labels are
/// absent, or are its input ids, predicts the next token.
struct AutomaticLoss {
  /// The tensor that the loss reads. By default, the first float output.
  std::string output{};
  /// The labels' key in a batch or a file of arrays.
  std::string labels = "labels";

  operator Loss() const {  // NOLINT(google-explicit-constructor)
    return {"auto", {{"output", option_value(output)}, {"labels", option_value(labels)}}};
  }
};

/// Takes class indices or class probabilities. It trains on what feeds a final Softmax or
/// LogSoftmax.
struct CrossEntropy {
  /// The tensor that the loss reads. By default, the first float output.
  std::string output{};
  /// The labels' key in a batch or a file of arrays.
  std::string labels = "labels";
  /// A label to skip.
  int64_t ignore_index = -100;
  /// How much of each label is spread over all classes.
  double label_smoothing = 0.0;
  /// A weight for each class.
  std::vector<double> weight{};
  /// The axis of the classes. By default, the one that fits the labels.
  std::optional<int64_t> axis{};
  /// Each position predicts the label this many places later.
  int64_t shift = 0;
  /// Predict the next token wherever the automatic loss would.
  bool finds_shift = false;

  operator Loss() const {  // NOLINT(google-explicit-constructor)
    return {"cross_entropy",
            {{"output", option_value(output)},
             {"labels", option_value(labels)},
             {"ignore_index", option_value(ignore_index)},
             {"label_smoothing", option_value(label_smoothing)},
             {"weight", option_value(weight)},
             {"axis", option_value(axis)},
             {"shift", option_value(shift)},
             {"finds_shift", option_value(finds_shift)}}};
  }
};

/// Takes logits, or trains on what feeds a final Sigmoid.
struct BinaryCrossEntropy {
  /// The tensor that the loss reads. By default, the first float output.
  std::string output{};
  /// The labels' key in a batch or a file of arrays.
  std::string labels = "labels";
  /// A weight for each class.
  std::vector<double> weight{};

  operator Loss() const {  // NOLINT(google-explicit-constructor)
    return {"binary_cross_entropy",
            {{"output", option_value(output)},
             {"labels", option_value(labels)},
             {"weight", option_value(weight)}}};
  }
};

/// Cross-entropy at each pixel, once the logits are resized to the labels. One logit stands for two
/// classes.
struct Segmentation {
  /// The tensor that the loss reads. By default, the first float output.
  std::string output{};
  /// The labels' key in a batch or a file of arrays.
  std::string labels = "labels";
  /// A label to skip.
  int64_t ignore_index = -100;
  /// How much of each label is spread over all classes.
  double label_smoothing = 0.0;
  /// A weight for each class.
  std::vector<double> weight{};
  /// The weight of the Dice loss that is added, in which each class counts alike.
  double dice = 1.0;

  operator Loss() const {  // NOLINT(google-explicit-constructor)
    return {"segmentation",
            {{"output", option_value(output)},
             {"labels", option_value(labels)},
             {"ignore_index", option_value(ignore_index)},
             {"label_smoothing", option_value(label_smoothing)},
             {"weight", option_value(weight)},
             {"dice", option_value(dice)}}};
  }
};

/// Assigns the labels' boxes to a detector's anchors or queries, and adds up their class and box
/// losses.
struct Detection {
  /// The tensor that the loss reads. By default, the first float output.
  std::string output{};
  /// The labels' key in a batch or a file of arrays.
  std::string labels = "labels";

  operator Loss() const {  // NOLINT(google-explicit-constructor)
    return {"detection", {{"output", option_value(output)}, {"labels", option_value(labels)}}};
  }
};

/// The mean squared error.
struct MSE {
  /// The tensor that the loss reads. By default, the first float output.
  std::string output{};
  /// The labels' key in a batch or a file of arrays.
  std::string labels = "labels";

  operator Loss() const {  // NOLINT(google-explicit-constructor)
    return {"mse", {{"output", option_value(output)}, {"labels", option_value(labels)}}};
  }
};

/// The mean absolute error.
struct L1 {
  /// The tensor that the loss reads. By default, the first float output.
  std::string output{};
  /// The labels' key in a batch or a file of arrays.
  std::string labels = "labels";

  operator Loss() const {  // NOLINT(google-explicit-constructor)
    return {"l1", {{"output", option_value(output)}, {"labels", option_value(labels)}}};
  }
};

/// The error's square up to delta, and linear beyond.
struct Huber {
  /// The tensor that the loss reads. By default, the first float output.
  std::string output{};
  /// The labels' key in a batch or a file of arrays.
  std::string labels = "labels";
  /// Where it turns linear.
  double delta = 1.0;

  operator Loss() const {  // NOLINT(google-explicit-constructor)
    return {"huber",
            {{"output", option_value(output)},
             {"labels", option_value(labels)},
             {"delta", option_value(delta)}}};
  }
};

/// For embeddings: the supervised contrastive loss on cosines, which draws samples with equal
/// labels together and pushes the rest of the batch away.
struct Contrastive {
  /// The tensor that the loss reads. By default, the first float output.
  std::string output{};
  /// The labels' key in a batch or a file of arrays.
  std::string labels = "labels";
  /// The cosines are divided by it.
  double temperature = 0.05;
  /// For an output with positions: their mean under any input attention_mask, the first, or the
  /// last.
  std::string pooling = "mean";

  operator Loss() const {  // NOLINT(google-explicit-constructor)
    return {"contrastive",
            {{"output", option_value(output)},
             {"labels", option_value(labels)},
             {"temperature", option_value(temperature)},
             {"pooling", option_value(pooling)}}};
  }
};

/// For embeddings of texts in pairs or triplets: in-batch negatives, or CoSENT if the pairs have
/// scores.
struct Ranking {
  /// The tensor that the loss reads. By default, the first float output.
  std::string output{};
  /// The labels' key in a batch or a file of arrays.
  std::string labels = "labels";
  /// The cosines are divided by it.
  double temperature = 0.05;
  /// For an output with positions: their mean under any input attention_mask, the first, or the
  /// last.
  std::string pooling = "mean";

  operator Loss() const {  // NOLINT(google-explicit-constructor)
    return {"ranking",
            {{"output", option_value(output)},
             {"labels", option_value(labels)},
             {"temperature", option_value(temperature)},
             {"pooling", option_value(pooling)}}};
  }
};

/// A tensor that the graph computes, or the mean of its elements.
struct Output {
  /// The tensor's name.
  std::string name{};

  operator Loss() const {  // NOLINT(google-explicit-constructor)
    return {"output", {{"name", option_value(name)}}};
  }
};

}  // namespace onnxgrad
