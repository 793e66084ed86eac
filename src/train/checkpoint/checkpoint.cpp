// Saving and restoring checkpoints. One is a safetensors file, with the weights under their own
// names and the trainer's state under "onnxgrad/". docs/checkpoints.md describes the format, which
// later releases must go on reading.
#include <algorithm>
#include <cstring>

#include "core/checksum.hpp"
#include "core/device_copy.hpp"
#include "core/narrow.hpp"
#include "core/paging.hpp"
#include "core/text.hpp"
#include "data/arrays/safetensors.hpp"
#include "onnx/edit/file_classes.hpp"
#include "onnx/io/int4_packing.hpp"
#include "onnx/io/proto_builders.hpp"
#include "onnx/parameters/parameter_roles.hpp"
#include "train/checkpoint/frozen_weights.hpp"
#include "train/checkpoint/migration.hpp"
#include "train/optimizers/update.hpp"
#include "train/preprocessing.hpp"
#include "train/reselection.hpp"
#include "train/trainer_state.hpp"

namespace onnxgrad {
namespace {

using State = Trainer::State;
using data::Safetensors;

constexpr const char* kFormat = "2";

std::string checksum_of(const Safetensors& contents) {
  uint32_t crc = 0;
  for (const auto& [key, value] : contents.metadata) {
    if (key != "checksum") crc = crc_of(fmt::format("{}={};", key, value), crc);
  }
  for (const auto& [name, tensor] : contents.tensors)
    crc =
        crc_of(tensor, crc_of(fmt::format("{} {} {};", name, tensor.dtype(), tensor.shape()), crc));
  return fmt::format("{:08x}", crc);
}

/// A hash that tells apart models whose weights have the same names and shapes. It covers their
/// operator types and quantized weights. It is a sum of CRCs, so no order matters, and it leaves
/// out the nodes that an export rewrites.
std::string fingerprint_of(const onnx::GraphProto& graph) {
  uint32_t total = 0;
  onnx::each_node(graph, [&](const onnx::NodeProto& node) {
    if (!node.is("Constant") && !node.is("Identity") && !node.is("Dropout") &&
        !onnx::is_scaling_node(node))
      total += crc_of(node.full_type());
  });
  for (const auto& tensor : graph.initializers) {
    if (onnx::is_quantized_type(tensor->dtype)) total += crc_of(onnx::unpacked(*tensor));
  }
  return fmt::format("{:08x}", total);
}

std::map<std::string, std::string> metadata_of(const State& state) {
  uint32_t trained = 0;
  for (const onnx::Weight* weight : state.trained) trained += crc_of(weight->name);
  const std::vector<onnx::Adapter>& adapters = state.model.adapters;
  return {{"onnxgrad_checkpoint", kFormat},
          {"lora_alpha", adapters.empty() ? "" : fmt::format("{:.3g}", adapters[0].alpha)},
          {"model", fingerprint_of(state.model.proto.graph)},
          {"trained", fmt::format("{:08x}", trained)},
          {"optimizer", std::string(name_of(*state.options.optimizer))},
          {"accumulate", std::to_string(state.options.accumulate)}};
}

/// A trainer's scalar state. `each` gives the checkpoint key of each member.
struct Numbers {
  int64_t steps, steps_remembered, pending, epochs, seed, skipped, skipped_in_a_row,
      schedule_origin, schedule_length;
  double lr, loss_scale;

