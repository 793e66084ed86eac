// Nothing in the target folder is deleted. So if it has a file that would no longer fit the new
// weights, and that a tool might load in their place, it is refused.
#include "train/folder/output.hpp"

#include "core/platform/files.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"
#include "data/text/json.hpp"
#include "tasks/task.hpp"
#include "train/checkpoint/frozen_weights.hpp"
#include "train/folder/model_folder.hpp"
#include "train/folder/twins.hpp"
#include "train/preprocessing.hpp"

namespace onnxgrad {
namespace {

namespace fs = std::filesystem;
using Paths = std::vector<fs::path>;

constexpr std::array kWeightPatterns{"*.onnx",
                                     "model.safetensors",
                                     "model-*.safetensors",
                                     "pytorch_model*.bin",
                                     "tf_model.h5",
                                     "flax_model.msgpack",
                                     "*.gguf"};
/// They go along with the weights, but never replace a file.
constexpr std::array kNotices{"README.md", "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE"};

bool is_there(const fs::path& path) {
  std::error_code ignored;
  return exists(symlink_status(path, ignored));
}

Paths graph_files(const Model::State& model) {
  if (!model.folder) return {"model.onnx"};
  Paths files = model.folder->graphs;
  files.insert(files.end(), model.folder->twins.begin(), model.folder->twins.end());
  return files;
}

Paths side_files_of(const Model::State& model) {
  return model.folder ? ModelFolder::side_files(model.folder->root) : Paths();
}

/// Whether a graph file is the model's graph itself, and not one that only takes its weights.
bool is_own_graph(const Model::State& model, const fs::path& file) {
  return !model.folder || model.folder->graphs == Paths{file};
}

void refuse_stale_files(const Model::State& model, const fs::path& target) {
  const Paths graphs = graph_files(model), sides = side_files_of(model);
  const auto refuse = [&](const fs::path& file, const char* fault) {
    fail("{} {}: write to another folder, or move that file away", (target / file).string(), fault);
  };
  std::error_code ignored;
  for (const fs::path inner : {"", "onnx", "1_Pooling"}) {
    if (!inner.empty() && is_symlink(target / inner, ignored))
      refuse(inner, "is a link, which is not written through");
    for (const auto& entry : fs::directory_iterator(target / inner, ignored)) {
      const std::string name = entry.path().filename().string();
      const auto fits = [&](const char* pattern) { return matches_glob(pattern, name); };
      if (!contains(graphs, inner / name) && !name.starts_with('.') &&
          std::ranges::any_of(kWeightPatterns, fits))
        refuse(inner / name, "would keep weights that are not the trained ones");
    }
  }
  for (const fs::path& file : ModelFolder::side_files(target)) {
    if (!contains(sides, file)) refuse(file, "is of another model");
    // Side files are replaced only along with the graph that they belong to.
    if (!is_there(target / graphs[0]) &&
        InputFile(target / file).read_all() != InputFile(model.folder->root / file).read_all())
      refuse(file, "would be replaced");
  }
}

void check_folder(const Model::State& model, const fs::path& target) {
  std::error_code ignored;
  fs::path whole = (absolute(target, ignored) / "").lexically_normal().parent_path();
  if (is_directory(whole, ignored)) {
    refuse_stale_files(model, target);
    whole /= graph_files(model)[0].filename();
  } else if (is_there(whole)) {
    fail("{}: it is a file, so no folder can be written there", target.string());
  }
  while (whole.has_relative_path() && !is_there(whole.parent_path())) whole = whole.parent_path();
  const AtomicFile trial(whole, AtomicFile::Link::Itself);
}

/// If the output will replace the model's file, checkpoints can no longer leave weights to that.
void note_replacement(Model::State& model, const fs::path& path) {
  if (!replaces_model(model, path)) return;
  for (const onnx::Weight& weight : model.weights.all()) {
    if (weight.kind == onnx::Weight::Parameter) model.weights.mark_as_trained(weight);
  }
}

void refuse_one_file_for_two(const Model::State& model, const fs::path& path) {
  if (model.folder && model.folder->graphs.size() > 1)
    fail("{}: an encoder and its decoder need a folder, and not one file", path.string());
}

/// transformers' config.json, with the head that the model has now.
std::string updated_config(const Model::State& model, const fs::path& file) {
  const data::Preprocessing known = preprocessing_of(model.proto);
  std::vector<std::string> classes = known.classes;
  for (int64_t i = 0; known.classes.empty() && model.new_head && i < model.new_head->classes; ++i)
    classes.push_back(fmt::format("LABEL_{}", i));
  if (classes.empty() || !class_outputs(model) ||
      (!model.folder->has_tokenizer() && model.folder->settings().classes.empty() &&
       !model.new_head))
    return InputFile(file).read_all();
  data::Json config = data::read_settings(file), names, numbers;
  if (!config.is_object()) fail("{}: it holds no JSON object", file.string());
  for (size_t i = 0; i < classes.size(); ++i) {
    names[std::to_string(i)] = classes[i];
    numbers[classes[i]] = i;
  }
  config["id2label"] = names;
  config["label2id"] = numbers;
  for (const char* key : {"num_labels", "_num_labels", "num_classes"}) {
    if (config.contains(key)) config[key] = classes.size();
  }
  if (!known.task.empty() && model.folder->has_tokenizer()) {
    config["problem_type"] = known.task[0] == "regression"    ? "regression"
                             : known.task[0] == "multi-label" ? "multi_label_classification"
                                                              : "single_label_classification";
    // BertModel or BertForMaskedLM becomes BertForSequenceClassification.
    const data::Json& types = data::member(config, "architectures");
    if (types.is_array() && !types.empty() && types[0].is_string()) {
      std::string type = types[0];
      type.resize(std::min({type.find("For"), type.rfind("Model"), type.size()}));
      config["architectures"] = {type + "ForSequenceClassification"};
    }
  }
  return config.dump(2, ' ', false, data::Json::error_handler_t::replace) + "\n";
}

fs::path with_parents(const fs::path& file) {
  std::error_code error;
  create_directories(file.parent_path(), error);
  if (error) fail("{}: cannot make it: {}", file.parent_path().string(), error.message());
  return file;
}

void write_side_files(const Model::State& model, const fs::path& target) {
  Paths files = side_files_of(model);
  for (const char* name : kNotices) {
    std::error_code ignored;
    if (!files.empty() && is_regular_file(model.folder->root / name, ignored) &&
        model.folder->is_from_folder && !is_there(target / name))
      files.emplace_back(name);
  }
  for (const fs::path& name : files) {
    const fs::path source = model.folder->root / name;
    const std::string bytes =
        name == "config.json" ? updated_config(model, source) : InputFile(source).read_all();
    AtomicFile file(with_parents(target / name), AtomicFile::Link::Itself);
    file.write(bytes);
    file.commit();
  }
}

}  // namespace

bool writes_folder(const Model::State& model, const fs::path& path) {
  return !path.empty() && (!path.has_filename() || (model.folder && model.folder->is_from_folder &&
                                                    path.extension() != ".onnx"));
}

bool replaces_model(const Model::State& model, const fs::path& path) {
  const fs::path file = writes_folder(model, path) ? path / graph_files(model)[0] : path;
  return !model.proto.files.empty() && is_same_file(model.proto.files[0], file);
}

void check_output(Model::State& model, const std::function<onnx::ModelProto()>& graph,
                  const fs::path& path) {
  note_replacement(model, path);
  if (!writes_folder(model, path)) {
    refuse_one_file_for_two(model, path);
    return onnx::check_model_path(model.proto, path);
  }
  check_folder(model, path);
  std::optional<onnx::ModelProto> trained;
  for (const fs::path& file : graph_files(model)) {
    if (is_own_graph(model, file)) continue;
    if (!trained) trained = graph();
    with_trained_weights(model, file, *trained);
  }
}

void write_output(Model::State& model, const onnx::ModelProto& graph, const fs::path& path) {
  if (replaces_model(model, path)) complete_last_checkpoint(model);
  note_replacement(model, path);
  if (!writes_folder(model, path)) {
    refuse_one_file_for_two(model, path);
    return onnx::write_model(graph, path);
  }
  check_folder(model, path);
  // The model's own graph comes last, so that a twin which is refused leaves it as it was.
  Paths files = graph_files(model);
  std::stable_partition(files.begin(), files.end(),
                        [&](const fs::path& file) { return !is_own_graph(model, file); });
  std::vector<std::string> data_names;
  for (const fs::path& file : files) {
    std::optional<Model> other;
    if (!is_own_graph(model, file)) other = with_trained_weights(model, file, graph);
    const onnx::ModelProto& own = other ? other->state().proto : graph;
    std::string name = own.data_name;
    if (name.empty() || contains(data_names, name)) name = file.filename().string() + ".data";
    onnx::write_model(own, with_parents(path / file), data_names.emplace_back(name));
  }
  write_side_files(model, path);
}

}  // namespace onnxgrad
