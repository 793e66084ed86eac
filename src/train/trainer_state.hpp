// Building and running a trainer's programs.
#pragma once

#include "data/samples.hpp"
#include "onnxgrad/trainer.hpp"
#include "train/defaults/recipe.hpp"
#include "train/distributed/replication.hpp"
#include "train/feed.hpp"
#include "train/fit/fit_place.hpp"
#include "train/losses/objective.hpp"
#include "train/optimizers/learning_rate.hpp"
#include "train/optimizers/loss_scaler.hpp"
#include "train/selection.hpp"

namespace onnxgrad {

struct Trainer::State {
  enum class Purpose : uint8_t { Step, Gradients, Evaluate };
  /// The outputs of each program. Terms has each term's loss and what that is a mean over. Evaluate
  /// may have more, and Gradients has one for each trained weight. A whole Step has an Outcome: the
  /// number of elements that kept their old values, or -1 if a loss scale skipped it. Among
  /// replicas, a Step says which weights have a gradient.
  enum Slot : uint8_t {
    LossValue,
    Terms,
    Predicted,
    Actual,
    FirstGradient = Predicted,
    Outcome = Predicted,
    Reached = Predicted
  };

  /// The members that say which weights are trained and stored.
  struct Choice {
    std::vector<const onnx::Weight*> trained;
    std::map<const onnx::Weight*, bool> is_stored;
    std::vector<Grouped> optimizers;
    std::vector<Tensors> optimizer_memory;
    std::optional<LoRA> lora;
  };

  /// `all` is null for a trainer that is alone.
  State(const Model& handle, const TrainerOptions& given, Replicas* all);

  template <class Work>
  void use_together(std::string_view purpose, const Work& work) {
    together(replicas, purpose, [&] { model.use(work); });
  }

  // The caller of each holds the model's mutex.
  /// The results are valid until the next run. Among replicas, an empty batch adds nothing, and all
  /// but Evaluate give the results of all. That gives none for such a batch.
  std::vector<Tensor>& run(Purpose purpose, const Tensors& batch, const Tensors& output_gradients);
  /// Makes an update of the micro-batches so far, if there are any.
  void apply_pending();
  void forget_pending();
  /// And the micro-batches so far.
  void forget_optimizer();
  Choice choice_of(std::vector<const onnx::Weight*> weights,
                   std::map<const onnx::Weight*, bool> stored) const;
  /// Swaps it with the trainer's own. Replicas then have to join again.
  void exchange(Choice& choice);
  /// Selects the weights anew, after the model has got a head, or the trainer LoRA.
  void reselect();
  /// As the model does it, but the trainer goes on. LoRA's adapters start anew, if they are
  /// untrained.
  void replace_head(const onnx::NewHead& head);
  /// Takes up what follows from the model's graph, after an edit that it knows of.
  void follow_model();
  /// Makes the rates those of `recipe`, within `fit` or for single steps.
  void follow_recipe();
  /// Their names decide what the labels of a batch are.
  void set_classes(const std::vector<std::string>& names);
  /// Meets, unless the replicas have joined since the trained weights last changed.
  void join_replicas();
  /// Ends a run whose gradients are persistently not finite, and names the node that the batch
  /// shows.
  [[noreturn]] void fail_on_gradients(const Tensors& batch, const std::string& how_often);
  /// Refuses a trainer that is older than the model's head.
  void check_current() const;
  data::Wanted wanted_data(const Data& data, bool is_training) const;
  int64_t samples_fed() const { return replicas == nullptr ? feed_.samples() : all_samples_; }
  bool is_leader() const { return replicas == nullptr || replicas->rank() == 0; }
  /// Of the last step, with times if `programs` took them.
  std::vector<KernelTime> kernel_times();

  Model owner;
  Model::State& model;
  TrainerOptions options;     // It always has an optimizer.
  bool has_own_lora = false;  // The library has chosen LoRA, and not the caller.
  Objective objective;
  std::vector<const onnx::Weight*> trained;
  std::map<const onnx::Weight*, bool> is_stored;  // Where a restored checkpoint has decided it.
  LossScaler scaler;
  LearningRate lr;
  std::optional<Recipe> recipe;           // Unless the rate is the caller's.
  std::vector<Tensors> optimizer_memory;  // For each trained weight.
  /// What micro-batches add up to: "T/gradient/NAME" and "T/weight" for each term T of the loss,
  /// "given/gradient/NAME" for output gradients, and the loss scale's counts.
  Tensors sums;
  int64_t pending = 0;  // The micro-batches in those.
  int64_t steps = 0;
  int64_t steps_remembered = 0;  // Since the optimizer's state was last forgotten.
  int64_t epochs = 0;
  int64_t nonfinite_steps = 0, nonfinite_in_a_row = 0;
  /// Within `fit` and `evaluate`: the labels of all the data, for an automatic loss to go by.
  Tensors all_labels;
  double most_momentum = 1;          // Of running statistics, within `fit`.
  bool predicts_next_token = false;  // In the last batch.
  /// It goes on from a checkpoint of the first release: labels are neither shifted nor surveyed for
  /// the loss, and batch norms run as they are written.
  bool has_old_defaults = false;
  std::filesystem::path checkpoint_file;  // That it last saved or restored.
  std::optional<FitPlace> place;
  bool is_fitting = false, resumes = false;  // The latter says that the next fit keeps `place`.
  ProgramCache programs;
  Replicas* replicas;
  std::optional<Replication> replication;

