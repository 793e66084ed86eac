// Object detection, for the two forms that onnx/edit/detectors.hpp knows. Both are trained on the
// outputs that they are exported with, so nothing of their insides need be known. boxes/ has what
// runs on the host: assignment, non-maximum suppression and average precision.
#include <cmath>

#include "graph/builders.hpp"
#include "onnx/edit/detectors.hpp"
#include "onnx/edit/editing.hpp"
#include "tasks/boxes/assignment.hpp"
#include "tasks/boxes/detections.hpp"
#include "tasks/task.hpp"
#include "tasks/task_losses.hpp"
#include "train/defaults/pixels.hpp"

namespace onnxgrad {
namespace {

using ir::Value;

constexpr int64_t kLongestOnGrid = 640;
constexpr double kGridThreshold = 0.25, kQueryThreshold = 0.5, kLeastMeasuredScore = 0.001;
constexpr double kGridBoxWeight = 2;     // As in TOOD.
constexpr double kNoObjectWeight = 0.1;  // As in DETR.

/// A detector's outputs in one layout, with the candidates (anchors or queries) along axis 2.
struct DetectorOutputs {
  /// The values are those of `detection_reads`. Only a grid has the image among them.
  DetectorOutputs(Value boxes, std::span<const Value> others) : is_grid(others.size() > 1) {
    if (boxes.rank() != 3 || others[0].rank() != 3)
      fail("a detector's outputs have three axes, but one is {}", boxes.shape());
    logits = cast(is_grid ? others[0] : transpose_matrix(others[0]), DType::Float32);
    boxes = cast(is_grid ? boxes : transpose_matrix(boxes), DType::Float32);
    if (boxes.size(1) != (is_grid ? 4 + logits.size(1) : 4) || boxes.size(2) != logits.size(2))
      fail("its boxes, {}, do not go with its scores, {}", boxes.shape(), logits.shape());
    centres_and_sizes = slice(boxes, 1, 0, 4);
    if (is_grid) {
      input = size_of_images(others[1].shape());
      const std::vector sides{input.width, input.height, input.width, input.height};
      centres_and_sizes =
          centres_and_sizes /
          boxes.graph().constant(Tensor::from({4, 1}, sides).astype(DType::Float32));
    }
    const Value centres = slice(centres_and_sizes, 1, 0, 2),
                halves = slice(centres_and_sizes, 1, 2, 2) * 0.5;
    edges = ir::concat({centres - halves, centres + halves}, 1);
    scores = is_grid ? sigmoid(logits) : slice(softmax(logits, 1), 1, 0, logits.size(1) - 1);
  }

  /// [batch, 6, candidates] as `detections_among` takes them, and then whether it is a grid.
  ir::Values decoded() const {
    const Value best = cast(arg_reduce(ir::Combiner::Max, scores, 1), DType::Float32);
    return {ir::concat({edges, reduce(ir::Combiner::Max, scores, {1}), best}, 1),
            scalar(edges.graph(), DType::Float32, is_grid ? 1 : 0)};
  }

