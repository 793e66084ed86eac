// The command `inspect`, as text and as JSON.
#include "commands.hpp"
#include "core/fail.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"
#include "json.hpp"

namespace onnxgrad::cli {
namespace {

int64_t total_size(const std::vector<Inspection::Entry>& entries) {
  int64_t total = 0;
  for (const Inspection::Entry& entry : entries) total += element_count(entry.shape);
  return total;
}

Json to_json(const ValueInfo& info) {
  Json shape = info.shape ? Json::array() : Json();
  for (const Dimension& size : info.shape.value_or(std::vector<Dimension>())) {
    const auto* fixed = std::get_if<int64_t>(&size);
    const auto* name = std::get_if<std::string>(&size);
    shape.push_back(fixed != nullptr ? Json(*fixed) : name != nullptr ? Json(*name) : Json());
  }
  return {{"name", info.name}, {"dtype", name_of(info.dtype)}, {"shape", shape}};
}

Json to_json(const Inspection::Entry& entry) {
  return {{"name", entry.name}, {"dtype", name_of(entry.dtype)}, {"shape", entry.shape}};
}

Json to_json(const std::pair<std::string, std::string>& exclusion) {
  return {{"name", exclusion.first}, {"reason", exclusion.second}};
}

template <class Item>
Json list_of(const std::vector<Item>& items) {
  Json list = Json::array();
  for (const Item& item : items) list.push_back(to_json(item));
  return list;
}

// If the full listing is longer than kScreenLines, a summary of about this size is printed.
constexpr size_t kScreenLines = 40, kScreenColumns = 100;

struct Section {
  std::string title;
  std::vector<std::string> lines;
  /// The most lines that it gets in a summary, or 0 to put all its items on the title's line.
  size_t most_lines;
};

template <class Items, class Line>
std::vector<std::string> lines_of(const Items& items, const Line& line) {
  std::vector<std::string> lines;
  for (const auto& item : items) lines.push_back(printable(line(item)));
  return lines;
}

/// Lines that differ only in the numbers within their names, as those of repeated layers do, become
/// one, such as `layer.*.bias: float32 [384] (6 times)`.
std::vector<std::string> merged(const std::vector<std::string>& lines) {
  struct Group {
    std::string pattern, first;
    int64_t count;
  };
  std::vector<Group> groups;
  std::map<std::string, size_t> places;
  for (const std::string& line : lines) {
    const size_t name_end = std::min(line.find(": "), line.size());
    std::string pattern;
    for (const char letter : line.substr(0, name_end)) {
      const bool is_digit = letter >= '0' && letter <= '9';
      if (!is_digit || !pattern.ends_with('*')) pattern += is_digit ? '*' : letter;
    }
    const auto [place, is_new] = places.emplace(pattern + line.substr(name_end), groups.size());
    if (is_new) groups.push_back({place->first, line, 0});
    ++groups[place->second].count;
  }
  return lines_of(groups, [](const Group& group) {
    return group.count == 1 ? group.first
                            : fmt::format("{} ({} times)", group.pattern, group.count);
  });
}

void print_summary(const Section& section) {
  if (section.most_lines == 0) {
    std::string text = section.title + ": " + section.lines[0];
    size_t shown = 1;
    for (; shown < section.lines.size() &&
           text.size() + section.lines[shown].size() + 16 < kScreenColumns;
         ++shown)
      text += ", " + section.lines[shown];
    const size_t rest = section.lines.size() - shown;
    return fmt::print("{}{}\n", text, rest > 0 ? fmt::format(" and {} more", rest) : "");
  }
  const std::vector<std::string> lines = merged(section.lines);
  const size_t shown = lines.size() > section.most_lines ? section.most_lines - 1 : lines.size();
  fmt::print("{}:\n  {}\n", section.title, fmt::join(std::span(lines).first(shown), "\n  "));
  if (shown < lines.size()) fmt::print("  and {} more\n", lines.size() - shown);
}

void print_text(const Model& model, Inspection found, bool lists_all) {
  const auto value = [](const ValueInfo& info) {
    return fmt::format("{}: {}", info.name, to_string(info));
  };
  const auto entry = [](const Inspection::Entry& item) {
    return fmt::format("{}: {} {}", item.name, item.dtype, item.shape);
  };
  const auto pair = [](const auto& item) { return fmt::format("{}: {}", item.first, item.second); };
  const auto sections = [&](const auto& operators) {
    std::vector<Section> all{
        {"opsets", lines_of(found.opsets, pair), 0},
        {"inputs", lines_of(model.inputs(), value), 5},
        {"outputs", lines_of(model.outputs(), value), 3},
        {"classes", lines_of(model.class_names(), std::identity()), 0},
        {"operators", lines_of(operators, pair), 0},
        {fmt::format("parameters ({} numbers in {} tensors)", total_size(found.parameters),
                     found.parameters.size()),
         lines_of(found.parameters, entry), 6},
        {"running statistics", lines_of(found.statistics, entry), 2},
        {"constants that are not trained", lines_of(found.not_trained, pair), 3},
        {"operators that are not supported", lines_of(found.unsupported, std::identity()), 3},
        {"notes", lines_of(found.notes, std::identity()), 2},
        {"It cannot be trained", lines_of(found.obstacles, std::identity()), 3}};
    std::erase_if(all, [](const Section& section) { return section.lines.empty(); });
    return all;
  };
  size_t length = 1;
  for (const Section& section : sections(found.operators)) length += 1 + section.lines.size();
  if (lists_all || length <= kScreenLines) {
    for (const Section& section : sections(found.operators))
      fmt::print("{}:\n  {}\n", section.title, fmt::join(section.lines, "\n  "));
  } else {
    // The largest and the most frequent come first.
    std::ranges::stable_sort(found.parameters, std::greater<>(), [](const Inspection::Entry& item) {
      return element_count(item.shape);
    });
    std::vector<std::pair<std::string, int64_t>> operators(found.operators.begin(),
                                                           found.operators.end());
    std::ranges::stable_sort(operators, std::greater<>(),
                             [](const auto& item) { return item.second; });
    std::ranges::for_each(sections(operators), print_summary);
    fmt::print("This is a summary. --all lists everything.\n");
  }
  if (found.obstacles.empty()) fmt::print("It can be trained.\n");
}

}  // namespace

void inspect(const Arguments& arguments) {
  const Model model = load(arguments.model);
  if (arguments.dot) return fmt::print("{}", model.to_dot());
  const Inspection found = model.inspect();
  if (!arguments.json) return print_text(model, found, arguments.all);
  print({{"opsets", found.opsets},
         {"inputs", list_of(model.inputs())},
         {"outputs", list_of(model.outputs())},
         {"classes", model.class_names()},
         {"operators", found.operators},
         {"parameter_count", total_size(found.parameters)},
         {"parameters", list_of(found.parameters)},
         {"statistics", list_of(found.statistics)},
         {"not_trained", list_of(found.not_trained)},
         {"unsupported", found.unsupported},
         {"trainable", found.obstacles.empty()},
         {"obstacles", found.obstacles},
         {"notes", found.notes}});
}

}  // namespace onnxgrad::cli
