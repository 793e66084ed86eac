// Packs weights into gradient buckets in the reverse order of their first use, which is the order
// in which the backward pass fills them.
#include "train/distributed/replication.hpp"

#include <algorithm>
#include <numeric>

#include "core/narrow.hpp"
#include "core/paging.hpp"
#include "train/optimizers/update.hpp"

namespace onnxgrad {
namespace {

constexpr int64_t kBucketSize = 1 << 20, kCacheLine = 16;  // In elements.

}  // namespace

Replication::Replication(Replicas& all, std::unique_ptr<Links> links, const onnx::GraphProto& graph,
                         const std::vector<const onnx::Weight*>& trained,
                         const TrainerOptions& options)
    : replicas(all),
      exchange(all,
               options.shard_weights     ? Exchange::Others::Cleared
               : options.shard_optimizer ? Exchange::Others::Left
                                         : Exchange::Others::Gathered,
               std::move(links)),
      reached(trained.size()),
      trained_(trained),
      is_sharded_(options.shard_optimizer),
      edges_(trained.size()) {
  fill_buckets(graph);
  choose_owners(is_sharded_ && optimizer_kind(options.optimizer->name).traits.needs_whole_tensors);
}

void Replication::fill_buckets(const onnx::GraphProto& graph) {
  std::map<std::string_view, size_t> first_use;
  onnx::each_node(graph, [&](const onnx::NodeProto& node) {
    for (const std::string& name : node.inputs) first_use.emplace(name, first_use.size());
  });
  std::vector<size_t> order(trained_.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater<>(),
                           [&](size_t weight) { return first_use[trained_[weight]->name]; });
  int64_t total = 0;
  for (const onnx::Weight* weight : trained_) total += weight->storage().size();
  // Some optimizers need each bucket on one replica, so make several buckets for each replica.
  const int64_t limit = std::min(kBucketSize, total / (4 * replicas.size()));
  for (const size_t weight : order) {
    const Tensor& storage = trained_[weight]->storage();
    if (buckets_.empty() || buckets_.back().dtype != wide(storage.dtype()) ||
        (buckets_.back().size > 0 && buckets_.back().size + storage.size() > limit))
      buckets_.push_back({wide(storage.dtype())});
    buckets_.back().members.emplace_back(weight, buckets_.back().size);
    buckets_.back().size += round_up(std::max<int64_t>(storage.size(), 1), kCacheLine);
  }
}

void Replication::choose_owners(bool by_whole_tensors) {
  std::vector<int64_t> loads(replicas.size());
  for (Bucket& bucket : buckets_) {
    bucket.edges = even_edges(bucket.size, replicas.size());
    if (by_whole_tensors) {
      const auto owner = std::ranges::min_element(loads) - loads.begin();
      loads[owner] += bucket.size;
      for (int replica = 0; replica <= replicas.size(); ++replica)
        bucket.edges[replica] = replica <= owner ? 0 : bucket.size;
    }
    for (const auto& [weight, start] : bucket.members) {
      for (const int64_t edge : bucket.edges)
        edges_[weight].push_back(
            std::clamp<int64_t>(edge - start, 0, trained_[weight]->storage().size()));
    }
  }
}

void Replication::add_part(const std::string& part, Tensors& sums) {
  if (contains(parts_, part)) return;
  std::vector<Tensor> memory;
  for (const Bucket& bucket : buckets_)
    memory.push_back(Tensor::zeros(bucket.dtype, {bucket.size}));
  for (size_t i = 0; i < buckets_.size(); ++i) {
    exchange.add(memory[i], buckets_[i].edges);
    for (const auto& [weight, start] : buckets_[i].members) {
      const Tensor& like = trained_[weight]->storage();
      sums[gradient_key(part, *trained_[weight])] =
          memory[i].view(like.shape(), like.strides(), start);
    }
  }
  parts_.push_back(part);
}

void Replication::add_sends(const std::string& part, const ir::Values& states) {
  auto number =
      static_cast<int>((std::ranges::find(parts_, part) - parts_.begin()) * buckets_.size());
  for (const Bucket& bucket : buckets_) {
    ir::Values members;
    for (const auto& member : bucket.members) members.push_back(states[member.first]);
    members[0].graph().add(ir::Op::Send, members, {}, ir::GradientBucket{&exchange, number++});
  }
}

Tensor Replication::own_piece(size_t weight, const Tensor& whole) const {
  const int64_t start = edges_[weight][replicas.rank()], end = edges_[weight][replicas.rank() + 1];
  if (!is_sharded_) return whole;
  if (start == end && whole.size() > 0) return {};
  const Tensor piece = end - start == whole.size() ? whole : whole.view({end - start}, {1}, start);
  return Pageable::home_of(whole) == Pageable::Replicas ? without_paging(piece) : piece;
}

size_t Replication::largest_bucket_bytes() const {
  size_t largest = 0;
  for (const Bucket& bucket : buckets_)
    largest = std::max(largest, bucket.size * size_of(bucket.dtype));
  return largest;
}

void Replication::start_joining(size_t weight, const Tensor& whole) const {
  exchange.start_gathering(whole, edges_[weight]);
}

}  // namespace onnxgrad
