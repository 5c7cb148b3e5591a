#include "python/weights.h"

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "kvlane/agent.h"
#include "kvlane/weights.h"
#include "python/arrays.h"
#include "python/errors.h"
#include "python/tensor.h"

namespace kvlane::python {
namespace {

std::filesystem::path to_path(const nb::bytes& path) {
  return std::string(path.c_str(), path.size());
}

// The Python side keeps `callable` alive. What it raises unwinds through the load, as Ctrl-C does.
Progress to_progress(nb::handle callable) {
  return [callable](std::string_view module, std::int64_t done, std::int64_t total) {
    const nb::gil_scoped_acquire lock;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    if (!callable.is_none()) callable(module, done, total);
    return true;
  };
}

// The Python side has checked each value's type.
ShardOptions to_options(const nb::dict& given) {
  ShardOptions options;
  const auto take = [&]<class T>(const char* key, T& value) { value = nb::cast<T>(given[key]); };
  take("tp_rank", options.tp_rank);
  take("tp_size", options.tp_size);
  take("ep_rank", options.ep_rank);
  take("ep_size", options.ep_size);
  take("quantization", options.quantization);
  take("ignore", options.ignore);
  take("execution", options.execution);
  take("layout", options.layout);
  take("compute_capability", options.compute_capability);
  take("version", options.version);
  take("threads", options.threads);
  std::optional<std::string> fp8_dtype;
  take("fp8_dtype", fp8_dtype);
  if (fp8_dtype) options.fp8_dtype = unwrap(parse_dtype(*fp8_dtype));
  std::optional<std::string> device;
  take("device", device);
  if (device) options.device = unwrap(parse_device(*device));
  return options;
}

template <auto kMake>
OwningShard make_shard(const nb::bytes& path, const nb::dict& given, nb::handle allocate,
                       nb::handle progress) {
  ShardOptions options = to_options(given);
  options.progress = to_progress(progress);
  std::vector<Array> arrays;
  if (!allocate.is_none()) {
    options.allocate = [&](const std::string& tensor, DType dtype,
                           const std::vector<std::int64_t>& shape) {
      const nb::gil_scoped_acquire lock;
      return Result<TensorView>(
          arrays.emplace_back(nb::cast<Array>(allocate(tensor, name(dtype), shape))).view());
    };
  }
  Shard shard = unwrap(unlocked([&, place = to_path(path)] { return kMake(place, options); }));
  return {std::move(arrays), std::move(shard)};
}

nb::dict list_tensors(nb::pointer_and_handle<OwningShard> self) {
  nb::dict tensors;
  for (const auto& [tensor, view] : unwrap(self.p->shard.tensors())) {
    tensors[tensor.c_str()] = Tensor{view, nb::borrow(self.h)};
  }
  return tensors;
}

nb::dict list_modules(const OwningShard& self) {
  nb::dict modules;
  for (const auto& [module, m] : self.shard.modules()) {
    modules[module.c_str()] = nb::make_tuple(m.rows, m.columns, m.block_rows, m.block_columns,
                                             m.activations, m.activation_scale_ub, m.first_expert,
                                             m.experts, m.activation_group, m.power_of_two_scales);
  }
  return modules;
}

Tensor linear(const OwningShard& self, std::string_view module, const Array& x, std::int64_t rows,
              std::optional<std::int64_t> expert, int threads) {
  const std::int64_t tokens = x.view().shape.size() == 2 ? x.view().shape[0] : 0;
  Tensor out = make_host_tensor(DType::float32, {tokens, rows});
  unwrap(unlocked(
      [&] { return fp8_linear(self.shard, module, x.view(), out.view, {expert, threads}); }));
  return out;
}

nb::tuple inspect(const nb::bytes& folder, const nb::dict& given) {
  const ModelInfo info = unwrap(inspect_model(to_path(folder), to_options(given)));
  return nb::make_tuple(info.model_type, info.layers, name(info.dtype), info.dialect, info.schemes,
                        info.kv_scales, info.unquantized, info.tp_sizes, info.weight_bytes,
                        info.kv_bytes_per_token, info.fp8_kv_bytes_per_token);
}

void quantize_to(const nb::bytes& folder, const nb::bytes& out, const nb::dict& given,
                 nb::handle progress) {
  const ShardOptions options = to_options(given);
  unwrap(unlocked([&, from = to_path(folder), to = to_path(out)] {
    return quantize_model(
        from, to, {options.quantization, options.ignore, to_progress(progress), options.threads});
  }));
}

}  // namespace

void bind_weights(nb::module_& module) {
  const auto optional = nb::arg().none();
  nb::class_<Update>(module, "Update")
      .def("push",
           [](Update& self, std::string_view tensor, const Array& array,
              const AfterArguments& after) {
             unwrap(unlocked([&] { return self.push(tensor, array.view(), to_after(after)); }));
           })
      .def("load",
           [](Update& self, const nb::bytes& path) {
             unwrap(unlocked([&, place = to_path(path)] { return self.load(place); }));
           })
      .def("pull",
           [](Update& self, Agent& agent, const std::vector<std::string>& tickets,
              double timeout_seconds, bool partial) {
             return Handle(unwrap(unlocked([&] {
               return self.pull(agent, tickets, {timeout_seconds, partial, check_signals});
             })));
           })
      .def("commit", [](Update& self) { unwrap(unlocked([&] { return self.commit(); })); })
      .def("abort", [](Update& self) { unlocked([&] { self.abort(); }); });
  nb::class_<OwningShard>(module, "Shard")
      .def("tensors", list_tensors)
      .def("modules", list_modules)
      .def("layout", [](const OwningShard& self) { return self.shard.layout(); })
      .def("version", [](const OwningShard& self) { return self.shard.version(); })
      .def("usable", [](const OwningShard& self) { return self.shard.usable(); })
      .def(
          "update",
          [](OwningShard& self, const std::string& version, nb::handle progress,
             const AfterArguments& after) {
            return unwrap(unlocked([&] {
              return self.shard.update(version, to_progress(progress), to_after(after));
            }));
          },
          nb::arg(), optional, nb::arg(), nb::keep_alive<0, 1>())
      .def("save",
           [](const OwningShard& self, const nb::bytes& path) {
             unwrap(unlocked([&, place = to_path(path)] { return self.shard.save(place); }));
           })
      .def("linear", linear, nb::arg(), nb::arg(), nb::arg(), optional, nb::arg());
  module.def("load_shard", make_shard<load_shard>, nb::arg(), nb::arg(), optional, optional);
  module.def("create_shard", make_shard<create_shard>, nb::arg(), nb::arg(), optional, optional);
  module.def("inspect_model", inspect);
  module.def("quantize_model", quantize_to, nb::arg(), nb::arg(), nb::arg(), optional);
}

}  // namespace kvlane::python