  template <class Visit>
  void each(const Visit& visit) {
    visit("steps", steps);
    visit("optimizer_steps", steps_remembered);
    visit("micro_batches", pending);
    visit("epochs", epochs);
    visit("seed", seed);
    visit("skipped_steps", skipped);
    visit("skipped_in_a_row", skipped_in_a_row);
    visit("schedule_origin", schedule_origin);
    visit("schedule_length", schedule_length);
    visit("lr", lr);
    visit("loss_scale", loss_scale);
  }
};

template <class Place, class Visit>
void each_number(Place& place, const Visit& visit) {
  visit("fit/batch_size", place.batch_size);
  visit("fit/batch_count", place.batch_count);
  visit("fit/batches", place.epoch.batches);
  visit("fit/had_no_loss", place.epoch.had_no_loss);
  visit("fit/lowest", place.lowest);
  visit("fit/best_epoch", place.best_epoch);
}

template <class OwnRecipe, class Visit>
void each_recipe_number(OwnRecipe& recipe, const Visit& visit) {
  visit("recipe/base_lr", recipe.base_lr);
  visit("recipe/peak_lr", recipe.peak_lr);
  visit("recipe/warmup", recipe.warmup);
  visit("recipe/decays", recipe.decays);
  visit("recipe/pretrained", recipe.is_pretrained);
}

std::string own(std::string_view name) { return fmt::format("onnxgrad/{}", name); }

Safetensors contents_of(State& state, const GatheredState& gathered) {
  Safetensors contents{{}, metadata_of(state)};
  Tensors& tensors = contents.tensors;
  const auto add_all = [&](const std::string& prefix, const Tensors& group) {
    for (const auto& [name, tensor] : group) tensors[own(prefix + name)] = tensor;
  };
  const auto add_number = [&]<class T>(const std::string& name, T value) {
    using Stored = std::conditional_t<std::is_integral_v<T>, int64_t, double>;
    tensors[own(name)] = Tensor::from<Stored>({}, {value});
  };
  store_weights(state, contents);
  for (size_t i = 0; i < state.trained.size(); ++i)
    add_all(fmt::format("optimizer/{}/", state.trained[i]->name), gathered.optimizer_memory[i]);
  add_all("sums/", gathered.sums);
  Numbers{state.steps,
          state.steps_remembered,
          state.accumulator.pending,
          state.epochs,
          static_cast<int64_t>(state.options.seed),
          state.scaler.skipped,
          state.scaler.skipped_in_a_row,
          state.lr.origin,
          state.lr.length,
          state.lr.chosen,
          state.scaler.is_automatic() ? state.scaler.scale() : NAN}
      .each(add_number);
  if (state.nonfinite.total() > 0) add_number("nonfinite_steps", state.nonfinite.total());
  if (state.recipe) {
    each_recipe_number(*state.recipe, add_number);
    if (state.recipe->weight_decay > 0)
      add_number("recipe/weight_decay", state.recipe->weight_decay);
    for (const auto& [name, factor] : state.recipe->factors)
      add_number("recipe/factor/" + name, factor);
  }
  describe_edits(state, contents.metadata);
  if (state.place) {
    const FitPlace& place = *state.place;
    each_number(place, add_number);
    if (place.data_checksum) add_number("fit/data", *place.data_checksum);
    tensors[own("fit/terms")] = Tensor::from({std::ssize(place.epoch.terms)}, place.epoch.terms);
    add_all("best/", place.best);
    for (size_t epoch = 0; epoch < place.history.size(); ++epoch) {
      for (const auto& [name, value] : place.history[epoch])
        add_number(fmt::format("history/{}/{}", epoch + 1, name), value);
    }
  }
  for (const char* key : kPreprocessingKeys) {
    const std::string value = onnx::metadata_of(state.model.proto, key);
    if (!value.empty() && is_utf8(value)) contents.metadata[key] = value;
  }
  contents.metadata["checksum"] = checksum_of(contents);
  return contents;
}

void check_whole(const Safetensors& contents) {
  const std::map<std::string, std::string>& found = contents.metadata;
  const auto format = found.find("onnxgrad_checkpoint");
  if (format == found.end()) fail("it is a safetensors file, but not a checkpoint of onnxgrad");
  if (format->second != "1" && format->second != kFormat)
    fail("its format is version {}, and this release reads only up to version {}", format->second,
         kFormat);
  if (!found.contains("checksum") || found.at("checksum") != checksum_of(contents))
    fail("it is damaged: its checksum does not match");
}

/// Checks a whole checkpoint, and allocates all that it needs, before `apply` changes anything.
class Restoration {
 public:
  Restoration(State& state, Safetensors contents) : state_(state), contents_(std::move(contents)) {
    for (const onnx::Weight* weight : stored_weights(state)) take_weight(*weight);
    for (const auto& [name, tensor] : contents_.tensors) {
      if (!name.starts_with(own("")))
        fail("it is from another model: it has the weight \"{}\"", name);
    }
    const auto read = [&]<class T>(const std::string& name, T& value) {
      using Stored = std::conditional_t<std::is_integral_v<T>, int64_t, double>;
      const Stored found = *take(own(name), Tensor(dtype_of<Stored>(), {})).template data<Stored>();
      if (std::is_integral_v<T> && name != "seed" && (found < 0 || found > kMaxElements))
        fail("it is damaged: \"{}\" is {}", own(name), found);
      value = static_cast<T>(found);
    };
    numbers_.each(read);
    check_settings();
    if (contents_.tensors.contains(own("nonfinite_steps")))
      read("nonfinite_steps", nonfinite_steps_);
    if (contents_.tensors.contains(own("recipe/base_lr"))) {
      Recipe& recipe = recipe_.emplace();
      each_recipe_number(recipe, read);
      if (contents_.tensors.contains(own("recipe/weight_decay")))
        read("recipe/weight_decay", recipe.weight_decay);
      for (const std::string& name : names_under("recipe/factor/"))
        read("recipe/factor/" + name, recipe.factors[name]);
    }
    take_memories();
    if (contents_.tensors.contains(own("fit/terms"))) {
      FitPlace& place = place_.emplace();
      each_number(place, read);
      if (contents_.tensors.contains(own("fit/data")))
        read("fit/data", place.data_checksum.emplace());
      take_place(place);
    }
    if (!contents_.tensors.empty())
      fail("it has \"{}\", which this trainer has no use for", contents_.tensors.begin()->first);
    std::vector<Tensor> targets;
    for (const auto& copy : copies_) targets.push_back(copy.first);
    make_room_for(targets, state.options.max_memory);
  }

