// Shape checks and identities of views, padding and concatenation.
#include "graph/builders/views.hpp"

#include "core/fail.hpp"
#include "graph/builders/elementwise.hpp"

namespace onnxgrad::ir {
namespace {

Value add_view(Op op, Value x, const Shape& shape, Attributes attributes = {}) {
  // Any view of one repeated element is that element repeated.
  if (op != Op::Broadcast && x.node().op == Op::Broadcast && x.operand(0).size() == 1) {
    return broadcast_to(reshape(x.operand(0), {}), shape);
  }
  return x.graph().add(op, {x}, {{x.dtype(), shape}}, std::move(attributes));
}

}  // namespace

Value reshape(Value x, const Shape& shape) {
  check_shape(shape);
  if (element_count(shape) != x.size()) {
    fail("cannot reshape {} to {}: they have {} and {} elements", x.shape(), shape, x.size(),
         element_count(shape));
  }
  if (x.shape() == shape) return x;
  if (x.node().op == Op::Reshape) return reshape(x.operand(0), shape);
  return add_view(Op::Reshape, x, shape);
}

Value transpose(Value x, const Axes& order) {
  const Axes unchanged = axis_range(0, x.rank());
  if (order == unchanged) return x;
  if (!std::ranges::is_permutation(order, unchanged)) {
    fail("{} is not an order of the axes of {}", order, x.shape());
  }
  if (x.node().op == Op::Transpose) {
    return transpose(x.operand(0), permuted(x.node().get<Axes>(), order));
  }
  if (x.node().op == Op::Broadcast) {
    return broadcast_to(transpose(x.operand(0), order), permuted(x.shape(), order));
  }
  return add_view(Op::Transpose, x, permuted(x.shape(), order), order);
}

Value move_axis(Value x, int from, int to) {
  from = normalize_axis(from, x.rank());
  Axes order = axis_range(0, x.rank());
  order.erase(order.begin() + from);
  order.insert(order.begin() + normalize_axis(to, x.rank()), from);
  return transpose(x, order);
}

Value unsqueeze(Value x, int axis) {
  Shape shape = x.shape();
  shape.insert(shape.begin() + normalize_axis(axis, x.rank() + 1), 1);
  return reshape(x, shape);
}

Value squeeze(Value x, int axis) {
  if (x.size(axis) != 1) fail("axis {} of {} is not of size 1", axis, x.shape());
  Shape shape = x.shape();
  shape.erase(shape.begin() + normalize_axis(axis, x.rank()));
  return reshape(x, shape);
}

Value with_rank(Value x, int rank) {
  if (x.rank() >= rank) return x;
  Shape shape = x.shape();
  shape.insert(shape.begin(), rank - x.rank(), 1);
  return reshape(x, shape);
}

Value broadcast_to(Value x, const Shape& shape) {
  if (x.shape() == shape) return x;
  if (broadcast_shapes(x.shape(), shape) != shape) {
    fail("cannot broadcast {} to {}", x.shape(), shape);
  }
  x = with_rank(unbroadcast(x), static_cast<int>(shape.size()));
  return x.shape() == shape ? x : add_view(Op::Broadcast, x, shape);
}

Value unbroadcast(Value x) { return x.node().op == Op::Broadcast ? x.operand(0) : x; }

Value stop_gradient(Value x) { return x.graph().add(Op::StopGradient, {x}, {x.type()}); }

Value pass_gradient(Value x, Value receiver) {
  return x.graph().add(Op::StopGradient, {x, receiver}, {x.type()});
}

Value proxy(Value x, const std::string& name) {
  return x.graph().add(Op::Proxy, {x}, {x.type()}, Name{name});
}

Region whole_region(int rank) {
  return {std::vector<int64_t>(rank, 0), std::vector<int64_t>(rank, 1)};
}

Value slice(Value x, const Region& region, const Shape& shape) {
  for (int axis = 0; axis < x.rank() && element_count(shape) > 0; ++axis) {
    const int64_t first = region.starts[axis];
    const int64_t last = first + (shape[axis] - 1) * region.steps[axis];
    if (std::min(first, last) < 0 || std::max(first, last) >= x.size(axis)) {
      fail("positions {} to {} are out of range for axis {} of {}", first, last, axis, x.shape());
    }
  }
  if (shape == x.shape() && region == whole_region(x.rank())) return x;
  return add_view(Op::Slice, x, shape, Regions{region});
}

Value slice(Value x, int axis, int64_t start, int64_t count, int64_t step) {
  axis = normalize_axis(axis, x.rank());
  Region region = whole_region(x.rank());
  region.starts[axis] = start;
  region.steps[axis] = count > 1 ? step : 1;
  Shape shape = x.shape();
  shape[axis] = count;
  check_shape(shape);
  return slice(x, region, shape);
}

Value flip(Value x, int axis) { return slice(x, axis, x.size(axis) - 1, x.size(axis), -1); }

Value assemble(const Shape& shape, Value fill, const Values& pieces, const Regions& regions) {
  Values inputs{reshape(fill, {})};
  Regions kept;
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (pieces[i].dtype() != fill.dtype()) {
      fail("cannot join {} with {}", pieces[i].dtype(), fill.dtype());
    }
    if (pieces[i].size() == 0) continue;
    if (pieces[i].shape() == shape && regions[i] == whole_region(pieces[i].rank())) {
      return pieces[i];
    }
    inputs.push_back(pieces[i]);
    kept.push_back(regions[i]);
  }
  if (kept.empty()) return broadcast_to(inputs[0], shape);
  return fill.graph().add(Op::Assemble, inputs, {{fill.dtype(), shape}}, std::move(kept));
}

