#include "reference/server/update.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "io/json.h"

namespace kvlane::server {
namespace {

// One answer for a folder that is outside and for one that isn't there, so neither can be probed.
Result<std::filesystem::path> find_under(const std::filesystem::path& root,
                                         const std::string& folder) {
  if (root.empty())
    return fail(ErrorKind::denied, "updates from folders are off; start with --update-root");
  std::error_code error;
  auto found = canonical(root / folder, error);
  if (!error && folder.find('\0') == std::string::npos &&
      std::ranges::mismatch(root, found).in1 == root.end())
    return found;
  return fail(ErrorKind::denied, "there is no folder {} under the server's update_root",
              quote(folder));
}

}  // namespace

Result<WeightsUpdate> WeightsUpdate::parse(std::string_view text,
                                           const std::filesystem::path& root) {
  KVLANE_ASSIGN(const Json body, within("the body", parse_object(text)));
  WeightsUpdate update;
  KVLANE_ASSIGN(update.version, get_text(body, "version"));
  if (update.version.empty()) return invalid("version must not be empty");
  if (field(body, "folder").is_null() == field(body, "tickets").is_null())
    return invalid("the body must have either a folder or tickets");
  if (field(body, "tickets").is_null()) {
    KVLANE_ASSIGN(const std::string folder, get_text(body, "folder"));
    KVLANE_ASSIGN(update.folder, find_under(root, folder));
    return update;
  }
  KVLANE_ASSIGN(update.tickets, get_texts(body, "tickets"));
  if (update.tickets.empty()) return invalid("tickets is empty; give one for each offering rank");
  KVLANE_ASSIGN(update.pull.timeout_seconds,
                get_positive(body, "timeout_seconds", update.pull.timeout_seconds));
  KVLANE_ASSIGN(update.pull.partial, get_flag(body, "partial", false));
  return update;
}

std::string WeightsUpdate::origin() const {
  if (tickets.empty()) return quote(folder.native());
  return fmt::format("{} offer{}", tickets.size(), tickets.size() == 1 ? "" : "s");
}

}  // namespace kvlane::server
