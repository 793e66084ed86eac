// Gives each variable of each scope a slot, by Jinja's static rules. Assignments never leave their
// scope, where a variable starts with its value from outside. But if no outer scope mentions it,
// and this one first assigns it outside any `if`, then it starts undefined and hides the caller's.
#include "core/fail.hpp"
#include "data/jinja/syntax.hpp"

namespace onnxgrad::data::jinja {
namespace {

enum class Use : uint8_t { Load, Store, Bind };

struct Resolver {
  Syntax& syntax;
  Node& scope;
  const Resolver* outer;
  bool in_macro;
  std::map<std::string_view, int> slots = {};
  std::vector<std::pair<Node*, bool>> inner = {};  // Scopes, and whether each is a macro's.

  int find(std::string_view name) const {
    const auto found = slots.find(name);
    return found != slots.end() ? found->second : outer != nullptr ? outer->find(name) : 0;
  }

  int global(const Node& name) {
    if (name.text == "self" ||
        (in_macro && (name.text == "varargs" || name.text == "kwargs" || name.text == "caller")))
      fail("line {}: the variable \"{}\" is not supported", name.line, name.text);
    const auto [entry, is_new] = syntax.globals.try_emplace(name.text, syntax.slots);
    syntax.slots += is_new;
    return entry->second;
  }

  void mention(Node& name, Use use, bool in_branch) {
    name.slot = find(name.text);
    if (name.slot != 0 && (use == Use::Load || slots.contains(name.text))) return;
    const bool is_global = name.slot == 0 && (use == Use::Load || in_branch);
    const int source = is_global ? global(name) : use == Use::Bind ? 0 : name.slot;
    name.slot = slots[name.text] = syntax.slots++;
    scope.copies.emplace_back(name.slot, source);
  }

  void visit(Node& node, Use use, bool in_branch) {
    if (node.op == Op::Name) return mention(node, use, in_branch);
    if (node.op == Op::Scope) return inner.push_back({&node, in_macro});
    if (node.op == Op::Macro) return inner.push_back({&node.parts[0], true});
    if (node.op == Op::Set) {
      visit(node.parts[1], Use::Load, in_branch);
      return visit(node.parts[0], node.parts[0].op == Op::Attribute ? Use::Load : Use::Store,
                   in_branch);
    }
    for (Node& part : node.parts) visit(part, use, in_branch || node.op == Op::If);
  }

  /// A scope is resolved in full before any scope inside it.
  void run() {
    scope.slot = syntax.slots;
    for (Node& part : scope.parts)
      visit(part, &part == &scope.parts[0] ? Use::Bind : Use::Load, false);
    for (const auto& [node, is_macro] : inner) Resolver{syntax, *node, this, is_macro}.run();
    scope.end = syntax.slots;
  }
};

}  // namespace

void resolve_names(Syntax& syntax) { Resolver{syntax, syntax.root, nullptr, false}.run(); }

}  // namespace onnxgrad::data::jinja
