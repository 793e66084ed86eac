// The model and the data's layout together say which reader it is.
#include "tasks/reading.hpp"

#include "core/platform/files.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"
#include "data/arrays/arrays.hpp"
#include "data/images/class_folders.hpp"
#include "onnx/edit/editing.hpp"
#include "train/defaults/learned.hpp"
#include "train/defaults/pixels.hpp"
#include "train/preprocessing.hpp"

namespace onnxgrad {
namespace {

bool names_folder(const Dataset& dataset) {
  std::error_code ignored;
  return !dataset.table && is_directory(dataset.path, ignored);
}

data::Samples read_rows(const RowJob& job, const Model::State& model, const data::Wanted& wanted) {
  const Task& task = choose_task(job, model, wanted);
  data::Samples samples = task.read(job, wanted);
  samples.task = task.name;
  samples.heading = fmt::format("{}, from {}: ", task.name, quoted_list(job.rows.text_keys()));
  return samples;
}

bool is_for_multi_label(const data::Wanted& wanted) {
  return wanted.task == kMultiLabel.name ||
         (wanted.task.empty() && contains(wanted.preprocessing.task, kMultiLabel.name));
}

data::Samples read_texts(Model::State& state, const Dataset& dataset, const data::Wanted& wanted) {
  refuse_options_beyond(data::Samples::OfText, dataset);
  const TextModel model(state);
  const data::TextRows rows(dataset, model.kind == TextModel::Decoder
                                         ? data::TextRows::Of::Documents
                                         : data::TextRows::Of::Lines);
  data::Samples samples =
      read_rows({rows, dataset, &model, model.outputs, is_for_multi_label(wanted)}, state, wanted);
  // The ids are what the model sees, and they are kept anyway.
  samples.text_of = [gather = samples.gather, tokenizer = model.handle](int64_t row) {
    const Tensor ids = gather({&row, 1}, std::nullopt).at("input_ids");
    std::vector<std::string> texts;
    for (int64_t i = 0; i < ids.shape()[0]; ++i)
      texts.push_back(tokenizer.decode(data::picked_rows(ids, {&i, 1}).to_vector<int64_t>()));
    return fmt::format("{}", fmt::join(texts, " | "));
  };
  return samples;
}

/// Whether the start of a file has the name of an image, and the model can take images. A table
/// with a column for each pixel may have such names too.
bool lists_images(const Model::State& model, const Dataset& dataset, const data::Wanted& wanted) {
  const ValueInfo* input = data::image_input_of(model.inputs);
  if (input == nullptr || holds_arrays(dataset.path) ||
      (wanted.preprocessing.image_size.empty() && input->shape && input->shape->size() < 3))
    return false;
  constexpr size_t kLookedAt = 8192, kMostColumns = 250;
  std::string start = dataset.table
                          ? dataset.table->substr(0, kLookedAt)
                          : std::string(MappedFile(dataset.path).bytes().substr(0, kLookedAt));
  std::erase(start, '\0');  // It may be UTF-16.
  const std::string_view first_line =
      std::string_view(start).substr(0, start.find_first_of("\r\n"));
  if (!start.starts_with('[') &&
      std::cmp_greater(std::ranges::count_if(
                           first_line, [](char c) { return c == ',' || c == ';' || c == '\t'; }),
                       kMostColumns))
    return false;
  for (size_t at = start.find('.'); at != std::string::npos; at = start.find('.', at + 1)) {
    const size_t end = std::min(start.find_first_of(",;|\t\r\n\" .", at + 1), start.size());
    if (end - at <= 5 && data::is_image_name("a" + start.substr(at, end - at))) return true;
  }
  return false;
}

data::Samples read_image_list(Model::State& model, const Dataset& dataset,
                              const data::Wanted& wanted) {
  const data::TextRows rows(dataset, data::TextRows::Of::Paths);
  const auto outputs = model.use([&] {
    return onnx::features_of(model.proto, model.weights, evaluator_on(model.device.host()))
               ? std::nullopt
               : outputs_per_sample(model, "");
  });
  return read_rows({rows, dataset, nullptr, outputs, is_for_multi_label(wanted)}, model, wanted);
}

/// Those of a folder, or those that a file of annotations lists.
data::ImageFiles images_to_predict(const Task& task, const Dataset& dataset, data::Wanted wanted) {
  if (names_folder(dataset) || data::is_image_name(dataset.path))
    return data::unlabelled_images(dataset.path);
  wanted.is_training = wanted.is_for_validation = true;  // Any classes will do.
  const std::optional<data::LabelledImages> found = task.open_images(dataset, wanted);
  if (!found) fail("it lists no images");
  return found->images;
}

/// Reads for segmentation or detection, if the model or the data is for that task.
std::optional<data::Samples> read_for_parts(const Task& task, Model::State& model,
                                            const Dataset& dataset, data::Wanted wanted) {
  wanted.outputs = model.use([&] { return task.count_classes(model); });
  if (wanted.task == task.name && !wanted.outputs)
    fail("the model's output is not that of a model for {}", task.name);
  if (!wanted.task.empty() && wanted.task != task.name) return std::nullopt;
  // A folder of classes has no images/, so other models are spared the search.
  if (!wanted.outputs && (wanted.labels.empty() ||
                          (names_folder(dataset) &&
                           data::images_of(dataset.path, false).folder.filename() != "images")))
    return std::nullopt;
  std::optional<data::LabelledImages> found =
      wanted.labels.empty() ? data::LabelledImages{images_to_predict(task, dataset, wanted),
                                                   {},
                                                   {.preprocessing = wanted.preprocessing}}
                            : task.open_images(dataset, wanted);
  if (!found && (&task == &kDetection || wanted.task == task.name) && wanted.outputs) {
    fail("the model is for {}, which needs {}", task.name,
         &task == &kDetection
             ? "images/ and labels/ with YOLO's text files, a data.yaml, or a COCO JSON file"
             : "images/ and masks/");
  }
  if (!found) return std::nullopt;
  if (!wanted.outputs)
    fail("it is data for {}, but the model's output is not that of a model for it", task.name);
  found->samples.task = task.name;
  if (wanted.inputs.empty()) return found->samples;
  model.use([&] { task.choose_reading(model, *found); });
  found->samples.heading = fmt::format("{}: ", task.name);
  return samples_of_images(found->samples, found->images, found->labels, dataset, wanted);
}

std::optional<data::Samples> read_for_task(Model::State& model, const Dataset& dataset,
                                           data::Wanted wanted) {
  if (holds_texts(model, dataset)) return read_texts(model, dataset, wanted);
  const std::string extension = lowercase(dataset.path.extension().string());
  const bool is_annotations =
      extension == ".yaml" || extension == ".yml" || (extension == ".json" && model.use([&] {
        return kDetection.count_classes(model).has_value();
      }));
  const bool is_plain = names_folder(dataset) || data::is_image_name(dataset.path);
  if (!is_plain && !is_annotations && !lists_images(model, dataset, wanted)) return std::nullopt;
  model.use([&] { find_image_settings(model, dataset, wanted); });
  Dataset checked = dataset;
  checked.ignore.clear();  // Masks have a use for that.
  refuse_options_beyond(data::Samples::OfImages, checked);
  if (!is_plain && !is_annotations) return read_image_list(model, dataset, wanted);
  for (const Task* task : {&kDetection, &kSegmentation}) {
    if (auto samples = read_for_parts(*task, model, dataset, wanted)) return samples;
  }
  refuse_options_beyond(data::Samples::OfImages, dataset);
  if (!wanted.labels.empty()) return open_class_folders(dataset, wanted);
  return samples_of_images({.preprocessing = wanted.preprocessing},
                           data::unlabelled_images(dataset.path), {}, dataset, wanted);
}

}  // namespace

bool holds_texts(const Model::State& model, const Dataset& dataset) {
  return takes_tokens(model) && !names_folder(dataset) && !holds_arrays(dataset.path) &&
         !data::is_image_name(dataset.path) &&
         ((model.folder && model.folder->has_tokenizer()) || !data::holds_table(dataset.path));
}

data::Wanted wanted_by(Model::State& model) {
  data::Wanted wanted{.preprocessing = preprocessing_of(model.proto),
                      .task = model.task == "auto" ? "" : model.task,
                      .read_for_task = std::bind_front(read_for_task, std::ref(model))};
  for (const onnx::NodeProto& node : model.proto.graph.nodes) {
    wanted.takes_nan = wanted.takes_nan || node.op_type == "Imputer";
    for (const char* name : {"cats_strings", "keys_strings"}) {
      if (const onnx::Attribute* texts = node.find(name))
        wanted.texts.insert(wanted.texts.end(), texts->texts.begin(), texts->texts.end());
    }
  }
  const ValueInfo* input = model.inputs.size() == 1 ? model.inputs.data() : nullptr;
  wanted.can_fit_first_layer =
      input != nullptr && input->shape && input->shape->size() == 2 && is_float(input->dtype) &&
      size_of(input->dtype) >= 4 &&
      onnx::can_fit_first_layer(model.proto.graph, model.weights, input->name) &&
      age_of(model) != Age::Learned;
  return wanted;
}

}  // namespace onnxgrad
