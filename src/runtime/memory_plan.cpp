// Lifetimes, in-place reuse, and placement from the largest block down.
#include "runtime/memory_plan.hpp"

#include <numeric>

#include "core/memory.hpp"

namespace onnxgrad {
namespace {

using ir::Op;
using ir::Step;
using ir::View;

/// Memory that is held from one step to another, both included.
struct Block {
  size_t bytes;
  int first, last;
  size_t offset = 0;
};

bool same_walk(const View& a, const View& b) {
  return a.offset == b.offset && size_of(a.dtype) == size_of(b.dtype) && a.shape == b.shape &&
         a.strides == b.strides;
}

/// Whether the step reads `operand` only in step with its writing of `result`.
bool reads_in_step(const Step& step, const View& operand, const View& result) {
  int reads = 0;
  step.each_read([&](const View& view) { reads += view.buffer == operand.buffer ? 1 : 0; });
  if (reads != 1 || !same_walk(operand, result)) return false;
  if (contains(step.expression.loads, operand)) {
    return result.is_plain() && !contains(step.outputs, result);
  }
  const bool by_rows = step.op == Op::Softmax || step.op == Op::LogSoftmax ||
                       step.op == Op::Recurrence || step.op == Op::RecurrenceGrad;
  return by_rows && &operand == step.inputs.data();
}

/// At any step, the blocks that are held past their end have at most `slack` bytes.
void linger(std::vector<Block>& blocks, int step_count, size_t slack) {
  std::vector<size_t> freed(step_count + 1);  // Before each step.
  for (const Block& block : blocks) freed[block.last + 1] += block.bytes;
  std::partial_sum(freed.begin(), freed.end(), freed.begin());
  for (Block& block : blocks) {
    const auto beyond = std::ranges::upper_bound(freed, freed[block.last] + slack);
    block.last = static_cast<int>(beyond - freed.begin()) - 1;
  }
}

size_t place(std::vector<Block>& blocks) {
  std::vector<Block*> waiting;
  for (Block& block : blocks) waiting.push_back(&block);
  std::ranges::stable_sort(waiting, std::greater<>(), &Block::bytes);
  std::vector<Block> placed;  // By offset.
  size_t total = 0;
  for (Block* block : waiting) {
    if (block->bytes == 0) break;
    for (const Block& other : placed) {
      if (other.offset >= block->offset + block->bytes) break;
      if (other.first <= block->last && block->first <= other.last) {
        block->offset = std::max(block->offset, other.offset + other.bytes);
      }
    }
    placed.insert(std::ranges::upper_bound(placed, block->offset, {}, &Block::offset), *block);
    total = std::max(total, block->offset + block->bytes);
  }
  return total;
}

}  // namespace

MemoryPlan plan_memory(const ir::Schedule& schedule, const std::vector<size_t>& scratch_bytes,
                       bool in_place, size_t slack) {
  const auto step_count = static_cast<int>(schedule.steps.size());
  std::vector<int> last_use(schedule.buffers.size());
  std::vector<Block> blocks;
  for (int index = 0; index < step_count; ++index) {
    const auto use = [&](const View& view) { last_use[view.buffer] = index; };
    schedule.steps[index].each_read(use);
    schedule.steps[index].each_write(use);
    blocks.push_back({aligned(scratch_bytes[index]), index, index});
  }

  std::vector<int> block_of(schedule.buffers.size(), -1);
  for (int index = 0; index < step_count; ++index) {
    const Step& step = schedule.steps[index];
    step.each_write([&](const View& result) {
      const ir::Buffer& buffer = schedule.buffers[result.buffer];
      int& block = block_of[result.buffer];
      if (buffer.kind != ir::Buffer::Temporary || block >= 0) return;
      step.each_read([&](const View& operand) {
        const int dying = block_of[operand.buffer];
        if (in_place && block < 0 && dying >= 0 && last_use[operand.buffer] == index &&
            schedule.buffers[operand.buffer].bytes == buffer.bytes &&
            reads_in_step(step, operand, result)) {
          block = dying;
          last_use[operand.buffer] = -1;  // It can be taken over only once.
        }
      });
      if (block < 0) {
        block = static_cast<int>(blocks.size());
        blocks.push_back({aligned(buffer.bytes), index, index});
      }
      blocks[block].last = last_use[result.buffer];
    });
  }

  MemoryPlan plan;
  plan.held.resize(step_count + 1);
  for (const Block& block : blocks) {
    plan.held[block.first] += block.bytes;
    plan.held[std::max(block.first, block.last) + 1] -= block.bytes;
  }
  std::partial_sum(plan.held.begin(), plan.held.end(), plan.held.begin());
  plan.held.pop_back();
  if (slack > 0 && step_count > 0)
    linger(blocks, step_count, std::clamp(std::ranges::max(plan.held), slack / 16, slack));
  plan.bytes = place(blocks);
  for (int index = 0; index < step_count; ++index) plan.scratch.push_back(blocks[index].offset);
  for (int buffer = 0; buffer < std::ssize(block_of); ++buffer) {
    if (block_of[buffer] >= 0) plan.buffers.emplace_back(buffer, blocks[block_of[buffer]].offset);
  }
  return plan;
}

}  // namespace onnxgrad
