// Chooses the reader for a path: a task's own, or that of CSV, safetensors or .npz.
#include "data/samples.hpp"

#include "core/fail.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"
#include "data/arrays/npz.hpp"
#include "data/arrays/safetensors.hpp"
#include "data/images/image_files.hpp"
#include "data/tables/table.hpp"

namespace onnxgrad::data {
namespace {

bool is_safetensors(const std::filesystem::path& path) {
  return lowercase(path.extension().string()) == ".safetensors";
}

/// Only the header is read through the mapping.
Arrays open_safetensors(const std::filesystem::path& path, const std::vector<std::string>& needed) {
  Arrays arrays{{}, std::make_shared<const InputFile>(path)};
  const MappedFile mapped(path);
  for (const auto& [name, array] : parse_safetensors(mapped.bytes(), nullptr, needed).tensors) {
    arrays.tensors[name] = {};
    if (contains(needed, name))
      arrays.add_stored(name, array.dtype(), array.shape(),
                        array.data<char>() - mapped.bytes().data());
  }
  return arrays;
}

void refuse_options(bool are_given, const char* names, const char* kind) {
  if (are_given) fail("{} are only for {}", names, kind);
}

}  // namespace

bool holds_table(const std::filesystem::path& path) {
  return contains(std::array{".csv", ".tsv", ".txt", ".tab", ".psv", ".data", ".dat"},
                  lowercase(path.extension().string()));
}

void refuse_options_beyond(Samples::Kind kind, const Dataset& dataset) {
  refuse_options(
      kind != Samples::OfImages && (!dataset.image_size.empty() || !dataset.mean.empty() ||
                                    !dataset.std.empty() || dataset.flip || dataset.crop),
      "image_size, mean, std, flip and crop", "images");
  refuse_options(kind != Samples::OfText && (!dataset.text.empty() || dataset.max_length),
                 "text and max_length", "texts, and a model with a tokenizer.json");
  refuse_options(kind != Samples::OfTable && dataset.window, "windows", "series in CSV files");
  std::error_code ignored;
  refuse_options((kind == Samples::OfArrays || is_directory(dataset.path, ignored)) &&
                     (!dataset.label.empty() || !dataset.ignore.empty() ||
                      dataset.separator != '\0' || dataset.decimal != '\0'),
                 "label, ignore, separator and decimal", "CSV files");
}

std::vector<std::string> Wanted::keys() const {
  std::vector<std::string> names;
  for (const ValueInfo& input : inputs) names.push_back(input.name);
  names.insert(names.end(), labels.begin(), labels.end());
  return names;
}

Samples open_samples(const Dataset& dataset, const Wanted& wanted) {
  const std::filesystem::path& path = dataset.path;
  return within(path.string(), [&] {
    if (std::error_code ignored; !dataset.table && !is_directory(path, ignored))
      const InputFile exists(path);
    if (auto samples = wanted.read_for_task ? wanted.read_for_task(dataset, wanted) : std::nullopt)
      return *samples;
    const bool is_table = dataset.table || holds_table(path);
    if (!is_table && !holds_arrays(path))
      fail("it holds texts, but the model has no input \"input_ids\"");
    refuse_options_beyond(is_table ? Samples::OfTable : Samples::OfArrays, dataset);
    if (is_table) return open_table(dataset, wanted);
    return samples_of(is_safetensors(path) ? open_safetensors(path, wanted.keys())
                                           : open_npz(path, wanted.keys(), true),
                      wanted);
  });
}

}  // namespace onnxgrad::data

bool onnxgrad::holds_arrays(const std::filesystem::path& path) {
  std::error_code ignored;
  return !std::filesystem::is_directory(path, ignored) && !data::holds_table(path) &&
         !data::is_image_name(path) &&
         !contains(std::array{".jsonl", ".ndjson", ".json", ".md", ".yaml", ".yml"},
                   lowercase(path.extension().string()));
}

onnxgrad::Tensors onnxgrad::read_arrays(const std::filesystem::path& path,
                                        const std::vector<std::string>& needed) {
  return data::is_safetensors(path) ? data::read_safetensors(path, needed).tensors
                                    : read_npz(path, needed);
}
