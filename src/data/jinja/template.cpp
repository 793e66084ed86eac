// Renders a template by walking its syntax tree. All variables lie in one array of slots, and a
// macro's call saves and restores its own, which lets it recurse.
#include "data/jinja/template.hpp"

#include <nlohmann/json.hpp>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "data/jinja/strings.hpp"
#include "data/jinja/syntax.hpp"

namespace onnxgrad::data {
namespace jinja {

/// A loop's condition is tested only as far ahead as the body asks, since it may read a namespace
/// that the body changes.
struct Loop {
  const Node* condition;
  Value source;
  Value* passed;  // The elements that met the condition.
  size_t tested = 0, count = 0, index = 0;

  Value at(size_t i) const { return condition != nullptr ? passed[i] : element_at(source, i); }
};

namespace {

constexpr int kMaxMacroDepth = 64, kMaxRecursion = 1000;

Value checked_text(Work& work, const std::string& text) {
  work.allow(text.size());
  work.fit(text.size());
  char bits = 0;
  for (const char byte : text) bits |= byte;
  if ((bits & 0x80) != 0 && !is_utf8(text)) fail("a template's variables must be UTF-8");
  return text_view(text);
}

Value from_json(Work& work, const nlohmann::ordered_json& json, int depth) {
  work.allow(sizeof(Value));
  if (json.is_string()) return checked_text(work, json.get_ref<const std::string&>());
  if (json.is_boolean()) return boolean(json.get<bool>());
  if (json.is_number_float()) return real(json.get<double>());
  if (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX)
    fail("integers of more than 64 bits are not supported");
  if (json.is_number()) return integer(json.get<int64_t>());
  if (!json.is_structured()) return kNone;
  if (depth > kMaxNesting) fail("a template's variables are nested too deeply");
  work.allow(json.size());
  const std::span<Value> items = work.values(json.size() * (json.is_object() ? 2 : 1));
  Value* next = items.data();
  for (auto entry = json.begin(); entry != json.end(); ++entry) {
    if (json.is_object()) *next++ = checked_text(work, entry.key());
    *next++ = from_json(work, *entry, depth + 1);
  }
  return list_view(items, json.is_object() ? Kind::Dict : Kind::List);
}

class Renderer {
 public:
  std::string render(const Syntax& syntax, const nlohmann::ordered_json& variables) {
    if (!variables.is_object()) fail("a template's variables must be an object");
    const Value given = from_json(work_, variables, 0);
    slots_.resize(syntax.slots);
    for (const auto& [name, slot] : syntax.globals) {
      if (const Value* found = find_key(work_, given, text_view(name))) {
        slots_[slot] = *found;
      } else if (find_builtin(Family::Function, name) != nullptr || name == "cycler" ||
                 name == "joiner" || name == "lipsum") {
        slots_[slot] = text_view(name, Kind::Function);
      }
    }
    try {
      run(syntax.root);
    } catch (const Error& error) {
      fail("line {}: {}", line_, error.what());
    }
    return std::move(out_);
  }

 private:
  enum class Flow : uint8_t { Next, Break, Continue };

  /// Counts a step and a level of recursion. After an error, the line stays the innermost node's.
  template <class Result>
  Result visit(const Node& node, Result (Renderer::*action)(const Node&)) {
    const int outer = std::exchange(line_, node.line);
    work_.spend(1);
    if (++depth_ > kMaxRecursion) fail("the template is nested too deeply");
    const Result result = (this->*action)(node);
    --depth_;
    line_ = outer;
    return result;
  }
  Flow run(const Node& node) { return visit(node, &Renderer::execute); }
  Value value_of(const Node& node) { return visit(node, &Renderer::evaluate); }

  void enter(const Node& scope) {
    work_.spend(scope.copies.size() / 4);
    for (const auto& [slot, source] : scope.copies) slots_[slot] = slots_[source];
  }

  void assign(const Node& target, Value value) {
    work_.spend(1);
    if (target.op == Op::Name) {
      slots_[target.slot] = value;
    } else if (target.op == Op::Tuple) {
      const Values items = elements(work_, value);
      if (items.size() != target.parts.size())
        fail("cannot unpack {} values into {}", items.size(), target.parts.size());
      for (size_t i = 0; i < items.size(); ++i) assign(target.parts[i], items[i]);
    } else {
      const Value holder = value_of(target.parts[0]), pair[] = {text_view(target.text), value};
      if (holder.kind != Kind::Namespace) cannot("assign an attribute of", holder);
      if (target.text.starts_with('_')) fail("a namespace cannot hold \"{}\"", target.text);
      if (const Value* found = find_key(work_, *holder.cell, pair[0])) {
        *const_cast<Value*>(found) = value;
      } else {
        *holder.cell = work_.joined(*holder.cell, list_view(pair));
      }
    }
  }

  bool has_element(Loop& loop, size_t index) {
    if (loop.condition == nullptr) return index < (loop.count = loop.source.size);
    while (loop.count <= index && loop.tested < loop.source.size) {
      const Value element = element_at(loop.source, loop.tested++);
      enter(*loop.condition);
      assign(loop.condition->parts[0].parts[0], element);
      if (is_true(value_of(loop.condition->parts[1]))) loop.passed[loop.count++] = element;
    }
    return index < loop.count;
  }

