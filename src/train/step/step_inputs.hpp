// The inputs of one run of a trainer's program: the batch, the labels, the key of its random
// numbers, the learning rate, and any gradients that the caller gives.
#pragma once

#include "onnxgrad/trainer.hpp"
#include "train/step/token_lists.hpp"

namespace onnxgrad {

/// What a program is for.
enum class Purpose : uint8_t { Step, Gradients, Evaluate };

class StepInputs {
 public:
  explicit StepInputs(Trainer::State& state) : state_(state) {}

  /// Finds which of the model's inputs the loss depends on.
  void follow_model();
  /// Starts a run. `given` must live until that ends.
  void begin(Purpose chosen, const Tensors& given) {
    purpose = chosen;
    output_gradients = &given;
  }
  /// Puts the batch, and all that follows it, in `feed`.
  void fill(const Tensors& given);
  /// Four float64 values for the next update: the learning rate, its fraction of the peak, the
  /// optimizer's step number, and the key for stochastic rounding, which all replicas share.
  const Tensor& schedule();
  /// Whether labels may be made from the input ids, or compared with them.
  bool may_shift_labels() const { return token_input_ != nullptr; }
  /// The model's tensors that the loss reads, or that gradients arrive at.
  std::vector<std::string> outputs_read() const;

  std::vector<ValueInfo> declared;  // The inputs the loss needs, copied since edits move them.
  /// Within `fit` and `evaluate`: the labels of all the data, from which an automatic loss is
  /// chosen.
  Tensors all_labels;
  /// The label of each class, if those are not 0, 1, 2 and so on.
  std::vector<int64_t> class_values;
  /// Within `fit` on texts. If anything is known, steps pack their tokens.
  Independence independence = Independence::Unknown;
  /// Within `fit`: the tensors that a batch may bring in place of frozen layers.
  std::vector<std::string> features;
  /// Within `fit`: whether each step counts the nonzero elements of its gradients, and adds that to
  /// the scalar below. GradientWatch sets and reads them.
  bool seeks_gradient = false;
  const Tensor nonzero_gradients = Tensor::zeros(DType::Int64, {});

  // Of the run in progress, or the last.
  Purpose purpose = Purpose::Step;
  const Tensors* output_gradients = nullptr;
  Feed feed;
  /// After the model's inputs come the random key, in this slot, and then the schedule, the loss's
  /// labels and the output gradients.
  size_t key_slot = 0;
  /// Where the features or else the token lists begin, which come last.
  std::optional<size_t> features_slot, lists_slot;
  bool has_loss = false;
  bool predicts_next_token = false;
  bool has_made_labels = false;  // From the input ids.

 private:
  void list_tokens(const Tensors& batch);
  /// The batch's own, or for a language model those of the next token.
  const Tensor& labels_in(const Tensors& batch, const std::string& key);

  Trainer::State& state_;
  std::vector<const ValueInfo*> loss_inputs_;
  const ValueInfo* token_input_ = nullptr;  // Of what may be a language model.
  Tensor random_key_{DType::Int64, {}}, schedule_{DType::Float64, {4}}, next_tokens_;
};

}  // namespace onnxgrad
