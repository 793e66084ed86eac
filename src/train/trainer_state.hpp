// Building and running a trainer's programs.
#pragma once

#include "onnxgrad/trainer.hpp"
#include "train/feed.hpp"
#include "train/loss_scaler.hpp"
#include "train/objective.hpp"

namespace onnxgrad {

struct Trainer::State {
  enum class Task : uint8_t { Step, Gradients, Evaluate };
  /// The outputs of each program. Evaluate has more, Gradients has one for each trained weight,
  /// and a Step under a loss scale says whether it was applied.
  enum Slot : uint8_t {
    LossValue,
    LossWeight,
    Correct,
    Counted,
    FirstGradient = Correct,
    Applied = Correct
  };

  State(const Model& handle, const TrainerOptions& given);

  /// The results are valid until the next run. The caller holds the model's mutex.
  std::vector<Tensor>& run(Task task, const Tensors& batch, const Tensors& output_gradients);
  /// The keys that a batch may need.
  std::vector<std::string> batch_keys() const;

  Model owner;
  Model::State& model;
  TrainerOptions options;
  Objective objective;
  std::vector<const onnx::Weight*> trained;
  LossScaler scaler;
  std::vector<Tensors> optimizer_memory;  // For each trained weight.
  int64_t steps = 0;
  int64_t steps_remembered = 0;  // Since the optimizer's state was last forgotten.
  uint64_t epochs = 0;
  ProgramCache programs;

 private:
  void build(ir::Graph& graph, const ir::Values& inputs);
  void build_backward(onnx::Lowering& lowering, const Score& score, std::vector<ir::Seed> seeds,
                      const ir::Values& inputs);
  void build_update(const ir::Values& weights, const ir::Values& gradients, ir::Value schedule);
  bool is_frozen(const onnx::NodeProto& node) const;

  std::vector<const ValueInfo*> loss_inputs_;
  Tensor random_key_{DType::Int64, {}};
  Tensor schedule_{DType::Float64, {2}};  // The learning rate, and the number of the step.
  std::vector<Tensor> results_;

  // Of the run in progress.
  Feed feed_;
  Task task_ = Task::Step;
  bool has_loss_ = false;
  const Tensors* output_gradients_ = nullptr;
  size_t key_slot_ = 0;  // Then come the schedule, any labels, and the output gradients.
};

}  // namespace onnxgrad
