// Reads and writes preprocessing metadata, and holds the methods of Model that depend on it.
#include "train/preprocessing.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/text.hpp"
#include "data/loader.hpp"
#include "onnx/edit/editing.hpp"
#include "onnx/edit/file_classes.hpp"
#include "tasks/task.hpp"

namespace onnxgrad {
namespace {

template <class Preprocessing, class Visit>
void each_preprocessing_entry(Preprocessing& all, const Visit& visit) {
  const auto* key = kPreprocessingKeys.begin();
  std::apply(
      [&](auto&... each) { (visit(*key++, each), ...); },
      std::tie(all.classes, all.columns, all.image_size, all.mean, all.std, all.channels, all.task,
               all.image_fit, all.image_crop, all.mask_values, all.label_columns, all.window));
}

std::string encodings_text(const onnx::ColumnEncodings& encodings) {
  data::Json list = data::Json::array();
  for (const onnx::ColumnEncoding& own : encodings) {
    data::Json& entry = list.emplace_back();
    if (!own.categories.empty()) entry["categories"] = own.categories;
    if (!own.date_format.empty())
      entry = {{"date_format", own.date_format}, {"periods", own.periods}};
    if (own.categories.empty()) entry.update({{"mean", own.mean}, {"deviation", own.deviation}});
    if (!own.unit.empty()) entry["unit"] = own.unit;
    if (own.has_gaps) entry["has_gaps"] = true;
  }
  return list.dump(-1, ' ', false, data::Json::error_handler_t::replace);
}

}  // namespace

onnx::ColumnEncodings parse_encodings(const std::string& text) try {
  onnx::ColumnEncodings encodings;
  for (const nlohmann::json& entry :
       text.empty() ? nlohmann::json() : nlohmann::json::parse(text)) {
    onnx::ColumnEncoding own;
    encodings.push_back({entry.value("categories", own.categories),
                         entry.value("date_format", own.date_format),
                         entry.value("periods", own.periods), entry.value("mean", own.mean),
                         entry.value("deviation", own.deviation), entry.value("has_gaps", false),
                         entry.value("unit", own.unit)});
  }
  return encodings;
} catch (const nlohmann::json::exception&) {
  return {};
}

data::Preprocessing preprocessing_of(const onnx::ModelProto& model) {
  data::Preprocessing preprocessing{.classes = onnx::file_classes(model)};
  each_preprocessing_entry(preprocessing, [&]<class T>(const char* key, std::vector<T>& values) {
    const auto list = nlohmann::json::parse(onnx::metadata_of(model, key), nullptr, false);
    const auto fits = [](const nlohmann::json& each) {
      return std::is_integral_v<T>         ? each.is_number_integer()
             : std::is_floating_point_v<T> ? each.is_number()
                                           : each.is_string();
    };
    if (list.is_array() && std::all_of(list.begin(), list.end(), fits)) list.get_to(values);
  });
  preprocessing.encodings = parse_encodings(onnx::metadata_of(model, kPreprocessingKeys.back()));
  for (std::string& name : preprocessing.classes) name = composed(name);
  return preprocessing;
}

void remember(onnx::ModelProto& model, const data::Preprocessing& preprocessing) {
  each_preprocessing_entry(preprocessing, [&](const char* key, const auto& values) {
    if (values.empty()) return;
    onnx::set_metadata(
        model, key,
        nlohmann::json(values).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  });
  if (!preprocessing.encodings.empty())
    onnx::set_metadata(model, kPreprocessingKeys.back(), encodings_text(preprocessing.encodings));
  if (!preprocessing.classes.empty()) onnx::update_file_classes(model, preprocessing.classes);
}

void name_classes(Model::State& model, const std::vector<std::string>& names) {
  data::Preprocessing preprocessing;
  std::set<std::string> seen;
  for (const std::string& name : names) {
    const std::string& own = preprocessing.classes.emplace_back(composed(trimmed(name)));
    if (own.empty() || !is_utf8(own) || !seen.insert(own).second)
      fail("the class names must differ, and be text, but one is \"{}\"", name);
  }
  const int64_t outputs = class_outputs(model).value_or(std::ssize(names));
  if (std::ssize(names) != std::max<int64_t>(outputs, kDetection.count_classes(model) ? 1 : 2))
    fail("it has {} outputs, but {} class names are given", outputs, names.size());
  remember(model.proto, preprocessing);
}

void take_configured_classes(Model::State& model) try {
  if ((takes_tokens(model) && !model.folder->has_tokenizer()) ||
      !preprocessing_of(model.proto).classes.empty())
    return;
  std::vector<std::string> names = model.folder->settings().classes;
  if (names.size() < 2 || class_outputs(model) != std::ssize(names)) return;
  // ImageNet has two cranes, and COCO several classes "N/A".
  for (std::map<std::string, int> uses; std::string & name : names) {
    if (const int count = ++uses[name]; count > 1) name += fmt::format(" ({})", count);
  }
  name_classes(model, names);
} catch (const Error&) {
  return;  // A model works without its side files. Reading text will say what is wrong with them.
}

std::optional<int64_t> outputs_per_sample(const Model::State& model, const std::string& output) {
  const std::vector<ValueInfo>& outputs = model.proto.graph.outputs;
  const auto found = std::ranges::find_if(outputs, [&](const ValueInfo& info) {
    return output.empty() ? is_float(info.dtype) : info.name == output;
  });
  if (found == outputs.end()) return std::nullopt;
  const auto fixed_count = [](const ValueInfo& info) -> std::optional<int64_t> {
    if (!info.shape) return std::nullopt;
    int64_t count = 1;
    for (size_t axis = 1; axis < info.shape->size(); ++axis) {
      const auto* size = std::get_if<int64_t>(&(*info.shape)[axis]);
      if (size == nullptr || *size < 1 || *size > kMaxElements / count) return std::nullopt;
      count *= *size;
    }
    return count;
  };
  if (const std::optional<int64_t> declared = fixed_count(*found)) return declared;
  if (found->shape && found->shape->size() != 2) return std::nullopt;
  // Exporters often leave the number of classes undeclared.
  const Shape shape = onnx::example_shape(model.proto, model.weights, found->name,
                                          evaluator_on(model.device.host()));
  const bool is_sure =
      shape.size() == 2 && (!contains(onnx::kExampleLengths, shape[1]) ||
                            std::ranges::all_of(model.inputs, [&](const ValueInfo& input) {
                              return fixed_count(input).has_value();
                            }));
  return is_sure ? std::optional(shape[1]) : std::nullopt;
}

std::vector<std::string> Model::class_names() const {
  return state_->use([&] { return preprocessing_of(state_->proto).classes; });
}

NextBatch Model::read(const Dataset& data, int64_t batch_size, const std::string& labels) const {
  data::Wanted wanted = state_->use([&] {
    data::Wanted own = wanted_by(*state_);
    own.inputs = inputs();
    own.outputs = outputs_per_sample(*state_, "");
    return own;
  });
  if (!labels.empty()) wanted.labels = {labels};
  data::Loader loader(data, wanted, "");
  loader.set_batch_size(batch_size);
  return loader.start({}, 0, true);
}

}  // namespace onnxgrad
