#include "reference/model/jinja_expression.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <ranges>

#include "core/text.h"

namespace kvlane::model::jinja {
namespace {

bool is_word(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; }

Expression constant(Json value) {
  return [value = std::move(value)](const Scopes& /*scopes*/) { return value; };
}

Expression binary(std::string_view name, Expression left, Expression right) {
  return [name, left = std::move(left), right = std::move(right)](const Scopes& scopes) {
    return apply_operator(name, left(scopes), right(scopes));
  };
}

Expression negated(Expression inner) {
  return
      [inner = std::move(inner)](const Scopes& scopes) -> Json { return !is_true(inner(scopes)); };
}

std::vector<Json> evaluate(const std::vector<Expression>& expressions, const Scopes& scopes) {
  std::vector<Json> values;
  values.reserve(expressions.size());
  for (const Expression& each : expressions) values.push_back(each(scopes));
  return values;
}

// So that no value can double in size with each statement.
std::vector<Json> flat(std::vector<Json> values) {
  for (const Json& value : values) {
    if (value.is_structured() && !value.empty()) unsupported("a list or namespace within another");
  }
  return values;
}

// `messages[0]` is in many a loop, and mustn't copy all the messages.
struct Variable {
  Json operator()(const Scopes& scopes) const {
    const Json* value = look_up(scopes, name);
    return value == nullptr ? undefined() : *value;
  }
  std::string name;
};

Expression member(Expression object, Expression key) {
  return [object = std::move(object), key = std::move(key)](const Scopes& scopes) {
    const auto* variable = object.target<Variable>();
    const Json* value = variable == nullptr ? nullptr : look_up(scopes, variable->name);
    return value == nullptr ? item_of(object(scopes), key(scopes)) : item_of(*value, key(scopes));
  };
}

}  // namespace

const Json* look_up(const Scopes& scopes, const std::string& name) {
  for (const Json& scope : std::views::reverse(scopes)) {
    if (const auto found = scope.find(name); found != scope.end()) return &*found;
  }
  return nullptr;
}

void Reader::skip_space() {
  rest_.remove_prefix(std::min(rest_.size(), rest_.find_first_not_of(" \t\r\n")));
}

// It bounds the depth of recursion, in reading and in evaluating.
void Reader::count_part() {
  if (++parts_ > 300) unsupported("so long an expression");
}

bool Reader::at_tag_end() const {
  return std::ranges::any_of(std::array{"%}", "-%}", "+%}", "-}}"},
                             [&](const char* end) { return rest_.starts_with(end); });
}

bool Reader::take(std::string_view token) {
  skip_space();
  const bool part_of_word =
      is_word(token[0]) && rest_.size() > token.size() && is_word(rest_[token.size()]);
  if (!rest_.starts_with(token) || part_of_word || (token.size() == 1 && at_tag_end()))
    return false;
  rest_.remove_prefix(token.size());
  return true;
}

void Reader::expect(std::string_view token) {
  if (!take(token)) unsupported("the syntax at " + quote(rest_.substr(0, 24)));
}

std::string Reader::name() {
  skip_space();
  const std::string word(rest_.begin(), std::ranges::find_if_not(rest_, is_word));
  expect(word.empty() ? "name" : word);
  return word;
}

Expression Reader::expression() {
  count_part();
  Expression value = logical(/*either=*/true);
  if (!take("if")) return value;
  Expression condition = logical(/*either=*/true);
  return [value, condition,
          otherwise = take("else") ? expression() : constant(undefined())](const Scopes& scopes) {
    return is_true(condition(scopes)) ? value(scopes) : otherwise(scopes);
  };
}

Expression Reader::logical(bool either) {
  Expression left = either ? logical(false) : negation();
  if (!take(either ? "or" : "and")) return left;
  return [either, left = std::move(left), right = logical(either)](const Scopes& scopes) {
    const Json first = left(scopes);
    return is_true(first) == either ? first : right(scopes);
  };
}

Expression Reader::negation() {
  count_part();
  return take("not") ? negated(negation()) : comparison();
}

Expression Reader::comparison() {
  Expression left = sum();
  if (take("not")) {
    expect("in");
    return negated(binary("in", left, sum()));
  }
  for (const std::string_view sign : {"==", "!=", "<=", ">=", "<", ">", "in"}) {
    if (take(sign)) return binary(sign, left, sum());
  }
  return left;
}

Expression Reader::sum() {
  const auto chain = [this](std::initializer_list<std::string_view> signs, const auto& next) {
    Expression left = next();
    for (const auto* sign = signs.begin(); sign != signs.end();) {
      if (!take(*sign++)) continue;
      left = binary(sign[-1], std::move(left), next());
      sign = signs.begin();
    }
    return left;
  };
  return chain({"+", "-"}, [&] {
    return chain({"~"}, [&] { return chain({"%"}, [&] { return operand(); }); });
  });
}

Expression Reader::operand() {
  count_part();
  if (take("-")) return binary("-", constant(0), operand());
  for (Expression value = primary();; count_part()) {
    if (take("[")) {
      value = subscript(value);
    } else if (take(".")) {
      const std::string key = name();
      value = rest_.starts_with('(') ? invoke(key, {value}) : member(value, constant(key));
    } else if (take("|")) {
      value = invoke(name(), {value});
    } else if (take("is")) {
      const bool wanted = !take("not");
      value = [value, wanted, test = name()](const Scopes& scopes) -> Json {
        return passes_test(test, value(scopes)) == wanted;
      };
    } else {
      return value;
    }
  }
}

Expression Reader::subscript(const Expression& object) {
  std::vector<Expression> bounds;
  do {
    skip_space();
    bounds.push_back(rest_.starts_with(':') || rest_.starts_with(']') ? constant(nullptr)
                                                                      : expression());
  } while (bounds.size() < 3 && take(":"));
  expect("]");
  if (bounds.size() == 1) return member(object, bounds[0]);
  bounds.resize(3, constant(nullptr));
  return [object, bounds](const Scopes& scopes) {
    return slice_of(object(scopes), bounds[0](scopes), bounds[1](scopes), bounds[2](scopes));
  };
}

// Only namespace() takes keywords. Any other call with them is refused, but not before it is
// reached.
Expression Reader::invoke(const std::string& function, std::vector<Expression> arguments) {
  std::vector<std::string> keywords;
  for (bool open = take("("); open && !take(")"); take(",")) {
    const std::string_view start = rest_;
    const std::string keyword = !rest_.empty() && is_word(rest_[0]) ? name() : "";
    if (!keyword.empty() && !take("==") && take("=")) {
      keywords.push_back(keyword);
    } else {
      rest_ = start;
    }
    arguments.push_back(expression());
  }
  return [function, arguments, keywords](const Scopes& scopes) {
    std::vector<Json> values = evaluate(arguments, scopes);
    if (function != "namespace" || keywords.size() != values.size()) {
      if (!keywords.empty()) unsupported(function + " with keywords");
      return call(function, values);
    }
    values = flat(std::move(values));
    Json object = Json::object();
    for (std::size_t i = 0; i < values.size(); ++i) object[keywords[i]] = values[i];
    return object;
  };
}

Expression Reader::primary() {
  if (take("(")) {
    Expression inner = expression();
    expect(")");
    return inner;
  }
  if (take("[")) {
    std::vector<Expression> items;
    for (; !take("]"); take(",")) items.push_back(expression());
    return [items](const Scopes& scopes) -> Json { return flat(evaluate(items, scopes)); };
  }
  if (rest_.starts_with('\'') || rest_.starts_with('"')) return constant(string());
  const std::string word = name();
  if (const auto number = parse_integer<std::int32_t>(word)) return constant(*number);
  if (word == "true" || word == "True") return constant(true);
  if (word == "false" || word == "False") return constant(false);
  if (word == "none" || word == "None") return constant(nullptr);
  return rest_.starts_with('(') ? invoke(word, {}) : Variable{word};
}

std::string Reader::string() {
  constexpr std::string_view kEscapes = "ntr\\'\"";
  constexpr std::string_view kMeanings = "\n\t\r\\'\"";
  std::string text;
  for (std::size_t at = 1; at + 1 < rest_.size(); ++at) {
    if (rest_[at] == rest_[0]) {
      rest_.remove_prefix(at + 1);
      return text;
    }
    if (rest_[at] != '\\') {
      text += rest_[at];
    } else if (const std::size_t escape = kEscapes.find(rest_[++at]);
               escape != std::string_view::npos) {
      text += kMeanings[escape];
    } else {
      unsupported("the escape " + quote(rest_.substr(at - 1, 2)));
    }
  }
  unsupported("a string without an end");
}

}  // namespace kvlane::model::jinja
