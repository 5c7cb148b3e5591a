#include "weights/plan/config.h"

#include <algorithm>
#include <set>
#include <vector>

#include "core/error.h"
#include "core/float_format.h"
#include "core/log.h"
#include "core/text.h"
#include "io/json.h"
#include "weights/plan/defaults.h"
#include "weights/plan/tied_head.h"

namespace kvlane::weights {
namespace {

bool any_fp8(std::span<const Source> tensors) {
  return std::ranges::any_of(tensors, is_fp8, &Source::dtype);
}

// Whether the tensors are those of the model's modules, and each matrix has the rows of its member.
bool fits(const Model& model, std::span<const Source> tensors) {
  const auto modules = split_model(model, {});
  if (!modules) return false;
  const Names names(model, *modules);
  std::set<std::int64_t> given;
  for (const Source& tensor : tensors) {
    const auto route = names.find(tensor);
    if (!route) return false;
    if (route->is_for_module()) given.insert(route->module);
    if (route->slot != Slot::weight || route->stacked) continue;
    const std::int64_t rows = (*modules)[route->module].rows_of(route->members);
    if (tensor.shape().empty() || tensor.length(0) != rows) return false;
  }
  return given.size() == modules->size();
}

// Of a layer's two stacks at most one has square matrices, and the other tells how both lie.
bool has_plain_stack(const Model& model, std::span<const Source> tensors) {
  const Names names(model, split_model(model, {}).value_or(std::vector<Module>()));
  return std::ranges::any_of(tensors, [&](const Source& tensor) {
    const Route route = names.find(tensor).value_or(Route{});
    return route.slot == Slot::weight && route.stacked && !route.transposed;
  });
}

Result<Blueprint> make_blueprint(const Model& model, const Declared& declared, Request request,
                                 const Evidence& files) {
  request.ignore.allow(model.prefixes);
  KVLANE_ASSIGN(const auto modules, split_model(model, request.ranks));
  KVLANE_ASSIGN(const Formats formats, choose_formats(model, modules, declared, request, files));
  for (const std::string& entry : list_unused(request.ignore, modules))
    log(LogLevel::warning, "ignore: {} names no module of this model", quote(entry));
  return Blueprint::make(model, modules, formats, request);
}

// Removes the tensors whose format a config decides. It can't say that a router is FP8.
void leave_to_config(const Model& model, const Request& request, std::vector<Source>& tensors) {
  const auto modules = split_model(model, {}).value_or(std::vector<Module>());
  const Names names(model, modules);
  std::erase_if(tensors, [&](const Source& tensor) {
    if (tensor.name().ends_with("_scale")) return false;
    const Route route = names.find(tensor).value_or(Route{});
    return route.slot != Slot::weight || !is_fp8(tensor.dtype()) ||
           modules[route.module].role != Role::sensitive ||
           request.ignore.matches(modules[route.module].name);
  });
}

// Grids of different blocks can have the same shape.
Result<> check_blocks(const Blueprint& blueprint, const Checkpoint& checkpoint) {
  KVLANE_ASSIGN(const Declared declared, Declared::read(*checkpoint.config, checkpoint.path));
  std::vector<Block> blocks;
  for (const auto& [targets, scheme] : declared.groups) {
    if (scheme && scheme->has_blocks()) blocks.push_back(scheme->block);
  }
  if (blocks.empty()) return {};
  for (const Source& tensor : checkpoint.tensors) {
    const Route route = blueprint.names.find(tensor).value_or(Route{});
    if (route.slot != Slot::scale || count_elements(tensor.shape()) == 1) continue;
    const std::optional<Scheme>& ours = blueprint.modules[route.module].format.scheme;
    if (!ours || !ours->has_blocks() || std::ranges::count(blocks, ours->block) != 0) {
      continue;
    }
    return fail(ErrorKind::mismatch,
                "{} is for blocks of {}x{} by its config.json, but the shard's are {}x{}",
                tensor.label(), blocks[0].rows, blocks[0].columns, ours->block.rows,
                ours->block.columns);
  }
  return {};
}

Result<> reconcile_head(const Blueprint& blueprint, const Json& config, Checkpoint& checkpoint) {
  const bool tied = get_flag(config, "tie_word_embeddings", false).value_or(false);
  if (tied == (blueprint.model.dims.tied != 0)) return {};
  std::vector<Source> ends;
  std::set<std::int64_t> modules;
  for (const Source& tensor : checkpoint.tensors) {
    const std::string name = plain_name(blueprint.model, tensor.name());
    if (name == kEmbeddingName || name == kHeadName) ends.push_back(tensor);
    const Route route = blueprint.names.find(tensor).value_or(Route{});
    if (route.slot == Slot::weight || route.slot == Slot::vector) modules.insert(route.module);
  }
  if (ends.size() != 1) return {};
  if (!tied) {
    return fail(ErrorKind::mismatch,
                "{} would replace both the embedding and the head, which the shard ties and its "
                "config.json doesn't (tie_word_embeddings)",
                ends[0].label());
  }
  // Only of a whole checkpoint is it certain that the other was left out for being tied.
  if (modules.size() + 1 != blueprint.modules.size()) return {};
  const std::string_view other =
      plain_name(blueprint.model, ends[0].name()) == kHeadName ? kEmbeddingName : kHeadName;
  checkpoint.tensors.push_back(ends[0].renamed(std::string(other)));
  return {};
}

}  // namespace

Result<Config> Config::read(const FilePath& folder) {
  if (!is_folder(folder)) {
    if (is_present(folder)) {
      return invalid("{}: it is not a folder; give the folder that holds the model's config.json",
                     printable(folder.native()));
    }
    return fail(ErrorKind::io, "{}: no such folder; give a model's folder on this machine",
                printable(folder.native()));
  }
  const std::string label = printable((folder / "config.json").native());
  KVLANE_ASSIGN(const Json json, read_object(folder / "config.json"));
  Config config;
  config.folder_ = folder;
  KVLANE_ASSIGN(config.declared_, Declared::read(json, folder));
  KVLANE_ASSIGN(const Json text, within(label, follow_text(json)));
  KVLANE_ASSIGN(const Json full, within(label, spell_out(text)));
  const Result<Model> literal = Model::parse(text);
  const Result<Model> usual = Model::parse(full);
  KVLANE_ASSIGN(config.model_, within(label, usual ? usual : literal));
  if (usual && literal && full != text) config.literal_ = *literal;
  config.declared_.ignore.allow(config.model_.prefixes);
  for (Declared::Group& group : config.declared_.groups)
    group.targets.allow(config.model_.prefixes);
  return config;
}

Result<Model> Config::model_of(std::span<const Source> tensors) const {
  Model model = literal_ && fits(*literal_, tensors) ? *literal_ : model_;
  model.tower = list_tower(model, tensors);
  if (model.dims.either_way != 0 && has_plain_stack(model, tensors)) model.untranspose();
  if (model.dims.tied == 0) return model;
  KVLANE_ASSIGN(const bool own_head, has_own_head(model, tensors));
  if (!own_head) return model;
  log(LogLevel::warning,
      "{}: tie_word_embeddings is true, but {} differs from the embedding, so both are kept",
      printable(folder_.native()), quote(kHeadName));
  model.untie();
  return model;
}

Result<Blueprint> Config::plan(const Request& request, std::span<const Source> tensors) const {
  KVLANE_ASSIGN(const Model model, model_of(tensors));
  return make_blueprint(model, declared_, request, {tensors, /*wide_dtypes=*/true});
}

Result<Blueprint> Config::plan_empty(const Request& request) const {
  // Files that can't be loaded, such as those of a download that isn't done, say nothing.
  if (auto checkpoint = Checkpoint::open(folder_)) {
    std::vector<Source>& tensors = checkpoint->tensors;
    KVLANE_ASSIGN(const Model model, model_of(tensors));
    // Wide weights under an FP8 config are there to be quantized, and `ignore` overrules any.
    if (!any_fp8(tensors) || !request.ignore.empty()) leave_to_config(model, request, tensors);
    if (auto blueprint = make_blueprint(model, declared_, request, {tensors})) return blueprint;
  }
  Model model = model_;
  if (model.dims.tied != 0 && declared_.quantizes_head()) model.untie();
  return make_blueprint(model, declared_, request, {});
}

Result<> reconcile(const Blueprint& blueprint, Checkpoint& checkpoint) {
  if (field(*checkpoint.config, "model_type").is_null() &&
      field(*checkpoint.config, "architectures").is_null())
    return {};
  const Json config = spell_out(*checkpoint.config).value_or(*checkpoint.config);
  const Json& heads = field(config, "num_attention_heads");
  if (heads.is_number() && heads != blueprint.model.dims.heads) {
    return fail(ErrorKind::mismatch, "{}: num_attention_heads is {} there and {} in the shard",
                printable((checkpoint.path / "config.json").native()), excerpt(heads),
                blueprint.model.dims.heads);
  }
  if (any_fp8(checkpoint.tensors)) KVLANE_TRY(check_blocks(blueprint, checkpoint));
  return reconcile_head(blueprint, config, checkpoint);
}

}  // namespace kvlane::weights
