// Memory is measured and not counted, so that all that the process holds is covered.
#include "core/spare_memory.hpp"

#include "core/paging.hpp"
#include "core/shape.hpp"

namespace onnxgrad {

int64_t spare_memory(MaxMemory max_memory) {
  if (!max_memory) return static_cast<int64_t>(available_bytes());
  return static_cast<int64_t>(std::min(*max_memory, size_t{1} << 60) - resident_bytes());
}

void make_room_for(const std::vector<Tensor>& targets, MaxMemory max_memory) {
  constexpr int64_t kForOtherWork = 64 << 20;
  std::vector<std::shared_ptr<Pageable>> pageables;
  int64_t largest = 0;
  for (const Tensor& target : targets) {
    const std::shared_ptr<Pageable> pageable = Pageable::of(target);
    if (!pageable) continue;
    largest = std::max<int64_t>(largest, std::ssize(pageable->memory()));
    if (pageable->home() == Pageable::Memory || pageable->home() == Pageable::Origin)
      pageables.push_back(pageable);
  }
  if (pageables.empty()) return;
  // A copy's source and target may both have to be loaded.
  int64_t spare = spare_memory(max_memory) - 2 * largest - kForOtherWork;
  for (const std::shared_ptr<Pageable>& pageable : pageables) {
    const Bytes memory = pageable->memory();
    const auto missing = static_cast<int64_t>(memory.size() - resident_bytes(memory));
    if (missing <= std::max<int64_t>(spare, 0)) {
      spare -= missing;
    } else {
      pageable->move_to_scratch_file();
    }
  }
}

Tensor converted_copy(const Tensor& source, DType dtype, const Strides& strides,
                      MaxMemory max_memory) {
  if (Pageable::home_of(source) == Pageable::Origin) return copy_on_demand(source, dtype, strides);
  Tensor copy = Pageable::zeros(dtype, source.shape(), strides);
  // A copy that is no larger takes the place of its source.
  if (size_of(dtype) > size_of(source.dtype()) || Pageable::home_of(source) != Pageable::Memory)
    make_room_for({copy}, max_memory);
  copy.copy_from(source);
  return copy;
}

std::string as_mebibytes(int64_t bytes) { return std::to_string(ceil_div(bytes, 1 << 20)) + "MiB"; }

}  // namespace onnxgrad
