// Einsum, contracted pairwise from left to right as batched matmuls, and GroupedMatMul.
#include <algorithm>

#include "onnx/lower/node.hpp"
#include "passes/patterns.hpp"

namespace onnxgrad::onnx {
namespace {

using namespace ir;

/// A tensor with a label for each axis. Axes under an ellipsis get the character codes 1, 2 and so
/// on, counted from the right, which cannot clash with letters.
struct Term {
  Value value;
  std::string labels;

  int axis_of(char label) const { return static_cast<int>(labels.find(label)); }
  Value in_order(const std::string& order) const {
    Axes axes;
    for (const char label : order) axes.push_back(axis_of(label));
    return transpose(value, axes);
  }
};

std::string labels_of(std::string text, int ellipsis_rank) {
  const size_t dots = text.find("...");
  if (dots != std::string::npos) text.erase(dots, 3);
  if (!std::ranges::all_of(
          text, [](unsigned char letter) { return letter < 128 && std::isalpha(letter) != 0; }))
    fail("\"{}\" is not letters with at most one ellipsis", text);
  for (int number = 1; dots != std::string::npos && number <= ellipsis_rank; ++number)
    text.insert(dots, 1, static_cast<char>(number));
  return text;
}

/// Takes the diagonal where a label repeats.
void drop_repeats(Term& term) {
  for (int axis = term.value.rank(); axis-- > 0;) {
    const int first = term.axis_of(term.labels[axis]);
    if (first == axis) continue;
    const int64_t size = term.value.size(axis);
    if (term.value.size(first) != size)
      fail("a label repeats on axes of the sizes {} and {}", term.value.size(first), size);
    term.value =
        slice(join_axes(move_axis(term.value, axis, first + 1), first), first, 0, size, size + 1);
    term.labels.erase(axis, 1);
  }
}

/// Sums over each axis whose label is not in `needed`.
void keep_only(Term& term, const std::string& needed) {
  for (int axis = term.value.rank(); axis-- > 0;) {
    if (contains(needed, term.labels[axis])) continue;
    term.value = squeeze(sum(term.value, {axis}), axis);
    term.labels.erase(axis, 1);
  }
}

/// A matmul, recognised as attention if either operand holds attention probabilities.
Value product_of(Value left, Value right) {
  if (const Value attended = match_attention(left, right)) return attended;
  const Value turned = match_attention(transpose_matrix(right), transpose_matrix(left));
  return turned ? transpose_matrix(turned) : matmul(left, right);
}

/// Contracts two terms in one batched matmul. `needed` holds the labels that the result or later
/// operands have.
Term contract(Term a, Term b, const std::string& needed) {
  keep_only(a, needed + b.labels);
  keep_only(b, needed + a.labels);
  std::string batch, rows, inner, columns;
  std::map<char, int64_t> sizes;
  for (const Term* term : {&a, &b}) {
    for (const char label : term->labels) {
      const bool is_new = !sizes.contains(label);
      sizes[label] = broadcast_shapes({is_new ? 1 : sizes[label]},
                                      {term->value.size(term->axis_of(label))})[0];
      if (is_new)
        (term == &b                   ? columns
         : !contains(b.labels, label) ? rows
         : contains(needed, label)    ? batch
                                      : inner) += label;
    }
  }
  const auto shape_of = [&](const std::string& labels) {
    Shape shape;
    for (const char label : labels) shape.push_back(sizes[label]);
    return shape;
  };
  const auto matrices = [&](const Term& term, const std::string& first, const std::string& second) {
    Shape shape = shape_of(batch);
    shape.insert(shape.end(), {element_count(shape_of(first)), element_count(shape_of(second))});
    const std::string order = batch + first + second;
    return reshape(broadcast_to(term.in_order(order), shape_of(order)), shape);
  };
  const Value left = matrices(a, rows, inner), right = matrices(b, inner, columns);
  const std::string labels = batch + rows + columns;
  return {reshape(inner.empty() ? left * right : product_of(left, right), shape_of(labels)),
          labels};
}

Value einsum(Node& node) {
  std::string equation = node.text("equation", "");
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  std::string_view rest = std::string_view(equation).substr(0, arrow);
  if (std::ranges::count(rest, ',') + 1 != std::ssize(node.inputs()))
    fail("the equation \"{}\" does not have {} operands", equation, node.inputs().size());
  std::vector<Term> terms;
  std::string all;
  int ellipsis_rank = 0;
  for (const Value x : node.all_inputs()) {
    const std::string text(rest.substr(0, rest.find(',')));
    rest.remove_prefix(std::min(text.size() + 1, rest.size()));
    const int unnamed = x.rank() - static_cast<int>(labels_of(text, 0).size());
    Term& term = terms.emplace_back(Term{widen(x), labels_of(text, unnamed)});
    if (std::ssize(term.labels) != x.rank())
      fail("\"{}\" does not fit the shape {}", text, x.shape());
    ellipsis_rank = std::max(ellipsis_rank, unnamed);
    all += term.labels;
    drop_repeats(term);
  }
  std::string wanted =
      labels_of(arrow != std::string::npos ? equation.substr(arrow + 2) : "...", ellipsis_rank);
  for (char letter = 'A'; arrow == std::string::npos && letter <= 'z'; ++letter) {
    if (std::ranges::count(all, letter) == 1) wanted += letter;
  }
  for (const char label : wanted) {
    if (!contains(all, label) || std::ranges::count(wanted, label) > 1)
      fail("the result of \"{}\" has a label that repeats or that no operand has", equation);
  }
  Term total = terms[0];
  for (size_t i = 1; i < terms.size(); ++i) {
    std::string needed = wanted;
    for (const Term& later : std::span(terms).subspan(i + 1)) needed += later.labels;
    total = contract(total, terms[i], needed);
  }
  keep_only(total, wanted);
  return cast(total.in_order(wanted), node.input(0).dtype());
}

/// Multiplies each row by every group's matrix and then gathers the chosen results, so that no
/// shape depends on the choices.
Value grouped_matmul(Node& node) {
  const Value x = node.ranked(0, 2);
  const Value weights =
      node.flag("transB") ? transpose_matrix(node.ranked(1, 3)) : node.ranked(1, 3);
  const Value chosen = node.shaped(2, {x.size(0), node.input(2).size(-1)});
  check_within(chosen, 0, static_cast<double>(weights.size(0) - 1), "the group {} is out of range");
  Value all = matmul(x, weights);
  if (node.optional(3))
    all = all + unsqueeze(node.shaped(3, {weights.size(0), weights.size(2)}), 1);
  return gather(join_axes(all, 0), cast(chosen, DType::Int64) * x.size(0) + iota_along(chosen, 0),
                0);
}

}  // namespace

void add_einsum(Registry& registry) {
  registry.add("Einsum", "w", einsum);
  registry.add("GroupedMatMul", "dwsw", grouped_matmul);
}

}  // namespace onnxgrad::onnx
