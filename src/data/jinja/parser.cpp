// A recursive-descent parser for Jinja's grammar, with its order of precedence.
#include <algorithm>
#include <optional>
#include <utility>

#include "core/fail.hpp"
#include "data/jinja/syntax.hpp"

namespace onnxgrad::data::jinja {
namespace {

using Words = std::initializer_list<std::string_view>;

class Parser {
 public:
  explicit Parser(std::string_view source) : tokens_(tokenize(source)) {}

  Node whole() try {
    return make(Op::Scope, make(Op::Tuple), block({}));
  } catch (const Error& error) {
    fail("line {}: {}", peek().line, error.what());
  }

 private:
  const Token& peek(size_t ahead = 0) const {
    return tokens_[std::min(at_ + ahead, tokens_.size() - 1)];
  }
  const Token& next() { return tokens_[at_++]; }
  bool sees(Words words, size_t ahead = 0) const {
    return peek(ahead).type == Token::Symbol && std::ranges::count(words, peek(ahead).text) > 0;
  }
  bool accept(std::string_view word) { return sees({word}) && ++at_ > 0; }
  [[noreturn]] void expected(std::string_view what) const {
    if (peek().type == Token::End) fail("expected {}, but the template ends", what);
    fail("expected {}, but got \"{}\"", what, peek().text);
  }
  void expect(std::string_view word) {
    if (!accept(word)) expected(fmt::format("\"{}\"", word));
  }
  const std::string& name() {
    if (!peek().is_name()) expected("a name");
    return next().text;
  }

  static void add(Node& node, Node part) {
    node.height = std::max(node.height, part.height + 1);
    if (node.height > kMaxNesting) fail("the template is nested too deeply");
    node.parts.push_back(std::move(part));
  }

  /// A node on the line of the last token read.
  template <class... Parts>
  Node make(Op op, Parts... parts) const {
    Node node{op, tokens_[at_ > 0 ? at_ - 1 : 0].line};
    (add(node, std::move(parts)), ...);
    return node;
  }
  template <class... Parts>
  Node named(Op op, const std::string& text, Parts... parts) const {
    Node node = make(op, std::move(parts)...);
    node.text = text;
    return node;
  }
  Node constant(Value value) const {
    Node node = make(Op::Constant);
    node.constant = value;
    return node;
  }

  /// Every cycle of the parser's recursion goes through here.
  template <class Rule>
  Node nested(const Rule& rule) {
    if (++depth_ > kMaxNesting / 2) fail("the template is nested too deeply");
    Node node = rule();
    --depth_;
    return node;
  }

  /// Calls `element` for each of a list with commas, up to and with `closer`.
  template <class Element>
  void commas(std::string_view closer, const Element& element) {
    while (!accept(closer)) {
      element();
      if (!sees({closer})) expect(",");
    }
  }

  Node primary() {
    if (peek().type == Token::Number) return constant(next().number);
    if (sees({"true", "True", "false", "False"})) return constant(boolean(next().text.size() == 4));
    if (accept("none") || accept("None")) return constant(kNone);
    if (peek().is_name()) return named(Op::Name, name());
    Node node{Op::String, peek().line};
    if (peek().type == Token::String) {
      while (peek().type == Token::String) node.text += next().text;
    } else if (accept("(")) {
      node = sees({")"}) ? make(Op::Tuple) : tuple(&Parser::expression);
      expect(")");
    } else if (accept("[")) {
      node.op = Op::List;
      commas("]", [&] { add(node, expression()); });
    } else if (accept("{")) {
      node.op = Op::Dict;
      commas("}", [&] { add(node, expression()), expect(":"), add(node, expression()); });
    } else {
      expected("an expression");
    }
    return node;
  }

  Node with_arguments(Node node) {
    if (!accept("(")) return node;
    commas(")", [&] {
      if (sees({"*"})) fail("arguments with \"*\" are not supported");
      if (peek().is_name() && sees({"="}, 1)) {
        const std::string& key = name();
        next();
        return add(node, named(Op::Keyword, key, expression()));
      }
      if (accept("**")) return add(node, make(Op::Keyword, expression()));
      if (node.parts.back().op == Op::Keyword) expected("a named argument");
      add(node, expression());
    });
    return node;
  }

