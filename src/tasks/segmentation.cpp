// Semantic segmentation: a class for each pixel, under cross-entropy and the Dice loss, and
// measured by the mean intersection over union (mIoU) at the masks' own size.
#include <cmath>

#include "data/images/masks.hpp"
#include "graph/builders.hpp"
#include "onnx/edit/editing.hpp"
#include "tasks/task.hpp"
#include "tasks/task_losses.hpp"
#include "train/losses/cross_entropy.hpp"

namespace onnxgrad {
namespace {

constexpr int64_t kLongestSegmented = 512;

/// The output's classes come last if the input's channels do, unless its last axes are the image's.
int pixel_class_axis(const Shape& output, const Shape& input) {
  const data::ImageSize size = size_of_images(input);
  return data::has_channels_last(input) &&
                 (output[2] != size.height || output[3] != size.width || output[1] == size.height)
             ? 3
             : 1;
}

std::optional<int64_t> count_pixel_classes(const Model::State& model) {
  const onnx::GraphProto& graph = model.proto.graph;
  const auto output = std::ranges::find_if(graph.outputs, is_float, &ValueInfo::dtype);
  const ValueInfo* input = data::image_input_of(model.inputs);
  if (model.weights.all().empty() || input == nullptr || !input->shape ||
      input->shape->size() != 4 || output == graph.outputs.end() ||
      (output->shape && output->shape->size() != 4))
    return std::nullopt;
  const ir::Evaluator& evaluator = evaluator_on(model.device.host());
  const Shape shape = onnx::example_shape(model.proto, model.weights, output->name, evaluator);
  if (shape.size() != 4 || onnx::features_of(model.proto, model.weights, evaluator))
    return std::nullopt;
  Shape sizes;
  for (const Dimension& size : *input->shape)
    sizes.push_back(std::holds_alternative<int64_t>(size) ? std::get<int64_t>(size) : 0);
  const int64_t classes = shape[pixel_class_axis(shape, sizes)];
  return element_count(shape) > shape[0] * classes ? std::optional(classes) : std::nullopt;
}

void choose_mask_reading(const Model::State& /*model*/, data::LabelledImages& data) {
  data::Preprocessing& own = data.samples.preprocessing;
  if (own.image_size.empty() || !own.image_crop.empty())
    own.image_size = size_to_suit(data.images, kLongestSegmented);
  // Each pixel needs an answer, so none is cropped away.
  own.image_crop.clear();
  if (!own.image_fit.empty()) own.image_fit[0] = "stretch";
}

/// Linear interpolation between pixel centres, as PyTorch's with align_corners=False.
ir::Value resized_axis(ir::Value x, int axis, int64_t size) {
  const int64_t before = x.size(axis);
  if (before == size) return x;
  std::vector<int64_t> lower, upper;
  std::vector<double> shares;
  for (int64_t i = 0; i < size; ++i) {
    const double at = std::max(
        (static_cast<double>(i) + 0.5) * static_cast<double>(before) / static_cast<double>(size) -
            0.5,
        0.0);
    lower.push_back(static_cast<int64_t>(at));
    upper.push_back(std::min(lower.back() + 1, before - 1));
    shares.push_back(at - std::floor(at));
  }
  Shape along(x.rank() - axis, 1);
  along[0] = size;
  ir::Graph& graph = x.graph();
  const ir::Value share = graph.constant(Tensor::from(along, shares).astype(x.dtype()));
  return gather(x, graph.constant(Tensor::from({size}, lower)), axis) * (1 - share) +
         gather(x, graph.constant(Tensor::from({size}, upper)), axis) * share;
}

/// [batch, height, width, classes], at that size.
ir::Value pixel_logits(ir::Value output, ir::Value input, data::ImageSize size) {
  if (output.rank() != 4)
    fail("the output must have four axes, but has the shape {}", output.shape());
  return resized_axis(
      resized_axis(class_logits(output, pixel_class_axis(output.shape(), input.shape())), 1,
                   size.height),
      2, size.width);
}

/// 1 - the soft Dice coefficient over the whole batch, as the mean over the classes that it has
/// (Milletari et al., "V-Net", 2016). Each class counts alike, however few pixels it has, so the
/// background cannot drown the rest. A label below 0 is ignored.
ir::Value dice_loss(ir::Value logits, ir::Value labels) {
  const ir::Value pixels = join_axes(logits, 0, 3), label = reshape(labels, {labels.size(), 1});
  const ir::Value shares = select(label >= 0, softmax(pixels, 1), 0),
                  is_own = cast(equal(label, iota_along(pixels, 1)), pixels.dtype());
  const ir::Value counts = sum(is_own, {0}), occurs = minimum(counts, 1);
  const ir::Value dice = 2 * sum(shares * is_own, {0}) / (sum(shares, {0}) + counts + 1);
  return sum_all(occurs * (1 - dice)) / maximum(sum_all(occurs), 1);
}

/// The classes of the input's pixels, carried over to those of the image.
template <class T>
std::vector<int32_t> classes_on_image(const T* classes, const data::Placement& placement) {
  const auto nearest = [](int64_t index, int64_t count, int64_t size, const auto& to_input) {
    const double at = to_input((static_cast<double>(index) + 0.5) / static_cast<double>(count));
    return std::clamp<int64_t>(static_cast<int64_t>(at * static_cast<double>(size)), 0, size - 1);
  };
  const auto [height, width] = placement.image;
  std::vector<int64_t> columns;
  for (int64_t x = 0; x < width; ++x)
    columns.push_back(nearest(x, width, placement.input.width,
                              [&](double own) { return placement.to_input_x(own); }));
  std::vector<int32_t> pixels;
  pixels.reserve(height * width);
  for (int64_t y = 0; y < height; ++y) {
    const T* row = classes + nearest(y, height, placement.input.height, [&](double own) {
                               return placement.to_input_y(own);
                             }) * placement.input.width;
    for (const int64_t column : columns) pixels.push_back(static_cast<int32_t>(row[column]));
  }
  return pixels;
}

void observe_pixels(const Observation& batch, Findings& findings) {
  const int64_t samples = batch.actual.shape()[0], area = batch.actual.size() / samples;
  for (int64_t i = 0; i < samples; ++i) {
    const int64_t* predicted = batch.predicted.data<int64_t>() + i * area;
    const auto& images = batch.samples.images;
    const data::Placement placement = images ? images->placement(batch.rows[i]) : data::Placement();
    if (placement.image.height == placement.input.height &&
        placement.image.width == placement.input.width) {
      findings.count_pairs<int64_t>(
          {batch.actual.data<int64_t>() + i * area, static_cast<size_t>(area)}, predicted);
      continue;
    }
    const Tensor whole = images->whole_labels(batch.rows[i]);
    findings.count_pairs<int32_t>({whole.data<int32_t>(), static_cast<size_t>(whole.size())},
                                  classes_on_image(predicted, placement).data());
  }
}

/// The mean is over the classes that occur, as labels or as predictions.
void measure_overlap(Model::State& /*model*/, const data::Loader& /*loader*/, Findings& findings,
                     Metrics& metrics) {
  const std::map<int64_t, ClassCounts> counts = class_counts(findings.confusion);
  findings.figure_names = {"pixels", "precision", "recall", "iou"};
  double hits = 0, pixels = 0;
  for (const auto& [label, own] : counts) {
    const double overlap = own.hits / (own.actual + own.predicted - own.hits);
    findings.figures[label] = {own.actual, own.hits / own.predicted, own.hits / own.actual,
                               overlap};
    metrics["miou"] += overlap / static_cast<double>(counts.size());
    hits += own.hits;
    pixels += own.actual;
  }
  if (pixels > 0) metrics["accuracy"] = hits / pixels;
}

ir::Values decode_pixels(const ir::Values& reads) {
  const ir::Value logits = pixel_logits(reads[0], reads[1], size_of_images(reads[1].shape()));
  return {cast(squeeze(arg_reduce(ir::Combiner::Max, logits, 3), 3), DType::Float32)};
}

void predict_mask(const Answer& answer, Prediction& prediction) {
  const Shape& shape = answer.tensors[0].shape();
  const data::ImageSize size{shape.size() > 2 ? shape.end()[-2] : 1, shape.back()};
  const data::Placement placement = answer.placement.value_or(data::Placement{
      size, size, 0, 0, static_cast<double>(size.height), static_cast<double>(size.width)});
  Mask mask{placement.image.height, placement.image.width, {}, {}};
  for (const int32_t own : classes_on_image(answer.part(0).data(), placement)) {
    if (mask.runs.empty() || mask.runs.back().first != own) mask.runs.emplace_back(own, 0);
    ++mask.runs.back().second;
    while (std::ssize(mask.classes) <= own)
      mask.classes.push_back(answer.name_of(std::ssize(mask.classes)));
  }
  prediction.emplace_back("mask", std::move(mask));
}

}  // namespace

std::vector<std::string> segmentation_reads(const onnx::GraphProto& graph,
                                            const std::string& output) {
  return {output, image_input_name(graph)};
}

Score segmentation_score(const LossInputs& given) {
  ir::Value labels = given.labels;
  if (labels.rank() == 4 && labels.size(1) == 1) labels = squeeze(labels, 1);
  if (labels.rank() != 3)
    fail("the labels must be [batch, height, width], but are {}", labels.shape());
  Loss plain = with_options_of({"segmentation", given.options},
                               Loss("cross_entropy", {{"axis", int64_t{3}}}));
  const ir::Value logits =
      pixel_logits(given.output, given.others[0], {labels.size(1), labels.size(2)});
  Score score =
      cross_entropy_score({plain.options, given.declared, logits, labels, {}, given.samples});
  if (const double weight = given.options.number("dice"); weight > 0)
    score.loss = score.loss + weight * dice_loss(logits, score.actual);
  score.task = kSegmentation.name;
  return score;
}

const Task kSegmentation{.name = "segmentation",
                         .has_head = true,
                         .count_classes = count_pixel_classes,
                         .open_images = data::open_masks,
                         .choose_reading = choose_mask_reading,
                         .loss = [](Model::State& /*model*/) { return Loss("segmentation", {}); },
                         .observe = observe_pixels,
                         .measure = measure_overlap,
                         .decode = decode_pixels,
                         .predict = predict_mask,
                         .predict_rightly = predict_mask};

}  // namespace onnxgrad
