#include "weights/read/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <span>
#include <tuple>

#include "core/error.h"
#include "core/numbers.h"
#include "core/text.h"
#include "device/work.h"
#include "io/json.h"
#include "io/new_file.h"

namespace kvlane::weights {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

constexpr std::int64_t kLengthBytes = 8;
constexpr std::int64_t kMaxBytes = std::int64_t{1} << 50;
constexpr std::string_view kMetadataKey = "__metadata__";

struct FileType {
  std::string_view name;
  std::int64_t bits;
  std::optional<DType> dtype{};
};

constexpr auto kFileTypes = std::to_array<FileType>({
    {"F32", 32, DType::float32},
    {"F16", 16, DType::float16},
    {"BF16", 16, DType::bfloat16},
    {"F8_E4M3", 8, DType::float8_e4m3fn},
    {"F8_E5M2", 8, DType::float8_e5m2},
    {"F8_E4M3FNUZ", 8, DType::float8_e4m3fnuz},
    {"F8_E5M2FNUZ", 8, DType::float8_e5m2fnuz},
    {"F8_E8M0", 8, DType::float8_e8m0fnu},
    {"U8", 8, DType::uint8},
    {"I32", 32, DType::int32},
    // A file may hold these too, in tensors that are skipped.
    {"BOOL", 8},
    {"I8", 8},
    {"I16", 16},
    {"U16", 16},
    {"U32", 32},
    {"I64", 64},
    {"U64", 64},
    {"F64", 64},
    {"C64", 64},
    {"F4", 4},
    {"F6_E2M3", 6},
    {"F6_E3M2", 6},
});

const FileType& type_of(const Form& form) {
  return form.foreign.dtype.empty()
             ? *std::ranges::find(kFileTypes, form.dtype, &FileType::dtype)
             : *std::ranges::find(kFileTypes, form.foreign.dtype, &FileType::name);
}

struct Entry {
  std::string name;
  const FileType* type = nullptr;
  Shape shape{};
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

Result<Entry> parse_entry(const std::string& name, const Json& json) {
  Entry entry{.name = name};
  KVLANE_ASSIGN(const std::string dtype, get_text(json, "dtype"));
  entry.type = std::ranges::find(kFileTypes, dtype, &FileType::name);
  if (entry.type == kFileTypes.end()) return invalid("dtype {} is unknown", quote(dtype));
  if (field(json, "shape").is_null()) return invalid("shape is missing");
  KVLANE_ASSIGN(entry.shape, get_integers(json, "shape", 0, kMaxBytes));
  KVLANE_TRY(check_range("its number of axes", std::ssize(entry.shape), 0, kMaxRank));
  KVLANE_ASSIGN(const Shape offsets, get_integers(json, "data_offsets", 0, kMaxBytes));
  if (offsets.size() != 2) return invalid("data_offsets must be two numbers");
  entry.begin = offsets[0];
  entry.end = offsets[1];

  double elements = 1;
  for (const std::int64_t count : entry.shape)
    elements *= std::max(1.0, static_cast<double>(count));
  if (elements > kMaxBytes ||
      count_elements(entry.shape) * entry.type->bits != (entry.end - entry.begin) * 8) {
    return invalid("the offsets {} don't fit {} of shape {}", format_shape(offsets), dtype,
                   format_shape(entry.shape));
  }
  return entry;
}

// Sorts the entries, which must then cover the data exactly.
Result<> check_offsets(std::vector<Entry>& entries, std::int64_t data_bytes) {
  std::ranges::sort(entries, {}, [](const Entry& e) { return std::pair(e.begin, e.end); });
  for (std::size_t i = 1; i < entries.size(); ++i) {
    if (entries[i].begin < entries[i - 1].end) {
      return invalid("the offsets of {} and {} overlap", quote(entries[i - 1].name),
                     quote(entries[i].name));
    }
  }
  if (!entries.empty() && entries.back().end > data_bytes) {
    return invalid(
        "{} ends at byte {} of {}: the file is truncated, or its offsets are out of range",
        quote(entries.back().name), entries.back().end, data_bytes);
  }
  std::int64_t covered = 0;
  for (const Entry& entry : entries) covered += entry.end - entry.begin;
  if (covered == data_bytes) return {};
  return invalid("the offsets leave {} bytes that belong to no tensor", data_bytes - covered);
}

Result<Safetensors> parse_header(const std::shared_ptr<const File>& file, std::string_view text) {
  KVLANE_ASSIGN(const Json header, within("its header", parse_object(text)));
  Safetensors result;
  result.file = file;
  for (const auto& [key, value] : field(header, kMetadataKey).items()) {
    if (value.is_string()) result.metadata.emplace(key, value.get<std::string>());
  }
  std::vector<Entry> entries;
  for (const auto& [name, json] : header.items()) {
    if (name == kMetadataKey) continue;
    KVLANE_ASSIGN(entries.emplace_back(), within(quote(name), parse_entry(name, json)));
  }
  const std::int64_t data = kLengthBytes + std::ssize(text);
  KVLANE_TRY(check_offsets(entries, file->size() - data));
  for (Entry& entry : entries) {
    // No reader takes int32, which so stands for the dtypes that have no DType.
    const auto& [name, bits, dtype] = *entry.type;
    result.tensors.push_back(Source::in_file(std::move(entry.name), file, data + entry.begin,
                                             dtype.value_or(DType::int32), entry.shape,
                                             dtype ? Foreign{} : Foreign{name, bits}));
  }
  return result;
}

Result<> write_tensor(const TensorView& tensor, const NewFile& file, std::int64_t offset) {
  constexpr std::size_t kPieceBytes = 32 << 20;
  const std::span all(static_cast<const std::byte*>(tensor.data),
                      count_elements(tensor.shape) * element_bytes(tensor.dtype));
  KVLANE_ASSIGN(Gpu* const gpu, Gpu::open(tensor.device));
  if (gpu == nullptr) return file.write(offset, all);
  std::vector<std::byte> piece;
  for (std::size_t done = 0; done < all.size(); done += piece.size()) {
    piece.resize(std::min(all.size() - done, kPieceBytes));
    KVLANE_TRY(download(*gpu, all.data() + done, piece));
    KVLANE_TRY(file.write(offset + static_cast<std::int64_t>(done), piece));
  }
  return {};
}

}  // namespace

Result<Safetensors> Safetensors::open(const FilePath& path) {
  KVLANE_ASSIGN(File opened, File::open(path));
  const auto file = std::make_shared<const File>(std::move(opened));
  std::uint64_t length = 0;
  if (file->size() >= kLengthBytes) {
    KVLANE_TRY(file->read(0, std::as_writable_bytes(std::span(&length, 1))));
  }
  if (length > kMaxJsonBytes) {
    return fail(ErrorKind::corrupt,
                "{}: its header claims {} bytes, and the limit is {}; is it a safetensors file?",
                file->label(), length, kMaxJsonBytes);
  }
  const auto header_bytes = static_cast<std::int64_t>(length);
  if (kLengthBytes + header_bytes > file->size()) {
    return fail(ErrorKind::corrupt, "{}: it is truncated: it ends in its header, after {} bytes",
                file->label(), file->size());
  }
  KVLANE_ASSIGN(const std::string text, file->read_text(kLengthBytes, header_bytes));
  auto parsed = parse_header(file, text);
  if (!parsed) return fail(ErrorKind::corrupt, "{}: {}", file->label(), parsed.error().message);
  file->await_next_tick();
  return parsed;
}

Header::Header(std::vector<Form> tensors, const Metadata& metadata) {
  // With the widest elements first, every tensor is aligned in the file.
  std::ranges::stable_sort(tensors, std::greater<>(),
                           [](const Form& form) { return type_of(form).bits; });
  Json json = {{kMetadataKey, metadata}};
  for (const Form& form : tensors) {
    json[form.name] = {{"dtype", type_of(form).name},
                       {"shape", form.shape},
                       {"data_offsets", {file_bytes, file_bytes + form.bytes()}}};
    offsets[form.name] = file_bytes;
    file_bytes += form.bytes();
  }
  text = json.dump();
  text.resize(round_up(std::ssize(text), kLengthBytes), ' ');
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(std::uint64_t{text.size()});
  text.insert(text.begin(), length.begin(), length.end());
  for (auto& [name, offset] : offsets) offset += std::ssize(text);
  file_bytes += std::ssize(text);
}

Result<> write_safetensors(const FilePath& path, const std::map<std::string, TensorView>& tensors,
                           const Metadata& metadata) {
  std::vector<Form> forms;
  forms.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) forms.push_back({name, tensor.dtype, tensor.shape});
  const Header header(std::move(forms), metadata);
  KVLANE_ASSIGN(const NewFile file, NewFile::create(path, header.file_bytes));
  KVLANE_TRY(file.write(0, std::as_bytes(std::span(header.text))));
  for (const auto& [name, tensor] : tensors)
    KVLANE_TRY(write_tensor(tensor, file, header.offsets.at(name)));
  return file.publish();
}

}  // namespace kvlane::weights
