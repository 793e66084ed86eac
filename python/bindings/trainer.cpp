// Trainer.
#include "bindings.hpp"
#include "core/fail.hpp"

namespace onnxgrad::python {
namespace {

/// A name, or an object of one of the variant's types.
template <class... Options>
std::variant<Options...> to_choice(nb::handle object, const char* what,
                                   std::variant<Options...> (*named)(std::string_view)) {
  if (nb::isinstance<nb::str>(object)) return named(nb::cast<std::string>(object));
  std::variant<Options...> choice;
  if (!((nb::isinstance<Options>(object) && (choice = nb::cast<Options>(object), true)) || ...)) {
    fail("{} is not one of onnxgrad's {}", nb::repr(object).c_str(), what);
  }
  return choice;
}

LossScale to_loss_scale(nb::handle given) {
  if (given.is_none()) return {};
  if (nb::isinstance<AutoLossScale>(given)) return nb::cast<AutoLossScale>(given);
  if (nb::isinstance<nb::str>(given) && nb::cast<std::string>(given) == "auto")
    return AutoLossScale();
  if (double fixed = 0; !nb::isinstance<nb::bool_>(given) && nb::try_cast(given, fixed))
    return fixed;
  fail("loss_scale must be a number or an AutoLossScale, but is {}", nb::repr(given).c_str());
}

void construct(Trainer* self, nb::handle model, nb::handle loss, nb::handle optimizer,
               nb::handle trainable, nb::handle frozen, int64_t seed, nb::handle precision,
               nb::handle loss_scale) {
  if (!nb::isinstance<Model>(model))
    fail("a trainer needs a model from onnxgrad.load, but got one of type {}", kind_of(model));
  const TrainerOptions options{loss.is_none() ? NoLoss() : to_choice(loss, "losses", loss_named),
                               to_choice(optimizer, "optimizers", optimizer_named),
                               to_names(trainable, "trainable"),
                               to_names(frozen, "frozen"),
                               static_cast<uint64_t>(seed),
                               precision_named(nb::str(precision).c_str()),
                               to_loss_scale(loss_scale)};
  if (!trainable.is_none() && options.trainable.empty())
    fail("there is nothing to train: trainable is empty");
  const auto handle = nb::cast<Model>(model);
  without_gil([&] { new (self) Trainer(handle, options); });
}

/// The result is used without the GIL. The caller keeps `data` alive.
Data to_data(nb::handle data) {
  if (is_path(data)) return to_path(data);
  if (nb::hasattr(data, "keys")) return to_tensors(data, "the data", true);
  if (!nb::isinstance<nb::iterable>(data)) {
    fail("data must be a mapping of arrays, a path or an iterable of batches, but is of type {}",
         kind_of(data));
  }
  return Batches([data]() -> NextBatch {
    const nb::gil_scoped_acquire held;
    const std::shared_ptr<PyObject> iterator(nb::iter(data).release().ptr(), [](PyObject* object) {
      const nb::gil_scoped_acquire again;
      Py_DECREF(object);
    });
    return [iterator]() -> std::optional<Tensors> {
      const nb::gil_scoped_acquire again;
      const nb::object batch = nb::steal(PyIter_Next(iterator.get()));
      if (PyErr_Occurred() != nullptr) throw nb::python_error();
      if (!batch.is_valid()) return std::nullopt;
      return to_tensors(batch, "a batch", true);
    };
  });
}

void raise_signals() {
  const nb::gil_scoped_acquire held;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

nb::dict to_python(const Metrics& metrics) {
  nb::dict result;
  for (const auto& [name, value] : metrics) {
    result[name.c_str()] = name == "epoch" || name == "skipped_steps"
                               ? nb::cast(static_cast<int64_t>(value))
                               : nb::cast(value);
  }
  return result;
}

nb::list fit(Trainer& trainer, nb::handle data, int64_t epochs, int64_t batch_size,
             nb::handle validation, std::optional<int64_t> patience, bool keep_best,
             nb::handle on_epoch, bool progress) {
  FitOptions options{epochs, batch_size, {}, patience, keep_best, progress, {}, raise_signals};
  if (!validation.is_none()) options.validation = to_data(validation);
  if (!on_epoch.is_none()) {
    if (PyCallable_Check(on_epoch.ptr()) == 0)
      fail("on_epoch must be callable, but is of type {}", kind_of(on_epoch));
    options.on_epoch = [on_epoch](const Metrics& metrics) {
      const nb::gil_scoped_acquire held;
      on_epoch(to_python(metrics));
    };
  }
  const Data source = to_data(data);
  nb::list history;
  for (const Metrics& metrics : without_gil([&] { return trainer.fit(source, options); }))
    history.append(to_python(metrics));
  return history;
}

nb::dict evaluate(Trainer& trainer, nb::handle data, int64_t batch_size) {
  const Data source = to_data(data);
  return to_python(
      without_gil([&] { return trainer.evaluate(source, batch_size, raise_signals); }));
}

template <class Result>
Result on_batch(Trainer& trainer, Result (Trainer::*method)(const Tensors&, const Tensors&),
                nb::handle batch, nb::handle output_gradients) {
  const Tensors tensors = to_tensors(batch, "a batch", true);
  const Tensors gradients =
      output_gradients.is_none() ? Tensors() : to_tensors(output_gradients, "the output gradients");
  return without_gil([&] { return (trainer.*method)(tensors, gradients); });
}

}  // namespace

void bind_trainer(nb::module_& module) {
  const FitOptions defaults;
  const nb::call_guard<nb::gil_scoped_release> released;
  nb::class_<Trainer>(module, "Trainer", "Trains a model. A step that raises has changed nothing.")
      .def("__init__", construct, "model"_a.none(), nb::kw_only(), "loss"_a.none() = "auto",
           "optimizer"_a.none() = "adamw", "trainable"_a = nb::none(), "frozen"_a = nb::none(),
           "seed"_a = 0, "precision"_a.none() = "fp32", "loss_scale"_a = nb::none())
      .def(
          "step",
          [](Trainer& self, nb::handle batch, nb::handle gradients) {
            return on_batch(self, &Trainer::step, batch, gradients);
          },
          "batch"_a.none(), nb::kw_only(), "output_gradients"_a = nb::none(),
          "One update of the model. Returns the loss before it.")
      .def(
          "gradients",
          [](Trainer& self, nb::handle batch, nb::handle gradients) {
            return to_dict(on_batch(self, &Trainer::gradients, batch, gradients), self.trainable());
          },
          "batch"_a.none(), nb::kw_only(), "output_gradients"_a = nb::none(),
          "The gradients that `step` would use. Nothing changes.")
      .def("fit", fit, "data"_a.none(), nb::kw_only(), "epochs"_a = defaults.epochs,
           "batch_size"_a = defaults.batch_size, "validation"_a = nb::none(),
           "patience"_a = nb::none(), "keep_best"_a = defaults.keep_best, "on_epoch"_a = nb::none(),
           "progress"_a = defaults.progress,
           "Shuffles and trains. Returns one dict of metrics for each epoch.")
      .def("evaluate", evaluate, "data"_a.none(), nb::kw_only(),
           "batch_size"_a = defaults.batch_size,
           "The loss, and the accuracy if there are classes, in inference form.")
      .def(
          "export",
          [](const Trainer& self, nb::handle path) {
            const std::filesystem::path target = to_path(path);
            without_gil([&] { self.export_model(target); });
          },
          "path"_a.none(), "Writes standard ONNX, ready for inference.")
      .def("reset", &Trainer::reset, released, "Forgets the optimizer's state.")
      .def_prop_ro("model", &Trainer::model)
      .def_prop_ro("trainable", &Trainer::trainable, "The names of the weights that are trained.")
      .def_prop_ro("steps", &Trainer::steps, released, "The number of updates so far.")
      .def_prop_ro("skipped_steps", &Trainer::skipped_steps, released,
                   "The steps that changed no weight, since a gradient was not finite.")
      .def_prop_ro("loss_scale", &Trainer::loss_scale, released,
                   "That of the next step. It is 1 if nothing is scaled.")
      .def_prop_ro("activation_bytes", &Trainer::activation_bytes, released,
                   "What the last forward pass kept for its backward pass.")
      .def_prop_rw("lr", &Trainer::lr, &Trainer::set_lr, released,
                   "Setting it recompiles nothing.");
}

}  // namespace onnxgrad::python