  Value loop_attribute(Loop& loop, std::string_view name) {
    const auto index = static_cast<int64_t>(loop.index);
    if (name == "index0" || name == "index") return integer(index + (name == "index"));
    if (name == "first") return boolean(index == 0);
    if (name == "last") return boolean(!has_element(loop, index + 1));
    if (name == "previtem") return index > 0 ? loop.at(index - 1) : Value();
    if (name == "nextitem") return has_element(loop, index + 1) ? loop.at(index + 1) : Value();
    has_element(loop, loop.source.size);
    const auto count = static_cast<int64_t>(loop.count);
    if (name == "length") return integer(count);
    if (name == "revindex" || name == "revindex0")
      return integer(count - index - (name == "revindex0"));
    fail("\"loop.{}\" is not supported", name);
  }

  Flow run_loop(const Node& node) {
    Value source = value_of(node.parts[0]);
    if (source.kind != Kind::Range) source = list_view(elements(work_, source));
    const Node &body = node.parts[1], *condition = node.parts.size() > 3 ? &node.parts[3] : nullptr;
    Value* passed = condition != nullptr ? work_.values(source.size).data() : nullptr;
    Loop* loop = new (work_.allocate(sizeof(Loop))) Loop{condition, source, passed};
    bool has_finished_a_turn = false;  // Jinja runs `else` unless one has.
    for (size_t i = 0; has_element(*loop, i); ++i) {
      loop->index = i;
      enter(body);
      assign(body.parts[0].parts[0], loop->at(i));
      assign(body.parts[0].parts[1], {.kind = Kind::Loop, .loop = loop});
      const Flow flow = run(body.parts[1]);
      if (flow == Flow::Break) break;
      has_finished_a_turn |= flow == Flow::Next;
    }
    return has_finished_a_turn ? Flow::Next : run(node.parts[2]);
  }

  Flow execute(const Node& node) {
    const std::vector<Node>& parts = node.parts;
    switch (node.op) {
      case Op::Block:
        for (const Node& statement : parts) {
          if (const Flow flow = run(statement); flow != Flow::Next) return flow;
        }
        return Flow::Next;
      case Op::If:
        for (size_t i = 0; i + 1 < parts.size(); i += 2) {
          if (is_true(value_of(parts[i]))) return run(parts[i + 1]);
        }
        return parts.size() % 2 == 1 ? run(parts.back()) : Flow::Next;
      case Op::Scope: enter(node); return run(parts[1]);
      case Op::For: return run_loop(node);
      case Op::Print: write(parts[0]); return Flow::Next;
      case Op::Set: assign(parts[0], value_of(parts[1])); return Flow::Next;
      default: return node.op == Op::Break ? Flow::Break : Flow::Continue;
    }
  }

  /// Prints the operands of ~ one by one, with no string between.
  Flow write(const Node& node) {
    if (node.op != Op::Concat) print(work_, out_, value_of(node));
    for (size_t i = 0; node.op == Op::Concat && i < 2; ++i) visit(node.parts[i], &Renderer::write);
    return Flow::Next;
  }

  /// Takes back what `action` prints, as a string.
  Value captured(const Node& node, Flow (Renderer::*action)(const Node&)) {
    const size_t start = out_.size();
    (this->*action)(node);
    const Value text = work_.text(std::string_view(out_).substr(start));
    out_.resize(start);
    return text;
  }

  Call arguments(const Node& node, Value self) {
    Call call{work_, self};
    for (const Node& part : std::span(node.parts).subspan(1)) {
      if (part.op != Op::Keyword) {
        call.positional.push_back(value_of(part));
        continue;
      }
      const Value pair[] = {text_view(part.text), value_of(part.parts[0])};
      if (part.text.empty() && pair[1].kind != Kind::Dict) cannot("apply \"**\" to", pair[1]);
      const Values more = part.text.empty() ? pair[1].items() : Values(pair);
      for (size_t i = 0; i < more.size(); i += 2) {
        if (find_key(work_, list_view(call.named), text_view(as_text(more[i]))) != nullptr)
          fail("the argument \"{}\" is given twice", more[i].text());
        call.named.insert(call.named.end(), {more[i], more[i + 1]});
      }
    }
    return call;
  }

  Value call_macro(const Node& scope, const Call& call) {
    if (++macro_depth_ > kMaxMacroDepth) fail("macros are nested too deeply");
    work_.spend((scope.end - scope.slot) / 4);
    const std::vector<Value> saved(slots_.begin() + scope.slot, slots_.begin() + scope.end);
    enter(scope);
    const std::vector<Node>& parameters = scope.parts[0].parts;
    std::vector<size_t> missing;
    for (size_t i = 0; i < parameters.size(); ++i) {
      const Value* given = i < call.positional.size() ? &call.positional[i]
                                                      : find_key(work_, list_view(call.named),
                                                                 text_view(parameters[i].text));
      given != nullptr ? assign(parameters[i], *given) : missing.push_back(i);
    }
    if (parameters.size() - missing.size() != call.positional.size() + call.named.size() / 2)
      fail("the macro has no parameter for one of these arguments");
    for (const size_t i : missing) assign(parameters[i], value_of(scope.parts[1].parts[i]));
    const Value text = captured(scope.parts[2], &Renderer::run);
    std::ranges::copy(saved, slots_.begin() + scope.slot);
    --macro_depth_;
    return text;
  }

