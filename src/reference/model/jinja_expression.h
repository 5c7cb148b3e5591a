// Reads the inside of Jinja's tags. It throws Refusal, and so do the expressions that it makes.
#pragma once

#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "reference/model/jinja_values.h"

namespace kvlane::model::jinja {

// The template's variables, and then those of each loop that is running.
using Scopes = std::vector<Json>;
using Expression = std::function<Json(const Scopes&)>;

// Null if it isn't defined.
const Json* look_up(const Scopes& scopes, const std::string& name);

class Reader {
 public:
  explicit Reader(std::string_view& source) : rest_(source) {}

  // A word or a sign. These skip the space before it.
  bool take(std::string_view token);
  void expect(std::string_view token);
  std::string name();
  Expression expression();

 private:
  [[nodiscard]] bool at_tag_end() const;
  void skip_space();
  void count_part();
  Expression logical(bool either);
  Expression negation();
  Expression comparison();
  Expression sum();
  Expression operand();
  Expression subscript(const Expression& object);
  Expression invoke(const std::string& function, std::vector<Expression> arguments);
  Expression primary();
  std::string string();

  std::string_view& rest_;
  int parts_ = 0;
};

}  // namespace kvlane::model::jinja
