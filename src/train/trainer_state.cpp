// Feeding and running a trainer's programs.
#include "train/trainer_state.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/random.hpp"
#include "graph/builders.hpp"
#include "passes/schedule/printer.hpp"
#include "passes/schedule/work.hpp"
#include "train/defaults/pixels.hpp"
#include "train/losses/labels.hpp"
#include "train/preprocessing.hpp"

namespace onnxgrad {
namespace {

constexpr int64_t kMostNonfiniteInARow = 20;

bool has_half_gradients(Precision precision, const std::vector<const onnx::Weight*>& trained) {
  const auto is_half = [](const onnx::Weight* weight) {
    return weight->proto->dtype == DType::Float16;
  };
  return precision == Precision::Fp16 ||
         (precision == Precision::Fp32 && std::ranges::any_of(trained, is_half));
}

TrainerOptions completed(TrainerOptions options) {
  options.choose_lr = options.choose_lr || !options.optimizer;
  if (!options.optimizer) options.optimizer = AdamW();
  if (options.choose_lr && !std::holds_alternative<AdamW>(*options.optimizer))
    fail("a learning rate can be chosen only for AdamW");
  validate(*options.optimizer);
  validate(options.loss_scale);
  if (options.accumulate < 1) fail("accumulate must be at least 1, but is {}", options.accumulate);
  if (options.clip_norm && !(*options.clip_norm > 0))
    fail("clip_norm must be positive, but is {}", *options.clip_norm);
  if (options.shard_optimizer && !options.distributed) fail("shard_optimizer needs distributed");
  return options;
}

/// A quantized file without any float weight gets LoRA, where it would else be refused.
bool needs_lora_at_once(const Model::State& model, const TrainerOptions& options) {
  return options.choose_lr && !options.lora && options.trainable.empty() &&
         std::ranges::count(model.weights.all(), onnx::Weight::Parameter, &onnx::Weight::kind) ==
             0 &&
         model.adapters.empty() && is_mostly_quantized(model);
}

}  // namespace

Trainer::State::State(const Model& handle, const TrainerOptions& given, Replicas* all)
    : owner(handle),
      model(handle.state()),
      options(completed(given)),
      has_own_lora(needs_lora_at_once(model, options)),
      objective(given.loss, model.proto.graph),
      trained([&] {
        if (has_own_lora) options.lora.emplace();
        return select_weights(model, options);
      }()),
      scaler(given.loss_scale, has_half_gradients(given.precision, trained), model.proto.graph),
      lr(*options.optimizer),
      optimizer_memory(trained.size()),
      programs(model.device, {.memory_limit = given.memory_limit}),
      replicas(all),
      optimizers_(group_weights(*options.optimizer, model, trained)),
      updates_(model.device),
      evaluations_(model.device) {
  follow_model();
  join_replicas();  // The recipe then sees the same weights on all.
  if (options.choose_lr) recipe = choose_recipe(model, trained);
  follow_recipe();
}

void Trainer::State::check_current() const {
  if (heads_ != model.heads)
    fail("its head was replaced after this trainer was made: make a new trainer");
}

data::Wanted Trainer::State::wanted_data(const Data& data, bool is_training) const {
  data::Wanted wanted{
      declared_inputs_, objective.keys(), {}, preprocessing_of(model.proto), is_training};
  if (const LossTerm* judged = objective.judged()) {
    wanted.outputs = outputs_per_sample(model, judged->output().name);
    wanted.takes_classes = judged->takes_classes() && judged->keys()[0] == wanted.labels[0];
    wanted.ignore_index = judged->ignore_index();
  } else {
    wanted.preprocessing.classes.clear();
  }
  find_pixel_scale(model, data, wanted);
  return wanted;
}

std::vector<KernelTime> Trainer::State::kernel_times() {
  if (programs.size() == 0) return {};
  const Program& program = programs.latest();
  std::vector<KernelTime> times;
  for (const ir::Launch& launch : program.schedule().launches) {
    const size_t index = times.size();
    const Kernel* kernel = program.kernel_of(index);
    times.push_back({std::string(kernel != nullptr ? kernel->name : "check"),
                     ir::summary_of(launch), launch.origin ? *launch.origin : "",
                     program.launch_seconds.empty() ? 0 : program.launch_seconds[index],
                     ir::flops_of(launch), ir::bytes_of(launch),
                     static_cast<double>(program.memory_plan().held[index])});
  }
  return times;
}

std::vector<std::string> Trainer::State::outputs_read() const {
  std::vector<std::string> outputs;
  if (has_loss_) outputs = objective.reads();
  for (const auto& entry : *output_gradients_) outputs.push_back(entry.first);
  return outputs;
}

void Trainer::State::set_schedule() {
  auto* const numbers = schedule_.data<double>();
  numbers[0] = lr.after(steps);
  numbers[1] = lr.share_after(steps);
  numbers[2] = static_cast<double>(steps_remembered + 1);
}

const Tensor& Trainer::State::labels_in(const Tensors& batch, const std::string& key) {
  const auto array = [&](std::string_view name) {
    const auto found = batch.find(name);
    return found != batch.end() ? found->second : Tensor();
  };
  if (const LossTerm* judged = objective.judged();
      token_input_ != nullptr && key == judged->keys()[0]) {
    const Tensor ids = array(token_input_->name);
    const bool decodes = token_input_->name.starts_with("decoder");
    const Tensor& next = next_tokens_ = next_token_labels(
        ids, array(key), array(decodes ? "decoder_attention_mask" : "attention_mask"),
        judged->ignore_index());
    const auto& shape = judged->output().shape;
    // An encoder's features, or a tagger's classes, are fewer than the tokens.
    const auto holds_tokens = [&](int axis) {
      const auto* size = shape ? std::get_if<int64_t>(&(*shape)[axis]) : nullptr;
      return size == nullptr ? axis == 2
                             : std::ranges::max(ids.to_vector<int64_t>()) < *size &&
                                   (axis == 2 || *size != ids.shape()[1]);
    };
    predicts_next_token = next.size() > 0 && next.defined() && (holds_tokens(2) || holds_tokens(1));
    has_made_labels_ = predicts_next_token && !batch.contains(key);
    if (predicts_next_token) return next;
  }
  if (!batch.contains(key))
    fail("the labels, \"{}\", are missing: the data has {}", key, names_in(batch, key));
  return batch.at(key);
}

void Trainer::State::feed(const Tensors& batch) {
  const bool has_gradients = !output_gradients_->empty();
  has_loss_ = !objective.factors().empty() &&
              (!has_gradients || objective.keys().empty() ||
               std::ranges::any_of(objective.keys(),
                                   [&](const std::string& key) { return batch.contains(key); }));
  if (!has_loss_ && !has_gradients)
    fail("this trainer has no loss, so it can only take steps with output gradients");
  // Among replicas, the first micro-batch sets the sums that later ones add to.
  const std::array kind{static_cast<char>(purpose_),
                        purpose_ == Purpose::Step && scaler.counts_after(steps) ? 'c' : ' ',
                        replication && pending > 0 ? '+' : '=', is_fitting ? 'f' : ' '};
  feed_.start({kind.data(), kind.size()});
  if (has_gradients) {
    feed_.add_model_inputs(model, model.inputs_for(outputs_read()), batch);
  } else {
    feed_.add_model_inputs(model, loss_inputs_, batch);
  }
  uint64_t& stream = *random_key_.data<uint64_t>();
  stream = random_bits(options.seed, static_cast<uint64_t>(steps) * options.accumulate + pending);
  if (!is_leader()) stream = random_bits(stream, ~uint64_t{0} - replicas->rank());
  set_schedule();
  key_slot_ = feed_.add("", random_key_);
  feed_.add("", schedule_);
  for (size_t i = 0; has_loss_ && i < objective.keys().size(); ++i)
    feed_.add(objective.keys()[i], labels_in(batch, objective.keys()[i]));
  for (const auto& [name, gradient] : *output_gradients_) feed_.add(name, gradient);
}

void Trainer::State::run_fed() {
  if (feed_.samples() == 0) fail("the batch has no samples");
  ProgramCache& cache = purpose_ == Purpose::Evaluate ? evaluations_ : programs;
  cache.expect_revision(model.revision() + (replication ? replication->parts().size() : 0));
  try {
    cache.run(feed_.kind(), feed_.tensors(), results_, model.arena,
              [this](ir::Graph& graph, const ir::Values& inputs) { build(graph, inputs); });
  } catch (const Error& error) {
    if (std::string_view(error.what()).find(kLossNotFinite) != std::string_view::npos)
      find_first_fault(error);
    if (has_made_labels_)
      fail("the labels are missing, and the input ids do not serve: {}", error.what());
    throw;
  }
}

std::vector<Tensor>& Trainer::State::run(Purpose purpose, const Tensors& batch,
                                         const Tensors& output_gradients) {
  check_current();
  if (purpose == Purpose::Step && !is_fitting && lr.lacks_steps(steps))
    fail("the schedule has no `steps`, and only `fit` can fill that in. Give it some, or set `lr`");
  join_replicas();
  if (purpose == Purpose::Step && nonfinite_in_a_row >= kMostNonfiniteInARow)
    fail_on_gradients(batch,
                      fmt::format("{} steps in a row", std::exchange(nonfinite_in_a_row, 0)));
  purpose_ = purpose;
  output_gradients_ = &output_gradients;
  if (replication && purpose != Purpose::Evaluate) {
    run_among_replicas(batch);
    return results_;
  }
  if (!replication || !batch.empty()) feed(batch);
  if (replication && (batch.empty() || feed_.samples() == 0)) return results_ = {};
  run_fed();
  if (purpose != Purpose::Step) return results_;
  if (!is_fitting) place.reset();
  if (options.accumulate == 1) {
    record_update(*results_[Outcome].data<int64_t>());
  } else if (++pending == options.accumulate) {
    apply_pending();
  }
  return results_;
}

void Trainer::State::apply_pending() {
  if (pending == 0) return;
  if (replication) return update_among_replicas(false);
  try {
    run_update();
  } catch (...) {
    forget_pending();  // Or they would spoil every later update.
    throw;
  }
  record_update(*update_results_[0].data<int64_t>());
}

void Trainer::State::run_update() {
  set_schedule();
  updates_.expect_revision(model.revision() + sums.size());
  pending = 0;
  std::string kind = scaler.counts_after(steps) ? "counted" : "";
  for (size_t i = 0; replication && i < trained.size(); ++i)
    kind += replication->reached[i] > 0 ? '1' : '0';
  updates_.run(kind, {&schedule_, 1}, update_results_, model.arena,
               [this](ir::Graph& graph, const ir::Values& inputs) {
                 build_pending_update(graph, inputs[0]);
               });
}

void Trainer::State::forget_pending() {
  pending = 0;
  for (const auto& [name, tensor] : sums) std::memset(tensor.data(), 0, tensor.bytes());
  if (replication) std::ranges::fill(replication->reached, 0);
}

void Trainer::State::forget_optimizer() {
  forget_pending();
  steps_remembered = 0;
  for (const Tensors& memory : optimizer_memory) {
    for (const auto& [name, tensor] : memory) std::memset(tensor.data(), 0, tensor.bytes());
  }
}

void Trainer::State::record_update(int64_t outcome) {
  const bool applied = outcome >= 0;
  nonfinite_steps += outcome > 0 ? 1 : 0;
  nonfinite_in_a_row = outcome > 0 ? nonfinite_in_a_row + 1 : 0;
  for (size_t i = 0; steps_remembered == 0 && i < trained.size(); ++i) {
    if (model.weights.find(trained[i]->name) == trained[i])
      model.weights.mark_as_trained(*trained[i]);
  }
  steps += applied ? 1 : 0;
  steps_remembered += applied ? 1 : 0;
  scaler.record(applied);
}

}  // namespace onnxgrad
