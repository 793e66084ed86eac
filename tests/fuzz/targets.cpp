// libFuzzer's targets, of which ONNXGRAD_FUZZ names one. Each may raise an Error, and nothing else.
#include <sys/mman.h>
#include <unistd.h>

#include <fstream>

#include "core/shape.hpp"
#include "core/text.hpp"
#include "data/arrays/npz.hpp"
#include "data/arrays/safetensors.hpp"
#include "data/images/image.hpp"
#include "data/jinja/template.hpp"
#include "data/tables/table.hpp"
#include "data/text/json.hpp"
#include "data/tokenizer/pipeline.hpp"
#include "onnxgrad/onnxgrad.hpp"

namespace onnxgrad {
namespace {

template <class Work>
void attempt(const Work& work) try {
  work();
} catch (const Error&) {
  return;
}

std::filesystem::path as_file(std::string_view bytes) {
  static const std::string path = "/proc/self/fd/" + std::to_string(memfd_create("input", 0));
  std::ofstream(path, std::ios::binary) << bytes;
  return path;
}

void read_ends(const data::Samples& samples) {
  samples.gather(std::vector<int64_t>{0, samples.count - 1}, std::nullopt);
}

data::Wanted wanted(std::optional<int64_t> outputs, bool is_training) {
  return {{{"x", DType::Float32, std::nullopt}}, {"labels"}, outputs, {}, is_training};
}

void fuzz_onnx(std::string_view bytes) {
  const Model model = load_bytes(bytes);
  model.inspect();
  model.to_dot();
  model.class_names();
  load_bytes(model.to_bytes());
}

void fuzz_lowering(std::string_view bytes) {
  Model model = load_bytes(bytes);
  Tensors inputs, seeds;
  for (const ValueInfo& input : model.inputs()) {
    Shape shape;
    for (const Dimension& size : input.shape.value_or(std::vector<Dimension>(2)))
      shape.push_back(std::holds_alternative<int64_t>(size) ? std::get<int64_t>(size) : 2);
    if (input.dtype != DType::Undefined) inputs[input.name] = Tensor::zeros(input.dtype, shape);
  }
  for (const auto& [name, output] : model.run(inputs)) {
    if (is_float(output.dtype())) seeds[name] = output;
  }
  Trainer trainer(model, {.loss = NoLoss()});
  trainer.step(inputs, seeds);
  trainer.export_bytes();
}

void fuzz_npz(std::string_view bytes) {
  const std::filesystem::path path = as_file(bytes);
  attempt([&] { read_npz(path); });
  read_ends(samples_of(data::open_npz(path, {"x", "labels"}, true), wanted(3, true)));
}

void fuzz_safetensors(std::string_view bytes) {
  const data::Safetensors contents = data::parse_safetensors(bytes, nullptr);
  for (const auto& entry : data::aligned(contents).tensors) entry.second.clone();
  read_ends(data::samples_of({contents.tensors}, wanted(3, true)));
}

void fuzz_csv(std::string_view bytes) {
  const std::filesystem::path path = as_file(bytes);
  attempt([&] { read_ends(open_table({.path = path}, wanted(3, true))); });
  read_ends(open_table({.path = path, .label = {"last"}}, wanted(std::nullopt, false)));
}

void fuzz_template(std::string_view bytes) {
  static const auto variables = nlohmann::ordered_json::parse(R"({
    "messages": [
      {"role": "system", "content": " Größe 😀\n"},
      {"role": "user", "content": [{"type": "text", "text": "<a>'b'</a>"}]},
      {"role": "assistant", "content": null,
       "tool_calls": [{"function": {"name": "f", "arguments": {"x": -1, "y": [2.5, true]}}}]}],
    "tools": null, "add_generation_prompt": true, "bos_token": "<s>"})");
  data::JinjaTemplate(bytes).render(variables);
}

void fuzz_image(std::string_view bytes) { data::decode_image(bytes, 8); }

/// A tokenizer.json, a NUL, and a text, whose bytes also serve as ids to decode.
void fuzz_tokenizer(std::string_view bytes) {
  const std::string_view json = bytes.substr(0, bytes.find('\0'));
  const std::string_view text = bytes.substr(std::min(json.size() + 1, bytes.size()));
  const data::TokenizerPipeline tokenizer(json);
  const auto decode = [&](const std::vector<int64_t>& ids, bool skips) {
    if (!is_utf8(tokenizer.decode(ids, skips))) std::abort();
  };
  attempt([&] { decode({text.begin(), text.end()}, true); });
  const std::vector<int64_t> ids = tokenizer.tokenize(text);
  decode(tokenizer.with_special_tokens(ids).ids, false);
  if (tokenizer.with_special_tokens(ids, ids, 9).ids.size() > 9) std::abort();
}

}  // namespace
}  // namespace onnxgrad

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  using namespace onnxgrad;
  static const auto target = [] {
    set_threads(1);
    const char* name = std::getenv("ONNXGRAD_FUZZ");
    return std::map<std::string, void (*)(std::string_view)>{{"onnx", fuzz_onnx},
                                                             {"lowering", fuzz_lowering},
                                                             {"safetensors", fuzz_safetensors},
                                                             {"npz", fuzz_npz},
                                                             {"csv", fuzz_csv},
                                                             {"image", fuzz_image},
                                                             {"tokenizer", fuzz_tokenizer},
                                                             {"template", fuzz_template}}
        .at(name == nullptr ? "onnx" : name);
  }();
  attempt([&] { target({data, size}); });
  return 0;
}
