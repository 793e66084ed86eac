// A template's tokens and its syntax tree, in which each variable is resolved to a numbered slot.
#pragma once

#include <map>
#include <vector>

#include "data/jinja/builtins.hpp"

namespace onnxgrad::data::jinja {

struct Token {
  /// Names, operators and the delimiters of tags are symbols.
  enum Type : uint8_t { Text, Symbol, String, Number, End } type;
  int line;
  std::string text;
  Value number = {};

  bool is_name() const;
};

/// Applies Jinja's control of white space, with trim_blocks and lstrip_blocks, and drops comments.
std::vector<Token> tokenize(std::string_view source);

/// Each comment lists the node's parts.
enum class Op : uint8_t {
  Block,  // statements
  Scope,  // a Tuple of the targets that it binds, then expressions or a Block
  Print,  // value
  If,     // pairs of a condition and a Block, and perhaps a last Block
  For,    // sequence, the Scopes of the body and of `else`, and perhaps that of a condition
  Set,    // target, value
  Break,
  Continue,
  Constant,
  String,
  Name,
  Macro,      // a Scope with a Tuple of defaults and a Block
  Capture,    // a Scope, whose output is the value
  List,       // elements
  Tuple,      // elements
  Dict,       // keys and values in turn
  Attribute,  // object
  Item,       // object, key
  Slice,      // object, start, stop, step
  Call,       // function, arguments
  Filter,     // subject, arguments
  Test,       // subject, arguments
  Keyword,    // an argument's value, or for ** a dict of arguments
  Choice,     // value, condition, other value
  Not,        // operand
  And,        // operands
  Or,         // operands
  Compare,    // first operand, then a Keyword for each operator and the operand after it
  Concat,     // operands
  Arithmetic  // operands
};

struct Node {
  Op op;
  int line;
  std::string text = {};
  std::vector<Node> parts = {};
  int height = 1;
  Value constant = {};
  Builtin builtin = nullptr;
  /// A Name's slot. The variables of a Scope and of those in it are in slots [slot, end).
  int slot = 0, end = 0;
  /// What entering a Scope does: each slot takes another's value. Slot 0 is always undefined.
  std::vector<std::pair<int, int>> copies = {};
};

struct Syntax {
  Node root;
  std::map<std::string, int> globals = {};  // The slots of the names that the caller may give.
  int slots = 1;
};

Syntax parse(std::string_view source);
void resolve_names(Syntax& syntax);

}  // namespace onnxgrad::data::jinja
