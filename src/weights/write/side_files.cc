#include "weights/write/side_files.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/text.h"
#include "weights/read/warnings.h"

namespace kvlane::weights {
namespace {

// Some times the largest tokenizer.
constexpr std::int64_t kMaxSideFileBytes = 128 << 20;
// The one subfolder that transformers reads.
constexpr std::string_view kTemplates = "additional_chat_templates";
// Mistral's own format has params.json, which vLLM would prefer to config.json.
constexpr auto kReplaced = std::to_array<std::string_view>(
    {"config.json", "hf_quant_config.json", "params.json", "adapter_config.json"});
constexpr auto kWeightEndings =
    std::to_array<std::string_view>({".safetensors", ".index.json", ".bin", ".pt", ".pth", ".ckpt",
                                     ".gguf", ".onnx", ".h5", ".msgpack"});

bool is_left_out(std::string_view name) {
  return name.starts_with('.') || std::ranges::count(kReplaced, name) != 0 ||
         std::ranges::any_of(kWeightEndings, [&](auto ending) { return name.ends_with(ending); });
}

Result<> copy_files(const FilePath& root, const FilePath& subfolder, NewFolder& to,
                    Warnings& warnings) {
  std::error_code error;
  for (std::filesystem::directory_iterator entry(root / subfolder, error), end; entry != end;
       entry.increment(error)) {
    const FilePath name = subfolder / entry->path().filename();
    if (is_left_out(name.filename().native())) continue;
    if (is_folder(entry->path())) {
      if (name == kTemplates) KVLANE_TRY(copy_files(root, name, to, warnings));
      continue;
    }
    KVLANE_ASSIGN(const File file, File::open(entry->path()));
    if (file.size() > kMaxSideFileBytes) {
      warnings.add("not copied, as it is over 128 MiB", entry->path().native());
      continue;
    }
    KVLANE_ASSIGN(const std::string text, file.read_text(0, file.size()));
    KVLANE_TRY(add_text(to, name, text));
  }
  if (!error) return {};
  return fail(ErrorKind::io, "{}: {}", printable((root / subfolder).native()), error.message());
}

}  // namespace

Result<> copy_side_files(const FilePath& from, NewFolder& to) {
  Warnings warnings;
  KVLANE_TRY(copy_files(from, "", to, warnings));
  warnings.log();
  return {};
}

Result<> add_text(NewFolder& folder, const FilePath& name, std::string_view text) {
  KVLANE_ASSIGN(const NewFile* file, folder.add(name, std::ssize(text)));
  return file->write(0, std::as_bytes(std::span(text)));
}

}  // namespace kvlane::weights
