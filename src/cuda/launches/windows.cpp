// Builds the sliding-window kernels of kernels/04_windows.cuh: pooling, depthwise and direct
// convolution, and im2col. Each is generated inside an expression, so its epilogue is fused. Weight
// gradients are reductions, and run their epilogue afterwards.
#include "cuda/plan.hpp"

namespace onnxgrad::cuda {
namespace {

using ir::Op;

/// Source text that constructs a Sweep. The window's size, strides and dilations are literals, so
/// that its loops unroll. Padding and image sizes are run-time arguments.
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
  // The axes added to reach three get literal sizes, so the compiler removes their arithmetic.
  for (int axis = 0; axis < 3 - window.rank(); ++axis) {
    pads[axis] = "0";
    sources[axis] = "1";
    results[axis] = "Divisor{1, 0}";
  }
  return fmt::format("WindowGeometry{{{{{}}}, {{{}}}, {{{}}}, {{{}}}, {}, {{{}}}, {{{}}}, {}}}",
                     listed(padded(window.kernel, 1)), listed(padded(window.strides, 1)),
                     listed(padded(window.dilations, 1)), listed(pads), is_transposed,
                     listed(sources), listed(results), source.divisor(to.shape.back()));
}

std::string_view window_function(const ir::Launch& launch) {
  if (is_depthwise(launch)) return "depthwise";
  switch (launch.op) {
    case Op::MaxPool: return "max_pool";
    case Op::MaxPoolGrad: return "max_pool_gradient";
    case Op::ConvWeightGrad: return "correlate";
    default: return ir::is_matmul_or_conv(launch.op) ? "convolve" : "sum_pool";
  }
}

const View& weight_of(const ir::Launch& launch) {
  return launch.op == Op::ConvWeightGrad ? launch.product : launch.inputs[1];
}

/// The depthwise weight gradient: sums[tap, c] is the sum over output pixels p of image[p shifted
/// by tap, c] * gradient[p, c]. One kernel handles up to kMostTaps taps.
void add_depthwise_sums(Plan& plan, const ir::Launch& launch, const View& sums) {
  constexpr int kMostTaps = 9;
  const View &image = launch.inputs[0], &gradient = launch.inputs[1];
  const int64_t channels = image.shape.back(), taps = sums.size() / channels;
  // The taps of one kernel use the same arguments, so that they share their index arithmetic.
  std::string arguments;
  const auto code = [&](Source& source, int64_t width, int tap) {
    if (tap % kMostTaps == 0) {
      arguments = sweep_of(source, std::get<ir::Window>(launch.attributes), image, gradient, false);
      arguments += ", first, " + source.array(image);
    }
    return fmt::format("shifted<{}>({}, {})", width, arguments, tap);
  };
  for (int first = 0; first < taps; first += kMostTaps) {
    ir::Expression all{gradient.size(), {}, {}, {}, {}};
    for (int tap = first; tap < std::min<int64_t>(first + kMostTaps, taps); ++tap) {
      const int seen = all.add({ir::Instruction::Product, DType::Float32, {}, {tap, -1, -1}});
      const int term = all.add({ir::Instruction::Apply,
                                DType::Float32,
                                ir::ScalarOp::Mul,
                                {seen, all.load(flattened(gradient)), -1}});
      all.stores.push_back({term,
                            {sums.buffer,
                             sums.offset + tap * channels,
                             sums.dtype,
                             {gradient.size() / channels, channels},
                             {0, 1}},
                            ir::Combiner::Sum});
    }
    add_expression(plan, all, {code, grain_of(channels, {image})});
  }
}

}  // namespace

bool is_depthwise(const ir::Launch& launch) {
  return ir::is_matmul_or_conv(launch.op) && weight_of(launch).shape.end()[-2] == 1 &&
         weight_of(launch).shape.back() == std::get<ir::Window>(launch.attributes).groups;
}

View add_im2col(Plan& plan, const ir::Window& window, const View& image, const View& output,
                DType dtype) {
  const int64_t depth = element_count(window.kernel) * image.shape.back();
  const int64_t pixels = output.size() / output.shape.back(), pitch = 8 * ceil_div(depth, 8);
  const View all = plan.scratch(dense_view(dtype, {pixels, pitch}));
  View swept = output;
  swept.shape.back() = image.shape.back();
  const auto code = [&](Source& source, int64_t width, int /*which*/) {
    const std::array<std::string, 4> arguments{sweep_of(source, window, image, swept, false),
                                               "first", source.array(image), source.divisor(pitch)};
    return fmt::format("patches<{}>({})", width, listed(arguments));
  };
  add_generated(plan, {code, pitch}, all);
  return sliced(all, 1, 0, depth);
}

void add_window(Plan& plan, const ir::Launch& launch) {
  const auto& window = std::get<ir::Window>(launch.attributes);
  const bool correlates = launch.op == Op::ConvWeightGrad;
  const bool mixes_channels = ir::is_matmul_or_conv(launch.op) && !is_depthwise(launch);
  const View& swept = correlates ? launch.inputs[1] : launch.product;
  std::vector<View> views = launch.inputs;
  views.insert(views.end(), launch.outputs.begin(), launch.outputs.end());
  for (View& view : views) {
    if (view.rounding == DType::Undefined) continue;
    const View copy = plan.scratch(dense_view(view.rounding, view.shape));
    add_copy(plan, std::exchange(view, copy), copy);
  }
  const auto code = [&](Source& source, int64_t width, int /*which*/) {
    const bool is_transposed = launch.op == Op::ConvDataGrad || launch.op == Op::MaxPoolGrad ||
                               launch.op == Op::SumPoolGrad;
    std::vector<std::string> arguments{
        sweep_of(source, window, launch.inputs[0], swept, is_transposed), "first"};
    for (const View& view : views) arguments.push_back(source.array(view));
    if (mixes_channels) {
      const Shape& weight = weight_of(launch).shape;
      std::vector<std::string> sizes;
      for (const int64_t size : {window.groups, weight.end()[-2], weight.back() / window.groups})
        sizes.push_back(source.number(size));
      arguments.push_back(fmt::format("Groups{{{}}}", listed(sizes)));
    }
    return fmt::format("{}<{}>({})", window_function(launch), width, listed(arguments));
  };
  const ElementGenerator maker{code, mixes_channels ? 1 : grain_of(swept.shape.back(), views)};
  if (!correlates) return add_expression(plan, launch.expression, maker);
  const View sums = plan.scratch(dense_view(DType::Float32, launch.product.shape));
  if (mixes_channels) {
    add_generated(plan, maker,
                  {sums.buffer,
                   sums.offset,
                   sums.dtype,
                   {swept.size() / swept.shape.back(), sums.size()},
                   {0, 1}},
                  ir::Combiner::Sum);
  } else {
    add_depthwise_sums(plan, launch, sums);
  }
  add_epilogue(plan, launch, sums);
}

}  // namespace onnxgrad::cuda
