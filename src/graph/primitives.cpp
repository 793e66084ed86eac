// Names of primitives, equality of stored tensors, and the stride arithmetic of views.
#include "graph/primitives.hpp"

#include <cstring>

#include "core/device_copy.hpp"

namespace onnxgrad::ir {

std::string_view name_of(Op op) {
  static constexpr std::string_view kNames[] = {
#define ONNXGRAD_NAME(name) #name,
      ONNXGRAD_PRIMITIVES(ONNXGRAD_NAME)
#undef ONNXGRAD_NAME
  };
  return kNames[static_cast<size_t>(op)];
}

bool Stored::operator==(const Stored& other) const {
  const Tensor& a = tensor;
  const Tensor& b = other.tensor;
  if (a.dtype() != b.dtype() || a.shape() != b.shape()) return false;
  if (a.size() == 0 ||
      (DeviceCopy::identity_of(a) == DeviceCopy::identity_of(b) && a.strides() == b.strides()))
    return true;
  return a.size() <= kSmall && a.is_contiguous() && b.is_contiguous() &&
         std::memcmp(a.data(), b.data(), a.bytes()) == 0;
}

Placement place_region(const Region& region, const Strides& strides) {
  Placement result{strides};
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    result.offset += region.starts[axis] * strides[axis];
    result.strides[axis] *= region.steps[axis];
  }
  return result;
}

std::optional<Placement> place_view(const Node& view, const Shape& shape, const Strides& strides) {
  switch (view.op) {
    case Op::Reshape: {
      auto reshaped = reshape_strides(shape, strides, view.types[0].shape);
      if (!reshaped) return std::nullopt;
      return Placement{std::move(*reshaped)};
    }
    case Op::Transpose: return Placement{permuted(strides, view.get<Axes>())};
    case Op::Slice: return place_region(view.get<Regions>()[0], strides);
    case Op::Broadcast: {
      Placement result{strides};
      for (size_t axis = 0; axis < shape.size(); ++axis) {
        if (shape[axis] == 1) result.strides[axis] = 0;
      }
      return result;
    }
    default: return Placement{strides};
  }
}

}  // namespace onnxgrad::ir