  void apply() {
    state_.forget_optimizer();
    state_.optimizer_memory = std::move(memories_);
    state_.accumulator.sums = std::move(sums_);
    for (const auto& [target, source] : copies_) target.copy_from(source);
    Pin::release_recent();
    state_.strategy->restored_sums(sum_keys_);
    for (const char* key : kPreprocessingKeys) {
      if (contents_.metadata.contains(key))
        onnx::set_metadata(state_.model.proto, key, contents_.metadata.at(key));
    }
    const std::vector<std::string> classes = preprocessing_of(state_.model.proto).classes;
    if (!classes.empty()) onnx::update_file_classes(state_.model.proto, classes);
    set_classes(state_, classes);
    // Without a recipe, the run goes on at its optimizer's own rate.
    state_.recipe = state_.options.choose_lr ? std::move(recipe_) : std::nullopt;
    follow_recipe(state_);
    state_.nonfinite.reset(nonfinite_steps_);
    state_.steps = numbers_.steps;
    state_.steps_remembered = numbers_.steps_remembered;
    state_.accumulator.pending = numbers_.pending;
    state_.epochs = numbers_.epochs;
    state_.options.seed = numbers_.seed;
    state_.scaler.skipped = numbers_.skipped;
    state_.scaler.skipped_in_a_row = numbers_.skipped_in_a_row;
    state_.scaler.set_scale(numbers_.loss_scale);
    state_.lr.origin = numbers_.schedule_origin;
    state_.lr.length = numbers_.schedule_length;
    state_.lr.chosen = numbers_.lr;
    state_.resumes = place_.has_value();
    state_.place = std::move(place_);
  }

 private:
  void check_settings() {
    std::map<std::string, std::string> wanted = metadata_of(state_);
    std::map<std::string, std::string>& found = contents_.metadata;
    if (found["model"] != wanted["model"])
      fail("it is from another model, with other operators or quantized weights");
    if (found["lora_alpha"] != wanted["lora_alpha"])
      fail("its adapters have an alpha of {}, but the model's have {}", found["lora_alpha"],
           wanted["lora_alpha"]);
    if (found["trained"] != wanted["trained"])
      fail("it is from a trainer that trained other weights");
    if (found["optimizer"] != wanted["optimizer"])
      fail("it is from a trainer with the optimizer {}, but this one has {}", found["optimizer"],
           wanted["optimizer"]);
    if (numbers_.pending > 0 && (found["accumulate"] != wanted["accumulate"] ||
                                 numbers_.pending >= state_.options.accumulate))
      fail("it is part way through {} micro-batches, but accumulate is {}", found["accumulate"],
           wanted["accumulate"]);
  }

  /// Removes a tensor from the checkpoint's contents, and checks its type and shape against `like`.
  Tensor take(const std::string& name, const Tensor& like) {
    const auto node = contents_.tensors.extract(name);
    if (node.empty()) fail("it is from another model: it lacks \"{}\"", name);
    const Tensor& found = node.mapped();
    if (wide(found.dtype()) != wide(like.dtype()) || found.shape() != like.shape()) {
      fail("it is from another model: its \"{}\" is {} {}, and not {} {}", name, found.dtype(),
           found.shape(), like.dtype(), like.shape());
    }
    return found;
  }