  Node subscript(Node object) {
    const auto bound = [&] { return sees({":", "]"}) ? constant(kNone) : expression(); };
    if (sees({"]"})) expected("an index");
    Node node = make(Op::Item, std::move(object), bound());
    if (accept(":")) {
      node.op = Op::Slice;
      add(node, bound());
      add(node, accept(":") ? bound() : constant(kNone));
    }
    expect("]");
    return node;
  }

  Node postfix(Node node) {
    while (sees({".", "[", "("})) {
      if (sees({"("})) {
        node = with_arguments(make(Op::Call, std::move(node)));
      } else if (next().text == "[") {
        node = subscript(std::move(node));
      } else if (peek().type == Token::Number) {
        node = make(Op::Item, std::move(node), primary());
      } else {
        node = named(Op::Attribute, name(), std::move(node));
      }
    }
    return node;
  }

  Node filter(Node subject) {
    Node node = named(Op::Filter, name(), std::move(subject));
    node.builtin = find_builtin(Family::Filter, node.text);
    return with_arguments(std::move(node));
  }

  Node test(Node subject) {
    const bool is_negated = accept("not");
    Node node = named(Op::Test, name(), std::move(subject));
    node.builtin = find_builtin(Family::Test, node.text);
    const bool is_operand = peek().type == Token::String || peek().type == Token::Number ||
                            peek().is_name() || sees({"[", "{"});
    if (is_operand && !sees({"else", "or", "and"})) {
      add(node, postfix(primary()));
    } else {
      node = with_arguments(std::move(node));
    }
    return is_negated ? make(Op::Not, std::move(node)) : std::move(node);
  }

  /// A sign is a product with 1 or -1, which keeps the sign of a float's zero.
  Node signed_operand() {
    if (!sees({"-", "+"})) return postfix(primary());
    Node factor = constant(integer(next().text == "-" ? -1 : 1));
    return named(Op::Arithmetic, "sign", std::move(factor),
                 nested([&] { return signed_operand(); }));
  }

  Node operand() {
    Node node = signed_operand();
    while (sees({"|", "is"}))
      node = next().text == "|" ? filter(std::move(node)) : test(std::move(node));
    if (sees({"**"})) fail("the operator \"**\" is not supported");
    return node;
  }

  /// Operators of one precedence, which associate to the left.
  Node binary(Op op, Words signs, Node (Parser::*side)()) {
    Node node = (this->*side)();
    while (sees(signs)) {
      node = named(op, next().text, std::move(node));
      add(node, (this->*side)());
    }
    return node;
  }
  Node product() { return binary(Op::Arithmetic, {"*", "/", "//", "%"}, &Parser::operand); }
  Node concatenation() { return binary(Op::Concat, {"~"}, &Parser::product); }
  Node sum() { return binary(Op::Arithmetic, {"+", "-"}, &Parser::concatenation); }
  Node conjunction() { return binary(Op::And, {"and"}, &Parser::negation); }
  Node disjunction() { return binary(Op::Or, {"or"}, &Parser::conjunction); }

  Node negation() {
    if (accept("not")) return make(Op::Not, nested([&] { return negation(); }));
    Node node = make(Op::Compare, sum());
    while (sees({"==", "!=", "<", ">", "<=", ">=", "in"}) || (sees({"not"}) && sees({"in"}, 1))) {
      const std::string& sign = next().text;
      if (sign == "not") next();
      add(node, named(Op::Keyword, sign, sum()));
    }
    return std::move(node.parts.size() == 1 ? node.parts[0] : node);
  }

  Node expression() {
    return nested([&] {
      Node node = disjunction();
      while (accept("if")) {
        node = make(Op::Choice, std::move(node), disjunction());
        add(node, accept("else") ? expression() : constant({}));
      }
      return node;
    });
  }

  /// One element, or a tuple of them if there is a comma.
  Node tuple(Node (Parser::*element)()) {
    Node first = (this->*element)();
    if (!sees({","})) return first;
    Node node = make(Op::Tuple, std::move(first));
    while (accept(",") && !sees({"%}", "}}", ")"})) add(node, (this->*element)());
    return node;
  }

  Node variable() {
    if (sees({"true", "True", "false", "False", "none", "None"}) || (sees({"loop"}) && in_loop_))
      fail("cannot assign to \"{}\"", peek().text);
    return named(Op::Name, name());
  }

  Node target() {
    if (!accept("(")) return variable();
    Node node = nested([&] { return tuple(&Parser::target); });
    expect(")");
    return node;
  }

