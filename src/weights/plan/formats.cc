#include "weights/plan/formats.h"

#include <algorithm>

#include "core/error.h"
#include "core/float_format.h"
#include "core/log.h"
#include "core/text.h"
#include "weights/plan/scales.h"

namespace kvlane::weights {
namespace {

// What the files hold of one module. Tensors that are wrong are left for the loader to name.
struct Seen {
  const Source* weight = nullptr;
  const Source* vector = nullptr;
  Granularity finest = Granularity::tensor;
  bool separate_scales = false;
  bool input_scale = false;
};

Result<> note(const Source& tensor, const Route& route, const Module& module, Seen& seen) {
  if (route.slot == Slot::vector && seen.vector == nullptr) seen.vector = &tensor;
  seen.input_scale |= route.slot == Slot::input_scale;
  if (route.slot == Slot::scale) {
    Shape shape = tensor.shape();
    if (route.stacked && !shape.empty()) shape.erase(shape.begin());
    if (route.transposed) std::ranges::reverse(shape);
    seen.finest = std::max(seen.finest, granularity_of(shape, module.rows_of(route.members)));
    seen.separate_scales |= route.members.count < std::ssize(module.members);
  }
  if (route.slot != Slot::weight) return {};
  if (seen.weight == nullptr || (module.role == Role::embedding && !route.stands_in)) {
    seen.weight = &tensor;
  }
  if (route.stands_in || is_fp8(seen.weight->dtype()) == is_fp8(tensor.dtype())) return {};
  return fail(ErrorKind::unsupported,
              "{} is {}, but {} is {}; the members of {} must all be FP8, or none", tensor.label(),
              tensor.dtype_name(), quote(seen.weight->name()), seen.weight->dtype_name(),
              module.name);
}

// One of a module's members that the list names, and one that it doesn't; either may be empty.
struct Listed {
  std::string named;
  std::string unnamed;
};

// Experts named w1 and w3 have no "gate" in them, though the name for their stack has.
std::vector<std::string> whole_names(const Module& module) {
  if (module.experts != 0 && !module.members[0].name.ends_with("_proj")) return {module.name};
  return {module.name, module.fused_name};
}

std::vector<std::string> member_names(const Module& module) {
  std::vector<std::string> names;
  for (std::int64_t expert = 0; expert < std::max<std::int64_t>(module.experts, 1); ++expert) {
    for (std::int64_t member = 0; member < std::ssize(module.members); ++member)
      names.push_back(module.member_name(expert, member));
  }
  return names;
}

Listed find_in(std::initializer_list<const NameList*> lists, const Module& module) {
  const auto matches = [&](const std::string& name) {
    return std::ranges::any_of(lists, [&](auto* list) { return list->matches(name); });
  };
  const bool whole = std::ranges::any_of(whole_names(module), matches);
  if (whole && module.fused_on_disk) return {module.name, ""};
  Listed listed;
  for (std::string& name : member_names(module)) {
    std::string& example = matches(name) ? listed.named : listed.unnamed;
    if (example.empty()) example = std::move(name);
  }
  return whole && listed.named.empty() ? Listed{module.name, ""} : listed;
}

class Chooser {
 public:
  Chooser(const Model& model, const Declared& declared, const Request& request, bool any_fp8,
          bool wide_dtypes)
      : model_(model),
        declared_(declared),
        request_(request),
        any_fp8_(any_fp8),
        wide_dtypes_(wide_dtypes) {}

  Result<Format> choose(const Module& module, const Seen& seen) {
    Format format;
    const DType usual = module.dtype.value_or(model_.dtype);
    format.wide_dtype = wide_dtype(seen.weight, usual);
    format.vector_dtype = wide_dtype(seen.vector, usual);
    if (module.is_vector() || module.role == Role::embedding) return format;

    bool separate = false;
    if (seen.weight != nullptr && is_fp8(seen.weight->dtype())) {
      KVLANE_ASSIGN(format.scheme, from_files(module, seen));
      separate = seen.separate_scales;
    } else if (module.role == Role::linear) {
      KVLANE_ASSIGN(format.scheme, from_config(module, seen.weight != nullptr));
      separate = seen.weight == nullptr && !declared_.groups.empty() && !module.fused_on_disk;
    } else if (module.name == "lm_head" && seen.weight == nullptr && declared_.quantizes_head() &&
               !request_.ignore.matches(module.name)) {
      KVLANE_ASSIGN(format.scheme, declared_scheme(module));
    }
    if (!format.scheme) return format;
    const Granularity granularity = format.scheme->granularity;
    if (granularity != request_.granularity.value_or(granularity)) {
      return fail(ErrorKind::unsupported,
                  "quantization is {}, but the checkpoint has {} with a scale per {}, and "
                  "nothing is rounded twice; leave quantization out",
                  kQuantizationNames.at(static_cast<std::size_t>(*request_.granularity)),
                  module.name, name_of(granularity));
    }
    format.shared_scale = granularity == Granularity::tensor &&
                          (!separate || declared_.shared_scales || module.members.size() == 1);
    return format;
  }

