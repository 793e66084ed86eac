// Metadata, and the parts of a model that are about its data.
#include "train/conventions.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/text.hpp"
#include "data/loader.hpp"
#include "onnx/making.hpp"
#include "train/model_state.hpp"

namespace onnxgrad {
namespace {

template <class Conventions, class Visit>
void each_convention(Conventions& all, const Visit& visit) {
  const auto* key = kConventionKeys.begin();
  std::apply([&](auto&... each) { (visit(*key++, each), ...); },
             std::tie(all.classes, all.columns, all.image_size, all.mean, all.std));
}

/// As scikit-learn's exporter writes them.
std::vector<std::string> class_attribute(const onnx::GraphProto& graph) {
  for (const onnx::NodeProto& node : graph.nodes) {
    const onnx::Attribute* names = node.find("classlabels_strings");
    if (names != nullptr && std::ranges::all_of(names->texts, is_utf8)) return names->texts;
  }
  return {};
}

}  // namespace

data::Conventions conventions_of(const onnx::ModelProto& model) {
  data::Conventions conventions{.classes = class_attribute(model.graph)};
  each_convention(conventions, [&]<class T>(const char* key, std::vector<T>& values) {
    const auto list = nlohmann::json::parse(onnx::metadata_of(model, key), nullptr, false);
    const auto fits = [](const nlohmann::json& each) {
      return std::is_integral_v<T>         ? each.is_number_integer()
             : std::is_floating_point_v<T> ? each.is_number()
                                           : each.is_string();
    };
    if (list.is_array() && std::all_of(list.begin(), list.end(), fits)) list.get_to(values);
  });
  for (std::string& name : conventions.classes) name = composed(name);
  return conventions;
}

void remember(onnx::ModelProto& model, const data::Conventions& conventions) {
  each_convention(conventions, [&](const char* key, const auto& values) {
    if (values.empty()) return;
    onnx::set_metadata(
        model, key,
        nlohmann::json(values).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  });
}

std::optional<int64_t> outputs_per_sample(const onnx::GraphProto& graph,
                                          const std::string& output) {
  const auto found = std::ranges::find_if(graph.outputs, [&](const ValueInfo& info) {
    return output.empty() ? is_float(info.dtype) : info.name == output;
  });
  if (found == graph.outputs.end() || !found->shape) return std::nullopt;
  int64_t count = 1;
  for (size_t axis = 1; axis < found->shape->size(); ++axis) {
    const auto* size = std::get_if<int64_t>(&(*found->shape)[axis]);
    if (size == nullptr || *size < 1 || *size > kMaxElements / count) return std::nullopt;
    count *= *size;
  }
  return count;
}

std::vector<std::string> Model::class_names() const {
  return state_->use([&] { return conventions_of(state_->proto).classes; });
}

int64_t Model::fit_head(const Dataset& data, uint64_t seed) {
  if (holds_arrays(data.path)) return 0;
  data::Wanted wanted{.labels = {"labels"}, .is_training = true};
  const std::optional<int64_t> outputs = state_->use([&] {
    wanted.conventions = conventions_of(state_->proto);
    return outputs_per_sample(state_->proto.graph, "");
  });
  const std::vector<std::string> classes = data::open_samples(data, wanted).conventions.classes;
  const int64_t count = std::ssize(classes), room = std::max<int64_t>(outputs.value_or(count), 2);
  if (count < 2 || count == room || classes == wanted.conventions.classes) return 0;
  replace_head(count, seed);
  return count;
}

NextBatch Model::read(const Dataset& data, int64_t batch_size, const std::string& labels) const {
  data::Wanted wanted = state_->use([&] {
    return data::Wanted{
        inputs(), {}, outputs_per_sample(state_->proto.graph, ""), conventions_of(state_->proto)};
  });
  if (!labels.empty()) wanted.labels = {labels};
  return data::Loader(data, wanted, batch_size, "").start({});
}

}  // namespace onnxgrad
