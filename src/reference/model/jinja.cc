#include "reference/model/jinja.h"

#include <algorithm>
#include <cstdint>

#include "core/error.h"
#include "reference/model/jinja_expression.h"
#include "reference/model/splitter.h"

namespace kvlane::model::jinja {
namespace {

constexpr std::int64_t kMaxIterations = 200'000;
constexpr int kMaxDepth = 32;

struct Rendering {
  Scopes scopes;
  std::string text{};
  std::int64_t iterations = 0;
};

using Statement = std::function<void(Rendering&)>;
using Body = std::vector<Statement>;

void run(const Body& body, Rendering& rendering) {
  for (const Statement& statement : body) statement(rendering);
}

Statement output(Expression value) {
  return [value = std::move(value)](Rendering& rendering) {
    rendering.text += text_of(value(rendering.scopes));
    if (rendering.text.size() > kMaxTextBytes) unsupported("so long a text");
  };
}

class Compiler {
 public:
  explicit Compiler(std::string_view source) : rest_(source) {}

  // Up to a tag that continues or ends a block. `closer` gets its word, or none at the end.
  Body body(std::string& closer) {
    if (++depth_ > kMaxDepth) unsupported("so deep a template");
    Body statements;
    for (closer.clear(); closer.empty() && !rest_.empty();) {
      const char kind = text(statements);
      Reader reader(rest_);
      if (kind == '{') {
        statements.push_back(output(reader.expression()));
        end_tag("}}");
      } else if (kind == '#') {
        const std::size_t end = std::min(rest_.size(), rest_.find("#}"));
        rest_.remove_prefix(end > 0 && rest_[end - 1] == '-' ? end - 1 : end);
        end_tag("#}");
      } else if (kind == '%') {
        const std::string word = reader.name();
        if (word == "if" || word == "for" || word == "set") {
          statements.push_back(word == "if" ? condition() : word == "for" ? loop() : assignment());
        } else {
          closer = word;
        }
      }
    }
    --depth_;
    return statements;
  }

  static void expect_closer(const std::string& closer, std::string_view wanted) {
    if (closer != wanted)
      unsupported(closer.empty() ? "a block without an end" : "the tag " + closer);
  }

 private:
  // Takes the text before the next tag, and that tag's opening. Returns its second character.
  char text(Body& statements) {
    const std::size_t tag =
        std::min({rest_.find("{{"), rest_.find("{%"), rest_.find("{#"), rest_.size()});
    std::string_view literal = rest_.substr(0, tag);
    const char kind = tag < rest_.size() ? rest_[tag + 1] : '\0';
    rest_.remove_prefix(std::min(rest_.size(), tag + 2));
    const std::size_t indent = literal.find_last_not_of(" \t") + 1;
    if (rest_.starts_with('-')) {
      literal.remove_suffix(trailing_space(literal));
    } else if ((kind == '%' || kind == '#') && !rest_.starts_with('+') &&
               (indent == 0 ? at_line_start_ : literal[indent - 1] == '\n')) {
      literal = literal.substr(0, indent);
    }
    if (rest_.starts_with('-') || rest_.starts_with('+')) rest_.remove_prefix(1);
    if (!literal.empty())
      statements.push_back(
          output([value = Json(literal)](const Scopes& /*scopes*/) { return value; }));
    return kind;
  }

  void end_tag(const std::string& end) {
    Reader reader(rest_);
    at_line_start_ = false;
    if (reader.take("-" + end)) return rest_.remove_prefix(leading_space(rest_));
    if (reader.take("+" + end)) return;
    reader.expect(end);
    at_line_start_ = end != "}}" && rest_.starts_with('\n');
    if (at_line_start_) rest_.remove_prefix(1);
  }

  Expression last_expression() {
    Expression value = Reader(rest_).expression();
    end_tag("%}");
    return value;
  }

  Statement condition() {
    std::vector<std::pair<Expression, Body>> branches;
    std::string closer = "elif";
    while (closer == "elif") {
      Expression test = last_expression();
      branches.emplace_back(std::move(test), body(closer));
    }
    if (closer == "else") {
      end_tag("%}");
      branches.emplace_back(nullptr, body(closer));
    }
    expect_closer(closer, "endif");
    end_tag("%}");
    return [branches = std::move(branches)](Rendering& rendering) {
      for (const auto& [test, statements] : branches) {
        if (!test || is_true(test(rendering.scopes))) return run(statements, rendering);
      }
    };
  }

  Statement loop() {
    Reader reader(rest_);
    const std::string variable = reader.name();
    // Only the parts of templates for tools unpack pairs.
    const bool unpacks = reader.take(",") && !reader.name().empty();
    reader.expect("in");
    const Expression list = last_expression();
    std::string closer;
    Body statements = body(closer);
    expect_closer(closer, "endfor");
    end_tag("%}");
    return [variable, unpacks, list, statements = std::move(statements)](Rendering& rendering) {
      const Json items = list(rendering.scopes);
      if (items.is_discarded()) return;
      if (unpacks || !items.is_array()) unsupported("that kind of loop");
      for (std::size_t i = 0; i < items.size(); ++i) {
        if (++rendering.iterations > kMaxIterations) unsupported("so many iterations");
        const Json state{{"index0", i},
                         {"index", i + 1},
                         {"length", items.size()},
                         {"first", i == 0},
                         {"last", i + 1 == items.size()},
                         {"previtem", i == 0 ? undefined() : items[i - 1]},
                         {"nextitem", item_of(items, i + 1)}};
        rendering.scopes.push_back({{variable, items[i]}, {"loop", state}});
        run(statements, rendering);
        rendering.scopes.pop_back();
      }
    };
  }

  Statement assignment() {
    Reader reader(rest_);
    const std::string variable = reader.name();
    const std::string attribute = reader.take(".") ? reader.name() : "";
    reader.expect("=");
    return [variable, attribute, value = last_expression()](Rendering& rendering) {
      Json result = value(rendering.scopes);
      if (attribute.empty()) {
        rendering.scopes.back()[variable] = std::move(result);
        return;
      }
      // Only such values outlive a loop, so no loop can nest them ever deeper.
      const Json* space = look_up(rendering.scopes, variable);
      if (space == nullptr || !space->is_object() || result.is_structured())
        unsupported("that assignment");
      const_cast<Json&>(*space)[attribute] = std::move(result);
    };
  }

  std::string_view rest_;
  bool at_line_start_ = true;
  int depth_ = 0;
};

}  // namespace

Result<Template> compile(std::string_view source) {
  // Jinja makes every line end alike, and drops the last.
  std::string text;
  for (std::size_t at = 0; at < source.size(); ++at) {
    if (!source.substr(at).starts_with("\r\n")) text += source[at] == '\r' ? '\n' : source[at];
  }
  if (text.ends_with('\n')) text.pop_back();
  try {
    std::string closer;
    Body body = Compiler(text).body(closer);
    Compiler::expect_closer(closer, "");
    return Template([body = std::move(body)](const Json& variables) -> Result<std::string> {
      Rendering rendering{Scopes(1, variables)};
      try {
        run(body, rendering);
      } catch (const Refusal& refusal) {
        return Error{ErrorKind::unsupported, refusal.what()};
      }
      return std::move(rendering.text);
    });
  } catch (const Refusal& refusal) {
    return Error{ErrorKind::unsupported, refusal.what()};
  }
}

}  // namespace kvlane::model::jinja