  /// The names under "onnxgrad/" + `prefix` that are not yet taken, without that prefix.
  std::vector<std::string> names_under(const std::string& prefix) const {
    std::vector<std::string> names;
    const std::string start = own(prefix);
    for (auto entry = contents_.tensors.lower_bound(start);
         entry != contents_.tensors.end() && entry->first.starts_with(start); ++entry)
      names.push_back(entry->first.substr(start.size()));
    return names;
  }

  /// Queues a copy of `found` into `kept`. An existing tensor is overwritten and not replaced,
  /// because compiled programs point to it.
  void put_into(Tensor& kept, const Tensor& found, const Tensor& like, DType dtype) {
    if (!kept.defined()) kept = zeros_like(like, dtype);
    copies_.emplace_back(kept, found);
  }

  /// This replica's piece of `found`, which has the shape of a trained weight.
  Tensor piece_of(size_t weight, const Tensor& found) const {
    if (!state_.strategy->is_sharded()) return found;
    const Strides& strides = state_.trained[weight]->storage().strides();
    return state_.strategy->own_piece(weight, copy_on_demand(found, found.dtype(), strides));
  }

  void take_weight(const onnx::Weight& weight) {
    const Tensor found = take(weight.name, weight.storage());
    if (DeviceCopy::identity_of(found) == DeviceCopy::identity_of(weight.storage())) return;
    // A trained weight stays in the type that this trainer holds it in.
    copies_.emplace_back(contains(state_.trained, &weight)
                             ? weight.storage()
                             : state_.model.storage_for(weight, found, state_.options.max_memory),
                         found);
  }

  void take_memory(size_t weight, const std::string& slot, const std::string& name) {
    const Tensor& like = state_.trained[weight]->storage();
    if (const Tensor piece = piece_of(weight, take(own(name), like)); piece.defined())
      put_into(memories_[weight][slot], piece, state_.strategy->own_piece(weight, like),
               state_.memory_type(like.dtype()));
  }

  void take_memories() {
    memories_ = state_.optimizer_memory;
    state_.strategy->expect_sums(sum_keys_ = names_under("sums/"));
    sums_ = state_.accumulator.sums;

    for (size_t i = 0; i < state_.trained.size(); ++i) {
      const onnx::Weight& weight = *state_.trained[i];
      const std::string prefix = fmt::format("optimizer/{}/", weight.name);
      for (const std::string& slot : names_under(prefix)) {
        if (slot.find('/') == std::string::npos) take_memory(i, slot, prefix + slot);
      }
    }
    for (const std::string& name : sum_keys_) {
      constexpr std::string_view kGradient = "/gradient/";
      const size_t middle = name.find(kGradient);
      const onnx::Weight* weight =
          middle != std::string::npos
              ? state_.model.weights.find(name.substr(middle + kGradient.size()))
              : nullptr;
      const Tensor like = weight != nullptr ? weight->storage() : Tensor(DType::Float64, {});
      const Tensor found = take(own("sums/" + name), like);
      // The replicas' sums will be added, so only one of them takes each element.
      const auto index = std::ranges::find(state_.trained, weight) - state_.trained.begin();
      if (state_.strategy->is_sharded() && weight != nullptr) {
        if (const Tensor piece = piece_of(index, found); piece.defined())
          copies_.emplace_back(state_.strategy->own_piece(index, sums_.at(name)), piece);
      } else if (state_.strategy->is_leader()) {
        put_into(sums_[name], found, like, wide(like.dtype()));
      }
    }
  }

  void take_place(FitPlace& place) {
    place.epoch.terms =
        take(own("fit/terms"), Tensor(DType::Float64, {2 * std::ssize(state_.objective.factors())}))
            .to_vector<double>();
    for (const onnx::Weight* weight : stored_weights(state_)) {
      if (const std::string name = own("best/" + weight->name); contents_.tensors.contains(name)) {
        const Tensor& like = weight->storage();
        put_into(place.best[weight->name], take(name, like), like, like.dtype());
        if (state_.options.shard_weights) make_room_for({place.best[weight->name]}, 0);
      }
    }
    for (;;) {
      const std::string prefix = fmt::format("history/{}/", place.history.size() + 1);
      if (names_under(prefix).empty()) return;
      Metrics& metrics = place.history.emplace_back();
      for (const std::string& name : names_under(prefix))
        metrics[name] = take(own(prefix + name), Tensor(DType::Float64, {})).item();
    }
  }