  Value member(Value object, std::string_view name) {
    return object.kind == Kind::Loop ? loop_attribute(*object.loop, name)
                                     : attribute(work_, object, name);
  }

  Value call(const Node& node) {
    const Node& callee = node.parts[0];
    const bool is_member = callee.op == Op::Attribute;
    const Value self = value_of(is_member ? callee.parts[0] : callee);
    const bool is_method = is_member && has_method(self, callee.text);
    const Value function = is_member && !is_method ? member(self, callee.text) : self;
    Call call = arguments(node, self);
    if (is_method && !self.is_safe) return call_builtin(Family::Method, callee.text, call);
    if (function.kind == Kind::Macro) return call_macro(*function.macro, call);
    if (function.kind == Kind::Function)
      return call_builtin(Family::Function, function.text(), call);
    if (!is_member) cannot("call", function);
    cannot(fmt::format("call the method \"{}\" of", callee.text), self);
  }

  Value apply(const Node& node) {
    Call call = arguments(node, value_of(node.parts[0]));
    if (node.builtin != nullptr) return node.builtin(call);
    return call_builtin(node.op == Op::Test ? Family::Test : Family::Filter, node.text, call);
  }

  bool compare(const Node& node) {
    Value left = value_of(node.parts[0]);
    for (const Node& part : std::span(node.parts).subspan(1)) {
      const Value right = value_of(part.parts[0]);
      const char sign = part.text[0];
      const int or_equal = part.text.size() == 2;
      const bool holds = sign == '=' || sign == '!' ? equal(work_, left, right) == (sign == '=')
                         : sign == '<'              ? order(work_, left, right) < or_equal
                         : sign == '>'              ? order(work_, left, right) > -or_equal
                                                    : contains(work_, right, left) == (sign == 'i');
      if (!holds) return false;
      left = right;
    }
    return true;
  }

  Value collection(const Node& node) {
    const std::span<Value> items = work_.values(node.parts.size());
    for (size_t i = 0; i < items.size(); ++i) items[i] = value_of(node.parts[i]);
    if (node.op == Op::Dict) return make_dict(work_, items);
    return list_view(items, node.op == Op::List ? Kind::List : Kind::Tuple);
  }

  /// The operations that first evaluate all their parts.
  Value operate(const Node& node) {
    Value x[4];
    for (size_t i = 0; i < node.parts.size(); ++i) x[i] = value_of(node.parts[i]);
    if (node.op == Op::Item) return item(work_, x[0], x[1]);
    if (node.op == Op::Slice) return slice(work_, x[0], x[1], x[2], x[3]);
    if (node.text[0] != 's')
      return arithmetic(work_, node.text.ends_with("//") ? 'f' : node.text[0], x[0], x[1]);
    if (!x[1].is_number()) cannot("put a sign before", x[1]);
    return arithmetic(work_, '*', x[0], x[1]);
  }

  Value evaluate(const Node& node) {
    const std::vector<Node>& parts = node.parts;
    switch (node.op) {
      case Op::Constant: return node.constant;
      case Op::String: return text_view(node.text);
      case Op::Name: {
        const Value value = slots_[node.slot];
        return value.kind == Kind::Undefined && value.size == 0 ? text_view(node.text, value.kind)
                                                                : value;
      }
      case Op::Macro: return {.kind = Kind::Macro, .macro = parts.data()};
      case Op::Capture: return captured(parts[0], &Renderer::run);
      case Op::Concat: return captured(node, &Renderer::write);
      case Op::List:
      case Op::Tuple:
      case Op::Dict: return collection(node);
      case Op::Attribute: return member(value_of(parts[0]), node.text);
      case Op::Call: return call(node);
      case Op::Filter:
      case Op::Test: return apply(node);
      case Op::Choice: return value_of(parts[is_true(value_of(parts[1])) ? 0 : 2]);
      case Op::Not: return boolean(!is_true(value_of(parts[0])));
      case Op::And:
      case Op::Or: {
        const Value left = value_of(parts[0]);
        return is_true(left) == (node.op == Op::Or) ? left : value_of(parts[1]);
      }
      case Op::Compare: return boolean(compare(node));
      default: return operate(node);
    }
  }

  Work work_;
  std::vector<Value> slots_;
  std::string out_;
  int line_ = 1, depth_ = 0, macro_depth_ = 0;
};

}  // namespace
}  // namespace jinja

JinjaTemplate::JinjaTemplate(std::string_view source)
    : syntax_(std::make_shared<const jinja::Syntax>(jinja::parse(source))) {}

std::string JinjaTemplate::render(const nlohmann::ordered_json& variables) const {
  return jinja::Renderer().render(*syntax_, variables);
}

}  // namespace onnxgrad::data
