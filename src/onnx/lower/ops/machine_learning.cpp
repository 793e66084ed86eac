// What scikit-learn's linear models, MLPs and their pipelines need of the ai.onnx.ml domain.
#include "core/text.hpp"
#include "onnx/lower/node.hpp"

namespace onnxgrad::onnx {
namespace {

using namespace ir;

Value floats(Value x) { return x.dtype() == DType::Float64 ? x : cast(x, DType::Float32); }

/// A list of floats from an attribute, which may be a weight. Absent if it is empty.
Value float_list(Node& node, const char* name, DType dtype) {
  const Attribute* given = node.attribute(name);
  if (given == nullptr || given->floats.empty()) return {};
  return cast(given->trained
                  ? node.value_of(*given->trained)
                  : node.graph().constant(Tensor::from({std::ssize(given->floats)}, given->floats)),
              dtype);
}

/// A list of strings from an attribute, as their codes. Absent if it is empty.
Value text_list(Node& node, const char* name) {
  const Attribute* given = node.attribute(name);
  if (given == nullptr || given->texts.empty()) return {};
  Integers codes;
  for (const std::string& text : given->texts) codes.push_back(text_code(text));
  return node.constant(codes);
}

Value linear_scores(Node& node) {
  const Value x = with_rank(floats(node.input(0)), 2);
  const Value coefficients = float_list(node, "coefficients", x.dtype());
  if (!coefficients || x.rank() != 2)
    fail("it needs coefficients, and an input of one or two axes");
  const Value scores =
      matmul(x, transpose_matrix(split_axis(
                    coefficients, 0, coefficients.size() / std::max<int64_t>(x.size(1), 1))));
  const Value intercepts = float_list(node, "intercepts", x.dtype());
  return intercepts ? scores + broadcast_to(intercepts, scores.shape()) : scores;
}

Value transformed(Node& node, Value scores) {
  switch (node.choice("post_transform", {"NONE", "SOFTMAX", "LOGISTIC"})) {
    case 0: return scores;
    case 1: return softmax(scores, -1);
    default: return sigmoid(scores);
  }
}

Values linear_classifier(Node& node) {
  node.attribute("multi_class");  // It tells only how the model was fitted.
  node.attribute("classlabels_strings");
  Value scores = linear_scores(node);
  if (scores.size(1) == 1) scores = concat({-scores, scores}, 1);
  const Integers labels = node.integers("classlabels_ints").value_or(Integers());
  if (!labels.empty() && std::ssize(labels) != scores.size(1))
    fail("it has {} labels for {} classes", labels.size(), scores.size(1));
  // Labels that are strings are given as their positions.
  const Value best = squeeze(arg_reduce(Combiner::Max, scores, 1), 1);
  return {labels.empty() ? best : gather(node.constant(labels), best, 0),
          transformed(node, scores)};
}

Value scaler(Node& node) {
  Value x = floats(node.input(0));
  if (const Value offset = float_list(node, "offset", x.dtype()))
    x = x - broadcast_to(offset, x.shape());
  if (const Value scale = float_list(node, "scale", x.dtype()))
    x = x * broadcast_to(scale, x.shape());
  return x;
}

Value normalizer(Node& node) {
  const Value x = floats(node.input(0));
  const size_t norm = node.choice("norm", {"MAX", "L1", "L2"});
  // Keep the probabilities in softmax form, so that a loss can train on their logits.
  if (norm == 1 && x.node().op == Op::Softmax) return x;
  if (norm == 1 && x.node().is(ScalarOp::Sigmoid)) return softmax(-softplus(-x.operand(0)), -1);
  const Axes last{normalize_axis(-1, x.rank())};
  const Value size = norm == 0   ? reduce(Combiner::Max, x, last)
                     : norm == 1 ? sum(abs(x), last)
                                 : root_of_sum(sum(square(x), last), 2);
  return x / select(equal(size, 0), 1, size);
}

Value imputer(Node& node) {
  const Value x = node.input(0);
  const Integers integers = node.integers("imputed_value_int64s").value_or(Integers());
  const Value floating = float_list(node, "imputed_value_floats", x.dtype());
  const std::array missing{static_cast<double>(node.integer("replaced_value_int64", 0)),
                           node.number("replaced_value_float", 0)};
  const double gap = missing[floating ? 1 : 0];
  return select(
      std::isnan(gap) ? is_nan(x) : equal(x, gap),
      broadcast_to(floating ? floating : cast(node.constant(integers), x.dtype()), x.shape()), x);
}

Value array_features(Node& node) {
  const Value x = with_rank(node.input(0), 2);
  return gather(x, checked_indices(flat(node.input(1)), x.size(-1)), x.rank() - 1);
}

Value one_hot_encoder(Node& node) {
  const std::optional<Integers> numbers = node.integers("cats_int64s");
  const Value categories = numbers ? node.constant(*numbers) : text_list(node, "cats_strings");
  if (!categories) fail("it has no categories");
  const Value x = cast(node.input(0), DType::Int64);
  const Value hot = equal(unsqueeze(x, -1), categories);
  if (!node.flag("zeros", true))
    check_within(squeeze(reduce(Combiner::Max, hot, {x.rank()}), -1), 1, 1,
                 "a value is not among the categories");
  return cast(hot, DType::Float32);
}

Value label_encoder(Node& node) {
  const auto given = [&](const std::string& part, const std::string& plural) {
    if (const Attribute* list = node.attribute(part + "_tensor"); list != nullptr && list->tensor)
      return flat(node.value_of(*list->tensor));
    if (const auto list = node.integers(part + "_int64" + plural)) return node.constant(*list);
    const Value floating = float_list(node, (part + "_float" + plural).c_str(), DType::Float32);
    return floating ? floating : text_list(node, (part + "_string" + plural).c_str());
  };
  const Value keys = given("keys", "s"), values = given("values", "s"),
              fallback = given("default", "");
  if (!keys || !values) fail("it needs keys and values");
  if (keys.size() != values.size())
    fail("it has {} keys and {} values", keys.size(), values.size());
  for (const char* name : {"default_int64", "default_float", "default_string"})
    node.attribute(name);
  const Value x = unsqueeze(node.input(0), -1);
  const Value matches = logical_or(equal(x, keys), logical_and(is_nan(x), is_nan(keys)));
  const Value place =
      reduce(Combiner::Max, select(matches, iota_along(keys, 0) + 1, 0), {x.rank() - 1});
  const Value other =
      fallback ? cast(fallback, values.dtype())
               : full(x.graph(), {values.dtype(), {1}}, is_float(values.dtype()) ? -0.0 : -1);
  return gather(concat({other, values}, 0), squeeze(place, -1), 0);
}

Value feature_vectorizer(Node& node) {
  const Integers widths = node.integers("inputdimensions").value_or(Integers());
  if (widths.size() != node.inputs().size())
    fail("inputdimensions is {}, but there are {} inputs", widths, node.inputs().size());
  check_shape(widths);
  Values parts;
  for (const Value given : node.all_inputs()) {
    const Value x = with_rank(cast(given, DType::Float32), 2);
    const Value rows = join_axes(x, 1, x.rank() - 1);
    parts.push_back(pad_axis(rows, 1, 0, widths[parts.size()] - rows.size(1)));
  }
  return concat(parts, 1);
}

}  // namespace

void add_machine_learning(Registry& registry) {
  const auto add = [&](const char* name, const char* roles, auto lower) -> Operator& {
    return registry.add(std::string("ai.onnx.ml.") + name, roles, lower);
  };
  const std::vector<std::string> weights{"coefficients", "intercepts"};
  add("LinearClassifier", "d", linear_classifier).weight_attributes = weights;
  add("LinearRegressor", "d", [](Node& node) {
    node.attribute("targets");  // The coefficients tell how many.
    return transformed(node, linear_scores(node));
  }).weight_attributes = weights;
  add("Scaler", "d", scaler);
  add("Normalizer", "d", normalizer);
  add("Imputer", "d", imputer);
  add("Binarizer", "s", [](Node& node) {
    return cast(node.input(0) > node.number("threshold", 0), node.input(0).dtype());
  });
  add("ArrayFeatureExtractor", "ds", array_features);
  add("OneHotEncoder", "s", one_hot_encoder);
  add("LabelEncoder", "s", label_encoder);
  add("FeatureVectorizer", "d", feature_vectorizer);
  add("ZipMap", "m", [](Node& node) {
    for (const char* name : {"classlabels_int64s", "classlabels_strings"}) node.attribute(name);
    return node.input(0);
  });
}

}  // namespace onnxgrad::onnx
