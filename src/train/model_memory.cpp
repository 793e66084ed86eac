// The members of Model::State that decide how and where its weights are held.
#include "core/narrow.hpp"
#include "core/paging.hpp"
#include "onnx/parameters/parameter_rules.hpp"
#include "runtime/replicas.hpp"
#include "train/model_state.hpp"

namespace onnxgrad {

void Model::State::store_as(const onnx::Weight& weight, DType dtype, MaxMemory max_memory) {
  if (weight.storage().dtype() == dtype) return;
  ++edits;
  programs.expect_revision(revision());  // They would keep the old memory.
  weights.store_as(weight, dtype, max_memory);
}

const Tensor& Model::State::storage_for(const onnx::Weight& weight, const Tensor& value,
                                        MaxMemory max_memory) {
  if (const DType own = weight.storage().dtype(); own != value.dtype())
    store_as(weight, wide(own), max_memory);
  return weight.storage();
}

void Model::State::overwrite(const std::function<void()>& work) const {
  Replicas* const replicas = sharded_among;
  if (replicas == nullptr) return work();
  replicas->together("setting sharded weights", [&] {
    replicas->barrier("setting sharded weights");
    work();
    Pin::release_recent();
  });
}

std::vector<Tensor> Model::State::stored_tensors() const {
  std::vector<Tensor> tensors;
  for (const onnx::Candidate& each : onnx::list_constants(proto.graph))
    tensors.push_back(each.proto->tensor);
  return tensors;
}

void Model::State::make_room_for_writing(const MemoryBound& bound) {
  int64_t largest = 0;
  for (const Tensor& tensor : stored_tensors()) {
    if (Pageable::of(tensor))
      largest =
          std::max(largest, tensor.size() * static_cast<int64_t>(size_of(wide(tensor.dtype()))));
  }
  // Two tensors may be loaded, and one converted.
  if (!gpu) set_aside(bound, 3 * largest, arena);
}

}  // namespace onnxgrad