  State& state_;
  Safetensors contents_;  // What has not been taken yet.
  std::vector<std::pair<Tensor, Tensor>> copies_;
  Numbers numbers_{};
  int64_t nonfinite_steps_ = 0;
  std::optional<Recipe> recipe_;
  std::vector<Tensors> memories_;
  Tensors sums_;
  std::vector<std::string> sum_keys_;
  std::optional<FitPlace> place_;
};

FileContents mapped(const std::filesystem::path& path) {
  const auto file = std::make_shared<const MappedFile>(path);
  return {file->bytes(), file};
}

/// The large tensors of a mapped file are read on demand, so that it is never resident as a whole.
Safetensors parsed(const FileContents& given) {
  Safetensors contents = data::parse_safetensors(given.bytes, given.file);
  for (auto& [name, tensor] : contents.tensors) {
    if (given.file && tensor.bytes() >= kSmallestPageable)
      tensor = read_on_demand(tensor.dtype(), tensor.shape(), tensor.data(), given.file);
  }
  return data::aligned(std::move(contents));
}

/// Only rank 0 needs to have the contents.
void restore_from(State& state, FileContents given) {
  std::string room;
  Safetensors contents = parsed(state.strategy->broadcast("restoring", std::move(given), room));
  const std::lock_guard lock(state.model.mutex);
  state.check_current();
  if (state.is_fitting) fail("a checkpoint cannot be restored while fit is running");
  state.model.make_room_for_writing(state.runner.programs.bound());
  check_whole(contents);
  const std::set<std::string> frozen = add_frozen_weights(state.model, contents);
  Migration migration(state, contents);
  state.hold_weights();
  Restoration restoration(state, std::move(contents));
  state.strategy->gather("applying a checkpoint", "");  // A barrier: all apply it, or none.
  migration.keep();
  restoration.apply();
  for (const onnx::Weight* weight : stored_weights(state)) {
    if (weight->kind == onnx::Weight::Parameter && !frozen.contains(weight->name))
      state.model.weights.mark_as_trained(*weight);
  }
}

/// Calls `work` with the checkpoint's contents, on rank 0 or, with `for_all`, on every rank. This
/// is a collective only if the state is spread over the replicas.
template <class Work>
void with_contents(State& state, const std::string& name, bool for_all, const Work& work) {
  const std::lock_guard lock(state.model.mutex);
  const auto save = [&] {
    within(name, [&] { state.check_current(); });
    state.model.make_room_for_writing(state.runner.programs.bound());
    const bool keeps = for_all || state.strategy->is_leader();
    if (const GatheredState all = state.strategy->gathered_state(keeps); keeps)
      work(contents_of(state, all));
  };
  state.strategy->is_spread() ? state.strategy->together("saving", save) : save();
}

}  // namespace

void complete_last_checkpoint(const Model::State& model) {
  Safetensors contents;
  try {
    contents = parsed(mapped(model.last_checkpoint));
    check_whole(contents);
    if (add_frozen_weights(model, contents).empty()) return;
  } catch (const Error&) {
    return;  // There is none, or it has since become one that this model cannot restore anyway.
  }
  contents.metadata.erase("frozen");
  contents.metadata["checksum"] = checksum_of(contents);
  data::write_safetensors(model.last_checkpoint, contents);
}

void Trainer::save(const std::filesystem::path& path) const {
  with_contents(*state_, path.string(), false, [&](const Safetensors& contents) {
    onnx::refuse_overwriting_model(state_->model.proto, path, "the checkpoint");
    data::write_safetensors(path, contents);
  });
  state_->model.use([&] {
    state_->model.last_checkpoint = state_->checkpoint_file = std::filesystem::absolute(path);
  });
}

std::string Trainer::save_bytes() const {
  std::string bytes;
  with_contents(*state_, "the checkpoint", true,
                [&](const Safetensors& contents) { bytes = data::safetensors_bytes(contents); });
  return bytes;
}

void Trainer::restore(const std::filesystem::path& path) {
  state_->strategy->together("restoring", [&] {
    within(path.string(), [&] {
      restore_from(*state_, state_->strategy->is_leader() ? mapped(path) : FileContents());
    });
    state_->model.use([&] {
      state_->model.last_checkpoint = state_->checkpoint_file = std::filesystem::absolute(path);
    });
  });
}

void Trainer::restore_bytes(std::string_view bytes) {
  state_->strategy->together(
      "restoring", [&] { within("the checkpoint", [&] { restore_from(*state_, {bytes}); }); });
}

}  // namespace onnxgrad
