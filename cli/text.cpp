// generate and predict.
#include "core/text.hpp"

#include "commands.hpp"
#include "core/fail.hpp"
#include "core/platform/files.hpp"

namespace onnxgrad::cli {
namespace {

/// A model's text may keep its lines and tabs, but must not control the terminal.
void print_reply(std::string_view text) {
  while (!text.empty()) {
    const size_t end = std::min(text.find_first_of("\n\t"), text.size());
    fmt::print("{}{}", printable(text.substr(0, end)), text.substr(end, 1));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  std::fflush(stdout);
}

}  // namespace

void generate(const Arguments& arguments) {
  GenerateOptions options = arguments.generate;
  options.on_text = print_reply;
  Model model = load(arguments.model, arguments.load);
  arguments.system.empty()
      ? model.generate(arguments.prompt, options)
      : model.generate({{"system", arguments.system}, {"user", arguments.prompt}}, options);
  print_reply("\n");
}

void predict(const Arguments& arguments) {
  Model model = load(arguments.model, arguments.load);
  if (!arguments.output.empty()) {
    keep_off_inputs(arguments, model, arguments.output);
    check_predictions_path(arguments.output);
  }
  PredictOptions options = arguments.predict;
  options.on_note = [](const std::string& note) { fmt::print(stderr, "{}\n", printable(note)); };
  const std::vector<Prediction> rows = model.predict(arguments.dataset, options);
  if (!arguments.output.empty()) write_predictions(arguments.output, rows);
  if (!arguments.output.empty() && !arguments.json) return;
  for (const Prediction& row : rows) {
    std::vector<std::string> names, cells;
    for (const auto& [name, value] : row) {
      names.push_back(name);
      if (!arguments.json) cells.push_back(printable(onnxgrad::to_text(value)));
    }
    if (&row == rows.data() && !arguments.json) fmt::print("{}\n", fmt::join(names, "\t"));
    fmt::print("{}\n",
               arguments.json ? onnxgrad::to_json(row) : fmt::format("{}", fmt::join(cells, "\t")));
  }
}

}  // namespace onnxgrad::cli
