// A checkpoint is the same as one process would write. So saving joins the shards of the
// optimizer's state and adds up the micro-batches, and restoring gives each sum to one replica
// alone.
#include <set>

#include "core/paging.hpp"
#include "core/text.hpp"
#include "train/distributed/distributed.hpp"
#include "train/optimizers/update.hpp"
#include "train/trainer_state.hpp"

namespace onnxgrad {

void Distributed::put_aside(const Tensor& whole) const {
  const std::shared_ptr<Pageable> pageable = Pageable::of(whole);
  if (pageable && (state_.options.shard_weights ||
                   std::cmp_less(spare_memory(state_.options.max_memory), 3 * whole.bytes())))
    pageable->move_to_scratch_file();
}

Tensors Distributed::joined_memory(size_t weight, bool keeps) {
  const Tensors& own = state_.optimizer_memory[weight];
  std::string listed;
  for (const auto& entry : own) listed += entry.first + " ";
  std::set<std::string> slots;
  for (std::string theirs : replicas_.gather("saving the optimizer", listed)) {
    while (!theirs.empty()) slots.insert(take_until(theirs, ' '));
  }
  Tensors all;
  for (const std::string& slot : slots) {
    const Tensor& like = state_.trained[weight]->storage();
    const Tensor whole = zeros_like(like, state_.memory_type(like.dtype()));
    if (own.contains(slot)) replication_->own_piece(weight, whole).copy_from(own.at(slot));
    replicas_.barrier("saving the optimizer");
    replication_->start_joining(weight, whole);
    replication_->exchange.wait_for_gathering();
    if (keeps) put_aside(all[slot] = whole);
  }
  return all;
}

Tensors Distributed::added_sums(bool keeps) {
  std::vector<double> reached = replication_->reached;
  sum_over(replicas_, "saving an update", reached);
  Tensors sums = state_.accumulator.sums;
  for (const std::string& part : replication_->parts()) {
    for (size_t i = 0; i < reached.size(); ++i) {
      if (reached[i] == 0) sums.erase(gradient_key(part, *state_.trained[i]));
    }
  }
  for (auto& [name, sum] : sums) {
    const Tensor total = zeros_like(sum, sum.dtype());
    total.copy_from(sum);
    sum_over(replicas_, "saving an update", total);
    if (keeps) put_aside(sum = total);
  }
  return sums;
}

bool Distributed::is_spread() const {
  return is_sharded() || (replication_ && state_.accumulator.pending > 0);
}

GatheredState Distributed::gathered_state(bool keeps) {
  GatheredState all{state_.optimizer_memory, {}};
  if (state_.accumulator.pending > 0) all.sums = added_sums(keeps);
  for (size_t i = 0; is_sharded() && i < state_.trained.size(); ++i)
    all.optimizer_memory[i] = joined_memory(i, keeps);
  return all;
}

void Distributed::expect_sums(const std::vector<std::string>& keys) {
  for (const std::string& key : keys) {
    if (key.starts_with("given/")) replication_->add_part("given", state_.accumulator.sums);
    if (!state_.accumulator.sums.contains(key))
      fail("it is part way through an update with another loss or loss scale");
  }
}

void Distributed::restored_sums(const std::vector<std::string>& keys) {
  const std::set<std::string> held(keys.begin(), keys.end());
  for (size_t i = 0; i < state_.trained.size() && is_leader(); ++i) {
    for (const std::string& part : replication_->parts())
      replication_->reached[i] += held.contains(gradient_key(part, *state_.trained[i])) ? 1 : 0;
  }
}

}  // namespace onnxgrad
