// Feeding and running a trainer's programs.
#include "train/trainer_state.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/narrow.hpp"
#include "core/random.hpp"
#include "graph/builders.hpp"
#include "train/conventions.hpp"
#include "transforms/work.hpp"

namespace onnxgrad {
namespace {

bool has_half_gradients(Precision precision, const std::vector<const onnx::Weight*>& trained) {
  const auto is_half = [](const onnx::Weight* weight) {
    return weight->proto->dtype == DType::Float16;
  };
  return precision == Precision::Fp16 ||
         (precision == Precision::Fp32 && std::ranges::any_of(trained, is_half));
}

const TrainerOptions& validated(const TrainerOptions& options) {
  validate(options.optimizer);
  validate(options.loss_scale);
  if (options.accumulate < 1) fail("accumulate must be at least 1, but is {}", options.accumulate);
  if (options.clip_norm && !(*options.clip_norm > 0))
    fail("clip_norm must be positive, but is {}", *options.clip_norm);
  if (options.shard_optimizer && !options.distributed) fail("shard_optimizer needs distributed");
  return options;
}

}  // namespace

Trainer::State::State(const Model& handle, const TrainerOptions& given, Replicas* all)
    : owner(handle),
      model(handle.state()),
      options(validated(given)),
      objective(given.loss, model.proto.graph),
      trained(select_weights(model, given)),
      scaler(given.loss_scale, has_half_gradients(given.precision, trained), model.proto.graph),
      lr(given.optimizer),
      optimizer_memory(trained.size()),
      programs(model.device, {.memory_limit = given.memory_limit}),
      replicas(all),
      optimizers_(group_weights(given.optimizer, model, trained)),
      heads_(model.heads),
      loss_inputs_(model.inputs_for(objective.reads())),
      updates_(model.device),
      evaluations_(model.device) {
  if (replicas != nullptr) join_replicas();
}

void Trainer::State::check_current() const {
  if (heads_ != model.heads)
    fail("its head was replaced after this trainer was made: make a new trainer");
}

Trainer::State::Choice Trainer::State::choice_of(std::vector<const onnx::Weight*> weights,
                                                 std::map<const onnx::Weight*, bool> stored) const {
  std::vector<Tensors> memory;
  for (const onnx::Weight* weight : weights) {
    const auto found = std::ranges::find(trained, weight);
    memory.push_back(found != trained.end() ? optimizer_memory[found - trained.begin()]
                                            : Tensors());
  }
  std::vector<Grouped> grouped = group_weights(options.optimizer, model, weights);
  return {std::move(weights), std::move(stored), std::move(grouped), std::move(memory)};
}

void Trainer::State::exchange(Choice& choice) noexcept {
  trained.swap(choice.trained);
  is_stored.swap(choice.is_stored);
  optimizers_.swap(choice.optimizers);
  optimizer_memory.swap(choice.optimizer_memory);
  ++model.edits;
}

data::Wanted Trainer::State::wanted_data(bool is_training) const {
  data::Wanted wanted{{}, objective.keys(), {}, conventions_of(model.proto), is_training};
  for (const ValueInfo* input : loss_inputs_) wanted.inputs.push_back(*input);
  if (const std::string* output = objective.judged_output()) {
    wanted.outputs = outputs_per_sample(model.proto.graph, *output);
  } else {
    wanted.conventions.classes.clear();
  }
  return wanted;
}

std::vector<KernelTime> Trainer::State::kernel_times() {
  if (programs.size() == 0) return {};
  const Program& program = programs.latest();
  std::vector<KernelTime> times;
  for (const ir::Step& step : program.schedule().steps) {
    const size_t index = times.size();
    times.push_back({ir::to_string(step), step.origin ? *step.origin : "",
                     program.step_seconds.empty() ? 0 : program.step_seconds[index],
                     ir::flops_of(step), ir::bytes_of(step),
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

void Trainer::State::feed(const Tensors& batch) {
  const bool has_gradients = !output_gradients_->empty();
  has_loss_ = !objective.factors().empty() &&
              (!has_gradients || objective.keys().empty() ||
               std::ranges::any_of(objective.keys(),
                                   [&](const std::string& key) { return batch.contains(key); }));
  if (!has_loss_ && !has_gradients)
    fail("this trainer has no loss, so it can only take steps with output gradients");
  // Among replicas, the first micro-batch sets the sums that later ones add to.
  const std::array kind{static_cast<char>(task_),
                        task_ == Task::Step && scaler.counts_after(steps) ? 'c' : ' ',
                        replication && pending > 0 ? '+' : '='};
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
  for (size_t i = 0; has_loss_ && i < objective.keys().size(); ++i) {
    const std::string& key = objective.keys()[i];
    const auto found = batch.find(key);
    if (found == batch.end())
      fail("the labels, \"{}\", are missing: the data has {}", key, names_in(batch, key));
    feed_.add(key, found->second);
  }
  for (const auto& [name, gradient] : *output_gradients_) feed_.add(name, gradient);
}

void Trainer::State::run_fed() {
  if (feed_.samples() == 0) fail("the batch has no samples");
  ProgramCache& cache = task_ == Task::Evaluate ? evaluations_ : programs;
  cache.expect_revision(model.revision() + (replication ? replication->parts().size() : 0));
  try {
    cache.run(feed_.kind(), feed_.tensors(), results_, model.arena,
              [this](ir::Graph& graph, const ir::Values& inputs) { build(graph, inputs); });
  } catch (const Error& error) {
    if (std::string_view(error.what()).find(kLossNotFinite) != std::string_view::npos)
      find_first_fault(error);
    throw;
  }
}

std::vector<Tensor>& Trainer::State::run(Task task, const Tensors& batch,
                                         const Tensors& output_gradients) {
  check_current();
  if (task == Task::Step && !is_fitting && lr.lacks_steps(steps))
    fail("the schedule has no `steps`, and only `fit` can fill that in. Give it some, or set `lr`");
  task_ = task;
  output_gradients_ = &output_gradients;
  if (replication && task != Task::Evaluate) {
    run_among_replicas(batch);
    return results_;
  }
  if (!replication || !batch.empty()) feed(batch);
  if (replication && (batch.empty() || feed_.samples() == 0)) return results_ = {};
  run_fed();
  if (task != Task::Step) return results_;
  if (!is_fitting) place.reset();
  if (options.accumulate == 1) {
    record_update(!scaler.is_active() || results_[Applied].item() != 0);
  } else if (++pending == options.accumulate) {
    apply_pending();
  }
  return results_;
}

void Trainer::State::find_first_fault(const Error& error) {
  for (const bool only_nan : {true, false}) {
    const auto watch = [only_nan](ir::Value x) {
      if (!is_float(x.dtype()) || is_compact(x.dtype())) return;
      const double largest = only_nan ? INFINITY : largest_finite(x.dtype());
      ir::check_within(x, -largest, largest, "it is the first to hold {}");
    };
    within(error.what(), [&] {
      std::vector<Tensor> unused;
      ProgramCache(model.device)
          .run("", feed_.tensors(), unused, model.arena,
               [&](ir::Graph& graph, const ir::Values& inputs) { build(graph, inputs, watch); });
    });
  }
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
  record_update(!scaler.is_active() || update_results_[0].item() != 0);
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

void Trainer::State::record_update(bool applied) {
  steps += applied ? 1 : 0;
  steps_remembered += applied ? 1 : 0;
  scaler.record(applied);
}

}  // namespace onnxgrad