  bool is_grid;
  data::ImageSize input;
  Value logits, scores;            // The scores are probabilities, without that of "no object".
  Value centres_and_sizes, edges;  // As fractions of the input.
};

/// 1 - GIoU, as boxes/geometry.hpp has it, for edges [batch, 4, candidates].
Value overlap_loss(Value a, Value b) {
  const auto starts = [](Value edges) { return slice(edges, 1, 0, 2); };
  const auto ends = [](Value edges) { return slice(edges, 1, 2, 2); };
  const auto area = [](Value start, Value end) {
    return relu(pick(end - start, 1, 0)) * relu(pick(end - start, 1, 1));
  };
  const Value both = area(maximum(starts(a), starts(b)), minimum(ends(a), ends(b)));
  const Value either = area(starts(a), ends(a)) + area(starts(b), ends(b)) - both + 1e-9;
  const Value hull = area(minimum(starts(a), starts(b)), maximum(ends(a), ends(b))) + 1e-9;
  return 2 - both / either - either / hull;
}

/// Binary cross-entropy towards the assigned scores, and the box loss weighted by them.
Score grid_score(const DetectorOutputs& outputs, Value labels) {
  const Value assigned =
      boxes::assign_to_anchors(outputs.edges, outputs.scores, labels, outputs.input);
  const Value aims = slice(assigned, 1, 1, 1), logits = outputs.logits;
  const Value targets =
      select(equal(slice(assigned, 1, 0, 1), cast(iota_along(logits, 1), DType::Float32)), aims, 0);
  const Value box_losses = squeeze(aims, 1) * overlap_loss(outputs.edges, slice(assigned, 1, 2, 4));
  const Value losses = flat(sum(softplus(logits) - logits * targets, {1, 2})) +
                       kGridBoxWeight * flat(sum(box_losses, {1}));
  const Value total = maximum(sum_all(aims), 1);
  return {.loss = sum_all(losses) / total,
          .weight = total,
          .predicted = {},
          .actual = {},
          .of_samples = losses / maximum(flat(sum(aims, {1, 2})), 1)};
}

/// Cross-entropy for each query, and for those that are matched, the L1 distance and the box loss.
Score query_score(const DetectorOutputs& outputs, Value labels) {
  const Value assigned = boxes::assign_to_queries(outputs.edges, outputs.scores, labels);
  const Value classes = pick(assigned, 1, 0), is_matched = pick(assigned, 1, 1),
              edges = slice(assigned, 1, 2, 4);
  const Value weights = select(classes < 0, kNoObjectWeight, is_matched);
  const Value class_losses =
      weights *
      cross_entropy(transpose_matrix(outputs.logits),
                    cast(select(classes < 0, outputs.scores.size(1), classes), DType::Int64))
          .loss;
  const Value starts = slice(edges, 1, 0, 2), ends = slice(edges, 1, 2, 2);
  const Value distances = squeeze(
      sum(abs(outputs.centres_and_sizes - ir::concat({(starts + ends) * 0.5, ends - starts}, 1)),
          {1}),
      1);
  const Value box_losses =
      is_matched * (boxes::kDistanceWeight * distances +
                    boxes::kOverlapWeight * overlap_loss(outputs.edges, edges));
  const auto mean_over = [&](const Axes& axes) {
    return flat(sum(class_losses, axes) / sum(weights, axes) +
                sum(box_losses, axes) / maximum(sum(is_matched, axes), 1));
  };
  return {.loss = reshape(mean_over({0, 1}), {}),
          .weight = scalar(labels.graph(), DType::Float64, static_cast<double>(labels.size(0))),
          .predicted = {},
          .actual = {},
          .of_samples = mean_over({1})};
}

std::optional<int64_t> count_box_classes(const Model::State& model) {
  const std::optional<onnx::Detector> detector = onnx::detector_of(model.proto.graph);
  if (!detector || data::image_input_of(model.inputs) == nullptr) return std::nullopt;
  const bool is_grid = detector->kind == onnx::Detector::Grid;
  const ValueInfo& output = *std::ranges::find(
      model.proto.graph.outputs, is_grid ? detector->boxes : detector->logits, &ValueInfo::name);
  const size_t axis = is_grid ? 1 : 2;
  const auto* declared = output.shape && output.shape->size() == 3
                             ? std::get_if<int64_t>(&(*output.shape)[axis])
                             : nullptr;
  const Shape shape = declared != nullptr
                          ? Shape(3, *declared)
                          : onnx::example_shape(model.proto, model.weights, output.name,
                                                evaluator_on(model.device.host()));
  const int64_t classes = shape.size() == 3 ? shape[axis] - (is_grid ? 4 : 1) : 0;
  return classes > 0 ? std::optional(classes) : std::nullopt;
}

/// RT-DETR, Deformable DETR and their kin name their outputs as DETR does, but have a sigmoid for
/// each class, and no class for "no object".
void refuse_other_queries(const Model::State& model) {
  if (!model.folder) return;
  const data::Json type =
      data::member(data::read_settings(model.folder->root / "config.json"), "model_type");
  if (type.is_string() &&
      !contains(std::array{"detr", "table-transformer", "yolos"}, type.get<std::string>()))
    fail(
        "it is a detector of the type {}, but only those with DETR's class for \"no object\" are "
        "supported",
        type.get<std::string>());
}

void choose_box_reading(const Model::State& model, data::LabelledImages& data) {
  data::Preprocessing& own = data.samples.preprocessing;
  const bool is_grid =
      onnx::detector_of(model.proto.graph).value_or(onnx::Detector{}).kind == onnx::Detector::Grid;
  if (!is_grid) refuse_other_queries(model);
  own.image_crop.clear();
  own.image_fit = {is_grid ? "letterbox" : "stretch"};
  if (own.image_size.empty()) own.image_size = size_within_config(model, data.images.usual_size());
  if (own.image_size.empty()) own.image_size = size_to_suit(data.images, kLongestOnGrid);
  data.labels.wants_jitter = true;
  const ValueInfo* input = data::image_input_of(model.inputs);
  if (!own.mean.empty() || input == nullptr || input->dtype == DType::UInt8) return;
  own.mean = is_grid ? kUnit.mean : kImageNet.mean;
  own.std = is_grid ? kUnit.deviation : kImageNet.deviation;
}

/// Cuts a box down to the part of the input that shows the image.
boxes::Edges within_image(boxes::Edges edges, const std::optional<data::Placement>& placement) {
  const auto x = [&](double at) {
    return static_cast<float>(placement ? placement->to_input_x(at) : at);
  };
  const auto y = [&](double at) {
    return static_cast<float>(placement ? placement->to_input_y(at) : at);
  };
  return {std::clamp(edges.left, x(0), x(1)), std::clamp(edges.top, y(0), y(1)),
          std::clamp(edges.right, x(0), x(1)), std::clamp(edges.bottom, y(0), y(1))};
}

std::vector<boxes::Detection> detections_of(const Answer& answer) {
  const bool is_grid = answer.tensors[1].item() != 0;
  std::vector<boxes::Detection> all = boxes::detections_among(
      answer.part(0), answer.threshold.value_or(is_grid ? kGridThreshold : kQueryThreshold),
      is_grid);
  for (boxes::Detection& each : all) each.edges = within_image(each.edges, answer.placement);
  return all;
}

std::span<const data::LabelBox> label_boxes(const Answer& answer, size_t tensor) {
  const std::span<const float> numbers = answer.part(tensor);
  return {reinterpret_cast<const data::LabelBox*>(numbers.data()),
          numbers.size() / data::kLabelBoxWidth};
}

void observe_boxes(const Observation& batch, Findings& findings) {
  const std::vector<std::string> no_names;
  for (int64_t i = 0; i < batch.observed[0].shape()[0]; ++i) {
    const auto& images = batch.samples.images;
    const Answer answer{batch.observed, i, no_names,
                        images ? std::optional(images->placement(batch.rows[i])) : std::nullopt,
                        kLeastMeasuredScore};
    boxes::match_detections(detections_of(answer), label_boxes(answer, 2), findings);
  }
}

/// In the image's pixels. Without an image file, the edges stay fractions of the input.
Box box_on_image(const Answer& answer, const boxes::Detection& detection) {
  const std::optional<data::Placement>& placement = answer.placement;
  const auto x = [&](double at) {
    return placement ? std::clamp(placement->to_image_x(at), 0.0, 1.0) *
                           static_cast<double>(placement->image.width)
                     : at;
  };
  const auto y = [&](double at) {
    return placement ? std::clamp(placement->to_image_y(at), 0.0, 1.0) *
                           static_cast<double>(placement->image.height)
                     : at;
  };
  const boxes::Edges& edges = detection.edges;
  return {answer.name_of(detection.label),
          detection.score,
          x(edges.left),
          y(edges.top),
          x(edges.right),
          y(edges.bottom)};
}

void predict_boxes(const Answer& answer, Prediction& prediction) {
  std::vector<Box> all;
  for (const boxes::Detection& each : detections_of(answer))
    all.push_back(box_on_image(answer, each));
  prediction.emplace_back("boxes", all);
}

void predict_right_boxes(const Answer& answer, Prediction& prediction) {
  std::vector<Box> all;
  for (const data::LabelBox& label : label_boxes(answer, 0)) {
    if (label.label >= 0)
      all.push_back(
          box_on_image(answer, {boxes::Edges::of(label), 1, static_cast<int32_t>(label.label)}));
  }
  prediction.emplace_back("boxes", all);
}

}  // namespace

std::vector<std::string> detection_reads(const onnx::GraphProto& graph,
                                         const std::string& /*output*/) {
  const std::optional<onnx::Detector> detector = onnx::detector_of(graph);
  if (!detector) fail("its outputs are not those of a detector such as YOLOv8, YOLO11 or DETR");
  if (detector->kind == onnx::Detector::Queries) return {detector->boxes, detector->logits};
  return {detector->boxes, detector->logits, image_input_name(graph)};
}

Score detection_score(const LossInputs& given) {
  const DetectorOutputs outputs(given.output, given.others);
  const Value labels = cast(given.labels, DType::Float32);
  if (labels.rank() != 3 || labels.size(0) != outputs.logits.size(0) ||
      labels.size(2) != data::kLabelBoxWidth)
    fail(
        "the labels must be [batch, boxes, 6], with a class, four edges and a mark for crowds, but "
        "are {}",
        labels.shape());
  check_within(pick(labels, 2, 0), -1, static_cast<double>(outputs.scores.size(1) - 1),
               "the class {} of a box is not one of the model's");
  Score score = outputs.is_grid ? grid_score(outputs, labels) : query_score(outputs, labels);
  score.task = kDetection.name;
  score.observed = outputs.decoded();
  score.observed.push_back(labels);
  return score;
}

const Task kDetection{
    .name = "detection",
    .has_head = true,
    .count_classes = count_box_classes,
    .open_images = data::open_boxes,
    .choose_reading = choose_box_reading,
    .loss = [](Model::State& /*model*/) { return Loss("detection", {}); },
    .observe = observe_boxes,
    .measure = [](Model::State& /*model*/, const data::Loader& /*loader*/, Findings& findings,
                  Metrics& metrics) { boxes::measure_precision(findings, metrics); },
    .decode =
        [](const ir::Values& reads) {
          return DetectorOutputs(reads[0], std::span(reads).subspan(1)).decoded();
        },
    .predict = predict_boxes,
    .predict_rightly = predict_right_boxes};

}  // namespace onnxgrad
