// Losses, optimizers and loss scales.
#include "bindings.hpp"

namespace onnxgrad::python {
namespace {

using Name = std::optional<std::string>;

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
            const auto weights = weight.is_none() ? std::vector<double>()
                                                  : to_tensor(weight, "weight").to_vector<double>();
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
}

template <class Options, class... Fields>
void construct(Options* self, Fields... fields) {
  validate(*new (self) Options{fields...});
}

template <class Options>
void bind_adam(nb::module_& module, const char* name, const char* summary) {
  const Options defaults;
  nb::class_<Options>(module, name, summary)
      .def("__init__",
           construct<Options, double, std::pair<double, double>, double, double, bool, bool>,
           "lr"_a = defaults.lr, nb::kw_only(), "betas"_a = defaults.betas, "eps"_a = defaults.eps,
           "weight_decay"_a = defaults.weight_decay, "amsgrad"_a = false, "maximize"_a = false)
      .def_ro("lr", &Options::lr);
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

}  // namespace

void bind_options(nb::module_& module) {
  bind_loss_scale(module);
  bind_losses(module);
  bind_adam<Adam>(module, "Adam", "Adam, as in PyTorch.");
  bind_adam<AdamW>(module, "AdamW", "Adam with decoupled weight decay, as in PyTorch.");
  nb::class_<SGD>(module, "SGD", "Stochastic gradient descent, as in PyTorch.")
      .def("__init__", construct<SGD, double, double, double, double, bool, bool>,
           "lr"_a = SGD().lr, nb::kw_only(), "momentum"_a = 0.0, "dampening"_a = 0.0,
           "weight_decay"_a = 0.0, "nesterov"_a = false, "maximize"_a = false)
      .def_ro("lr", &SGD::lr);
}

}  // namespace onnxgrad::python
