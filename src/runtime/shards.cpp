// A replica's own range stays where it is within the tensor, and the pages around it come and go.
#include "runtime/shards.hpp"

#include "core/paging.hpp"

namespace onnxgrad {
namespace {

class AmongReplicas : public Pageable::Store {
 public:
  AmongReplicas(Replicas& replicas, int key, Edges edges, size_t element_bytes)
      : replicas_(replicas), key_(key), edges_(std::move(edges)), element_bytes_(element_bytes) {}

  Pageable::Home home() const override { return Pageable::Replicas; }
  const Edges& edges() const { return edges_; }

  void offer(Bytes memory) const {
    const int own = replicas_.rank();
    replicas_.transport().offer(key_, range(memory, own, own + 1).data(), count_of(own),
                                element_bytes_);
    use_small_pages(range(memory, own, own + 1));
  }

  void prefetch(Bytes memory) override {
    const std::unique_lock lock = replicas_.take_transport();
    allow_pages(memory);
    for (int other = 0; other < replicas_.size(); ++other) {
      if (other == replicas_.rank() || count_of(other) == 0) continue;
      ticket_ = replicas_.transport().fetch(other, key_, range(memory, other, other + 1).data(),
                                            count_of(other), element_bytes_);
    }
  }

  void poll() override {
    const std::unique_lock lock = replicas_.take_transport();
    replicas_.transport().has_arrived(ticket_);
  }

  void load(Bytes memory, bool /*will_write*/) override {
    const std::unique_lock lock = replicas_.take_transport();
    if (ticket_ == 0) prefetch(memory);
    wait();
  }

  void drop(Bytes memory) override {
    wait();
    discard_pages(range(memory, 0, replicas_.rank()));
    discard_pages(range(memory, replicas_.rank() + 1, replicas_.size()));
  }

 private:
  int count_of(int replica) const {
    return static_cast<int>(edges_[replica + 1] - edges_[replica]);
  }
  /// What the replicas from `first` up to `end` own.
  Bytes range(Bytes memory, int first, int end) const {
    return memory.subspan(edges_[first] * element_bytes_,
                          (edges_[end] - edges_[first]) * element_bytes_);
  }
  void wait() {
    if (ticket_ > 0)
      replicas_.wait_until([&] { return replicas_.transport().has_arrived(ticket_); });
    ticket_ = 0;
  }

  Replicas& replicas_;
  int key_;
  Edges edges_;
  size_t element_bytes_;
  uint64_t ticket_ = 0;  // Of the last fetch that is under way.
};

/// All that this replica has offered, by key. Another may need it after this one has let it go,
/// even at the process's exit.
std::vector<std::shared_ptr<Pageable>>& offered() {
  static auto* const all = new std::vector<std::shared_ptr<Pageable>>;
  return *all;
}

void free_what_none_holds(Replicas& replicas) {
  std::string own;
  for (const std::shared_ptr<Pageable>& each : offered()) own += each.use_count() > 1 ? '1' : '0';
  const std::vector<std::string> all = replicas.gather("sharding the weights", own);
  for (size_t key = 0; key < own.size(); ++key) {
    if (std::ranges::all_of(all, [&](const std::string& held) { return held[key] == '0'; }))
      offered()[key].reset();
  }
}

}  // namespace

bool shard(Replicas& replicas, const std::vector<std::pair<Tensor, Edges>>& tensors) {
  bool has_changed = false;
  for (const auto& [tensor, edges] : tensors) {
    const std::shared_ptr<Pageable> pageable = Pageable::of(tensor);
    if (!pageable) continue;
    const auto* old = dynamic_cast<const AmongReplicas*>(pageable->store());
    if (old != nullptr && old->edges() == edges) continue;
    if (!std::exchange(has_changed, true)) free_what_none_holds(replicas);
    const Pin pin(pageable);
    pin.load(false);
    auto store = std::make_unique<AmongReplicas>(replicas, static_cast<int>(offered().size()),
                                                 edges, size_of(tensor.dtype()));
    // After the barrier, the others may ask for the new range, and no longer for any old one.
    store->offer(pageable->memory());
    replicas.barrier("sharding a weight");
    std::ranges::replace(offered(), pageable, nullptr);
    offered().push_back(pageable);
    pageable->move_to(std::move(store));
  }
  return has_changed;
}

}  // namespace onnxgrad
