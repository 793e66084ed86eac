// Only files with known names count as side files, since a model may lie in any folder.
#include "train/folder/model_folder.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/shape.hpp"
#include "data/text/json.hpp"
#include "onnx/edit/encoder_decoder.hpp"

namespace onnxgrad {
namespace {

namespace fs = std::filesystem;
using data::count_in;
using data::Json;
using data::member;

/// In the order in which they are preferred for training.
constexpr std::array kDecoders{"decoder_model.onnx", "decoder_model_merged.onnx"};
constexpr std::array kTwins{"decoder_model.onnx", "decoder_model_merged.onnx",
                            "decoder_with_past_model.onnx"};
constexpr std::array kSideFiles{"config.json",
                                "generation_config.json",
                                "genai_config.json",
                                "ort_config.json",
                                "tokenizer.json",
                                "tokenizer_config.json",
                                "special_tokens_map.json",
                                "added_tokens.json",
                                "vocab.json",
                                "vocab.txt",
                                "merges.txt",
                                "tokenizer.model",
                                "spiece.model",
                                "spm.model",
                                "sentencepiece.bpe.model",
                                "source.spm",
                                "target.spm",
                                "chat_template.jinja",
                                "chat_template.json",
                                "normalizer.json",
                                "preprocessor_config.json",
                                "processor_config.json",
                                "modules.json",
                                "sentence_bert_config.json",
                                "config_sentence_transformers.json",
                                "1_Pooling/config.json"};

bool is_file(const fs::path& path) {
  std::error_code ignored;
  return is_regular_file(path, ignored);
}

std::string text_in(const Json& value) { return value.is_string() ? value.get<std::string>() : ""; }

void read_classes(const Json& config, TextSettings& settings) {
  const Json& names = member(config, "id2label");
  for (size_t i = 0; i < names.size(); ++i)
    settings.classes.push_back(text_in(member(names, std::to_string(i))));
  if (contains(settings.classes, "") || contains(settings.classes, "LABEL_0"))
    settings.classes.clear();
  settings.problem_type = text_in(member(config, "problem_type"));
}

void read_sentence_modules(const fs::path& root, TextSettings& settings) {
  const Json modules = data::read_settings(root / "modules.json");
  settings.normalizes = modules.empty();
  for (const Json& module : modules) {
    const std::string type = text_in(member(module, "type"));
    settings.normalizes = settings.normalizes || type.ends_with("Normalize");
    if (!type.ends_with("Transformer") && !type.ends_with("Pooling") &&
        !type.ends_with("Normalize"))
      settings.unsupported_module = type;
  }
  const Json pooling = data::read_settings(root / "1_Pooling/config.json");
  std::vector<std::string> modes;
  for (const auto& entry : pooling.items()) {
    if (entry.key() == "pooling_mode") modes.push_back(text_in(entry.value()));
    if (entry.key().starts_with("pooling_mode_") && entry.value() == true)
      modes.push_back(entry.key().substr(13));
  }
  for (std::string& mode : modes) {
    if (mode == "mean_tokens") mode = "mean";
    if (mode == "cls_token") mode = "cls";
    if (mode == "lasttoken") mode = "last";
  }
  if (!modes.empty()) settings.pooling = fmt::format("{}", fmt::join(modes, " and "));
  settings.sentence_length =
      count_in(member(data::read_settings(root / "sentence_bert_config.json"), "max_seq_length"));
}

TextSettings read_text_settings(const fs::path& root) {
  const Json config = data::read_settings(root / "config.json");
  const std::array sources{data::read_settings(root / "generation_config.json"), config,
                           member(config, "text_config"),
                           member(data::read_settings(root / "genai_config.json"), "model")};
  const auto first_of = [&](std::initializer_list<const char*> keys) -> std::optional<int64_t> {
    for (const Json& source : sources) {
      for (const char* key : keys) {
        if (const std::optional<int64_t> found = count_in(member(source, key))) return found;
      }
    }
    return std::nullopt;
  };
  TextSettings settings;
  settings.pad_id = first_of({"pad_token_id"});
  settings.decoder_start_id = first_of({"decoder_start_token_id"});
  settings.forced_first_id = first_of({"forced_bos_token_id"});
  settings.positions = first_of({"max_position_embeddings", "n_positions", "context_length"});
  // RoBERTa and its kin count positions from 2, and so declare 514 of them for 512.
  if (settings.positions && *settings.positions % 64 == 2) *settings.positions -= 2;
  for (const Json& source : sources) {
    for (const Json& each : member(source, "eos_token_id")) {  // One number, or a list.
      if (const std::optional<int64_t> id = count_in(each)) settings.end_ids.push_back(*id);
    }
  }
  read_classes(config, settings);
  read_sentence_modules(root, settings);
  return settings;
}

}  // namespace

ModelFolder::ModelFolder(const fs::path& path) : given_(path) {
  std::error_code ignored;
  is_from_folder = is_directory(path, ignored);
  const fs::path whole = absolute(path, ignored);
  root = is_from_folder ? whole : whole.parent_path();
  const fs::path normal = (root / "").lexically_normal().parent_path();
  fs::path inner;
  if (normal.filename() == "onnx" && !is_file(root / "tokenizer.json") &&
      (is_file(normal.parent_path() / "config.json") ||
       is_file(normal.parent_path() / "tokenizer.json"))) {
    root = normal.parent_path();
    inner = "onnx";
  }
  if (is_from_folder) {
    find_graphs();
  } else {
    graphs = {inner / whole.filename()};
  }
  const fs::path decoder = graphs.back();
  for (const char* name : kTwins) {
    const fs::path twin = decoder.parent_path() / name;
    if (is_from_folder && contains(kDecoders, decoder.filename()) && twin != decoder &&
        is_file(root / twin))
      twins.push_back(twin);
  }
  has_tokenizer_ = is_file(root / "tokenizer.json");
}

void ModelFolder::find_graphs() {
  const fs::path named = text_in(
      member(member(member(data::read_settings(root / "genai_config.json"), "model"), "decoder"),
             "filename"));
  if (named == named.filename() && is_file(root / named)) graphs = {named};
  std::vector<std::string> found;
  for (const fs::path inner : {"", "onnx"}) {
    if (graphs.empty() && is_file(root / inner / "model.onnx")) graphs = {inner / "model.onnx"};
    for (const char* decoder : kDecoders) {
      if (!graphs.empty() || !is_file(root / inner / decoder)) continue;
      if (is_file(root / inner / "encoder_model.onnx")) graphs = {inner / "encoder_model.onnx"};
      graphs.push_back(inner / decoder);
    }
    std::error_code ignored;
    for (const auto& entry : fs::directory_iterator(root / inner, ignored)) {
      const fs::path& file = entry.path();
      if (file.extension() == ".onnx" && !file.filename().string().starts_with('.'))
        found.push_back((inner / file.filename()).generic_string());
    }
  }
  if (!graphs.empty()) return;
  std::ranges::sort(found);
  if (found.size() > 1) fail("it holds several models, so name one: {}", quoted_list(found));
  if (found.empty())
    fail("it is a folder with no .onnx file in it{}",
         is_file(root / "config.json") ? ": export the model first, as optimum-cli does" : "");
  graphs = {found[0]};
}

onnx::ModelProto ModelFolder::read_graph(int64_t allowance) const {
  if (!is_from_folder) return onnx::read_model(given_, allowance);
  const auto read = [&](const fs::path& file) {
    return within(file.string(), [&] { return onnx::read_model(root / file, allowance); });
  };
  if (graphs.size() == 1) return read(graphs[0]);
  onnx::ModelProto encoder = read(graphs[0]);
  return onnx::join_encoder_decoder(std::move(encoder), read(graphs[1]));
}

Tokenizer ModelFolder::tokenizer() const {
  const std::lock_guard lock(mutex_);
  if (!has_tokenizer_)
    fail("text needs a tokenizer.json beside the model, and {} has none", root.string());
  if (!tokenizer_) tokenizer_.emplace(root);
  return *tokenizer_;
}

const TextSettings& ModelFolder::settings() const {
  const std::lock_guard lock(mutex_);
  if (!settings_) settings_ = read_text_settings(root);
  return *settings_;
}

std::vector<fs::path> ModelFolder::side_files(const fs::path& root) {
  std::vector<fs::path> files(kSideFiles.begin(), kSideFiles.end());
  std::erase_if(files, [&](const fs::path& name) { return !is_file(root / name); });
  return files;
}

}  // namespace onnxgrad
