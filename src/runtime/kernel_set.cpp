// A launch's buffers are renumbered in order of appearance, so that equivalent launches are equal.
#include "runtime/kernel_set.hpp"

#include "core/random.hpp"

namespace onnxgrad {

Call KernelSet::prepare(const ir::Launch& launch, const Device& device, int workers) {
  Call call{nullptr, {ir::kIotaBuffer}};
  ir::Launch own = launch;
  uint64_t hash = random_bits(static_cast<uint64_t>(launch.op), launch.expression.code.size());
  const auto renumber = [&](ir::View& view) {
    if (!contains(call.buffers, view.buffer)) call.buffers.push_back(view.buffer);
    view.buffer =
        static_cast<int>(std::ranges::find(call.buffers, view.buffer) - call.buffers.begin());
    hash = random_bits(hash + view.offset, view.size());
  };
  own.each_read(renumber);
  std::ranges::for_each(own.outputs, renumber);
  for (ir::Store& store : own.expression.stores) renumber(store.view);
  for (ir::OverflowCount& overflow_count : own.expression.overflow_counts)
    renumber(overflow_count.view);
  own.product.buffer = -1;

  for (auto [found, end] = by_hash_.equal_range(hash); found != end; ++found) {
    const ir::Launch& other = found->second->launch;
    if (other.op == own.op && other.commits == own.commits && other.attributes == own.attributes &&
        other.inputs == own.inputs && other.outputs == own.outputs &&
        other.product == own.product && other.expression == own.expression &&
        other.prologue == own.prologue) {
      call.kernel = found->second->kernel.get();
      return call;
    }
  }
  Entry& entry = entries_.emplace_back(Entry{std::move(own), nullptr});
  entry.kernel = device.prepare(entry.launch, workers);
  by_hash_.emplace(hash, &entry);
  call.kernel = entry.kernel.get();
  return call;
}

}  // namespace onnxgrad
