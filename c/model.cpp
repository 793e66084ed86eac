// The C interface's onnxgrad_model_* functions, which wrap Model.
#include <algorithm>

#include "handles.hpp"

using namespace onnxgrad;
using namespace onnxgrad::c;

namespace {

LoadOptions load_options(const onnxgrad_options* options) {
  return settings_for(options, "loading", {settings::Topic::Loading}).load;
}

std::vector<std::string> names_in(const std::vector<ValueInfo>& values) {
  std::vector<std::string> names;
  for (const ValueInfo& value : values) names.push_back(value.name);
  return names;
}

}  // namespace

onnxgrad_error* onnxgrad_model_load(const char* path, const onnxgrad_options* options,
                                    onnxgrad_model** model) {
  return made(model, [&] { return load(needed(path, "path"), load_options(options)); });
}

onnxgrad_error* onnxgrad_model_load_bytes(const void* bytes, size_t size,
                                          const onnxgrad_options* options, onnxgrad_model** model) {
  return made(model, [&] { return load_bytes(bytes_at(bytes, size), load_options(options)); });
}

onnxgrad_error* onnxgrad_model_save(const onnxgrad_model* model, const char* path) {
  return guarded([&] { model_in(model).save(needed(path, "path")); });
}

onnxgrad_error* onnxgrad_model_save_bytes(const onnxgrad_model* model, onnxgrad_bytes** bytes) {
  return made(bytes, [&] { return model_in(model).to_bytes(); });
}

onnxgrad_error* onnxgrad_model_names(const onnxgrad_model* model, const char* kind,
                                     onnxgrad_names** names) {
  return made(names, [&] {
    const std::string_view wanted = needed(kind, "kind");
    if (wanted == "inputs") return names_in(model_in(model).inputs());
    if (wanted == "outputs") return names_in(model_in(model).outputs());
    if (wanted == "parameters") return model_in(model).parameter_names();
    if (wanted == "state") return model_in(model).state_names();
    if (wanted == "classes") return model_in(model).class_names();
    fail("a model has no names of the kind \"{}\": the kinds are {}", kind,
         choices_for(kind, {"inputs", "outputs", "parameters", "state", "classes"}));
  });
}

onnxgrad_error* onnxgrad_model_declared(const onnxgrad_model* model, const char* name,
                                        int32_t* dtype, const int64_t** shape, size_t* rank) {
  give(shape, nullptr);
  return guarded([&] {
    std::vector<ValueInfo> all = model_in(model).inputs();
    all.insert(all.end(), model->model.outputs().begin(), model->model.outputs().end());
    const auto found = std::ranges::find(all, needed(name, "name"), &ValueInfo::name);
    if (found == all.end())
      fail("\"{}\" is not an input or output: those are {}", name,
           choices_for(name, names_in(all)));
    Shape sizes;
    for (const Dimension& size : found->shape.value_or(std::vector<Dimension>()))
      sizes.push_back(std::holds_alternative<int64_t>(size) ? std::get<int64_t>(size) : -1);
    const std::lock_guard lock(model->mutex);
    Shape& kept = model->declared[name];
    kept.reserve(1);  // So that a scalar's shape is not NULL.
    if (kept != sizes) kept.assign(sizes.begin(), sizes.end());
    give(dtype, static_cast<int32_t>(found->dtype));
    give(shape, found->shape ? kept.data() : nullptr);
    give(rank, kept.size());
  });
}

onnxgrad_error* onnxgrad_model_get(const onnxgrad_model* model, const char* const* names,
                                   size_t count, onnxgrad_tensors** weights) {
  return made(weights, [&] {
    const Model owner = model_in(model);
    Tensors copies;
    for (const std::string& name : count == 0 ? owner.state_names() : listed(names, count))
      copies[name] = owner.get(name);
    return contiguous(copies);
  });
}

onnxgrad_error* onnxgrad_model_set(onnxgrad_model* model, const onnxgrad_tensors* weights) {
  return guarded([&] { model_in(model).set(tensors_in(weights, "weights")); });
}

onnxgrad_error* onnxgrad_model_run(onnxgrad_model* model, const onnxgrad_tensors* inputs,
                                   const char* const* names, size_t count,
                                   onnxgrad_tensors** outputs) {
  return made(outputs, [&] {
    return contiguous(model_in(model).run(tensors_in(inputs, "inputs"), listed(names, count)));
  });
}

onnxgrad_error* onnxgrad_model_vjp(onnxgrad_model* model, const onnxgrad_tensors* inputs,
                                   const onnxgrad_tensors* output_gradients,
                                   const char* const* names, size_t count,
                                   onnxgrad_tensors** gradients) {
  return made(gradients, [&] {
    return contiguous(model_in(model).vjp(tensors_in(inputs, "inputs"),
                                          tensors_in(output_gradients, "output_gradients"),
                                          listed(names, count)));
  });
}

onnxgrad_error* onnxgrad_model_replace_head(onnxgrad_model* model, int64_t classes, uint64_t seed) {
  return guarded([&] { model_in(model).replace_head(classes, seed); });
}

onnxgrad_error* onnxgrad_model_fit_head(onnxgrad_model* model, const onnxgrad_data* data,
                                        uint64_t seed) {
  return guarded([&] {
    Model owner = model_in(model);
    if (const auto* dataset = std::get_if<Dataset>(&needed(data, "data")->data))
      owner.fit_head(*dataset, seed);
  });
}

onnxgrad_error* onnxgrad_model_tie(onnxgrad_model* model, const char* kept, const char* copy) {
  return guarded([&] { model_in(model).tie(needed(kept, "kept"), needed(copy, "copy")); });
}

void onnxgrad_model_release(onnxgrad_model* model) { delete model; }