 private:
  /// Gradients that are summed apart, since each is a mean over something else.
  struct Part {
    std::string name;
    std::vector<ir::Seed> seeds;
    ir::Value weight;    // Absent for a sum.
    ir::Value factor{};  // Makes sums of its gradients, if there is a weight.
    ir::Values gradients{};

    ir::Value sum_for(size_t index) const;
  };

  void feed(const Tensors& batch);
  void run_fed();
  void run_update();
  void set_schedule();
  void record_update(int64_t outcome);
  /// The batch's own, or for a language model those of the next token.
  const Tensor& labels_in(const Tensors& batch, const std::string& key);
  /// Runs the fed batch with a check on each value, or on each gradient.
  void run_watched(bool only_nan, bool watches_gradients);
  /// Raises an error that names the first node whose result is NaN, or else infinite.
  void find_first_fault(const Error& error);

  // In replica_step.cpp.
  void run_among_replicas(const Tensors& batch);
  /// Feeds the batch unless it is empty, and returns its samples.
  int64_t share_out(const Tensors& batch);
  /// Sums what each term of the loss is a mean over. From then on, buckets may be sent.
  void weigh(const Tensor& weights);
  /// Refuses automatic losses that have become different ones.
  void compare_losses();
  void run_or_stand_by(int64_t samples);
  /// Makes the loss and its terms those of all replicas, and returns the sums of `more`.
  std::vector<double> pool_losses(bool has_run, std::vector<double> more);
  void step_among_replicas(int64_t samples);
  void gradients_among_replicas(int64_t samples);
  void update_among_replicas(bool is_exchanged);

  // In step_graph.cpp.
  /// `watch` is shown each node's results, or each gradient, and then nothing is updated.
  void build(ir::Graph& graph, const ir::Values& inputs,
             const std::function<void(ir::Value)>& watch = nullptr, bool watches_gradients = false);
  void watch_gradients(onnx::Lowering& lowering, const std::vector<Part>& parts,
                       const std::function<void(ir::Value)>& watch);
  void build_backward(onnx::Lowering& lowering, ir::Values losses, const ir::Values& loss_weights,
                      std::vector<Part> parts, ir::Value schedule);
  void build_sums(const std::vector<Part>& parts, const ir::Values& weights,
                  const LossScaler::Counts& counts);
  void build_shares(std::vector<Part>& parts, ir::Value schedule);
  void build_buckets(const std::vector<Part>& parts, const ir::Values& weights);
  void build_pending_update(ir::Graph& graph, ir::Value schedule);
  /// Adds the Outcome, for which `probes` count too.
  void build_update(const ir::Values& weights, ir::Values gradients, ir::Value schedule,
                    ir::Values probes = {});
  bool is_frozen(const onnx::NodeProto& node) const;
  std::vector<std::string> outputs_read() const;

  std::vector<Grouped> optimizers_;  // For each trained weight.
  uint64_t heads_ = 0;
  std::vector<ValueInfo> declared_inputs_;  // Copies, since edits move the model's.
  std::vector<const ValueInfo*> loss_inputs_;
  const ValueInfo* token_input_ = nullptr;  // Of what may be a language model.
  std::vector<int64_t> class_values_;
  Tensor random_key_{DType::Int64, {}};
  Tensor schedule_{DType::Float64, {3}};  // The learning rate, its share of the peak, and the step.
  int64_t all_samples_ = 0;
  bool is_loss_settled_ = false;
  bool has_weighed_ = false;  // In the run in progress.
  std::vector<Tensor> results_, update_results_;
  ProgramCache updates_;      // From `sums`.
  ProgramCache evaluations_;  // With no memory limit.

  // Of the run in progress.
  Feed feed_;
  Tensor next_tokens_;
  Purpose purpose_ = Purpose::Step;
  bool has_loss_ = false, has_made_labels_ = false;
  const Tensors* output_gradients_ = nullptr;
  size_t key_slot_ = 0;  // Then come the schedule, the loss's keys, and the output gradients.
};

/// The members of Counts, and their names among a trainer's sums.
inline constexpr std::array kCounts{std::pair(&LossScaler::Counts::not_finite, "not_finite"),
                                    std::pair(&LossScaler::Counts::upper, "upper"),
                                    std::pair(&LossScaler::Counts::tracked, "tracked")};

/// From a pair in the output Terms. Under label smoothing, labels of no weight still have a loss.
inline double sum_of_term(const double* term) { return term[0] * (term[1] == 0 ? 1 : term[1]); }

inline bool is_gradient_key(std::string_view key) { return key.find("/gradient/") != key.npos; }

/// How the errors for such a loss, and for such gradients, begin.
constexpr std::string_view kUpdatesNotFinite = "the update was not finite";
constexpr std::string_view kLossNotFinite = "the loss is not finite";

}  // namespace onnxgrad
