// Training a model.
#pragma once

#include "onnxgrad/data.hpp"
#include "onnxgrad/losses.hpp"
#include "onnxgrad/model.hpp"
#include "onnxgrad/optimizers.hpp"
#include "onnxgrad/precision.hpp"

#pragma GCC visibility push(default)
namespace onnxgrad {

/// Trains two thin matrices beside each chosen weight, in place of the weight.
struct LoRA {
  int64_t rank = 8;
  double alpha = 16;
  /// Glob patterns over the names of layers and of their weights. By default, each layer whose
  /// weight is its own, but for grouped convolutions and a replaced head.
  std::vector<std::string> targets{};
};

struct TrainerOptions {
  Loss loss{};
  /// Without one, it is AdamW, at rates and on a schedule that suit the weights and the run.
  std::optional<Optimizer> optimizer{};
  /// Glob patterns over the names of parameters, and of the nodes that read them. With no
  /// `trainable`, all parameters are. An exact name there can also make a constant trainable. A
  /// replaced head is trained unless it is frozen.
  std::vector<std::string> trainable{}, frozen{};
  /// Fixes shuffling and dropout.
  uint64_t seed = 0;
  Precision precision = Precision::Fp32;
  LossScale loss_scale{};
  /// Micro-batches for each update. Each call of `step` is one of them.
  int64_t accumulate = 1;
  /// The largest norm of all gradients together.
  std::optional<double> clip_norm{};
  /// Adds adapters to the model. Only they, a replaced head and what `trainable` names are trained.
  std::optional<LoRA> lora{};
  /// For `arena_bytes`. Activations are recomputed until a step fits.
  std::optional<size_t> memory_limit{};
  /// Under `mpirun`, each process is one replica, and all make the same calls. `fit` and `evaluate`
  /// share out each batch, while `step` and Batches take each replica's own. Only rank 0 writes.
  bool distributed = false;
  /// Splits the optimizer's state, and its work, among the replicas.
  bool shard_optimizer = false;
  /// Replaces the rate of the AdamW that is given by the chosen one, and keeps its other options.
  bool choose_lr = false;
};

using Metrics = std::map<std::string, double>;

struct FitOptions {
  int64_t epochs = 1;
  /// By default, it suits the amount of data and the size of a sample.
  std::optional<int64_t> batch_size{};
  std::optional<Data> validation{};
  /// Stops after this many epochs without a lower loss, on the validation data if there is any.
  /// It implies `keep_best`.
  std::optional<int64_t> patience{};
  /// Ends with the weights of the epoch that had the lowest such loss.
  bool keep_best = false;
  /// Shows progress on standard error.
  bool progress = true;
  std::function<void(const Metrics&)> on_epoch{};
  /// Called before each batch. It can end the run by throwing.
  std::function<void()> between_steps{};
  /// Is saved after each epoch, after every `checkpoint_every` updates, and when the run ends
  /// early. A file of that name from another run is kept, under a name such as "run.1.safetensors".
  std::filesystem::path checkpoint{};
  std::optional<int64_t> checkpoint_every{};
  /// First restores `checkpoint`, if there is such a file.
  bool resume = false;
  /// How many there are in one pass over Batches, for a schedule that has no `steps`.
  std::optional<int64_t> batches{};
  /// In place of `validation`: the share of the data to hold out.
  std::optional<double> validation_share{};
  /// An HTML page about the run, which is kept up to date after each epoch.
  std::filesystem::path report{};
  /// Lets the model standardise a table's columns and a regression's target, where that helps.
  bool standardize = true;
  /// Stands in for `checkpoint` if there is none, but is saved only when the run ends early.
  std::filesystem::path rescue{};
  /// Is told of the file from which a run that has ended early can be resumed.
  std::function<void(const std::filesystem::path&)> on_rescue{};
  /// Is called with the final weights in place. If it throws, the run is saved as one that ended
  /// early.
  std::function<void()> on_end{};
};

struct KernelTime {
  /// The name of its algorithm, such as "winograd". It is "check" for a step that only checks.
  std::string kernel;
  /// What it computes, such as "MatMul [64, 784] [784, 10] + Add Relu".
  std::string step;
  /// The ONNX node, loss or weight that it serves.
  std::string origin;
  double seconds;
  /// Of its products, with a convolution counted as direct, and of its operands and results.
  double flops, bytes;
  /// The part of the arena that is in use while it runs.
  double held_bytes = 0;
};

/// A step that raises has changed nothing.
class Trainer {
 public:
  explicit Trainer(const Model& model, const TrainerOptions& options = {});

  /// One update of the model. Returns the loss before it, or 0 if there is none.
  /// `output_gradients` arrive at the named tensors, from a loss that is computed elsewhere.
  double step(const Tensors& batch, const Tensors& output_gradients = {});
  /// The gradients that `step` would use. Nothing changes.
  Tensors gradients(const Tensors& batch, const Tensors& output_gradients = {});

  /// For each epoch: "epoch", "loss", and with validation "val_loss" and perhaps "val_accuracy".
  /// Under a loss scale, also "loss_scale" and "skipped_steps", and "nonfinite_steps" if there were
  /// any. It first gives the model the head that the data needs, as `Model::fit_head` does.
  std::vector<Metrics> fit(const Data& data, const FitOptions& options = {});
  /// "loss", and "accuracy" if there are classes, with the model in inference form.
  Metrics evaluate(const Data& data, std::optional<int64_t> batch_size = {},
                   const std::function<void()>& between_steps = {});

  /// Writes a checkpoint: all that the next steps depend on, as a safetensors file.
  void save(const std::filesystem::path& path) const;
  /// Loads all of one, or nothing. If it was saved within `fit`, the next `fit` goes on from there.
  void restore(const std::filesystem::path& path);
  /// Writes standard ONNX, ready for inference, with adapters merged into their weights.
  void export_model(const std::filesystem::path& path) const;
  /// What `export_model` would write.
  std::string export_bytes() const;
  /// A checkpoint in memory.
  std::string save_bytes() const;
  void restore_bytes(std::string_view bytes);
  /// Refuses a path that `export_model` must not or cannot write, without writing it.
  void check_export(const std::filesystem::path& path) const;
  /// Forgets the optimizer's state.
  void reset();

  Model model() const;
  /// Which of how many replicas this is, from 0.
  int rank() const;
  int replicas() const;
  /// An automatic loss shows here as what it has become.
  Loss loss() const;
  std::vector<std::string> trainable() const;
  /// The updates that were applied.
  int64_t steps() const;
  /// Under a loss scale, a step with a gradient that is not finite changes no weight.
  int64_t skipped_steps() const;
  /// The updates in which some elements kept their old values, as the new ones were not finite.
  int64_t nonfinite_steps() const;
  /// That of the next step. It is 1 if nothing is scaled.
  double loss_scale() const;
  /// That of the next update.
  double lr() const;
  /// Ends any schedule, and recompiles nothing.
  void set_lr(double lr);

  /// Takes `repeats` steps after a first one, and returns each kernel's mean time, in order.
  std::vector<KernelTime> profile(const Tensors& batch, int repeats);
  /// The memory that the last program needed, beside weights and optimizer state.
  size_t arena_bytes() const;
  /// The part of that which its forward pass kept for its backward pass.
  size_t activation_bytes() const;
  /// Of the state that the optimizer keeps in this process.
  size_t optimizer_bytes() const;

  struct State;

 private:
  std::shared_ptr<State> state_;
};

}  // namespace onnxgrad
#pragma GCC visibility pop
