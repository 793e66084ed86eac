// Losses, loss scales, datasets and LoRA.
#include "bindings.hpp"
#include "core/fail.hpp"

namespace onnxgrad::python {
namespace {

using Name = std::optional<std::string>;

template <class T>
std::vector<T> to_numbers(nb::handle given, const char* name) {
  if (given.is_none()) return {};
  const Tensor numbers = to_tensor(given, name);
  if (std::is_integral_v<T> && !is_integer(numbers.dtype())) fail("{} must be whole numbers", name);
  return numbers.to_vector<T>();
}

template <class Options>
void bind_plain_loss(nb::module_& module, const char* name, const char* summary) {
  nb::class_<Options>(module, name, summary)
      .def(
          "__init__",
          [](Options* self, const Name& output, const std::string& labels) {
            new (self) Options{output.value_or(""), labels};
          },
          nb::kw_only(), "output"_a = nb::none(), "labels"_a = Options().labels);
}

void bind_losses(nb::module_& module) {
  const CrossEntropy defaults;
  nb::class_<CrossEntropy>(module, "CrossEntropy", "Takes class indices or class probabilities.")
      .def(
          "__init__",
          [](CrossEntropy* self, int64_t ignore_index, double label_smoothing, nb::handle weight,
             std::optional<int> axis, int64_t shift, const Name& output,
             const std::string& labels) {
            const auto weights = to_numbers<double>(weight, "weight");
            new (self) CrossEntropy{
                output.value_or(""), labels, ignore_index, label_smoothing, weights, axis, shift};
          },
          nb::kw_only(), "ignore_index"_a = defaults.ignore_index,
          "label_smoothing"_a = defaults.label_smoothing, "weight"_a = nb::none(),
          "axis"_a = nb::none(), "shift"_a = defaults.shift, "output"_a = nb::none(),
          "labels"_a = defaults.labels);
  bind_plain_loss<BinaryCrossEntropy>(module, "BinaryCrossEntropy",
                                      "Takes logits, or what feeds a final Sigmoid.");
  bind_plain_loss<MSE>(module, "MSE", "The mean squared error.");
  bind_plain_loss<L1>(module, "L1", "The mean absolute error.");
  nb::class_<Huber>(module, "Huber", "Squared up to `delta`, and linear beyond.")
      .def(
          "__init__",
          [](Huber* self, double delta, const Name& output, const std::string& labels) {
            new (self) Huber{output.value_or(""), labels, delta};
          },
          nb::kw_only(), "delta"_a = Huber().delta, "output"_a = nb::none(),
          "labels"_a = Huber().labels);
  nb::class_<Output>(module, "Output", "A loss that the graph computes.")
      .def(
          "__init__", [](Output* self, const std::string& name) { new (self) Output{name}; },
          "name"_a);
  nb::class_<Contrastive>(module, "Contrastive",
                          "For embeddings: samples with equal labels belong together.")
      .def(
          "__init__",
          [](Contrastive* self, double temperature, const std::string& pooling, const Name& output,
             const std::string& labels) {
            new (self) Contrastive{output.value_or(""), labels, temperature, pooling};
          },
          "temperature"_a = Contrastive().temperature, nb::kw_only(),
          "pooling"_a = Contrastive().pooling, "output"_a = nb::none(),
          "labels"_a = Contrastive().labels);
  nb::class_<LossGraph>(module, "Graph", "A loss that another ONNX model computes.")
      .def(
          "__init__",
          [](LossGraph* self, nb::handle model) {
            new (self) LossGraph{load_any(model, "cpu", nb::none(), false)};
          },
          "model"_a.none());
}

void bind_loss_scale(nb::module_& module) {
  const AutoLossScale defaults;
  nb::class_<AutoLossScale>(module, "AutoLossScale",
                            "A loss scale that turns round before float16 gradients overflow.")
      .def(
          "__init__",
          [](AutoLossScale* self, double initial, double edge, double threshold, int64_t period,
             nb::handle track) {
            AutoLossScale options{initial, edge, threshold, period, to_names(track, "track")};
            if (nb::isinstance<nb::str>(track)) options.track = nb::cast<std::string>(track);
            validate(options);
            new (self) AutoLossScale(std::move(options));
          },
          "initial"_a = defaults.initial, nb::kw_only(), "edge"_a = defaults.edge,
          "threshold"_a = defaults.threshold, "period"_a = defaults.period, "track"_a = "all");
}

char to_letter(const Name& given, const char* name) {
  if (given && given->size() != 1) fail("{} must be one character, but is \"{}\"", name, *given);
  return given ? given->front() : '\0';
}

void bind_dataset(nb::module_& module) {
  nb::class_<Dataset>(module, "Dataset", "A file or a folder of images, and how to read it.")
      .def(
          "__init__",
          [](Dataset* self, nb::handle path, nb::handle label, nb::handle ignore,
             const Name& separator, const Name& decimal, nb::handle image_size, nb::handle mean,
             nb::handle deviation, bool flip, bool crop) {
            new (self) Dataset{to_path(path),
                               to_names(label, "label"),
                               to_names(ignore, "ignore"),
                               to_letter(separator, "separator"),
                               to_letter(decimal, "decimal"),
                               to_numbers<int64_t>(image_size, "image_size"),
                               to_numbers<double>(mean, "mean"),
                               to_numbers<double>(deviation, "std"),
                               flip,
                               crop};
          },
          "path"_a.none(), nb::kw_only(), "label"_a = nb::none(), "ignore"_a = nb::none(),
          "separator"_a = nb::none(), "decimal"_a = nb::none(), "image_size"_a = nb::none(),
          "mean"_a = nb::none(), "std"_a = nb::none(), "flip"_a = false, "crop"_a = false);
}

}  // namespace

void bind_options(nb::module_& module) {
  bind_dataset(module);
  bind_loss_scale(module);
  bind_losses(module);
  nb::class_<LoRA>(module, "LoRA", "Trains two thin matrices beside each chosen weight.")
      .def(
          "__init__",
          [](LoRA* self, int64_t rank, double alpha, nb::handle targets) {
            LoRA options{rank, alpha, to_names(targets, "targets")};
            if (!targets.is_none() && options.targets.empty())
              throw Error("there is nothing to adapt: targets is empty");
            new (self) LoRA(std::move(options));
          },
          "rank"_a = LoRA().rank, nb::kw_only(), "alpha"_a = LoRA().alpha,
          "targets"_a = nb::none());
}

}  // namespace onnxgrad::python
