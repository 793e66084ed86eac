// Winograd convolution F(4x4, 3x3) in float32, for all three passes (Lavin and Gray, "Fast
// Algorithms for Convolutional Neural Networks", 2016). The output is cut into 4x4 tiles, called
// squares here. Both operands are transformed to 6x6, each of those 36 positions (a plane) is one
// GEMM of a batch, and the results are transformed back. See kernels/10_winograd.cuh.
#include "cuda/plan.hpp"

namespace onnxgrad::cuda {
namespace {

constexpr int64_t kPlanes = 36, kSquareSide = 4;

class Winograd {
 public:
  /// The tiles cover the NHWC image `covered`. Their count is rounded up, so that the weight
  /// gradient's GEMM, which sums over tiles, can use split-K.
  Winograd(Plan& plan, const View& covered)
      : plan_(plan),
        down_(ceil_div(covered.shape[1], kSquareSide)),
        across_(ceil_div(covered.shape[2], kSquareSide)) {
    const int64_t count = covered.shape[0] * down_ * across_,
                  grain = threads_for(ceil_div(count, 64), 64);
    squares_ = grain * ceil_div(count, grain);
  }

  /// Transforms an image to [planes, tiles, channels]. `rule` names the transform's matrix.
  View from_image(std::string_view rule, const View& image, int64_t pad_top = 0,
                  int64_t pad_left = 0) {
    View planes = plan_.scratch(dense_view(DType::Float32, {kPlanes, squares_, image.shape[3]}));
    transform(rule, planes, in_image(image, pad_top, pad_left), in_planes(planes));
    return planes;
  }

  /// Transforms a weight to [planes, channels, filters]. The data gradient flips its taps.
  View from_weight(View weight, bool is_flipped) {
    View planes =
        plan_.scratch(dense_view(DType::Float32, {kPlanes, weight.shape[2], weight.shape[3]}));
    weight = entry_of(weight, 0);
    if (is_flipped) {
      weight.offset += 8 * weight.strides[0];
      weight.strides[0] *= -1;
    }
    transform("Evaluation<3>", planes, in_planes(weight), in_planes(planes));
    return planes;
  }

  /// The batched GEMM, and the inverse transform into `result`, which is an image or a weight.
  void multiply(const View& a, const View& b, const View& result, bool is_image) {
    const View planes =
        plan_.scratch(dense_view(DType::Float32, {kPlanes, a.shape[1], b.shape[2]}));
    add_gemm_into(plan_, a, b, planes);
    transform(is_image ? "Transposed<Evaluation<4>>" : "Transposed<Evaluation<3>>", planes,
              in_planes(planes),
              is_image ? in_image(result, 0, 0) : in_planes(entry_of(result, 0)));
  }

 private:
  using Place = std::function<std::string(Source&)>;

  static Place in_planes(const View& planes) {
    return [=](Source& source) {
      const std::string array = source.array(planes);
      source.reaches(kPlanes * planes.strides[0]);
      return fmt::format("in_planes(index, {}, {})", array, source.number(planes.strides[0]));
    };
  }

  Place in_image(const View& image, int64_t pad_top, int64_t pad_left) const {
    return [=, this](Source& source) {
      std::vector arguments{source.array(image)};
      for (const int64_t size : {down_, across_, image.shape[3]})
        arguments.push_back(source.divisor(size));
      for (const int64_t size : {image.shape[0], image.shape[1], image.shape[2], pad_top, pad_left})
        arguments.push_back(source.number(size));
      return fmt::format("in_image(index, {})", listed(arguments));
    };
  }

  void transform(std::string_view rule, const View& planes, const Place& from, const Place& to) {
    const int64_t count = planes.size() / kPlanes;
    Source source;
    source.line("const Index index = thread_number();");
    const std::array places{from(source), to(source)};
    source.line("if (index < {}) transform<{}>({});", source.number(count), rule, listed(places));
    plan_.launch(source, grid_of_items(count));
  }

  Plan& plan_;
  int64_t down_, across_, squares_ = 0;
};

bool suits_winograd(const Plan& plan, const ir::Launch& launch) {
  constexpr int64_t kFewestChannels = 32, kFewestSquares = 32;
  const auto& window = std::get<ir::Window>(launch.attributes);
  const Shape ones{1, 1};
  if (window.direct || plan.context.options.tf32 || window.groups > 1 ||
      window.kernel != Shape{3, 3} || window.strides != ones || window.dilations != ones)
    return false;
  const bool for_weight = launch.op == ir::Op::ConvWeightGrad;
  const Shape &weight = (for_weight ? launch.product : launch.inputs[1]).shape,
              &covered = (for_weight ? launch.inputs[1] : launch.product).shape;
  const int64_t squares = ceil_div(covered[1], kSquareSide) * ceil_div(covered[2], kSquareSide);
  // The last condition asks for at most half the multiplications of a direct convolution.
  return launch.inputs[0].seen_as() == DType::Float32 &&
         launch.inputs[1].seen_as() == DType::Float32 &&
         std::min(weight[2], weight[3]) >= kFewestChannels &&
         covered[0] * squares >= kFewestSquares &&
         2 * kPlanes * squares <= 9 * covered[1] * covered[2];
}

}  // namespace

bool try_winograd(Plan& plan, const ir::Launch& launch) {
  if (!suits_winograd(plan, launch)) return false;
  const Shape& pads = std::get<ir::Window>(launch.attributes).pads;
  const bool for_weight = launch.op == ir::Op::ConvWeightGrad,
             for_image = launch.op == ir::Op::ConvDataGrad;
  Winograd winograd(plan, for_weight ? launch.inputs[1] : launch.product);
  const View b = for_weight ? winograd.from_image("Evaluation<4>", launch.inputs[1])
                            : winograd.from_weight(launch.inputs[1], for_image);
  const View a =
      winograd.from_image("FromImage", launch.inputs[0], for_image ? 2 - pads[0] : pads[0],
                          for_image ? 2 - pads[1] : pads[1]);
  const View product = plan.scratch(result_buffer_for(plan, launch));
  winograd.multiply(for_weight ? transposed(a) : a, for_image ? transposed(b) : b, product,
                    !for_weight);
  add_epilogue(plan, launch, product);
  return true;
}

}  // namespace onnxgrad::cuda
