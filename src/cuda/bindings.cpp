// Placing buffers on the GPU, and transferring inputs and outputs.
#include "cuda/bindings.hpp"

#include <cstring>

#include "core/platform/memory.hpp"

namespace onnxgrad::cuda {
namespace {

constexpr size_t kLargestPacked = 1 << 14;  // In bytes, for constants that share an allocation.

}  // namespace

Bindings::Bindings(Context& context, const Program& program)
    : context_(context),
      program_(program),
      buffers_(program.schedule().buffers),
      addresses_(evidence() + 3) {
  DeviceCopy::sweep();
  std::vector<bool> is_used(buffers_.size()), is_written(buffers_.size());
  for (const ir::Launch& launch : program.schedule().launches) {
    launch.each_read([&](const ir::View& view) { is_used[view.buffer] = true; });
    launch.each_write(
        [&](const ir::View& view) { is_used[view.buffer] = is_written[view.buffer] = true; });
  }
  std::vector<std::pair<int, Tensor>> packed;
  for (int index = ir::kIotaBuffer + 1; index < std::ssize(buffers_); ++index) {
    const ir::Buffer& buffer = buffers_[index];
    const Tensor& tensor = buffer.tensor;
    if (!is_used[index] || buffer.kind == ir::Buffer::Temporary) continue;
    if (buffer.kind == ir::Buffer::Input) {
      inputs_.push_back(index);
    } else if (buffer.kind == ir::Buffer::Output) {
      const ir::Type& type = program.schedule().outputs[buffer.slot];
      outputs_.emplace_back(index, output_bytes_);
      output_bytes_ += aligned(element_count(type.shape) * size_of(type.dtype));
    } else if (buffer.kind == ir::Buffer::Constant && tensor.is_contiguous() &&
               tensor.bytes() <= kLargestPacked) {
      packed.emplace_back(index, tensor);
    } else {
      copied_.push_back(
          {index, DeviceCopy(tensor, buffer.kind == ir::Buffer::State), is_written[index]});
    }
  }
  for (size_t guard = 0; guard < program.guards().size(); ++guard) {
    packed.emplace_back(expectation(guard), program.guards()[guard]);
    evidence_bytes_ = std::max(evidence_bytes_, packed.back().second.bytes());
  }
  pack_constants(packed);
}

void Bindings::pack_constants(const std::vector<std::pair<int, Tensor>>& constants) {
  size_t total = 0;
  for (const auto& entry : constants) total += aligned(entry.second.bytes());
  std::vector<std::byte> all(total);
  constants_ = context_.gpu->allocate(total);
  total = 0;
  for (const auto& [index, tensor] : constants) {
    Tensor(tensor.dtype(), tensor.shape(), tensor.strides(), all.data() + total).copy_from(tensor);
    addresses_[index] = static_cast<std::byte*>(constants_.get()) + total;
    total += aligned(tensor.bytes());
  }
  context_.gpu->upload(constants_.get(), all.data(), total);
}

void Bindings::reserve(GrowableBuffer& room, size_t bytes, bool is_pinned) const {
  if (room.memory && bytes <= room.bytes) return;
  room = {};
  room = {is_pinned ? context_.gpu->allocate_pinned(bytes) : context_.gpu->allocate(bytes), bytes};
}

void Bindings::send(std::span<const Tensor> inputs) {
  size_t total = 0;
  for (const int index : inputs_) total += aligned(inputs[buffers_[index].slot].bytes());
  reserve(context_.pinned_inputs, total, true);
  reserve(context_.staged_inputs, total);
  reserve(context_.inputs, total);
  total = 0;
  std::vector<int> borrowed;
  for (const int index : inputs_) {
    const Tensor& input = inputs[buffers_[index].slot];
    void* const address = DeviceCopy::borrowed(input, *context_.gpu);
    if (address != nullptr) {
      borrowed.push_back(index);
      lenders_move_ = lenders_move_ || lent_.emplace(index, address).first->second != address;
    }
    addresses_[index] = address;
    if (address != nullptr || input.size() == 0) continue;
    std::memcpy(context_.pinned_inputs.start() + total, input.data(), input.bytes());
    addresses_[index] = context_.inputs.start() + total;
    total += aligned(input.bytes());
  }
  context_.gpu->send(context_.inputs.start(), context_.staged_inputs.start(),
                     context_.pinned_inputs.start(), total);
  borrows_ = !borrowed.empty() && !lenders_move_;
  if (borrows_) return;
  for (const int index : borrowed) {
    const size_t bytes = inputs[buffers_[index].slot].bytes();
    std::byte* const copy = context_.inputs.start() + total;
    context_.gpu->copy(copy, std::exchange(addresses_[index], copy), bytes);
    total += aligned(bytes);
  }
}

bool Bindings::bind(std::span<const Tensor> inputs, std::byte* arena) {
  for (const auto& [buffer, offset] : program_.memory_plan().buffers)
    addresses_[buffer] = arena + offset;
  const std::shared_ptr<Queue> queue = context_.gpu;
  for (CopiedTensor& each : copied_)
    addresses_[each.buffer] = each.device_copy.on(queue, each.is_written);
  reserve(context_.pinned_status, sizeof(int32_t), true);
  reserve(context_.outputs, output_bytes_ + evidence_bytes_);
  reserve(context_.pinned_outputs, output_bytes_, true);
  for (const auto& [buffer, offset] : outputs_)
    addresses_[buffer] = context_.outputs.start() + offset;
  addresses_[evidence()] = context_.outputs.start() + output_bytes_;
  // A CUDA graph has these two built in as well, so the comparison below must cover them.
  addresses_[evidence() + 1] = context_.pinned_outputs.start();
  addresses_[evidence() + 2] = arena;
  send(inputs);
  const bool is_same = addresses_ == before_;
  before_ = addresses_;
  return is_same;
}

void Bindings::fetch_outputs() const {
  context_.gpu->fetch(context_.pinned_outputs.start(), context_.outputs.start(), output_bytes_);
}

void Bindings::deliver(std::span<const Tensor> outputs) const {
  for (const auto& [buffer, offset] : outputs_) {
    const Tensor& output = outputs[buffers_[buffer].slot];
    std::memcpy(output.data(), context_.pinned_outputs.start() + offset, output.bytes());
  }
}

}  // namespace onnxgrad::cuda
