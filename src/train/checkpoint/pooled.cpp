// Joining shards, and adding up micro-batches.
#include "train/checkpoint/pooled.hpp"

#include <set>

#include "core/text.hpp"
#include "train/optimizers/update.hpp"

namespace onnxgrad {
namespace {

Tensors joined_memory(const Trainer::State& state, size_t weight, bool keeps) {
  const Tensors& own = state.optimizer_memory[weight];
  std::string listed;
  for (const auto& entry : own) listed += entry.first + " ";
  std::set<std::string> slots;
  for (std::string theirs : state.replicas->gather("saving the optimizer", listed)) {
    while (!theirs.empty()) slots.insert(take_until(theirs, ' '));
  }
  Tensors all;
  for (const std::string& slot : slots) {
    const Tensor whole = zeros_like(state.trained[weight]->storage());
    if (own.contains(slot)) state.replication->own_piece(weight, whole).copy_from(own.at(slot));
    state.replicas->barrier("saving the optimizer");
    state.replication->start_joining(weight, whole);
    state.replication->exchange.wait_for_gathering();
    if (keeps) all[slot] = whole;
  }
  return all;
}

Tensors added_sums(const Trainer::State& state) {
  std::vector<double> reached = state.replication->reached;
  sum_over(*state.replicas, "saving an update", reached);
  Tensors sums = state.sums;
  for (const std::string& part : state.replication->parts()) {
    for (size_t i = 0; i < reached.size(); ++i) {
      if (reached[i] == 0) sums.erase(gradient_key(part, *state.trained[i]));
    }
  }
  for (auto& [name, sum] : sums) sum_over(*state.replicas, "saving an update", sum = sum.clone());
  return sums;
}

}  // namespace

bool is_spread(const Trainer::State& state) {
  return state.replication && (state.replication->is_sharded() || state.pending > 0);
}

Pooled pooled(const Trainer::State& state, bool keeps) {
  Pooled all{state.optimizer_memory, {}};
  if (state.pending > 0) all.sums = state.replication ? added_sums(state) : state.sums;
  for (size_t i = 0;
       state.replication && state.replication->is_sharded() && i < state.trained.size(); ++i)
    all.optimizer_memory[i] = joined_memory(state, i, keeps);
  return all;
}

}  // namespace onnxgrad
