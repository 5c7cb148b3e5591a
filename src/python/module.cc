// kvlane._core: the C++ API, one to one. The package's Python files give it its Python manners.
// No agent thread ever takes the interpreter's lock.
#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "kvlane/kvlane.h"
#include "options/options.h"
#include "python/arrays.h"
#include "python/errors.h"
#include "python/feed.h"
#include "python/tensor.h"
#include "python/weights.h"

namespace kvlane::python {
namespace {

using Indices = std::vector<std::int64_t>;
using Tickets = std::vector<std::string>;
using Arrays = std::variant<const Array*, std::vector<std::optional<const Array*>>>;
using Optional = std::optional<std::int64_t>;
using PlaneArguments =
    std::tuple<const Array*, std::optional<std::string>, std::string, Optional, int>;
using GroupArguments = std::tuple<Indices, Optional, Optional, Optional, bool, bool, bool>;
using ScaleArguments = std::vector<std::vector<std::vector<float>>>;
using Tables = std::vector<Indices>;

Scales to_scales(const ScaleArguments& arguments) {
  Scales scales;
  for (const auto& layer : arguments) scales.emplace_back(layer.begin(), layer.end());
  return scales;
}

Cache to_side(const Cache& cache) { return cache; }

BlockArrays to_side(const Arrays& arrays) {
  if (const auto* array = std::get_if<0>(&arrays)) return (*array)->view();
  TensorTuple tuple;
  for (const auto& entry : std::get<1>(arrays)) {
    tuple.push_back(entry ? std::optional((*entry)->view()) : std::nullopt);
  }
  return tuple;
}

template <class Side, class Blocks>
void copy_blocks(const Side& src, const Side& dst, const Blocks& src_indices,
                 const Blocks& dst_indices, int src_axis, int dst_axis, int threads,
                 const AfterArguments& after) {
  unwrap(unlocked([&] {
    return insert_blocks_to_device(
        to_side(src), to_side(dst), src_indices, dst_indices,
        {.block_axis = {src_axis, dst_axis}, .threads = threads, .after = to_after(after)});
  }));
}

Cache make_cache(const std::vector<std::vector<PlaneArguments>>& arguments, std::string model,
                 std::optional<std::int64_t> kv_heads, std::int64_t tp_rank, std::int64_t tp_size,
                 std::int64_t first_layer, std::optional<std::int64_t> total_layers,
                 const ScaleArguments& scales, const std::vector<GroupArguments>& grouping,
                 std::int64_t cp_rank, std::int64_t cp_size, std::int64_t cp_interleave) {
  std::vector<Layer> layers;
  for (const auto& planes : arguments) {
    Layer& layer = layers.emplace_back();
    for (const auto& [array, dtype, packing, heads, role] : planes) {
      layer.push_back({.array = array->view(),
                       .packing = packing,
                       .kv_heads = heads,
                       .role = static_cast<Role>(role)});
      if (dtype) layer.back().dtype = unwrap(parse_dtype(*dtype));
    }
  }
  std::vector<Group> groups;
  groups.reserve(grouping.size());
  for (const auto& [members, window, block_size, heads, chunked, dealt, skips] : grouping)
    groups.push_back({members, window, block_size, heads, chunked, dealt, skips});
  return unwrap(Cache::create(layers, {.model = std::move(model),
                                       .kv_heads = kv_heads,
                                       .tp_rank = tp_rank,
                                       .tp_size = tp_size,
                                       .first_layer = first_layer,
                                       .total_layers = total_layers,
                                       .scales = to_scales(scales),
                                       .groups = std::move(groups),
                                       .cp_rank = cp_rank,
                                       .cp_size = cp_size,
                                       .cp_interleave = cp_interleave}));
}

// Their types tell the Python side how to check each option. A path is bytes.
nb::dict agent_defaults() {
  AgentOptions options;
  nb::dict defaults;
  for (const Option& option : options_of(options)) {
    const auto to_python = [](const auto* value) { return nb::cast(*value); };
    defaults[nb::cast(option.key)] =
        option.is_path ? nb::object(nb::bytes("")) : std::visit(to_python, option.value);
  }
  return defaults;
}

// `home` is a cache, or the name of a device.
template <class Home>
Agent make_agent(const Home& home, const nb::dict& given) {
  AgentOptions options;
  for (const Option& option : options_of(options)) {
    const nb::object from = given[nb::cast(option.key)];
    if (option.is_path) {
      const nb::bytes path(from);
      std::get<std::string*>(option.value)->assign(path.c_str(), path.size());
    } else {
      std::visit([&]<class T>(T* value) { *value = nb::cast<T>(from); }, option.value);
    }
  }
  if constexpr (std::is_same_v<Home, Cache>) {
    return unwrap(unlocked([&] { return Agent::create(home, options); }));
  } else {
    const Device device = unwrap(parse_device(home));
    return unwrap(unlocked([&] { return Agent::create(device, options); }));
  }
}

// True on success, and false while it is still running.
bool wait_for(const Handle& handle, Optional layer, double seconds) {
  const auto pull = layer ? std::optional(unwrap(handle.as<Pull>())) : std::nullopt;
  const Result<> waited = unlocked(
      [&] { return pull && layer ? pull->wait_layer(*layer, seconds) : handle.wait(seconds); });
  if (waited) return true;
  if (waited.error().kind != ErrorKind::still_running) raise(waited.error());
  return false;
}

void bind_handle(nb::module_& module) {
  nb::class_<Handle>(module, "Handle")
      .def("kind", [](const Handle& self) { return static_cast<int>(self.kind()); })
      .def("id", &Handle::id)
      .def("request_id", &Handle::request_id)
      .def("done", &Handle::done)
      .def("cancel", [](const Handle& self, bool wait) { unlocked([&] { self.cancel(wait); }); })
      .def("wait_for", wait_for, nb::arg().none(), nb::arg())
      .def(
          "mark_ready",
          [](const Handle& self, Optional layer, Optional num_tokens, const AfterArguments& after,
             const std::optional<Tables>& blocks) {
            unwrap(
                unwrap(self.as<Offer>()).mark_ready({layer, num_tokens, to_after(after), blocks}));
          },
          nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg().none())
      .def("error",
           [](const Handle& self) -> nb::object {
             if (!self.done()) return nb::none();
             const Result<> outcome = self.wait();
             return outcome ? nb::none() : to_exception(outcome.error());
           })
      .def("ticket", [](const Handle& self) { return unwrap(self.as<Offer>()).ticket(); })
      .def("bytes", [](const Handle& self) { return unwrap(self.as<Pull>()).bytes(); })
      .def("transport", [](const Handle& self) { return unwrap(self.as<Pull>()).transport(); });
}

Handle offer(Agent& agent, const std::string& request_id, const Tables& blocks,
             std::int64_t num_tokens, std::int64_t readers, const std::string& weights_version,
             Indices token_ids, bool ready, bool by_id, const AfterArguments& after, bool growing,
             std::optional<double> lease_seconds) {
  return Handle(unwrap(agent.offer(request_id, blocks, num_tokens,
                                   {readers, weights_version, std::move(token_ids), ready, by_id,
                                    to_after(after), growing, lease_seconds})));
}

// With a request id, `sources` are peers, and otherwise tickets.
Handle hold(Agent& agent, const std::optional<std::string>& request_id, const Tickets& sources,
            double timeout_seconds) {
  return Handle(unwrap(request_id ? agent.hold_by_id(*request_id, sources, {timeout_seconds})
                                  : agent.hold(sources, {timeout_seconds})));
}

Handle pull(Agent& agent, const std::optional<std::string>& request_id, const Tickets& sources,
            const Tables& blocks, std::int64_t num_tokens, std::int64_t skip_tokens,
            const std::string& weights_version, double timeout_seconds, Indices token_ids,
            const AfterArguments& after, std::optional<double> offer_timeout_seconds) {
  const PullOptions options{skip_tokens,          weights_version, timeout_seconds,
                            std::move(token_ids), to_after(after), offer_timeout_seconds};
  return Handle(unwrap(request_id
                           ? agent.pull_by_id(*request_id, sources, blocks, num_tokens, options)
                           : agent.pull(sources, blocks, num_tokens, options)));
}

Agent& usable(Agent& agent) {
  unwrap(agent.check_process());
  return agent;
}

void bind_agent(nb::module_& module) {
  nb::class_<Agent>(module, "Agent")
      .def_static("defaults", agent_defaults)
      .def_static("create", make_agent<Cache>, nb::keep_alive<0, 1>())
      .def_static("create_without_cache", make_agent<std::string>)
      .def("address", &Agent::address)
      .def("introduction", &Agent::introduction)
      .def("offer", offer, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("hold", hold, nb::arg().none(), nb::arg(), nb::arg())
      .def("pull", pull, nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("poll", [](Agent& self) { return usable(self).poll(); })
      .def("stats",
           [](Agent& self) {
             const AgentStats stats = usable(self).stats();
             return std::tuple(stats.requests, stats.peers, stats.staging_bytes,
                               stats.pinned_blocks);
           })
      .def("metrics", [](Agent& self) { return usable(self).metrics(); })
      .def("close", [](Agent& self) { unlocked([&] { self.close(); }); });
}

void bind(nb::module_& module) {
  // At exit, objects that a daemon thread still holds would be reported as leaks.
  nb::set_leak_warnings(false);
  module.def("version", version);
  module.def("recoveries", [] {
    std::vector<std::tuple<std::string_view, std::string_view>> table;
    for (ErrorKind kind{}; kind != ErrorKind::still_running;
         kind = ErrorKind(static_cast<int>(kind) + 1))
      table.emplace_back(name(kind), name(recovery(kind)));
    return table;
  });
  bind_array(module);
  module.def("copy_array_blocks", copy_blocks<Arrays, Indices>);
  module.def("copy_cache_blocks", copy_blocks<Cache, Tables>);
  nb::class_<Cache>(module, "Cache")
      .def_static("create", make_cache, nb::arg("layers"), nb::arg("model"),
                  nb::arg("kv_heads").none(), nb::arg("tp_rank"), nb::arg("tp_size"),
                  nb::arg("first_layer"), nb::arg("total_layers").none(), nb::arg("scales"),
                  nb::arg("groups"), nb::arg("cp_rank"), nb::arg("cp_size"),
                  nb::arg("cp_interleave"), nb::keep_alive<0, 1>())
      .def("set_scales",
           [](Cache& self, const ScaleArguments& scales) {
             unwrap(self.set_scales(to_scales(scales)));
           })
      .def("num_blocks", &Cache::num_blocks)
      .def("block_size", &Cache::block_size);
  bind_handle(module);
  bind_agent(module);
  bind_tensor(module);
  bind_weights(module);
  bind_feed(module);
}

}  // namespace
}  // namespace kvlane::python

NB_MODULE(_core, module) { kvlane::python::bind(module); }
