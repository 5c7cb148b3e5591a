#include "io/json.h"

#include <unistd.h>

#include <fstream>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace kvlane {
namespace {

using namespace std::string_literals;

Result<Json> read_saved(const std::string& bytes) {
  const std::string path = testing::TempDir() + "kvlane-json-" + std::to_string(getpid());
  std::ofstream(path, std::ios::binary) << bytes;
  auto json = read_object(path);
  unlink(path.c_str());
  return json;
}

TEST(Json, AFileOpensAsPeopleAndPythonSaveIt) {
  const Json wanted{{"a", {1, 2}}, {"b", 1e308}, {"c", -1e308}, {"d", -9e307}};
  for (const char* saved : {
           R"({"a": [1, 2], "b": Infinity, "c": -Infinity, "d": NaN})",
           "\xEF\xBB\xBF{\"a\": [1, 2,\r\n], \"b\": 1e308, \"c\": -1e308, \"d\": NaN,\r\n}\r\n",
           "// it's \"here\n{\"a\": [1, /* ] */ 2, /* \" */ // caf\xE9\n], \"b\": Infinity,"
           "/**/\"c\": -1e308, \"d\": NaN, // NaN,}\n} // end",
       })
    EXPECT_EQ(read_saved(saved).value_or(nullptr), wanted) << saved;
}

TEST(Json, InfinityAndNanAreWrittenAsTheyWereRead) {
  const std::string saved = R"({
  "a": [
    NaN,
    -Infinity,
    0.0,
    Infinity
  ],
  "b": NaN
}
)";
  EXPECT_EQ(dump_for_python(read_saved(saved).value_or(nullptr)), saved);
}

TEST(Json, APositiveSettingIsFinite) {
  for (const std::string value : {"NaN", "Infinity", "-Infinity"}) {
    const auto json = read_saved(R"({"rope_theta": )" + value + "}");
    ASSERT_TRUE(json);
    const auto theta = get_positive(*json, "rope_theta");
    ASSERT_FALSE(theta) << value;
    EXPECT_EQ(theta.error().message, "rope_theta must be a finite number above zero, not " + value);
  }
}

TEST(Json, StringsStayAsTheyAre) {
  const Json wanted{{"NaN", R"(a,] /* Infinity */ // \",})"}, {"\\", ",}"}};
  EXPECT_EQ(read_saved(wanted.dump()).value_or(nullptr), wanted);
}

TEST(Json, Utf16OpensInEitherByteOrder) {
  const Json wanted{{"\U0001F600", 1}};
  const std::string little = "\xFF\xFE{\0\"\0\x3D\xD8\0\xDE\"\0:\0001\0}\0"s;
  std::string big = little;
  swab(little.data(), big.data(), std::ssize(big));
  for (const std::string& saved : {little, big, little + "\n"})
    EXPECT_EQ(read_saved(saved).value_or(nullptr), wanted);
}

TEST(Json, AFaultIsNamedByItsPlace) {
  const auto json = read_saved("{\"a\": [NaN,], /* one\ntwo */ \"b\": Infinity, ?}");
  ASSERT_FALSE(json);
  EXPECT_THAT(json.error().message, testing::HasSubstr("line 2, column 23"));
}

TEST(Json, AProgramsObjectHasNoComments) { EXPECT_FALSE(parse_object("{} // none")); }

}  // namespace
}  // namespace kvlane