  /// The statements up to a tag with one of `ends`, whose name is the next token then.
  Node block(Words ends) {
    if (ends.size() > 0) accept(":"), expect("%}");
    Node node = make(Op::Block);
    while (peek().type != Token::End) {
      if (peek().type == Token::Text) {
        add(node, make(Op::Print, named(Op::String, next().text)));
      } else if (accept("{{")) {
        add(node, make(Op::Print, tuple(&Parser::expression)));
        expect("}}");
      } else if (expect("{%"), sees(ends)) {
        return node;
      } else {
        add(node, nested([&] { return statement(); }));
        expect("%}");
      }
    }
    if (ends.size() > 0) expected(fmt::format("\"{}\"", *std::prev(ends.end())));
    return node;
  }

  /// A block that has its own variables. Only a loop's body can be left with `break`.
  Node scope(Words ends, Node targets, bool is_loop = false) {
    const bool could_break = std::exchange(can_break_, is_loop),
               was_top = std::exchange(is_top_, false);
    Node node = make(Op::Scope, std::move(targets), block(ends));
    can_break_ = could_break;
    is_top_ = was_top;
    return next(), node;
  }

  Node if_statement() {
    Node node = make(Op::If);
    do {
      add(node, tuple(&Parser::disjunction));
      add(node, block({"elif", "else", "endif"}));
    } while (accept("elif"));
    if (accept("else")) add(node, block({"endif"}));
    return next(), node;
  }

  Node for_statement() {
    const bool was_in_loop = std::exchange(in_loop_, true);
    Node node = make(Op::For), targets = make(Op::Tuple, tuple(&Parser::target));
    expect("in");
    add(node, tuple(&Parser::disjunction));
    std::optional<Node> condition;
    if (accept("if")) condition = make(Op::Scope, targets, expression());
    if (sees({"recursive"})) fail("\"recursive\" loops are not supported");
    add(targets, named(Op::Name, "loop"));
    add(node, scope({"else", "endfor"}, std::move(targets), true));
    const bool has_else = tokens_[at_ - 1].text == "else";
    add(node, has_else ? scope({"endfor"}, make(Op::Tuple), can_break_) : make(Op::Block));
    if (condition) add(node, std::move(*condition));
    in_loop_ = was_in_loop;
    return node;
  }

  Node set_statement() {
    Node node = make(Op::Set), place = tuple(&Parser::target);
    if (place.op == Op::Name && accept(".")) place = named(Op::Attribute, name(), std::move(place));
    add(node, std::move(place));
    if (sees({"|"})) fail("a filter in \"set\" is not supported");
    add(node, accept("=") ? tuple(&Parser::expression)
                          : make(Op::Capture, scope({"endset"}, make(Op::Tuple))));
    return node;
  }

  Node macro_statement() {
    if (!is_top_) fail("a \"macro\" inside a loop, a macro or a block is not supported");
    Node macro = variable(), parameters = make(Op::Tuple), defaults = make(Op::Tuple);
    expect("(");
    commas(")", [&] {
      add(parameters, variable());
      add(defaults, accept("=") ? expression() : constant({}));
    });
    Node body = scope({"endmacro"}, std::move(parameters));
    add(body, std::move(defaults));
    std::swap(body.parts[1], body.parts[2]);
    return make(Op::Set, std::move(macro), make(Op::Macro, std::move(body)));
  }

  Node statement() {
    if (accept("if")) return if_statement();
    if (accept("for")) return for_statement();
    if (accept("set")) return set_statement();
    if (accept("macro")) return macro_statement();
    if (accept("generation")) return scope({"endgeneration"}, make(Op::Tuple));
    if (sees({"break", "continue"}) && can_break_)
      return make(next().text == "break" ? Op::Break : Op::Continue);
    if (!peek().is_name()) expected("a statement");
    if (peek().text.starts_with("end") || sees({"elif", "else", "break", "continue"}))
      fail("\"{}\" is out of place", peek().text);
    fail("the statement \"{}\" is not supported", peek().text);
  }

  std::vector<Token> tokens_;
  size_t at_ = 0;
  int depth_ = 0;
  bool is_top_ = true, in_loop_ = false, can_break_ = false;
};

}  // namespace

Syntax parse(std::string_view source) {
  Syntax syntax{Parser(source).whole()};
  resolve_names(syntax);
  return syntax;
}

}  // namespace onnxgrad::data::jinja
