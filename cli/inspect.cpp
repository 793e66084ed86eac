// inspect.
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

template <class Items, class Line>
void print_section(const std::string& title, const Items& items, const Line& line) {
  if (!items.empty()) fmt::print("{}:\n", title);
  for (const auto& item : items) fmt::print("  {}\n", printable(line(item)));
}

void print_text(const Model& model, const Inspection& found) {
  const auto value = [](const ValueInfo& info) {
    return fmt::format("{}: {}", info.name, to_string(info));
  };
  const auto entry = [](const Inspection::Entry& item) {
    return fmt::format("{}: {} {}", item.name, item.dtype, item.shape);
  };
  const auto pair = [](const auto& item) { return fmt::format("{}: {}", item.first, item.second); };
  print_section("opsets", found.opsets, pair);
  print_section("inputs", model.inputs(), value);
  print_section("outputs", model.outputs(), value);
  print_section("classes", model.class_names(), std::identity());
  print_section("operators", found.operators, pair);
  print_section(fmt::format("parameters ({} numbers)", total_size(found.parameters)),
                found.parameters, entry);
  print_section("running statistics", found.statistics, entry);
  print_section("constants that are not trained", found.not_trained, pair);
  print_section("operators that are not supported", found.unsupported, std::identity());
  print_section("notes", found.notes, std::identity());
  print_section("It cannot be trained", found.obstacles, std::identity());
  if (found.obstacles.empty()) fmt::print("It can be trained.\n");
}

}  // namespace

void inspect(const Arguments& arguments) {
  const Model model = load(arguments.model);
  if (arguments.dot) return fmt::print("{}", model.to_dot());
  const Inspection found = model.inspect();
  if (!arguments.json) return print_text(model, found);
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
