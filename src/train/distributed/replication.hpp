// Where a trainer's gradients lie for their exchange, and which replica updates which part of them.
#pragma once

#include "graph/graph.hpp"
#include "onnx/parameters/weights.hpp"
#include "onnxgrad/trainer.hpp"
#include "runtime/exchange.hpp"
#include "train/step/accumulator.hpp"

namespace onnxgrad {

/// It follows from the model alone, so it is the same whatever shapes and branches a replica sees.
/// A weight is an index into `trained`.
class Replication {
 public:
  Replication(Replicas& all, std::unique_ptr<Links> links, const onnx::GraphProto& graph,
              const std::vector<const onnx::Weight*>& trained, const TrainerOptions& options);

  /// Puts in `sums` the gradients of one part of the loss, unless they are there.
  void add_part(const std::string& part, Tensors& sums);
  const std::vector<std::string>& parts() const { return parts_; }
  /// Sends each bucket of `part` once its `states`, one for each weight, are assigned.
  void add_sends(const std::string& part, const ir::Values& states);

  bool is_sharded() const { return is_sharded_; }
  /// What this replica updates of a tensor that is like the weight: all, a flat part, or undefined.
  Tensor own_piece(size_t weight, const Tensor& whole) const;
  /// Starts to fill `whole` with the others' pieces.
  void start_joining(size_t weight, const Tensor& whole) const;

  Replicas& replicas;
  Exchange exchange;
  /// For each weight, whether it has had a gradient since the last update.
  std::vector<double> reached;

 private:
  struct Bucket {
    DType dtype;
    int64_t size = 0;
    std::vector<std::pair<size_t, int64_t>> members{};  // Each weight, and where it starts.
    Edges edges{};
  };

  void fill_buckets(const onnx::GraphProto& graph);
  void choose_owners(bool by_whole_tensors);

  const std::vector<const onnx::Weight*>& trained_;
  bool is_sharded_;
  std::vector<Bucket> buckets_;
  std::vector<Edges> edges_;  // For each weight.
  std::vector<std::string> parts_;
};

}  // namespace onnxgrad
