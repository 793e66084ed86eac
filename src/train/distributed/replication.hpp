// The layout of the gradient buckets for the all-reduce, and which replica owns which range of
// each. With a sharded optimizer (ZeRO stage 1), a replica updates only the ranges that it owns.
#pragma once

#include "graph/graph.hpp"
#include "onnx/parameters/weights.hpp"
#include "onnxgrad/trainer.hpp"
#include "runtime/exchange.hpp"
#include "train/step/accumulator.hpp"

namespace onnxgrad {

/// The layout follows from the model alone, so it is the same whatever shapes and branches a
/// replica sees. Each `weight` argument is an index into `trained`.
class Replication {
 public:
  Replication(Replicas& all, std::unique_ptr<Links> links, const onnx::GraphProto& graph,
              const std::vector<const onnx::Weight*>& trained, const TrainerOptions& options);

  /// Allocates the buckets for one GradientPart, unless it has them, and puts a view of each
  /// weight's gradient in `sums`.
  void add_part(const std::string& part, Tensors& sums);
  const std::vector<std::string>& parts() const { return parts_; }
  /// Sends each bucket of `part` once its `states`, one for each weight, are assigned.
  void add_sends(const std::string& part, const ir::Values& states);

  bool is_sharded() const { return is_sharded_; }
  /// The piece that this replica updates of `whole`, which is laid out like the weight: all of it,
  /// a flat range, or an undefined tensor for none.
  Tensor own_piece(size_t weight, const Tensor& whole) const;
  /// Where each replica's piece of a weight starts, and where the last ends.
  const Edges& edges_of(size_t weight) const { return edges_[weight]; }
  size_t largest_bucket_bytes() const;
  /// Starts the all-gather that fills `whole` with the other replicas' pieces.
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
  std::vector<Edges> edges_;  // For each weight, the bounds of the replicas' pieces.
  std::vector<std::string> parts_;
};

}  // namespace onnxgrad
