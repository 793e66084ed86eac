// Building and running a trainer's programs.
#pragma once

#include "data/samples.hpp"
#include "onnxgrad/trainer.hpp"
#include "train/feed.hpp"
#include "train/fit_place.hpp"
#include "train/learning_rate.hpp"
#include "train/loss_scaler.hpp"
#include "train/objective.hpp"
#include "train/replication.hpp"
#include "train/selection.hpp"

namespace onnxgrad {

struct Trainer::State {
  enum class Task : uint8_t { Step, Gradients, Evaluate };
  /// The outputs of each program. Terms has each term's loss and what that is a mean over. Evaluate
  /// may have more, Gradients has one for each trained weight, and a whole Step under a loss scale
  /// says whether it was applied. Among replicas, a Step says which weights have a gradient.
  enum Slot : uint8_t {
    LossValue,
    Terms,
    Predicted,
    Actual,
    FirstGradient = Predicted,
    Applied = Predicted,
    Reached = Predicted
  };

  /// The members that say which weights are trained and stored.
  struct Choice {
    std::vector<const onnx::Weight*> trained;
    std::map<const onnx::Weight*, bool> is_stored;
    std::vector<Grouped> optimizers;
    std::vector<Tensors> optimizer_memory;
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
  std::vector<Tensor>& run(Task task, const Tensors& batch, const Tensors& output_gradients);
  /// Makes an update of the micro-batches so far, if there are any.
  void apply_pending();
  void forget_pending();
  /// And the micro-batches so far.
  void forget_optimizer();
  Choice choice_of(std::vector<const onnx::Weight*> weights,
                   std::map<const onnx::Weight*, bool> stored) const;
  void exchange(Choice& choice) noexcept;
  /// Refuses a trainer that is older than the model's head.
  void check_current() const;
  data::Wanted wanted_data(bool is_training) const;
  int64_t samples_fed() const { return replicas == nullptr ? feed_.samples() : all_samples_; }
  bool is_leader() const { return replicas == nullptr || replicas->rank() == 0; }
  /// Of the last step, with times if `programs` took them.
  std::vector<KernelTime> kernel_times();

  Model owner;
  Model::State& model;
  TrainerOptions options;
  Objective objective;
  std::vector<const onnx::Weight*> trained;
  std::map<const onnx::Weight*, bool> is_stored;  // Where a restored checkpoint has decided it.
  LossScaler scaler;
  LearningRate lr;
  std::vector<Tensors> optimizer_memory;  // For each trained weight.
  /// What micro-batches add up to: "T/gradient/NAME" and "T/weight" for each term T of the loss,
  /// "given/gradient/NAME" for output gradients, and the loss scale's counts.
  Tensors sums;
  int64_t pending = 0;  // The micro-batches in those.
  int64_t steps = 0;
  int64_t steps_remembered = 0;  // Since the optimizer's state was last forgotten.
  int64_t epochs = 0;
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
  void record_update(bool applied);
  /// Raises an error that names the first node whose result is NaN, or else infinite.
  void find_first_fault(const Error& error);

  // In replica_step.cpp.
  void join_replicas();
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
  /// `watch` is shown each node's results, and then there is no backward pass.
  void build(ir::Graph& graph, const ir::Values& inputs,
             const std::function<void(ir::Value)>& watch = nullptr);
  void build_backward(onnx::Lowering& lowering, ir::Values losses, const ir::Values& loss_weights,
                      std::vector<Part> parts, ir::Value schedule);
  void build_sums(const std::vector<Part>& parts, const ir::Values& weights,
                  const LossScaler::Counts& counts);
  void build_shares(std::vector<Part>& parts, ir::Value schedule);
  void build_buckets(const std::vector<Part>& parts, const ir::Values& weights);
  void build_pending_update(ir::Graph& graph, ir::Value schedule);
  void build_update(const ir::Values& weights, ir::Values gradients, ir::Value schedule);
  bool is_frozen(const onnx::NodeProto& node) const;
  std::vector<std::string> outputs_read() const;

  std::vector<Grouped> optimizers_;  // For each trained weight.
  uint64_t heads_;
  std::vector<const ValueInfo*> loss_inputs_;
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
  Task task_ = Task::Step;
  bool has_loss_ = false;
  const Tensors* output_gradients_ = nullptr;
  size_t key_slot_ = 0;  // Then come the schedule, the loss's keys, and the output gradients.
};

/// The members of Counts, and their names among a trainer's sums.
constexpr std::array kCounts{std::pair(&LossScaler::Counts::not_finite, "not_finite"),
                             std::pair(&LossScaler::Counts::upper, "upper"),
                             std::pair(&LossScaler::Counts::tracked, "tracked")};

/// From a pair in the output Terms. Under label smoothing, labels of no weight still have a loss.
inline double sum_of_term(const double* term) { return term[0] * (term[1] == 0 ? 1 : term[1]); }

inline bool is_gradient_key(std::string_view key) { return key.find("/gradient/") != key.npos; }

/// How the error for such a loss begins.
constexpr std::string_view kLossNotFinite = "the loss is not finite";

}  // namespace onnxgrad
