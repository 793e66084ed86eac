// All that differs between single-process and data-parallel training. This base class is the
// single-process case, in which each collective is trivial. distributed/distributed.cpp overrides
// it, so the rest of the trainer never asks which it has.
#pragma once

#include "core/platform/files.hpp"
#include "train/distributed/config_check.hpp"
#include "train/step/accumulator.hpp"

namespace onnxgrad {

/// The state that may be spread over replicas, as one process would have it.
struct GatheredState {
  std::vector<Tensors> optimizer_memory;
  Tensors sums;  // Empty unless an update is part way.
};

struct FileContents {
  std::string_view bytes{};
  std::shared_ptr<const MappedFile> file{};  // Null unless they are mapped.
};

class Strategy {
 public:
  explicit Strategy(Trainer::State& state) : state_(state) {}
  virtual ~Strategy() = default;

  virtual int rank() const { return 0; }
  virtual int size() const { return 1; }
  bool is_leader() const { return rank() == 0; }

  // Collectives, which all replicas call in the same order. `purpose` is a tag that they compare
  // first, so a mismatch is an error and not a deadlock.

  /// If `work` raises on one replica, this raises on all. The other collectives are for use within
  /// it.
  template <class Work>
  void together(std::string_view purpose, const Work& work) {
    run_together(purpose, std::cref(work));  // A reference needs no allocation.
  }
  /// Whether the last failure was only an interruption, such as Ctrl-C, on another replica.
  virtual bool was_interrupted() const { return false; }
  /// All-gather: each replica's text.
  virtual std::vector<std::string> gather(std::string_view /*purpose*/, std::string_view text) {
    return {std::string(text)};
  }
  /// All-reduce.
  virtual void sum(std::string_view /*purpose*/, std::vector<double>& /*numbers*/) {}
  /// Returns rank 0's contents. On other ranks, they lie in `room`, or in a scratch file.
  virtual FileContents broadcast(std::string_view /*purpose*/, FileContents given,
                                 std::string& /*room*/) {
    return given;
  }
  /// Refuses a config that is not the same on all. `make` is called only if there are others.
  virtual void check_same(const std::function<Config()>& /*make*/) {}

  // Steps.

  /// Sets up the exchange for the weights that are trained, unless that is done. `leave` undoes it.
  virtual void join() {}
  virtual void leave() {}
  /// Leaves each replica only its piece of the trained weights, if the options ask for that.
  virtual void shard_weights() {}
  /// The most memory that a step takes for what is on its way to or from other replicas.
  virtual size_t bytes_in_flight() const { return 0; }
  /// Called when the objective has been rebuilt, so that an automatic loss is undecided again.
  virtual void follow_model() {}
  /// Runs a batch for the purpose given to `state.inputs.begin`. The results are in `state.runner`.
  virtual void run(const Tensors& batch);
  /// The samples in the last batch, over all replicas.
  virtual int64_t samples() const;
  /// Makes an update of the micro-batches so far, of which there must be some.
  virtual void apply_pending();
  virtual void forget_pending();

  // What a step's graph needs.

  /// Changes when a step's graph does, for a reason of the strategy's own.
  virtual uint64_t revision() const { return 0; }
  /// May rescale the seeds, so that each term of the loss is a mean over all replicas' labels.
  virtual void weigh_parts(std::vector<GradientPart>& /*parts*/, ir::Value /*schedule*/) {}
  /// Adds the parts' gradients to the accumulator's sums. `weights` are the trained ones' states.
  virtual void accumulate_gradients(const std::vector<GradientPart>& parts,
                                    const ir::Values& weights);
  /// The sums that an update reads, by key. They are cleared for the next.
  virtual std::map<std::string, ir::Value> take_sums(ir::Graph& graph);
  /// Whether each replica keeps the optimizer's state of only a piece of the weights, as in ZeRO
  /// stage 1.
  virtual bool is_sharded() const { return false; }
  /// The piece that this replica updates of `whole`, which is laid out like the weight: all of it,
  /// a flat range, or an undefined tensor for none.
  virtual Tensor own_piece(size_t /*weight*/, const Tensor& whole) const { return whole; }
  virtual ir::Value sum_over_shards(ir::Value number, ir::Value /*schedule*/) { return number; }
  /// Adds to the update's graph the handling of `elements`, its count of non-finite elements.
  virtual void count_nonfinite(ir::Value elements);

  // Checkpoints.

  /// Whether rank 0 lacks some of the state, so that all must take part in saving.
  virtual bool is_spread() const { return false; }
  /// Collects the state for a checkpoint. If it is spread, this is a collective, and only a replica
  /// that passes `keeps` gets the result.
  virtual GatheredState gathered_state(bool keeps);
  /// Makes room for a checkpoint's sums of these keys, or refuses them.
  virtual void expect_sums(const std::vector<std::string>& /*keys*/) {}
  /// Called once the checkpoint's sums of these keys are in the accumulator.
  virtual void restored_sums(const std::vector<std::string>& /*keys*/) {}

 protected:
  virtual void run_together(std::string_view /*purpose*/, const std::function<void()>& work) {
    work();
  }

  Trainer::State& state_;
};

class Replicas;
std::unique_ptr<Strategy> distributed_strategy(Trainer::State& state, Replicas& replicas);

}  // namespace onnxgrad