 private:
  DType wide_dtype(const Source* tensor, DType fallback) const {
    const bool kept = wide_dtypes_ && is_wide(fallback) && tensor != nullptr;
    return kept && is_wide(tensor->dtype()) ? tensor->dtype() : fallback;
  }

  Listed find_ignored(const Module& module) const {
    if (declared_.ignore.empty() && request_.ignore.empty()) return {};
    return find_in({&declared_.ignore, &request_.ignore}, module);
  }

  Result<std::optional<Scheme>> declared_scheme(const Module& module) const {
    const auto& groups = declared_.groups;
    std::optional<Scheme> scheme;
    if (groups.empty()) return scheme;
    if (groups.size() == 1 && groups[0].targets.names_all()) return groups[0].scheme;
    // A pattern for v_proj also matches qkv_proj, so the module's own name counts only where its
    // members' don't, or aren't in the files.
    std::vector<std::string> members = member_names(module);
    const auto is_singled_out = [&](const std::string& name) {
      return declared_.singles_out(name);
    };
    std::vector<std::string> names;
    if (module.fused_on_disk || std::ranges::none_of(members, is_singled_out))
      names = whole_names(module);
    names.emplace_back();
    std::string example;
    for (std::string& member : members) {
      names.back() = std::move(member);
      const Declared::Group* group = declared_.group_of(names);
      if (group == nullptr) continue;
      if (!example.empty() && scheme != group->scheme) {
        return fail(ErrorKind::unsupported,
                    "the config gives {} and {} different schemes; they are fused, so they need "
                    "the same",
                    example, names.back());
      }
      scheme = group->scheme;
      example = names.back();
    }
    return scheme;
  }

  // The files have the module in FP8.
  Result<Scheme> from_files(const Module& module, const Seen& seen) {
    if (!warned_ && !find_ignored(module).named.empty()) {
      warned_ = true;
      log(LogLevel::warning, "{} is on the ignore list, but is loaded as the files have it, in FP8",
          module.name);
    }
    const Scheme undeclared{.activations =
                                seen.input_scale ? Activations::fixed : Activations::dynamic};
    KVLANE_ASSIGN(const auto declared, declared_scheme(module));
    Scheme scheme = declared.value_or(undeclared);
    if (scheme.granularity == Granularity::tensor) scheme.granularity = seen.finest;
    return scheme;
  }

  // The files have the module wide, or else aren't known.
  Result<std::optional<Scheme>> from_config(const Module& module, bool wide_in_files) const {
    if (wide_in_files && (any_fp8_ || !request_.quantize)) return std::optional<Scheme>();
    KVLANE_ASSIGN(std::optional<Scheme> scheme, declared_scheme(module));
    // A wide checkpoint may have the config of an FP8 one.
    const bool overruled = wide_in_files && request_.granularity &&
                           (!scheme || scheme->granularity != request_.granularity);
    if (overruled || (request_.quantize && declared_.groups.empty())) {
      scheme = Scheme::usual(request_.granularity.value_or(Granularity::channel));
    }
    if (!scheme) return scheme;
    if (wide_in_files && scheme->activations == Activations::fixed) {
      scheme->activations = Activations::dynamic;
    }
    const Listed ignored = find_ignored(module);
    if (ignored.named.empty()) return scheme;
    if (ignored.unnamed.empty()) return std::optional<Scheme>();
    return invalid("the ignore list names {} but not {}; they are fused, so name both or neither",
                   ignored.named, ignored.unnamed);
  }

  const Model& model_;
  const Declared& declared_;
  const Request& request_;
  bool any_fp8_;  // In the files.
  bool wide_dtypes_;
  bool warned_ = false;
};

}  // namespace

Result<Formats> choose_formats(const Model& model, const std::vector<Module>& modules,
                               const Declared& declared, const Request& request,
                               const Evidence& files) {
  Formats formats{{}, declared.kv_scales_per_head, declared.kv_scales};
  const Names names(model, modules);
  std::vector<Seen> seen(modules.size());
  for (const Source& tensor : files.tensors) {
    KVLANE_ASSIGN(const Route route, names.find(tensor));
    if (route.slot == Slot::kv_scale) {
      formats.kv_scales_per_head |= count_elements(tensor.shape()) > 1;
    } else if (route.is_for_module()) {
      KVLANE_TRY(note(tensor, route, modules[route.module], seen[route.module]));
    }
  }
  const bool any_fp8 = std::ranges::any_of(seen, [](const Seen& module) {
    return module.weight != nullptr && is_fp8(module.weight->dtype());
  });
  Chooser chooser(model, declared, request, any_fp8, files.wide_dtypes);
  for (std::size_t i = 0; i < modules.size(); ++i) {
    KVLANE_ASSIGN(formats.modules.emplace_back(), chooser.choose(modules[i], seen[i]));
  }
  return formats;
}

NameList::Entries list_unused(const NameList& list, const std::vector<Module>& modules) {
  NameList::Entries unused = list.entries();
  for (const Module& module : modules) {
    if (unused.empty()) break;
    for (const std::string& name : whole_names(module)) list.strike(name, unused);
    for (const std::string& name : member_names(module)) list.strike(name, unused);
  }
  return unused;
}

}  // namespace kvlane::weights
