// Training a model.
#pragma once

#include "onnxgrad/data.hpp"
#include "onnxgrad/loss.hpp"
#include "onnxgrad/model.hpp"
#include "onnxgrad/optimizer.hpp"
#include "onnxgrad/precision.hpp"

#pragma GCC visibility push(default)
namespace onnxgrad {

/// Low-rank adaptation (Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models", 2021).
/// Each chosen weight W stays frozen, and acts as W + (alpha / rank) B A, with A and B trained.
struct LoRA {
  int64_t rank = 8;
  double alpha = 16;
  std::vector<std::string> targets{};

  template <class Schema>
  void describe(Schema& schema) {
    schema.topic(OptionTopic::Selection, "lora-");
    schema.add("rank", rank, "The inner size of each adapter's two matrices.",
               {.least = 1, .most = 1 << 16, .is_positional = true});
    schema.add("alpha", alpha, "An adapter's result is scaled by alpha / rank.", {.above = 0});
    schema.add(
        "targets", targets,
        "Glob patterns over layers and their weights, or parts of their names, such as q_proj. By "
        "default, each layer but for shared weights, grouped convolutions and a replaced head.",
        {.if_empty = "there is nothing to adapt"});
  }
};

/// `describe` says what the members without a comment mean.
struct TrainerOptions {
  /// By default, it follows from the model and the labels.
  Loss loss{};
  /// Without one, it is AdamW, at rates and on a schedule that suit the weights and the run.
  std::optional<Optimizer> optimizer{};
  std::vector<std::string> trainable{}, frozen{};
  uint64_t seed = 0;
  Precision precision = Precision::Fp32;
  LossScale loss_scale{};
  int64_t accumulate = 1;
  std::optional<double> clip_norm{};
  /// Adds adapters to the model. Only they, a replaced head and what `trainable` names are trained.
  std::optional<LoRA> lora{};
  std::optional<size_t> memory_limit{};
  bool distributed = false;
  bool shard_optimizer = false;
  /// Keeps the given AdamW's other options, but chooses its learning rate automatically.
  bool choose_lr = false;
  /// With `choose_lr`, also its weight decay.
  bool choose_weight_decay = false;
  std::string weights = "fp32", optimizer_state = "fp32";
  std::optional<size_t> max_memory{};
  bool shard_weights = false;

  template <class Schema>
  void describe(Schema& schema) {
    schema.topic(OptionTopic::Selection);
    // Replicas compare the weights that these two select.
    schema.add("trainable", trainable,
               "Train only what these glob patterns match, among parameters and the nodes that "
               "read them. An exact name can also make a constant trainable.",
               {.if_empty = "there is nothing to train", .is_local = true});
    schema.add("frozen", frozen, "Do not train what these glob patterns match.",
               {.is_local = true});
    schema.add("seed", seed, "Fixes shuffling and dropout.");
    schema.topic(OptionTopic::Precision);
    schema.add("precision", precision, "Of activations and their gradients.");
    schema.add("weights", weights, "How trained weights are held. bf16 is rounded stochastically.",
               {.choices = {"fp32", "bf16"}});
    schema.add("optimizer_state", optimizer_state, "Likewise for what the optimizer keeps.",
               {.choices = {"fp32", "bf16"}});
    schema.topic(OptionTopic::Step);
    schema.add("accumulate", accumulate,
               "The micro-batches for each update. Each batch is one of them.", {.least = 1});
    schema.add("clip_norm", clip_norm, "The largest norm of all gradients together.", {.above = 0});
    schema.add("memory_limit", memory_limit,
               "Recompute activations until a step fits, beside weights and optimizer state. In "
               "bytes, or such as 200MiB.",
               {.is_local = true});
    schema.add("max_memory", max_memory,
               "The most memory for the whole process. By default, what the model was loaded with.",
               {.key = "-", .is_local = true});
    schema.topic(OptionTopic::Replicas);
    schema.add("distributed", distributed,
               "Each process of the MPI job is one replica. The command assumes it under mpirun.");
    schema.add("shard_optimizer", shard_optimizer,
               "Split the optimizer's state, and its work, among the replicas.");
    schema.add("shard_weights", shard_weights, "Split the weights and their gradients too.");
  }
};

using Metrics = std::map<std::string, double>;

/// `describe` says what the members without a comment mean.
struct FitOptions {
  std::optional<int64_t> epochs{};
  std::optional<int64_t> batch_size{};
  /// Is evaluated after each epoch.
  std::optional<Data> validation{};
  std::optional<int64_t> patience{};
  bool keep_best = false;
  bool progress = true;
  /// Gets each epoch's metrics.
  std::function<void(const Metrics&)> on_epoch{};
  /// Called before each batch. It can end the run by throwing.
  std::function<void()> between_steps{};
  std::filesystem::path checkpoint{};
  std::optional<int64_t> checkpoint_every{};
  bool resume = false;
  /// The number of batches in one pass over Batches, for a schedule that has no `steps`.
  std::optional<int64_t> batches{};
  /// In place of `validation`: the fraction of the data to hold out.
  std::optional<double> validation_share{};
  std::filesystem::path report{};
  bool standardize = true;
  /// Stands in for `checkpoint` if there is none, but is saved only when the run ends early.
  std::filesystem::path rescue{};
  /// Is told of the file from which a run that has ended early can be resumed.
  std::function<void(const std::filesystem::path&)> on_rescue{};
  /// Is called with the final weights in place. If it throws, the run is saved as one that ended
  /// early.
  std::function<void()> on_end{};
  /// `validation_share` is taken from the end of the data, as it always is for a series in time.
  bool validates_on_end = false;
  /// After each batch, gets "epoch", "epochs", "batch", "batches" if that is known, and the epoch's
  /// metrics so far.
  std::function<void(const Metrics&)> on_batch{};

