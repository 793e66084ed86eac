// Decides where standardisation helps. Its statistics come from the training data alone.
#include "train/defaults/standardize.hpp"

#include <cmath>

#include "onnx/edit/editing.hpp"
#include "onnx/edit/scaling.hpp"
#include "train/defaults/learned.hpp"
#include "train/fit/epoch_metrics.hpp"
#include "train/optimizers/update.hpp"

namespace onnxgrad {
namespace {

/// This many columns or more, all within 0 to 255, are taken for pixels. They share one scale,
/// since the ratios between them carry meaning.
constexpr int64_t kFewestAlike = 256;

/// The mean and deviation of each of the `columns`, or of all values if that is 1, unless they are
/// fine as they are. The columns are the last axis, or else the one before `later_axes`.
std::optional<onnx::Scaling> scaling_for(onnx::Scaling::Side side, const std::string& name,
                                         const Tensor& table, int64_t columns, int later_axes = 0) {
  if (table.size() == 0) return std::nullopt;
  const int64_t width = table.size() / table.shape()[0],
                run = later_axes > 0 ? table.shape().back() : 1;
  const std::vector<double> values = table.to_vector<double>();
  if (const auto [lowest, highest] = std::ranges::minmax(values);
      columns >= kFewestAlike && lowest >= 0 && highest <= 255)
    columns = 1;
  const auto count = static_cast<double>(table.size()) / static_cast<double>(columns);
  onnx::Scaling scaling{side, name, std::vector<double>(columns), std::vector<double>(columns),
                        later_axes};
  std::vector<double> farthest(columns);
  for (size_t i = 0; i < values.size(); ++i) scaling.mean[i / run % columns] += values[i];
  for (double& mean : scaling.mean) mean /= count;
  for (size_t i = 0; i < values.size(); ++i) {
    const size_t column = i / run % columns;
    const double distance = std::abs(values[i] - scaling.mean[column]);
    scaling.deviation[column] += distance * distance / count;
    farthest[column] = std::max(farthest[column], distance);
  }
  bool helps = false;
  for (int64_t column = 0; column < columns; ++column) {
    const double mean = std::abs(scaling.mean[column]);
    double& deviation = scaling.deviation[column];
    // The floor keeps an outlier within 16 deviations of the mean.
    deviation = std::max(std::sqrt(deviation), farthest[column] / 16);
    if (!std::isfinite(deviation)) return std::nullopt;
    const bool is_constant = deviation <= 1e-7 * mean;
    helps = helps || std::hypot(mean, deviation) > 4 ||
            (!is_constant && deviation < 0.1 && width < kFewestAlike);
    if (is_constant) deviation = std::max(mean, 1.0);
  }
  return helps ? std::optional(scaling) : std::nullopt;
}

/// For a table, or for series of [samples, steps, columns] or [samples, channels, steps].
std::optional<onnx::Scaling> scaling_for_input(const ValueInfo& input, const Tensor& table,
                                               const onnx::FirstLayers& layers) {
  if (!table.defined() || table.rank() < 2 || table.rank() > 3) return std::nullopt;
  const int axis = layers.has_channels_first ? 1 : table.rank() - 1;
  // An axis of open length holds time steps, not columns, and so does a long one that is convolved.
  const bool are_steps =
      !layers.are_direct && (!input.shape || std::ssize(*input.shape) != table.rank() ||
                             !std::holds_alternative<int64_t>((*input.shape)[axis]) ||
                             (layers.has_channels_first && table.shape()[axis] >= kFewestAlike));
  return scaling_for(onnx::Scaling::Input, input.name, table, are_steps ? 1 : table.shape()[axis],
                     table.rank() - 1 - axis);
}

/// An output that cannot be negative is only scaled, and not shifted.
std::optional<onnx::Scaling> scaling_for_target(const onnx::GraphProto& graph,
                                                const std::string& output, const Tensor& labels) {
  const std::string made = onnx::before_scaling(graph, output);
  const bool is_rectified = onnx::ends_in_rectifier(graph, made);
  if (!is_rectified && !onnx::ends_in_layer(graph, made)) return std::nullopt;
  std::optional<onnx::Scaling> scaling =
      scaling_for(onnx::Scaling::Output, output, labels, labels.size() / labels.shape()[0]);
  for (size_t i = 0; scaling && is_rectified && i < scaling->mean.size(); ++i)
    scaling->deviation[i] = std::hypot(std::exchange(scaling->mean[i], 0), scaling->deviation[i]);
  return scaling;
}

/// Whether the model clearly beats the best constant answer.
bool works_as_it_is(const Metrics& metrics, const Confusion& confusion, const Tensor& labels) {
  if (confusion.empty()) {
    const std::vector<double> values =
        labels.defined() ? labels.to_vector<double>() : std::vector<double>();
    double sum = 0, squares = 0;
    for (const double value : values) sum += value / static_cast<double>(values.size());
    for (const double value : values)
      squares += (value - sum) * (value - sum) / static_cast<double>(values.size());
    return metrics.at("loss") < 0.8 * squares;
  }
  std::map<int64_t, double> counts;
  double all = 0, commonest = 0;
  for (const auto& [pair, count] : confusion) {
    all += static_cast<double>(count);
    commonest = std::max(commonest, counts[pair.first] += static_cast<double>(count));
  }
  return 1 - metrics.at("accuracy") < 0.6 * (1 - commonest / all);
}

/// Makes `scaling` a division by powers of two, and multiplies the weights that read the columns by
/// the same, so that no result changes. Returns false if those weights are not all trained.
bool move_into_weights(Trainer::State& state, onnx::Scaling& scaling) {
  std::vector<Tensor> matrices;  // Each is [outputs, columns].
  const auto columns = std::ssize(scaling.mean);
  const onnx::Wiring wiring(state.model.proto.graph);
  const onnx::FirstLayers layers = onnx::layers_reading(state.model.proto.graph, scaling.tensor);
  if (!layers.are_direct) return false;
  for (const onnx::NodeProto* layer : layers.nodes) {
    const onnx::Attribute* listed = layer->find("coefficients");
    const onnx::Weight* weight =
        listed != nullptr && listed->trained ? state.model.weights.find(*listed->trained)
        : layer->inputs.size() > 1           ? state.model.weights.find(layer->inputs[1])
                                             : nullptr;
    if (!contains(state.trained, weight) || wiring.readers(weight->name) > 1 ||
        is_narrow(weight->proto->dtype))
      return false;
    const Tensor& own = weight->storage();
    if (listed == nullptr && own.rank() != 2) return false;
    matrices.push_back(listed != nullptr ? own.view({own.size() / columns, columns}, {columns, 1})
                       : onnx::integer_of(*layer, "transB") != 0 ? own
                                                                 : onnx::transposed(own));
  }
  for (int64_t column = 0; column < columns; ++column) {
    const double size =
        std::hypot(std::exchange(scaling.mean[column], 0), scaling.deviation[column]);
    scaling.deviation[column] = std::exp2(std::round(std::log2(size)));
  }
  for (const Tensor& matrix : matrices) {
    std::vector<double> values = matrix.to_vector<double>();
    for (size_t i = 0; i < values.size(); ++i) values[i] *= scaling.deviation[i % columns];
    state.model.overwrite([&] { matrix.copy_from(Tensor::from(matrix.shape(), values)); });
  }
  return true;
}

bool is_regression(const Loss& loss) {
  return loss.name != "auto" && loss_kind(loss.name).labels == LossKind::Quantities;
}

}  // namespace

bool standardize_pixels(Trainer::State& state, const data::Loader& loader,
                        const std::string& input) {
  Model::State& model = state.model;
  if (model.use([&] {
        return age_of(model) != Age::Fresh ||
               onnx::layers_reading(model.proto.graph, input).nodes.empty();
      }))
    return false;
  const Tensor images = loader.sample(16).at(input);
  if (!is_float(images.dtype())) return false;
  double sum = 0, squares = 0;
  for (const double pixel : std::span(images.data<float>(), images.size())) {
    sum += pixel;
    squares += pixel * pixel;
  }
  const double mean = sum / static_cast<double>(images.size()),
               deviation = std::sqrt(squares / static_cast<double>(images.size()) - mean * mean);
  if (!(deviation > 1e-3) || (deviation > 0.5 && std::hypot(mean, deviation) < 2)) return false;
  model.use([&] {
    onnx::set_scaling(model.proto, model.weights,
                      {onnx::Scaling::Input, input, {mean}, {deviation}});
    ++model.edits;
  });
  return true;
}

std::string standardize(Trainer::State& state, const data::Loader& loader,
                        const data::Wanted& wanted) {
  Model::State& model = state.model;
  const LossTerm* judged = state.objective.judged();
  // Masks and boxes have no constant answer to judge the model against.
  const Task* task = task_in_use(state, loader.samples());
  if (judged == nullptr || wanted.inputs.empty() ||
      (task != nullptr && task->open_images != nullptr))
    return "";
  const Tensor labels = loader.array(judged->keys()[0]);
  const ValueInfo &input = wanted.inputs[0], &output = judged->output();
  std::optional<onnx::Scaling> columns, target;
  std::array<bool, 2> was_scaled{};  // By side, in an earlier run.
  model.use([&] {
    const onnx::GraphProto& graph = model.proto.graph;
    for (const auto side : {onnx::Scaling::Input, onnx::Scaling::Output})
      was_scaled[side] = onnx::scaling_of(graph, side).has_value();
    // Pixels keep their scale from one data set to the next.
    if (input.shape && input.shape->size() > 3) was_scaled[onnx::Scaling::Input] = false;
    const onnx::FirstLayers layers = onnx::layers_reading(graph, input.name);
    if (is_float(input.dtype) && !layers.nodes.empty() &&
        loader.samples().kind != data::Samples::OfImages) {
      // A pretrained model of sound or of series knows its own scale.
      const bool is_table = layers.are_direct && input.shape && input.shape->size() == 2;
      if (is_table || was_scaled[onnx::Scaling::Input] || age_of(model) != Age::Learned)
        columns = scaling_for_input(input, loader.array(input.name), layers);
    }
    if (optimizer_kind(state.options.optimizer->name).traits.ignores_gradient_scale &&
        labels.rank() > 0 && labels.rank() <= 2 &&
        labels.size() / labels.shape()[0] == wanted.outputs &&
        (!output.shape || output.shape->size() <= 2) && is_float(output.dtype))
      target = scaling_for_target(graph, output.name, labels);
  });
  if (!columns && !target && !was_scaled[0] && !was_scaled[1]) return "";
  Findings findings;
  const data::Loader sample = loader.some(512);
  const Metrics metrics = metrics_of(state, evaluated(state, sample, nullptr, &findings));
  const Confusion& confusion = findings.confusion;
  const Tensor sampled = sample.array(judged->keys()[0]);
  return model.use([&] {
    const bool is_mse = judged->loss().name == "mse";
    // L1 and Huber grow as the error, not as its square, so convert them to a rough MSE.
    const Metrics squared{{"loss", 1.5 * std::pow(metrics.at("loss"), 2)}};
    const bool works =
        works_as_it_is(is_mse || !confusion.empty() ? metrics : squared, confusion, sampled) &&
        (confusion.empty() || age_of(model) != Age::Fresh);
    if (works || !is_regression(judged->loss())) target.reset();
    if (works && columns &&
        (was_scaled[onnx::Scaling::Input] || !move_into_weights(state, *columns)))
      columns.reset();
    // If the model fails on this data, an earlier run's scaling does not suit it.
    for (const auto side : {onnx::Scaling::Input, onnx::Scaling::Output}) {
      if (!works && was_scaled[side]) onnx::remove_scaling(model.proto, model.weights, side);
    }
    for (const auto& scaling : {columns, target}) {
      if (scaling) onnx::set_scaling(model.proto, model.weights, *scaling);
    }
    ++model.edits;
    if (state.recipe && works) state.recipe = choose_recipe(model, state.trained);
    return std::string(columns ? "the columns" : "") + (columns && target ? " and " : "") +
           (target ? "the target" : "");
  });
}

}  // namespace onnxgrad
