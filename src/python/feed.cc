#include "python/feed.h"

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "feed/box_reads.h"
#include "feed/places.h"
#include "python/arrays.h"
#include "python/errors.h"
#include "python/weights.h"

namespace kvlane::python {
namespace {

using Numbers = std::vector<std::int64_t>;
using Pair = std::pair<std::int64_t, std::int64_t>;
using SliceArguments = std::vector<std::tuple<std::string, const Array*, Numbers, Numbers>>;
using BoxArguments = std::tuple<std::string, Numbers, const Array*, std::string, Pair, bool,
                                std::optional<const Array*>, std::optional<Pair>, bool, bool, bool>;

std::map<std::string, Slice> to_slices(const SliceArguments& given) {
  std::map<std::string, Slice> slices;
  for (const auto& [tensor, array, shape, offset] : given)
    slices[tensor] = {array->view(), shape, offset};
  return slices;
}

Handle offer_weights(Agent& agent, const std::string& version,
                     const std::variant<const OwningShard*, SliceArguments>& lent,
                     std::optional<std::int64_t> readers, std::optional<double> timeout_seconds,
                     const AfterArguments& after,
                     const std::optional<std::pair<std::string, SliceArguments>>& previous) {
  return Handle(unwrap(unlocked([&] {
    OfferWeightsOptions options{readers, timeout_seconds, to_after(after)};
    if (previous) options.previous = {previous->first, to_slices(previous->second)};
    if (const auto* shard = std::get_if<0>(&lent))
      return agent.offer_weights(version, (*shard)->shard, options);
    return agent.offer_weights(version, to_slices(std::get<1>(lent)), options);
  })));
}

std::unique_ptr<feed::Reader> open_reader(Agent& agent, const std::string& version,
                                          const std::vector<std::string>& tickets,
                                          std::int64_t rank, std::int64_t ranks,
                                          double timeout_seconds) {
  return unwrap(unlocked([&] {
    return feed::Reader::open(agent, version, tickets,
                              {rank, ranks, timeout_seconds, check_signals});
  }));
}

nb::dict list_offered(const feed::Reader& reader) {
  nb::dict tensors;
  for (const feed::Tensor& tensor : reader.catalog().tensors())
    tensors[nb::cast(tensor.name)] = nb::make_tuple(name(tensor.dtype), tensor.shape);
  return tensors;
}

void read_boxes(feed::Reader& reader, const std::vector<BoxArguments>& given,
                const AfterArguments& after) {
  std::vector<feed::BoxRead> boxes;
  boxes.reserve(given.size());
  for (const auto& [tensor, offset, out, granularity, block, power_of_two, scales, rows, transposed,
                    shares_scale, is_previous] : given) {
    boxes.push_back({tensor, offset, out->view(), granularity, block, power_of_two,
                     scales && *scales != nullptr ? std::optional((*scales)->view()) : std::nullopt,
                     rows, transposed, shares_scale, is_previous});
  }
  unwrap(unlocked([&] { return feed::read_boxes(reader, boxes, to_after(after)); }));
}

// With a reason, the pull fails, and there is nothing to return.
std::optional<Handle> close_reader(feed::Reader& reader, const std::optional<std::string>& reason) {
  const Result<Pull> pull = unlocked(
      [&] { return reader.close(reason ? Error{ErrorKind::cancelled, *reason} : Result<>()); });
  return reason ? std::nullopt : std::optional<Handle>(unwrap(pull));
}

feed::Places read_places(const nb::bytes& folder) {
  const std::string path(folder.c_str(), folder.size());
  return unwrap(unlocked([&] { return feed::Places::read(path); }));
}

nb::object find_place(const feed::Places& places, const std::string& name) {
  const std::optional<feed::Place> place = places.find(name);
  if (!place) return nb::none();
  return nb::make_tuple(place->tensor, place->member, place->expert, place->is_stack, place->rows);
}

}  // namespace

void bind_feed(nb::module_& module) {
  const auto optional = nb::arg().none();
  module.def("offer_weights", offer_weights, nb::arg(), nb::arg(), nb::arg(), optional, optional,
             nb::arg(), optional);
  nb::class_<feed::Reader>(module, "Reader")
      .def_static("open", open_reader)
      .def("tensors", list_offered)
      .def("previous", [](const feed::Reader& self) { return self.catalog().preface().previous; })
      .def("read", read_boxes)
      .def("has_written", &feed::Reader::has_written)
      .def("close", close_reader, optional);
  nb::class_<feed::Places>(module, "Places")
      .def_static("read", read_places)
      .def("find", find_place)
      .def("is_unused", &feed::Places::is_unused);
}

}  // namespace kvlane::python
