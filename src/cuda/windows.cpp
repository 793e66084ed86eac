// Sliding windows, computed element by element within the step's expression.
#include "cuda/plan.hpp"

namespace onnxgrad::cuda {
namespace {

using ir::Op;

/// The window is spelled out, so that its loops unroll. The images' sizes are words.
std::string sweep_of(Source& source, const ir::Window& window, const View& from, const View& to,
                     bool is_transposed) {
  const auto padded = [&](std::vector<int64_t> numbers, int64_t filler) {
    numbers.insert(numbers.begin(), 3 - window.rank(), filler);
    return numbers;
  };
  const auto positions = [&](const View& image) {
    return padded({image.shape.begin() + 1, image.shape.end() - 1}, 1);
  };
  for (int axis = 0; axis < window.rank(); ++axis) {
    source.reaches((is_transposed ? from : to).shape[axis + 1] * window.strides[axis] +
                   window.extent(axis) + window.dilations[axis] + std::abs(window.pads[axis]));
  }
  std::vector<std::string> pads, sources, results;
  for (const int64_t pad : padded(window.pads, 0)) pads.push_back(source.number(pad));
  for (const int64_t size : positions(from)) sources.push_back(source.number(size));
  for (const int64_t size : positions(to)) results.push_back(source.divisor(size));
  // Axes that were added cost nothing if their sizes are known.
  for (int axis = 0; axis < 3 - window.rank(); ++axis) {
    pads[axis] = "0";
    sources[axis] = "1";
    results[axis] = "Divisor{1, 0}";
  }
  return fmt::format("Sweep{{{{{}}}, {{{}}}, {{{}}}, {{{}}}, {}, {{{}}}, {{{}}}, {}}}",
                     listed(padded(window.kernel, 1)), listed(padded(window.strides, 1)),
                     listed(padded(window.dilations, 1)), listed(pads), is_transposed,
                     listed(sources), listed(results), source.divisor(to.shape.back()));
}

std::string_view window_function(Op op) {
  switch (op) {
    case Op::MaxPool: return "max_pool";
    case Op::MaxPoolGrad: return "max_pool_gradient";
    case Op::ConvWeightGrad: return "correlate";
    default: return ir::is_product(op) ? "convolve" : "sum_pool";
  }
}

}  // namespace

void add_window(Plan& plan, const ir::Step& step) {
  const auto& window = std::get<ir::Window>(step.attributes);
  const bool correlates = step.op == Op::ConvWeightGrad;
  const View& swept = correlates ? step.inputs[1] : step.product;
  const Maker maker = [&](Source& source) {
    const bool is_transposed =
        step.op == Op::ConvDataGrad || step.op == Op::MaxPoolGrad || step.op == Op::SumPoolGrad;
    std::vector<std::string> arguments{
        sweep_of(source, window, step.inputs[0], swept, is_transposed), "index"};
    for (const auto* views : {&step.inputs, &step.outputs}) {
      for (const View& view : *views) arguments.push_back(source.array(view));
    }
    if (ir::is_product(step.op)) {
      const Shape& weight = (correlates ? step.product : step.inputs[1]).shape;
      std::vector<std::string> sizes;
      for (const int64_t size : {window.groups, weight.end()[-2], weight.back() / window.groups})
        sizes.push_back(source.number(size));
      arguments.push_back(fmt::format("Groups{{{}}}", listed(sizes)));
    }
    return fmt::format("{}({})", window_function(step.op), listed(arguments));
  };
  if (!correlates) return add_expression(plan, step.expression, maker);
  const View sums = plan.scratch(dense_view(DType::Float32, step.product.shape));
  add_made(plan, maker,
           {sums.buffer,
            sums.offset,
            sums.dtype,
            {swept.size() / swept.shape.back(), sums.size()},
            {0, 1}},
           ir::Combiner::Sum);
  add_epilogue(plan, step, sums);
}

}  // namespace onnxgrad::cuda
