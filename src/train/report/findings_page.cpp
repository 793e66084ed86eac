// A sample is shown with its label and the model's answer, both as `predict` would give them.
#include "train/report/findings_page.hpp"

#include <cmath>

#include "core/text.hpp"
#include "tasks/drawing.hpp"
#include "train/report/html.hpp"

namespace onnxgrad {
namespace {

constexpr size_t kMostClassRows = 100, kLongestText = 400;
constexpr int64_t kPictureSide = 230;

/// Of very many classes, those with the lowest last figure.
std::string class_table(const Findings& findings, const std::vector<std::string>& names) {
  std::vector<std::pair<int64_t, std::vector<double>>> figures(findings.figures.begin(),
                                                               findings.figures.end());
  if (figures.size() > kMostClassRows)
    std::ranges::stable_sort(figures, {}, [](const auto& entry) { return entry.second.back(); });
  figures.resize(std::min(figures.size(), kMostClassRows));
  html::Rows rows;
  for (const auto& [label, own] : figures) {
    rows.push_back({label < std::ssize(names) ? names[label] : std::to_string(label),
                    fmt::format("{:.0f}", own[0])});
    for (const double figure : std::span(own).subspan(1))
      rows.back().push_back(std::isnan(figure) ? "" : fmt::format("{:.3f}", figure));
  }
  std::vector<std::string> header = findings.figure_names;
  header.insert(header.begin(), "class");
  return html::table(header, rows, 1);
}

/// Cuts between two characters of UTF-8.
std::string shortened(const std::string& text, size_t most = kLongestText) {
  if (text.size() <= most) return text;
  while (most > 0 && (text[most] & 0xC0) == 0x80) --most;
  return text.substr(0, most) + "...";
}

std::string quantity_text(double value) {
  const bool is_large = std::abs(value) >= 1e4 && std::abs(value) < 1e15;
  return is_large ? fmt::format("{:.0f}", value) : fmt::format("{:.5g}", value);
}

/// All but the input, with few digits.
std::string answer_text(const Prediction& prediction) {
  std::vector<std::string> parts;
  for (const auto& [name, value] : std::span(prediction).subspan(1)) {
    if (const auto* number = std::get_if<double>(&value)) {
      parts.push_back(name == "score" ? fmt::format("({:.2f})", *number) : quantity_text(*number));
    } else if (const auto* numbers = std::get_if<std::vector<double>>(&value)) {
      if (name != "score") parts.push_back(fmt::format("{:.4g}", fmt::join(*numbers, ", ")));
    } else if (const auto* labels = std::get_if<std::vector<std::string>>(&value)) {
      parts.push_back(labels->empty() ? "nothing" : fmt::format("{}", fmt::join(*labels, ", ")));
    } else if (const auto* boxes = std::get_if<std::vector<Box>>(&value)) {
      parts.push_back(fmt::format("{} box{}", boxes->size(), boxes->size() == 1 ? "" : "es"));
    } else {
      parts.push_back(to_text(value));
    }
  }
  return shortened(fmt::format("{}", fmt::join(parts, " ")), 120);
}

std::string worst_samples(Trainer::State& state, const Task* task, const data::Loader& loader,
                          const Findings& findings) {
  const data::Samples& samples = loader.samples();
  std::vector<int64_t> rows;
  for (const Findings::RowLoss& each : findings.worst) rows.push_back(each.row);
  std::vector<Prediction> answers;
  try {
    if (task != nullptr && task->predict_rightly != nullptr && !rows.empty())
      answers = predictions_for(state.model, *task, loader.only(rows));
  } catch (const Error&) {
    answers.clear();  // The loss may read a tensor that `predict` makes nothing of, as a tagger's
                      // does.
  }
  html::Rows table;
  std::string pictures;
  for (size_t i = 0; i < rows.size(); ++i) {
    const std::string loss = fmt::format("{:.3g}", findings.worst[i].loss);
    const Prediction right =
        answers.empty()
            ? Prediction()
            : right_prediction(*task, samples, rows[i], state.objective.judged()->keys()[0]);
    if (!samples.images || answers.empty()) {
      table.push_back({samples.name_of ? samples.name_of(rows[i]) : std::to_string(rows[i] + 1)});
      if (samples.text_of) table.back().push_back(shortened(samples.text_of(rows[i])));
      if (!answers.empty())
        table.back().insert(table.back().end(), {answer_text(right), answer_text(answers[i])});
      table.back().push_back(loss);
      continue;
    }
    std::vector<std::string> jpegs{drawn(right, kPictureSide, kPictureSide, false, false)};
    if (task->open_images != nullptr)
      jpegs.push_back(drawn(answers[i], kPictureSide, kPictureSide, false, false));
    const std::filesystem::path& file = samples.images->file(rows[i]);
    pictures += html::figure(
        jpegs, {fmt::format("{}, loss {}",
                            (file.parent_path().filename() / file.filename()).string(), loss),
                "label: " + answer_text(right), "answer: " + answer_text(answers[i])});
  }
  std::vector<std::string> header{"sample"};
  if (samples.text_of) header.emplace_back("input");
  if (!answers.empty()) header.insert(header.end(), {"label", "answer"});
  header.emplace_back("loss");
  return pictures + html::table(header, table, header.size() - 1);
}

}  // namespace

std::string findings_page(Trainer::State& state, const data::Loader& loader,
                          const Findings& findings, const std::string& note) {
  const Task* task = task_in_use(state, loader.samples());
  const std::vector<std::string>& classes = loader.samples().preprocessing.classes;
  const bool has_pairs = loader.samples().images && task != nullptr && task->open_images != nullptr;
  return html::section("Classes",
                       note + (findings.figures.size() > kMostClassRows
                                   ? fmt::format(" The worst {} of {}.", kMostClassRows,
                                                 findings.figures.size())
                                   : ""),
                       class_table(findings, classes)) +
         html::section("Confusion matrix",
                       note + " Rows are the labels, and columns the predictions.",
                       html::confusion_matrix(findings.confusion, classes)) +
         html::section(
             "Worst samples",
             note + " These have the highest loss." +
                 (has_pairs ? " The label is on the left, and the answer on the right." : ""),
             worst_samples(state, task, loader, findings));
}

}  // namespace onnxgrad
