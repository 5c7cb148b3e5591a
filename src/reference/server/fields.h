// The fields of a request's body, read so that an error can name the one that it is about.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "io/json.h"

namespace kvlane::server {

class Fields {
 public:
  explicit Fields(const Json& body) : body_(body) {}

  // The field that was asked for last, which is the one that an error is about.
  [[nodiscard]] const std::string& param() const { return param_; }
  void blame(std::string_view key) { param_ = key; }

  // Null if it is absent.
  const Json& operator[](std::string_view key);
  // These take `fallback` for a field that is absent or null.
  Result<bool> flag(std::string_view key, bool fallback);
  Result<std::int64_t> integer(std::string_view key, std::int64_t least, std::int64_t most,
                               std::int64_t fallback);
  Result<double> real(std::string_view key, double most, double fallback);
  // A flag inside the field `object`; false if either is absent.
  Result<bool> flag_in(std::string_view object, std::string_view key);
  // The whole body, for another reader of that field.
  const Json& holding(std::string_view key);

  // Fails if a field asks for something that the server can't do.
  Result<> refuse_unsupported(bool chat);

 private:
  const Json& body_;
  std::string param_;
};

}  // namespace kvlane::server
