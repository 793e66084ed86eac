// Tokenizer, and a Model's `generate` and `predict`. Chats cross over as JSON.
#include "core/text.hpp"

#include <nanobind/stl/string_view.h>

#include "bindings.hpp"
#include "core/fail.hpp"

namespace onnxgrad::python {
namespace {

const std::string kMessagesType = "Sequence[Mapping[str, Any]]";

/// Python's strings may hold lone surrogates, which UTF-8 cannot.
std::string to_text(nb::handle object, const char* what) {
  std::string text;
  if (!nb::isinstance<nb::str>(object))
    fail("{} must be a str, but is of type {}", what, kind_of(object));
  if (!nb::try_cast(object, text)) fail("{} is not valid Unicode", what);
  return text;
}

std::string chat(const Tokenizer& self, nb::handle messages, bool add_generation_prompt,
                 const nb::kwargs& variables) {
  variables["messages"] = messages;
  variables["add_generation_prompt"] = add_generation_prompt;
  const auto json = nb::cast<std::string>(nb::module_::import_("json").attr("dumps")(variables));
  return without_gil([&] { return self.chat_from_json(json); });
}

std::string generate(Model& self, nb::handle prompt, nb::handle on_text,
                     const nb::kwargs& keywords) {
  GenerateOptions options;
  set_keywords(fields_of(options), keywords, "generate");
  if (!on_text.is_none()) {
    options.on_text = [&](std::string_view piece) {
      const nb::gil_scoped_acquire acquired;
      on_text(piece);
    };
  }
  if (!nb::isinstance<nb::list>(prompt) && !nb::isinstance<nb::tuple>(prompt)) {
    const std::string text = to_text(prompt, "the prompt");
    return without_gil([&] { return self.generate(text, options); });
  }
  std::vector<Message> messages;
  for (const nb::handle message : prompt) {
    if (!nb::hasattr(message, "get"))
      fail("each message must map \"role\" and \"content\" to texts");
    messages.push_back({to_text(message.attr("get")("role"), "a message's role"),
                        to_text(message.attr("get")("content"), "a message's content")});
  }
  return without_gil([&] { return self.generate(messages, options); });
}

nb::object to_object(const PredictedValue& value) {
  return std::visit(
      []<class T>(const T& own) -> nb::object {
        if constexpr (std::is_same_v<T, Mask>) {
          return to_array(Tensor::from({own.height, own.width}, own.pixels()));
        } else if constexpr (std::is_same_v<T, std::vector<Box>>) {
          nb::list all;
          for (const Box& box : own) {
            nb::dict entry;
            entry["label"] = box.label;
            entry["score"] = box.score;
            entry["box"] = std::vector{box.left, box.top, box.right, box.bottom};
            all.append(entry);
          }
          return all;
        } else if constexpr (std::is_same_v<T, std::string>) {
          // A file's name need not be UTF-8.
          return nb::steal(PyUnicode_DecodeUTF8(own.data(), std::ssize(own), "surrogateescape"));
        } else {
          return nb::cast(own);
        }
      },
      value);
}

nb::list predict(Model& self, nb::handle given, const nb::kwargs& keywords) {
  PredictOptions options{
      .on_note = [](const std::string& note) { fmt::print(stderr, "{}\n", printable(note)); }};
  set_keywords(fields_of(options), keywords, "predict");
  const bool takes_texts = std::ranges::count(self.inputs(), "input_ids", &ValueInfo::name) != 0;
  // An iterator shows what it holds only once it is read.
  nb::object data =
      PyIter_Check(given.ptr()) != 0 && takes_texts ? nb::list(given) : nb::borrow(given);
  const bool is_list = nb::isinstance<nb::list>(data) || nb::isinstance<nb::tuple>(data);
  std::vector<Prediction> rows;
  if (is_list && takes_texts && (nb::len(data) == 0 || !nb::hasattr(data[0], "keys"))) {
    std::vector<std::string> texts;
    for (const nb::handle text : data) texts.push_back(to_text(text, "each text"));
    rows = without_gil([&] { return self.predict_texts(texts, options); });
  } else {
    // A list of paths or of rows of numbers is one column or one array, and no list of batches.
    if (nb::isinstance<nb::list>(data) && nb::len(data) > 0 &&
        (is_path(data[0]) || nb::isinstance<nb::list>(data[0])))
      data = nb::make_tuple(data);
    const Data source = to_data(data, self);
    rows = without_gil([&] { return self.predict(source, options); });
  }
  // The named index of a DataFrame has the ids of its rows.
  const nb::object index = nb::getattr(data, "index", nb::none());
  if (nb::hasattr(data, "columns") && !nb::getattr(index, "name", nb::none()).is_none() &&
      !kind_of(index).ends_with("DatetimeIndex") && nb::len(index) == rows.size()) {
    for (size_t i = 0; const nb::handle id : index)
      rows[i++][0].second = nb::cast<std::string>(nb::str(id));
  }
  nb::list all;
  for (const Prediction& row : rows) {
    nb::dict entry;
    for (const auto& [name, value] : row) entry[name.c_str()] = to_object(value);
    all.append(entry);
  }
  return all;
}

void bind_tokenizer(nb::module_& module) {
  nb::class_<Tokenizer> type(module, "Tokenizer", "Turns text into token ids, and back.");
  define(
      type, "__init__",
      [](Tokenizer* self, nb::handle path) {
        const std::filesystem::path file = to_path(path);
        without_gil([&] { new (self) Tokenizer(file); });
      },
      "Reads a tokenizer.json, and the settings and chat template beside it.",
      {{"path", kPathType, "A folder that holds a tokenizer.json, or that file."}}, "None",
      "path"_a.none());
  define(
      type, "encode",
      [](const Tokenizer& self, nb::handle text, nb::handle pair, bool add_special_tokens) {
        const std::string first = to_text(text, "the text");
        std::optional<std::string> second;
        if (!pair.is_none()) second = to_text(pair, "the pair");
        return without_gil([&] { return self.encode(first, second, add_special_tokens); });
      },
      "The token ids of a text. They are never padded or cut.",
      {{"text", "str", "Any text."},
       {"pair", "str | None", "A second text, for a model that takes pairs.", "None", true},
       {"add_special_tokens", "bool", "Add those that the file puts around a text.", "True"}},
      "list[int]", "text"_a.none(), "pair"_a = nb::none(), nb::kw_only(),
      "add_special_tokens"_a = true);
  define(type, "decode", &Tokenizer::decode, "The text of token ids.",
         {{"ids", "Sequence[int]", "As `encode` gives them."},
          {"skip_special_tokens", "bool", "Leave out those such as the end of a text.", "True"}},
         "str", "ids"_a, nb::kw_only(), "skip_special_tokens"_a = true);
  define(type, "chat", chat, "The text that the chat template gives.",
         {{"messages", kMessagesType, "Each with a \"role\" and a \"content\"."},
          {"add_generation_prompt", "bool", "End with the start of an assistant's turn.", "False",
           true},
          {"**variables", "Any", "Other variables of the template, such as `tools`."}},
         "str", "messages"_a.none(), "add_generation_prompt"_a = false, "variables"_a);
  type.def("__len__", &Tokenizer::size, "The largest id, plus one.");
  type.def("__repr__", [](const Tokenizer& self) {
    return fmt::format("<Tokenizer of {} tokens>", self.size());
  });
}

}  // namespace

void bind_text(nb::module_& module, nb::class_<Model>& model) {
  bind_tokenizer(module);
  define_property(model, "tokenizer", &Model::tokenizer, "From the files beside the model.",
                  "Tokenizer", nb::call_guard<nb::gil_scoped_release>());
  define(model, "generate", generate, "A language model's reply.",
         with_keywords<GenerateOptions>(
             {{"prompt", "str | " + kMessagesType,
               "A text, which is a user's turn if there is a chat template, or messages."},
              {"on_text", "Callable[[str], object] | None",
               "Gets each piece of the reply as it is made.", "None"}}),
         "str", "prompt"_a.none(), nb::kw_only(), "on_text"_a = nb::none(), "keywords"_a);
  define(model, "predict", predict,
         "For each sample, in order: \"input\", and then \"label\" and \"score\", or one of "
         "\"value\", \"embedding\", \"boxes\" and \"mask\".",
         with_keywords<PredictOptions>({{"data", kDataType,
                                         "What `fit` takes, with or without labels. Also one "
                                         "image, a folder of them, or a list of paths or texts."}}),
         "list[dict[str, Any]]", "data"_a.none(), "keywords"_a);
}

}  // namespace onnxgrad::python