  template <class Schema>
  void describe(Schema& schema) {
    schema.topic(OptionTopic::BatchSize);
    schema.add("batch_size", batch_size,
               "The samples in a batch. By default, up to 64, as suits the data.", {.least = 1});
    schema.topic(OptionTopic::Fitting);
    schema.add(
        "epochs", epochs,
        "The passes over the data. By default 1, or at the chosen rates up to 30 for a table.",
        {.least = 0});
    schema.add("patience", patience,
               "Stop after this many epochs without a lower loss, and end with the best.",
               {.least = 1});
    schema.add(
        "keep_best", keep_best,
        "End with the epoch that had the lowest loss, on the validation data if there is any.");
    schema.add("checkpoint", checkpoint,
               "A .safetensors file, saved after each epoch and when the run ends early. One from "
               "another run is kept under another name.");
    schema.add("checkpoint_every", checkpoint_every, "Also save after this many updates.",
               {.least = 1});
    schema.add("resume", resume, "Go on from the checkpoint, if there is one.");
    schema.add(
        "standardize", standardize,
        "Let the model standardise a table's columns and a regression's target, where that helps.");
    schema.add("report", report, "Keep an HTML page about the run up to date.");
    schema.add("progress", progress, "Show progress on standard error.",
               {.key = "-", .is_local = true});
  }
};

struct KernelTime {
  /// The name of its algorithm, such as "winograd". It is "check" for a launch that only checks.
  std::string kernel;
  /// What it computes, such as "MatMul [64, 784] [784, 10] + Add Relu".
  std::string computes;
  /// The ONNX node, loss or weight that it serves.
  std::string origin;
  double seconds;
  /// The FLOPs of its matmuls, with a convolution counted as direct, and the bytes of its operands
  /// and results.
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

  /// For each epoch: "epoch", "loss", and with validation what `evaluate` gives, as "val_loss" and
  /// so on. Under a loss scale, also "loss_scale" and "skipped_steps", and "nonfinite_steps" if
  /// there were any. It first gives the model the head that the data needs, as `Model::fit_head`
  /// does.
  std::vector<Metrics> fit(const Data& data, const FitOptions& options = {});
  /// "loss", "accuracy" if there are classes, and the task's own metrics, with the model in
  /// inference form.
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
  /// How many numbers those hold.
  int64_t trainable_size() const;
  /// The updates that were applied.
  int64_t steps() const;
  /// Under a loss scale, a step with a gradient that is not finite changes no weight.
  int64_t skipped_steps() const;
  /// The updates in which some elements kept their old values, as the new ones were not finite.
  int64_t nonfinite_steps() const;
  /// The loss scale of the next step. It is 1 if nothing is scaled.
  double loss_scale() const;
  /// The learning rate of the next update.
  double lr() const;
  /// Ends any schedule, and recompiles nothing.
  void set_lr(double lr);

  /// Takes `repeats` steps after a first one, and returns each launch's mean time, in order.
  std::vector<KernelTime> profile(const Tensors& batch, int repeats);
  /// The memory that the last program needed, beside weights and optimizer state.
  size_t arena_bytes() const;
  /// The part of that which its forward pass kept for its backward pass.
  size_t activation_bytes() const;
  /// The size of the optimizer's state in this process.
  size_t optimizer_bytes() const;

  struct State;

 private:
  std::shared_ptr<State> state_;
};

}  // namespace onnxgrad
#pragma GCC visibility pop
