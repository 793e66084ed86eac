// Trainer.
#include <csignal>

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

Loss to_loss(nb::handle given) {
  if (given.is_none()) return NoLoss();
  const auto is_list = [](nb::handle object) {
    return nb::isinstance<nb::list>(object) || nb::isinstance<nb::tuple>(object);
  };
  if (!is_list(given)) return to_choice(given, "losses", loss_named);
  LossSum sum;
  for (const nb::handle entry : given) {
    double weight = 0;
    if (!is_list(entry) || nb::len(entry) != 2 || !nb::try_cast(entry[0], weight))
      fail("each entry in a list of losses must be (weight, loss), but one is {}",
           nb::repr(entry).c_str());
    sum.push_back({weight, to_loss(entry[1])});
  }
  return sum;
}

std::optional<double> to_number(nb::handle given, const char* name) {
  if (given.is_none()) return std::nullopt;
  double number = 0;
  if (!nb::try_cast(given, number))
    fail("{} must be a number, but is of type {}", name, kind_of(given));
  return number;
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

void construct_trainer(Trainer* self, nb::handle model, nb::handle loss, nb::handle optimizer,
                       nb::handle trainable, nb::handle frozen, int64_t seed, nb::handle precision,
                       nb::handle loss_scale, int64_t accumulate, nb::handle clip_norm,
                       nb::handle lora, nb::handle memory_limit, bool distributed,
                       bool shard_optimizer) {
  if (!nb::isinstance<Model>(model))
    fail("a trainer needs a model from onnxgrad.load, but got one of type {}", kind_of(model));
  TrainerOptions options{to_loss(loss),
                         optimizer.is_none()
                             ? std::nullopt
                             : std::optional(to_choice(optimizer, "optimizers", optimizer_named)),
                         to_names(trainable, "trainable"),
                         to_names(frozen, "frozen"),
                         static_cast<uint64_t>(seed),
                         precision_named(nb::str(precision).c_str()),
                         to_loss_scale(loss_scale),
                         accumulate,
                         to_number(clip_norm, "clip_norm")};
  options.distributed = distributed;
  options.shard_optimizer = shard_optimizer;
  if (!lora.is_none() && !nb::try_cast(lora, options.lora.emplace()))
    fail("lora must be a LoRA, but is of type {}", kind_of(lora));
  if (const std::optional<double> bytes = to_number(memory_limit, "memory_limit")) {
    if (!(*bytes >= 0)) fail("memory_limit must not be negative, but is {}", *bytes);
    options.memory_limit = static_cast<size_t>(std::min(*bytes, 0x1p62));
  }
  if (!trainable.is_none() && options.trainable.empty())
    fail("there is nothing to train: trainable is empty");
  const auto handle = nb::cast<Model>(model);
  without_gil([&] { new (self) Trainer(handle, options); });
}

/// The result is used without the GIL. The caller keeps `data` alive.
Data to_data(nb::handle data) {
  if (is_path(data) || nb::isinstance<Dataset>(data)) return to_dataset(data);
  if (nb::hasattr(data, "keys")) return to_tensors(data, "the data", true);
  if (!nb::isinstance<nb::iterable>(data)) {
    fail(
        "data must be a mapping of arrays, a path, a Dataset or an iterable of batches, but is of "
        "type {}",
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

/// While it lives, a SIGTERM that nothing else handles raises SystemExit, so that `fit` can save.
class Termination {
 public:
  explicit Termination(bool wanted) {
    const nb::module_ threading = nb::module_::import_("threading");
    active_ = wanted && threading.attr("current_thread")().is(threading.attr("main_thread")()) &&
              signal_.attr("getsignal")(SIGTERM).is(signal_.attr("SIG_DFL"));
    if (!active_) return;
    signal_.attr("signal")(SIGTERM, nb::cpp_function(
                                        [](int number, nb::handle /*frame*/) {
                                          nb::module_::import_("sys").attr("exit")(128 + number);
                                        },
                                        "number"_a, "frame"_a.none()));
  }
  ~Termination() {
    if (!active_) return;
    PyObject* const action = PyObject_GetAttrString(signal_.ptr(), "SIG_DFL");
    PyObject* const result = PyObject_CallMethod(signal_.ptr(), "signal", "iN", SIGTERM, action);
    if (result == nullptr) PyErr_Clear();
    Py_XDECREF(result);
  }
  Termination(const Termination&) = delete;
  Termination& operator=(const Termination&) = delete;

 private:
  nb::module_ signal_ = nb::module_::import_("signal");
  bool active_;
};

nb::dict to_python(const Metrics& metrics) {
  nb::dict result;
  for (const auto& [name, value] : metrics) {
    result[name.c_str()] = name == "epoch" || name.ends_with("_steps")
                               ? nb::cast(static_cast<int64_t>(value))
                               : nb::cast(value);
  }
  return result;
}

nb::list fit(Trainer& trainer, nb::handle data, int64_t epochs, std::optional<int64_t> batch_size,
             nb::handle validation, std::optional<int64_t> patience, bool keep_best,
             nb::handle on_epoch, bool progress, nb::handle checkpoint,
             std::optional<int64_t> checkpoint_every, bool resume, nb::handle report,
             bool standardize) {
  FitOptions options{epochs,
                     batch_size,
                     {},
                     patience,
                     keep_best,
                     progress,
                     {},
                     raise_signals,
                     checkpoint.is_none() ? "" : to_path(checkpoint),
                     checkpoint_every,
                     resume};
  options.standardize = standardize;
  if (!report.is_none()) options.report = to_path(report);
  if (nb::isinstance<nb::float_>(validation)) {
    options.validation_share = nb::cast<double>(validation);
  } else if (!validation.is_none()) {
    options.validation = is_path(validation) ? Data(to_path(validation)) : to_data(validation);
  }
  if (!on_epoch.is_none()) {
    if (PyCallable_Check(on_epoch.ptr()) == 0)
      fail("on_epoch must be callable, but is of type {}", kind_of(on_epoch));
    options.on_epoch = [on_epoch](const Metrics& metrics) {
      const nb::gil_scoped_acquire held;
      on_epoch(to_python(metrics));
    };
  }
  const Data source = to_data(data);
  if (std::holds_alternative<Batches>(source)) {
    const Py_ssize_t count = PyObject_Size(data.ptr());
    count >= 0 ? void(options.batches = count) : PyErr_Clear();
  }
  const Termination termination(!checkpoint.is_none());
  nb::list history;
  for (const Metrics& metrics : without_gil([&] { return trainer.fit(source, options); }))
    history.append(to_python(metrics));
  return history;
}

nb::dict evaluate(Trainer& trainer, nb::handle data, std::optional<int64_t> batch_size) {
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

template <auto kMethod>
void on_path(Trainer& trainer, nb::handle path) {
  const std::filesystem::path file = to_path(path);
  without_gil([&] { (trainer.*kMethod)(file); });
}

}  // namespace

void raise_signals() {
  const nb::gil_scoped_acquire held;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

void bind_trainer(nb::module_& module) {
  const FitOptions defaults;
  const nb::call_guard<nb::gil_scoped_release> released;
  nb::class_<Trainer>(module, "Trainer", "Trains a model. A step that raises has changed nothing.")
      .def("__init__", construct_trainer, "model"_a.none(), nb::kw_only(), "loss"_a.none() = "auto",
           "optimizer"_a = nb::none(), "trainable"_a = nb::none(), "frozen"_a = nb::none(),
           "seed"_a = 0, "precision"_a.none() = "fp32", "loss_scale"_a = nb::none(),
           "accumulate"_a = 1, "clip_norm"_a = nb::none(), "lora"_a = nb::none(),
           "memory_limit"_a = nb::none(), "distributed"_a = false, "shard_optimizer"_a = false)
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
           "batch_size"_a = nb::none(), "validation"_a = nb::none(), "patience"_a = nb::none(),
           "keep_best"_a = defaults.keep_best, "on_epoch"_a = nb::none(),
           "progress"_a = defaults.progress, "checkpoint"_a = nb::none(),
           "checkpoint_every"_a = nb::none(), "resume"_a = false, "report"_a = nb::none(),
           "standardize"_a = defaults.standardize,
           "Shuffles and trains. Returns one dict of metrics for each epoch.")
      .def("evaluate", evaluate, "data"_a.none(), nb::kw_only(), "batch_size"_a = nb::none(),
           "The loss, and the accuracy if there are classes, in inference form.")
      .def("export", on_path<&Trainer::export_model>, "path"_a.none(),
           "Writes standard ONNX, ready for inference.")
      .def("save", on_path<&Trainer::save>, "path"_a.none(), "Writes a checkpoint.")
      .def("restore", on_path<&Trainer::restore>, "path"_a.none(),
           "Loads all of a checkpoint, or nothing.")
      .def("reset", &Trainer::reset, released, "Forgets the optimizer's state.")
      .def_prop_ro("model", &Trainer::model)
      .def_prop_ro("rank", &Trainer::rank, "Which of the replicas this is, from 0.")
      .def_prop_ro("replicas", &Trainer::replicas)
      .def_prop_ro("trainable", &Trainer::trainable, "The names of the weights that are trained.")
      .def_prop_ro("steps", &Trainer::steps, released, "The number of updates so far.")
      .def_prop_ro("skipped_steps", &Trainer::skipped_steps, released,
                   "The steps that changed no weight, since a gradient was not finite.")
      .def_prop_ro(
          "nonfinite_steps", &Trainer::nonfinite_steps, released,
          "The updates in which some elements kept their values, as the new ones were not finite.")
      .def_prop_ro("loss_scale", &Trainer::loss_scale, released,
                   "That of the next step. It is 1 if nothing is scaled.")
      .def_prop_ro("activation_bytes", &Trainer::activation_bytes, released,
                   "What the last forward pass kept for its backward pass.")
      .def_prop_ro("optimizer_bytes", &Trainer::optimizer_bytes, released,
                   "Of the state that the optimizer keeps in this process.")
      .def_prop_ro("arena_bytes", &Trainer::arena_bytes, released,
                   "What the last step needed beside weights and optimizer state, which "
                   "`memory_limit` bounds.")
      .def_prop_rw(
          "lr", &Trainer::lr, &Trainer::set_lr, released,
          "That of the next update. Setting it ends any schedule, and recompiles nothing.");
}

}  // namespace onnxgrad::python