Value concat(const Values& pieces, int axis) {
  const Value first = pieces[0];
  axis = normalize_axis(axis, first.rank());
  Shape shape = first.shape();
  int64_t length = 0;
  Regions regions;
  for (const Value piece : pieces) {
    if (piece.rank() == first.rank()) shape[axis] = piece.size(axis);
    if (piece.shape() != shape) {
      fail("cannot join {} and {} along axis {}", first.shape(), piece.shape(), axis);
    }
    regions.push_back(whole_region(first.rank()));
    regions.back().starts[axis] = length;
    length += shape[axis];
  }
  shape[axis] = length;
  return assemble(shape, scalar(first.graph(), first.dtype(), 0), pieces, regions);
}

Value stack(const Values& pieces, int axis) {
  Values raised;
  for (const Value piece : pieces) raised.push_back(unsqueeze(piece, axis));
  return concat(raised, axis);
}

Value pad(Value x, const std::vector<int64_t>& before, const std::vector<int64_t>& after,
          Value fill) {
  Shape shape = x.shape();
  Region region = whole_region(x.rank());
  for (int axis = 0; axis < x.rank(); ++axis) {
    for (const int64_t amount : {before[axis], after[axis]}) {
      if (amount < -kMaxElements || amount > kMaxElements) fail("the pad {} is too large", amount);
    }
    const int64_t first = std::max<int64_t>(-before[axis], 0);
    const int64_t last = shape[axis] + std::min<int64_t>(after[axis], 0);
    x = slice(x, axis, first, std::max<int64_t>(last - first, 0));
    region.starts[axis] = std::max<int64_t>(before[axis], 0);
    shape[axis] += before[axis] + after[axis];
  }
  check_shape(shape);
  return assemble(shape, fill, {x}, {region});
}

Value pad_axis(Value x, int axis, int64_t before, int64_t after, double fill) {
  std::vector<int64_t> befores(x.rank(), 0), afters = befores;
  befores[normalize_axis(axis, x.rank())] = before;
  afters[normalize_axis(axis, x.rank())] = after;
  return pad(x, befores, afters, scalar(x.graph(), x.dtype(), fill));
}

Value repeat_each(Value x, int axis, int64_t times) {
  axis = normalize_axis(axis, x.rank());
  Shape shape = x.shape();
  shape.insert(shape.begin() + axis + 1, times);
  return join_axes(broadcast_to(unsqueeze(x, axis + 1), shape), axis);
}

Value split_axis(Value x, int axis, int64_t count) {
  axis = normalize_axis(axis, x.rank());
  if (count < 1 || x.size(axis) % count != 0)
    fail("cannot split axis {} of {} into {} equal parts", axis, x.shape(), count);
  Shape shape = x.shape();
  shape[axis] /= count;
  shape.insert(shape.begin() + axis, count);
  return reshape(x, shape);
}

Value join_axes(Value x, int first, int count) {
  first = first < 0 ? first + x.rank() : first;
  if (first < 0 || count < 0 || first + count > x.rank()) fail("{} has too few axes", x.shape());
  Shape shape = x.shape();
  const int64_t size = element_count(std::span(shape).subspan(first, count));
  shape.insert(shape.erase(shape.begin() + first, shape.begin() + first + count), size);
  return reshape(x, shape);
}

}  // namespace onnxgrad::ir
