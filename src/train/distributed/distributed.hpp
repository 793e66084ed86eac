// Data-parallel training: each replica runs the whole model on its own part of each batch.
//
// Every step runs as gradient accumulation does, in two programs. The first fills the gradient
// buckets, and starts the all-reduce of each while the backward pass goes on. The second, which is
// the same on all replicas, updates the weights from the buckets.
#pragma once

#include "train/distributed/replication.hpp"
#include "train/step/strategy.hpp"

namespace onnxgrad {

class Distributed : public Strategy {
 public:
  Distributed(Trainer::State& state, Replicas& replicas) : Strategy(state), replicas_(replicas) {}

  int rank() const override { return replicas_.rank(); }
  int size() const override { return replicas_.size(); }

  bool was_interrupted() const override { return replicas_.were_interrupted(); }
  std::vector<std::string> gather(std::string_view purpose, std::string_view text) override {
    return replicas_.gather(purpose, text);
  }
  void sum(std::string_view purpose, std::vector<double>& numbers) override {
    sum_over(replicas_, purpose, numbers);
  }
  FileContents broadcast(std::string_view purpose, FileContents given, std::string& room) override;
  void check_same(const std::function<Config()>& make) override {
    check_same_config(replicas_, make());
  }

  void join() override;
  void leave() override;
  void shard_weights() override;
  size_t bytes_in_flight() const override;
  void follow_model() override { is_loss_settled_ = false; }
  /// An empty batch contributes nothing. An evaluation gives this replica's own results, or none
  /// for an empty batch. A step, or a run for gradients, gives results over all replicas.
  void run(const Tensors& batch) override;
  int64_t samples() const override { return all_samples_; }
  void apply_pending() override { update(false); }
  void forget_pending() override;

  uint64_t revision() const override { return replication_ ? replication_->parts().size() : 0; }
  void weigh_parts(std::vector<GradientPart>& parts, ir::Value schedule) override;
  void accumulate_gradients(const std::vector<GradientPart>& parts,
                            const ir::Values& weights) override;
  std::map<std::string, ir::Value> take_sums(ir::Graph& graph) override;
  bool is_sharded() const override { return replication_ && replication_->is_sharded(); }
  Tensor own_piece(size_t weight, const Tensor& whole) const override {
    return replication_->own_piece(weight, whole);
  }
  ir::Value sum_over_shards(ir::Value number, ir::Value schedule) override;
  /// Makes the count the update's second output, since the shards' counts must be added up first.
  void count_nonfinite(ir::Value elements) override { elements.graph().output(elements); }

  bool is_spread() const override;
  GatheredState gathered_state(bool keeps) override;
  void expect_sums(const std::vector<std::string>& keys) override;
  void restored_sums(const std::vector<std::string>& keys) override;

 private:
  void run_together(std::string_view purpose, const std::function<void()>& work) override {
    replicas_.together(purpose, work);
  }

  /// Gives all replicas rank 0's weights.
  void copy_weights();
  /// Feeds the batch unless it is empty, and all-reduces the sample counts. Returns this replica's.
  int64_t feed_batch(const Tensors& batch);
  /// All-reduces the denominator of each loss term's mean, such as its count of valid labels. Only
  /// after that may gradient buckets be sent.
  void weigh(const Tensor& weights);
  /// A replica without samples runs no program, but must still take part in `weigh`.
  void run_or_stand_by(int64_t samples);
  /// Fails if the automatic loss has become a different loss on different replicas.
  void compare_losses();
  /// All-reduces the loss and its terms in the runner's results. `more` is summed in the same
  /// collective, and returned.
  std::vector<double> pool_losses(bool has_run, std::vector<double> more);
  void step(int64_t samples);
  void gradients(int64_t samples);
  /// Unless `is_exchanged`, the buckets are yet to be summed, as at an epoch's end.
  void update(bool is_exchanged);
  Tensors joined_memory(size_t weight, bool keeps);
  Tensors added_sums(bool keeps);
  /// Keeps a tensor that is joined for a checkpoint in memory only if there is room.
  void put_aside(const Tensor& whole) const;

  Replicas& replicas_;
  std::optional<Replication> replication_;  // From `join` until the trained weights change.
  int64_t all_samples_ = 0;
  bool is_loss_settled_ = false;
  bool has_weighed_ = false;  // In the run in progress.
};

}  // namespace onnxgrad
