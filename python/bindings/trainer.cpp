// Binds Trainer. The GIL is released while it works, and taken back for callbacks, iterators and
// signal checks.
#include <csignal>

#include "bindings.hpp"
#include "core/fail.hpp"
#include "options/settings.hpp"

namespace onnxgrad::python {
namespace {

void construct_trainer(Trainer* self, nb::handle model, nb::handle loss, nb::handle optimizer,
                       nb::handle loss_scale, nb::handle lora, const nb::kwargs& keywords) {
  if (!nb::isinstance<Model>(model))
    fail("a trainer needs a model from onnxgrad.load, but got one of type {}", kind_of(model));
  TrainerOptions options{.loss = to_loss(loss), .loss_scale = to_loss_scale(loss_scale)};
  if (!optimizer.is_none()) options.optimizer = to_optimizer(optimizer);
  if (!lora.is_none()) options.lora = to_lora(lora);
  set_keywords(fields_of(options), keywords, "Trainer");
  const auto handle = nb::cast<Model>(model);
  without_gil([&] { new (self) Trainer(handle, options); });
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

nb::list fit(Trainer& trainer, nb::handle data, nb::handle validation, nb::handle on_epoch,
             const nb::kwargs& keywords) {
  FitOptions options{.between_steps = raise_signals};
  set_keywords(fields_of(options), keywords, "fit");
  if (nb::isinstance<nb::float_>(validation)) {
    options.validation_share = nb::cast<double>(validation);
  } else if (is_path(validation)) {
    settings::set_validation(options, to_path(validation).string());
  } else if (!validation.is_none()) {
    options.validation = to_data(validation, trainer.model());
  }
  if (!on_epoch.is_none()) {
    if (PyCallable_Check(on_epoch.ptr()) == 0)
      fail("on_epoch must be callable, but is of type {}", kind_of(on_epoch));
    options.on_epoch = [on_epoch](const Metrics& metrics) {
      const nb::gil_scoped_acquire held;
      on_epoch(to_python(metrics));
    };
  }
  const Data source = to_data(data, trainer.model());
  if (std::holds_alternative<Batches>(source)) {
    const Py_ssize_t count = PyObject_Size(data.ptr());
    count >= 0 ? void(options.batches = count) : PyErr_Clear();
  }
  const Termination termination(!options.checkpoint.empty());
  nb::list history;
  for (const Metrics& metrics : without_gil([&] { return trainer.fit(source, options); }))
    history.append(to_python(metrics));
  return history;
}

nb::dict evaluate(Trainer& trainer, nb::handle data, std::optional<int64_t> batch_size) {
  const Data source = to_data(data, trainer.model());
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
  const nb::call_guard<nb::gil_scoped_release> released;
  nb::class_<Trainer> type(module, "Trainer",
                           "Trains a model. A step that raises has changed nothing.");
  define(type, "__init__", construct_trainer,
         "Chooses what to train, and how. Programs are compiled at the first step.",
         with_keywords<TrainerOptions>(
             {{"model", "Model", "From `load`. Training changes its weights."},
              {"loss", "str | Loss | Graph | Sequence[tuple[float, str | Loss | Graph]] | None",
               "A name, a loss, or pairs of a weight and a loss. With None, steps take output "
               "gradients.",
               "'auto'"},
              {"optimizer", "str | Optimizer | None",
               "By default, AdamW at rates that suit the weights and the run.", "None"},
              {"loss_scale", "float | str | AutoLossScale | None",
               "A fixed scale, or \"auto\". By default, it is automatic for fp16, and else there "
               "is none.",
               "None"},
              {"lora", "LoRA | None", "Adds adapters, and trains those in place of the weights.",
               "None"}}),
         "None", "model"_a.none(), nb::kw_only(), "loss"_a.none() = "auto",
         "optimizer"_a = nb::none(), "loss_scale"_a = nb::none(), "lora"_a = nb::none(),
         "keywords"_a);
  const Parameters batch{
      {"batch", kBatchType, "An array for each input of the model, and the labels."},
      {"output_gradients", kBatchType + " | None",
       "Gradients that arrive at the named tensors, from a loss that is computed elsewhere.",
       "None"}};
  define(
      type, "step",
      [](Trainer& self, nb::handle arrays, nb::handle gradients) {
        return on_batch(self, &Trainer::step, arrays, gradients);
      },
      "One update of the model. Returns the loss before it.", batch, "float", "batch"_a.none(),
      nb::kw_only(), "output_gradients"_a = nb::none());
  define(
      type, "gradients",
      [](Trainer& self, nb::handle arrays, nb::handle gradients) {
        return to_dict(on_batch(self, &Trainer::gradients, arrays, gradients), self.trainable());
      },
      "The gradients that `step` would use. Nothing changes.", batch, kArraysType, "batch"_a.none(),
      nb::kw_only(), "output_gradients"_a = nb::none());
  const Parameter data{"data", kDataType,
                       "Whole arrays by name, (X, y), a DataFrame, a path, a Dataset, or an "
                       "iterable of batches, which alone is not shuffled. A batch is arrays by "
                       "name, or a tuple of the inputs and the labels."};
  define(type, "fit", fit, "Trains for some epochs. Returns one dict of metrics for each.",
         with_keywords<FitOptions>({data,
                                    {"validation", kDataType + " | float | None",
                                     "Data to evaluate on after each epoch, or a fraction to hold "
                                     "out, which \"last:0.1\" takes from the end.",
                                     "None"},
                                    {"on_epoch", "Callable[[dict[str, float]], object] | None",
                                     "Gets each epoch's metrics.", "None"}}),
         "list[dict[str, float]]", "data"_a.none(), nb::kw_only(), "validation"_a = nb::none(),
         "on_epoch"_a = nb::none(), "keywords"_a);
  define(type, "evaluate", evaluate,
         "The loss and the task's metrics, with the model in inference form.",
         {data, {"batch_size", "int | None", "By default, it suits the data.", "None"}},
         "dict[str, float]", "data"_a.none(), nb::kw_only(), "batch_size"_a = nb::none());
  define(type, "export", on_path<&Trainer::export_model>,
         "Writes standard ONNX, ready for inference.", {{"path", kPathType, "The .onnx file."}},
         "None", "path"_a.none());
  const Parameters checkpoint{{"path", kPathType, "The .safetensors file."}};
  define(type, "save", on_path<&Trainer::save>, "Writes a checkpoint.", checkpoint, "None",
         "path"_a.none());
  define(type, "restore", on_path<&Trainer::restore>, "Loads all of a checkpoint, or nothing.",
         checkpoint, "None", "path"_a.none());
  define(type, "reset", &Trainer::reset, "Forgets the optimizer's state.", {}, "None", released);
  define_property(type, "model", &Trainer::model, "The model that is trained.", "Model");
  define_property(type, "rank", &Trainer::rank, "Which of the replicas this is, from 0.", "int");
  define_property(type, "replicas", &Trainer::replicas, "How many processes train together.",
                  "int");
  define_property(type, "trainable", &Trainer::trainable,
                  "The names of the weights that are trained.", "list[str]");
  define_property(type, "steps", &Trainer::steps, "The number of updates so far.", "int", released);
  define_property(type, "skipped_steps", &Trainer::skipped_steps,
                  "The steps that changed no weight, since a gradient was not finite.", "int",
                  released);
  define_property(
      type, "nonfinite_steps", &Trainer::nonfinite_steps,
      "The updates in which some elements kept their values, as the new ones were not finite.",
      "int", released);
  define_property(type, "loss_scale", &Trainer::loss_scale,
                  "That of the next step. It is 1 if nothing is scaled.", "float", released);
  define_property(type, "activation_bytes", &Trainer::activation_bytes,
                  "What the last forward pass kept for its backward pass.", "int", released);
  define_property(type, "optimizer_bytes", &Trainer::optimizer_bytes,
                  "Of the state that the optimizer keeps in this process.", "int", released);
  define_property(
      type, "arena_bytes", &Trainer::arena_bytes,
      "What the last step needed beside weights and optimizer state, which `memory_limit` bounds.",
      "int", released);
  type.def_prop_rw("lr", &Trainer::lr, &Trainer::set_lr, released,
                   "The learning rate of the next update. Setting it ends any schedule, and "
                   "recompiles nothing.");
  type.def("__repr__", [](const Trainer& self) {
    return without_gil([&] {
      return fmt::format("<Trainer of {} tensors: loss {}, lr {:.3g}, {} steps>",
                         self.trainable().size(), self.loss().name, self.lr(), self.steps());
    });
  });
}

}  // namespace onnxgrad::python
