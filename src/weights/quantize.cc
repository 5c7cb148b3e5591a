#include <algorithm>
#include <span>
#include <vector>

#include "core/error.h"
#include "core/float_format.h"
#include "core/log.h"
#include "core/text.h"
#include "io/json.h"
#include "kvlane/weights.h"
#include "weights/plan/config.h"
#include "weights/write/description.h"
#include "weights/write/output_writer.h"
#include "weights/write/side_files.h"

namespace kvlane {
namespace weights {
namespace {

// It has the tensors of one of the input's files.
struct OutputFile {
  std::span<const Output> outputs;
  Header header;
  const NewFile* file = nullptr;
};

std::vector<OutputFile> group_by_file(std::span<const Output> outputs) {
  std::vector<OutputFile> files;
  while (!outputs.empty()) {
    std::vector<Form> forms;
    std::size_t count = 0;
    for (; count < outputs.size() && outputs[count].source.file() == outputs[0].source.file();
         ++count) {
      forms.push_back(outputs[count].form());
      if (outputs[count].scheme) forms.push_back(outputs[count].scale_form());
    }
    files.push_back({outputs.first(count), Header(std::move(forms), {{"format", "pt"}})});
    outputs = outputs.subspan(count);
  }
  return files;
}

// The index comes first, so that no reader takes some of the files for all.
Result<> add_files(std::vector<OutputFile>& files, NewFolder& folder) {
  const auto name_at = [&](std::size_t i) {
    return fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, files.size());
  };
  Json index;
  std::int64_t bytes = 0;
  for (std::size_t i = 0; i < files.size(); ++i) {
    const Header& header = files[i].header;
    for (const auto& [tensor, offset] : header.offsets) index["weight_map"][tensor] = name_at(i);
    bytes += header.file_bytes - std::ssize(header.text);
  }
  index["metadata"]["total_size"] = bytes;
  KVLANE_TRY(add_text(folder, "model.safetensors.index.json", dump_for_python(index)));
  for (std::size_t i = 0; i < files.size(); ++i) {
    auto& [outputs, header, file] = files[i];
    KVLANE_ASSIGN(file, folder.add(name_at(i), header.file_bytes));
    KVLANE_TRY(file->write(0, std::as_bytes(std::span(header.text))));
  }
  return {};
}

// Engines scale a fused module as one grid, which every member but the last must fill, and take
// only whole groups.
void warn_of_cut_blocks(const Blueprint& blueprint) {
  const auto cut = std::ranges::find_if(blueprint.modules, [](const ShardModule& module) {
    const std::optional<Scheme>& scheme = module.format.scheme;
    if (!scheme || !scheme->has_blocks()) return false;
    return module.layout.block.rows != scheme->block.rows ||
           (scheme->granularity == Granularity::group && module.columns % kMxGroup != 0);
  });
  if (cut == blueprint.modules.end()) return;
  log(LogLevel::warning,
      "the matrices of {} end within blocks of {}x{}, which other engines may refuse; fp8_channel "
      "fits any shape",
      cut->name, cut->format.scheme->block.rows, cut->format.scheme->block.columns);
}

Result<Blueprint> plan_quantized(const Checkpoint& checkpoint, const Config& config,
                                 const Request& request) {
  if (const auto fp8 = std::ranges::find_if(checkpoint.tensors, is_fp8, &Source::dtype);
      fp8 != checkpoint.tensors.end()) {
    return fail(ErrorKind::unsupported,
                "{} is FP8 already, and nothing is rounded twice; give the wide checkpoint",
                fp8->label());
  }
  KVLANE_ASSIGN(Blueprint blueprint, config.plan(request, checkpoint.tensors));
  if (std::ranges::none_of(blueprint.modules, [](auto& m) { return m.format.scheme.has_value(); }))
    return invalid("the ignore list names every module, so nothing would be quantized");
  KVLANE_TRY(Intake(blueprint, everything(blueprint)).rehearse(checkpoint, Origin::own_checkpoint));
  checkpoint.warnings.log();
  warn_of_cut_blocks(blueprint);
  return blueprint;
}

Result<> quantize_folder(const FilePath& path, const FilePath& out,
                         const QuantizeOptions& options) {
  if (options.quantization.empty()) return invalid("quantization is missing; give \"fp8\", say");
  KVLANE_ASSIGN(const Request request,
                Request::parse({.quantization = options.quantization, .ignore = options.ignore}));
  KVLANE_ASSIGN(const int threads, count_threads(options.threads));
  KVLANE_ASSIGN(const Config config, Config::read(path));
  if (std::error_code ignored; std::filesystem::equivalent(path, out, ignored)) {
    return invalid("{}: it is the input, which is never overwritten; give a new folder",
                   printable(out.native()));
  }
  KVLANE_ASSIGN(NewFolder folder, NewFolder::create(out));
  KVLANE_ASSIGN(const Checkpoint checkpoint, Checkpoint::open(path));
  KVLANE_ASSIGN(const Blueprint blueprint, plan_quantized(checkpoint, config, request));
  KVLANE_ASSIGN(const std::vector<Output> outputs, list_outputs(blueprint, checkpoint.tensors));

  std::vector<OutputFile> files = group_by_file(outputs);
  KVLANE_TRY(add_files(files, folder));
  KVLANE_TRY(copy_side_files(path, folder));
  // Last, since nothing takes a folder without it for a model.
  KVLANE_TRY(
      add_text(folder, "config.json", describe_outputs(*checkpoint.config, blueprint, outputs)));

  OutputWriter writer(blueprint, outputs, threads);
  for (std::int64_t done = 0; const auto& [in_file, header, file] : files) {
    for (const Output& output : in_file) {
      KVLANE_TRY(writer.write(output, *file, header));
      file->start_flush();
      if (options.progress && !options.progress(output.source.name(), ++done, std::ssize(outputs)))
        return fail(ErrorKind::cancelled, "quantizing was cancelled");
    }
  }
  KVLANE_TRY(checkpoint.check_unchanged());
  return folder.publish();
}

}  // namespace
}  // namespace weights

Result<> quantize_model(const std::filesystem::path& folder, const std::filesystem::path& out,
                        const QuantizeOptions& options) {
  return weights::quantize_folder(folder, out, options);
}

}  // namespace kvlane
