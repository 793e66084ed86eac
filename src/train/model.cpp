// Loading, running and saving a model.
#include "onnxgrad/model.hpp"

#include "core/batch_axis.hpp"
#include "core/platform/process.hpp"
#include "core/random.hpp"
#include "cpu/cpu_device.hpp"
#include "cuda/cuda_device.hpp"
#include "graph/builders.hpp"
#include "onnx/edit/file_classes.hpp"
#include "onnx/edit/head.hpp"
#include "onnx/edit/scaling.hpp"
#include "onnx/edit/ties.hpp"
#include "onnx/edit/unfuse.hpp"
#include "onnx/io/proto_builders.hpp"
#include "onnx/lower/functions.hpp"
#include "options/schema.hpp"
#include "train/feed.hpp"
#include "train/folder/model_folder.hpp"
#include "train/folder/output.hpp"
#include "train/folder/twins.hpp"
#include "train/inference.hpp"
#include "train/preprocessing.hpp"

namespace onnxgrad {
namespace {

std::shared_ptr<const Device> gpu_for(const LoadOptions& options) {
  if (options.device == "cpu") return nullptr;
  return within(fmt::format("the device \"{}\" is not available", options.device), [&] {
    return cuda::open_device(options.device, cpu::device(), {.tf32 = options.tf32});
  });
}

/// The bytes of tensors that loading reads into memory. The first run takes in more if it can.
int64_t allowance_for(const LoadOptions& options) {
  constexpr int64_t kOfReplica = 16 << 20;  // It may be about to shard the weights.
  if (options.device != "cpu") return INT64_MAX;
  constexpr int64_t kForCopying = 32 << 20;
  const int64_t half = (spare_memory(options.max_memory) - kForCopying) / 2;
  return launched_in_all() > 1 ? std::min(half, kOfReplica) : half;
}

onnx::ModelProto sorted(onnx::ModelProto model) {
  onnx::inline_functions(model);
  onnx::unfuse_layers(model);
  onnx::sort_nodes(model.graph);
  return model;
}

std::vector<std::string> weight_names(const Model::State& model, bool only_parameters) {
  std::vector<std::string> names;
  for (const onnx::Weight& weight : model.weights.all()) {
    if (weight.kind == onnx::Weight::Other && !weight.was_trained) continue;
    if (!only_parameters || weight.kind == onnx::Weight::Parameter) names.push_back(weight.name);
  }
  return names;
}

const onnx::Weight& weight_of(const Model::State& model, const std::string& name) {
  const onnx::Weight* weight = model.weights.find(name);
  if (weight == nullptr) {
    fail("\"{}\" is not one of its weights, which are {}", name,
         choices_for(name, weight_names(model, false)));
  }
  return *weight;
}

/// The sequence that `name` is an element of, or else `name`.
std::string owner_of(const Model::State& model, const std::string& name) {
  const auto element = onnx::element_named(model.proto.graph, name);
  return element ? element->first : name;
}

/// Runs `outputs` in Mode::AsWritten, compiling them if need be. `finish` adds the graph's outputs
/// after lowering, and is given the values of `extra`, which are further inputs.
std::vector<Tensor> run_lowered(
    Model::State& model, onnx::Mode mode, const std::string& purpose, const Tensors& inputs,
    std::vector<std::string> outputs, const Tensors& extra,
    const std::function<void(onnx::Lowering&, std::span<const ir::Value>)>& finish) {
  for (std::string& name : outputs) name = owner_of(model, name);
  Model::State::Needs& needs = model.latest_needs;
  if (needs.outputs != outputs || needs.revision != model.revision())
    needs = {outputs, model.revision(), model.inputs_for(outputs)};
  Feed feed;
  feed.start(purpose);
  feed.add_model_inputs(model, needs.inputs, inputs);
  std::vector<std::string> names;
  for (const ValueInfo& input : model.inputs) names.push_back(input.name);
  for (const auto& [name, given] : inputs) {
    // "labels" is tolerated, so that a training batch can be run as it is.
    if (mode == onnx::Mode::AsWritten && name != "labels" &&
        std::ranges::count(model.proto.graph.inputs, owner_of(model, name), &ValueInfo::name) ==
            0) {
      fail("it has no input \"{}\": its inputs are {}", name, choices_for(name, names));
    }
  }
  const auto key = static_cast<int64_t>(random_bits(0, model.runs++));
  const size_t key_slot = feed.add("", Tensor::from<int64_t>({}, {key}));
  for (const auto& [name, tensor] : extra) feed.add(name, tensor);
  std::vector<Tensor> results;
  model.programs.expect_revision(model.revision());
  model.programs.run(feed.kind(), feed.tensors(), results, model.arena,
                     [&](ir::Graph& graph, const ir::Values& values) {
                       onnx::Lowering lowering(model.proto, model.weights, graph,
                                               {mode, values[key_slot], nullptr, model.conv});
                       feed.lower(lowering, values, outputs);
                       finish(lowering, std::span(values).subspan(key_slot + 1));
                     });
  return results;
}

Tensors named(const std::vector<std::string>& names, const std::vector<Tensor>& tensors) {
  Tensors result;
  for (size_t i = 0; i < names.size(); ++i) result[names[i]] = tensors[i];
  return result;
}

}  // namespace

Model::State::State(std::string name, onnx::ModelProto parsed, const LoadOptions& options)
    : source(std::move(name)),
      loaded_with(options),
      conv(options.conv),
      gpu(gpu_for(options)),
      device(gpu ? *gpu : cpu::device()),
      proto(sorted(std::move(parsed))),
      weights(proto),
      arena(device),
      programs(device, {}, {options.max_memory, [this] { return stored_tensors(); }}),
      adapters(onnx::find_adapters(proto.graph, weights)) {
  check_fields(options);
  onnx::Names initializers;
  for (const auto& tensor : proto.graph.initializers) initializers.insert(tensor->name);
  for (const ValueInfo& input : proto.graph.inputs) {
    if (!initializers.contains(input.name)) inputs.push_back(input);
  }
  batch_name = batch_axis_name(inputs);
  if (!options.class_names.empty()) name_classes(*this, options.class_names);
}

std::vector<const ValueInfo*> Model::State::inputs_for(
    const std::vector<std::string>& outputs) const {
  onnx::Names names(outputs.begin(), outputs.end());
  for (const onnx::NodeProto* node : onnx::nodes_needed(proto.graph, names)) {
    bool supported = onnx::registry().find(*node) != nullptr;
    for (const onnx::Attribute& attribute : node->attributes) {
      supported =
          supported && (!attribute.graph || onnx::unsupported_operators(*attribute.graph).empty());
    }
    if (!supported) {
      const std::vector<std::string> missing = onnx::unsupported_operators(proto.graph);
      fail("these operators are not supported: {}", fmt::format("{}", fmt::join(missing, "; ")));
    }
  }
  std::vector<const ValueInfo*> found;
  for (const ValueInfo& input : proto.graph.inputs) {
    if (names.contains(input.name)) found.push_back(&input);
  }
  return found;
}

const onnx::Weight& Model::State::weight_named(const std::string& name,
                                               const std::vector<std::string>& readers) {
  if (weights.find(name) == nullptr) ++edits;
  return weights.promote(name, readers);
}

void Model::State::replace_head(const onnx::NewHead& wanted) {
  if (!adapters.empty()) fail("it has LoRA adapters: replace the head before they are added");
  const ir::Evaluator& evaluator = evaluator_on(device.host());
  onnx::NewHead made = wanted;
  const std::function<void()> undo = snapshot();
  try {
    onnx::remove_scaling(proto, weights, onnx::Scaling::Output);  // It was the old target's.
    head = onnx::replace_head(proto, weights, made, evaluator);
  } catch (const Error&) {
    undo();
    // A backbone has no head to replace.
    if (std::exchange(made.is_pooled, true) || !onnx::features_of(proto, weights, evaluator)) throw;
    head = onnx::replace_head(proto, weights, made, evaluator);
  }
  new_head = made;
  for (const char* key : {"class_names", "mask_values"}) onnx::set_metadata(proto, key, "");
  onnx::forget_file_classes(proto, wanted.classes);
  ++edits;
  ++heads;
}

int64_t Model::State::encode_columns(const onnx::ColumnEncodings& columns, uint64_t seed) {
  if (inputs.size() != 1 || columns.empty()) return 0;
  const size_t nodes = proto.graph.nodes.size();
  const int64_t width = onnx::encode_columns(proto, weights, inputs[0].name, columns, seed);
  follow_inputs();
  edits += proto.graph.nodes.size() != nodes ? 1 : 0;
  heads += width > 0 ? 1 : 0;
  return width;
}

void Model::State::follow_inputs() {
  for (ValueInfo& input : inputs)
    input = *std::ranges::find(proto.graph.inputs, input.name, &ValueInfo::name);
}

void Model::State::remove_adapters(const std::function<bool(const onnx::Adapter&)>& is_unwanted) {
  edits += std::erase_if(adapters, [&](const onnx::Adapter& adapter) {
    if (!is_unwanted(adapter)) return false;
    onnx::remove_adapter(proto, weights, adapter);
    return true;
  });
}

std::function<void()> Model::State::snapshot() {
  return [this, restore_weights = weights.snapshot(),
          before = std::tuple(proto, adapters, head, new_head, heads)] {
    restore_weights();
    std::tie(proto, adapters, head, new_head, heads) = before;
    follow_inputs();
    ++edits;
  };
}

uint64_t Model::State::revision() const { return edits + onnx::registry().revision(); }

Model load(const std::filesystem::path& path, const LoadOptions& options) {
  return within(path.string(), [&] {
    const auto folder = std::make_shared<ModelFolder>(path);
    const auto state = std::make_shared<Model::State>(
        path.string(), folder->read_graph(allowance_for(options)), options);
    state->folder = folder;
    note_loaded_weights(*state);
    take_configured_classes(*state);
    return Model(state);
  });
}

Model load_bytes(std::string_view bytes, const LoadOptions& options) {
  return within("the model", [&] {
    return Model(std::make_shared<Model::State>("", onnx::parse_model(bytes), options));
  });
}

Tensor borrow_from_gpu(int gpu, DType dtype, const Shape& shape, const Strides& strides, void* data,
                       std::shared_ptr<const void> owner) {
  check_shape(shape);
  if (strides.size() != shape.size())
    fail("the strides {} do not fit the shape {}", strides, shape);
  return DeviceCopy::borrow(dtype, shape, strides, data, std::move(owner), cuda::lender(gpu));
}

const char* version() { return ONNXGRAD_VERSION; }

const std::vector<ValueInfo>& Model::inputs() const { return state_->inputs; }
const std::vector<ValueInfo>& Model::outputs() const { return state_->proto.graph.outputs; }

std::vector<std::string> Model::parameter_names() const {
  return state_->use([&] { return weight_names(*state_, true); });
}

std::vector<std::string> Model::state_names() const {
  return state_->use([&] { return weight_names(*state_, false); });
}

Tensor Model::get(const std::string& name) const {
  return state_->use([&] {
    const Tensor& storage = weight_of(*state_, name).storage();
    return storage.astype(wide(storage.dtype()));
  });
}

void Model::set(const Tensors& values) {
  const auto assign = [&] {
    std::vector<std::pair<const onnx::Weight*, Tensor>> copies;
    for (const auto& entry : values) {
      const onnx::Weight& weight = weight_of(*state_, entry.first);
      const Tensor &storage = weight.storage(), &value = entry.second;
      within(fmt::format("\"{}\"", entry.first), [&] {
        if (value.shape() != storage.shape())
          fail("its shape is {}, but the new value's is {}", storage.shape(), value.shape());
        copies.emplace_back(&weight, value.dtype() == storage.dtype()
                                         ? value
                                         : converted(value, wide(storage.dtype())));
      });
    }
    const MaxMemory max_memory = state_->loaded_with.max_memory;
    std::vector<Tensor> targets;
    for (const auto& [weight, value] : copies)
      targets.push_back(state_->storage_for(*weight, value, max_memory));
    make_room_for(targets, max_memory);
    ++state_->sets;
    for (const auto& [weight, value] : copies) {
      weight->storage().copy_from(value);
      if (weight->kind == onnx::Weight::Parameter)
        state_->weights.mark_as_trained(weight->leader != nullptr ? *weight->leader : *weight);
    }
  };
  state_->overwrite([&] { state_->use(assign); });
}

Tensors Model::run(const Tensors& inputs, const std::vector<std::string>& outputs) {
  std::vector<std::string> names = outputs;
  for (const ValueInfo& output : this->outputs()) {
    if (outputs.empty()) names.push_back(output.name);
  }
  const auto finish = [&](onnx::Lowering& lowering, std::span<const ir::Value> /*extra*/) {
    // An extra last output gives each sequence's length, or -1 for a plain tensor.
    std::vector<int64_t> counts;
    ir::Graph& graph = lowering.value(names[0]).graph();
    for (const std::string& name : names) {
      const ir::Value value = lowering.value(name);
      const ir::Values all = ir::is_list(value) ? ir::elements_of(value) : ir::Values{value};
      counts.push_back(ir::is_list(value) ? std::ssize(all) : -1);
      for (const ir::Value each : all) graph.output(each);
    }
    graph.output(graph.constant(Tensor::from({std::ssize(counts)}, counts)));
  };
  return state_->use([&] {
    const std::vector<Tensor> results = run_lowered(
        *state_, onnx::Mode::AsWritten, fmt::format("run {}", names), inputs, names, {}, finish);
    std::vector<std::string> keys;
    const int64_t* count = results.back().data<int64_t>();
    for (const std::string& name : names) {
      if (*count < 0) keys.push_back(name);
      for (int64_t i = 0; i < *count; ++i) keys.push_back(fmt::format("{}[{}]", name, i));
      ++count;
    }
    return named(keys, results);
  });
}

std::vector<Tensor> infer_all(Model::State& model, const std::string& purpose,
                              const Tensors& inputs, const std::vector<std::string>& reads,
                              const std::function<ir::Values(onnx::Lowering&)>& finish) {
  return model.use([&] {
    return run_lowered(model, onnx::Mode::Inference, purpose, inputs, reads, {},
                       [&](onnx::Lowering& lowering, std::span<const ir::Value> /*extra*/) {
                         for (const ir::Value value : finish(lowering)) value.graph().output(value);
                       });
  });
}

Tensors Model::vjp(const Tensors& inputs, const Tensors& output_gradients,
                   const std::vector<std::string>& wrt) {
  const std::vector<std::string> sources = wrt.empty() ? parameter_names() : wrt;
  State& model = *state_;
  const auto finish = [&](onnx::Lowering& lowering, std::span<const ir::Value> gradients) {
    std::vector<ir::Seed> seeds;
    for (const auto& [name, unused] : output_gradients) {
      seeds.push_back(seed_for(name, lowering.value(name), gradients[seeds.size()]));
    }
    ir::Values values;
    for (const std::string& name : sources) {
      const onnx::Weight* weight = inputs.contains(name) ? nullptr : model.weights.find(name);
      values.push_back(weight != nullptr ? lowering.state_of(*weight) : lowering.value(name));
      if (!is_float(values.back().dtype()))
        fail("\"{}\" is {}, so it has no gradient", name, values.back().dtype());
    }
    size_t index = 0;
    for (const ir::Value gradient : ir::differentiate(seeds, values)) {
      const ir::Value source = values[index++];
      source.graph().output(gradient ? gradient : ir::full_like(source, 0));
    }
  };
  return model.use([&] {
    if (output_gradients.empty()) fail("vjp needs the gradient of at least one output");
    std::vector<std::string> outputs;
    for (const auto& entry : output_gradients) outputs.push_back(entry.first);
    for (const std::string& name : sources) {
      if (std::ranges::count(model.inputs, owner_of(model, name), &ValueInfo::name) != 0 ||
          (inputs.contains(name) && model.weights.is_float_constant(name))) {
        outputs.push_back(name);
      } else if (model.weights.is_float_constant(name)) {
        model.weight_named(name);
      } else {
        fail("\"{}\" is not a float input or initializer, so it has no gradient{}", name,
             did_you_mean(name, onnx::tensor_names(model.proto.graph)));
      }
    }
    return named(sources, run_lowered(model, onnx::Mode::AsWritten, fmt::format("vjp {}", sources),
                                      inputs, outputs, output_gradients, finish));
  });
}

void Model::tie(const std::string& kept, const std::string& copy) {
  state_->use([&] {
    for (const std::string& name : {kept, copy}) weight_of(*state_, name);
    onnx::tie(state_->proto.graph, state_->weights, kept, copy);
    ++state_->edits;
  });
}

void Model::replace_head(int64_t classes, uint64_t seed) {
  state_->use([&] { state_->replace_head({classes, seed}); });
}

std::vector<std::filesystem::path> Model::files() const {
  return state_->use([&] { return state_->proto.files; });
}

void Model::save(const std::filesystem::path& path) const {
  const std::lock_guard lock(state_->mutex);
  state_->make_room_for_writing(state_->programs.bound());
  write_output(*state_, state_->proto, path);
}

std::string Model::to_bytes() const {
  return state_->use([&] { return onnx::serialize_model(state_->proto); });
}

}  // namespace onnxgrad
