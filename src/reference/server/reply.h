// Answers in OpenAI's shapes.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "reference/server/http.h"
#include "reference/server/request.h"

namespace kvlane::server {

// `param` is the request's field that is at fault.
void respond_with_error(Exchange& exchange, int status, std::string_view code,
                        const std::string& message, std::string_view param = {});

// Answers a request as its tasks go on. `served` must outlive it.
std::shared_ptr<Listener> make_reply(const Request& request, std::string id, const Served& served,
                                     std::shared_ptr<Exchange> exchange);

}  // namespace kvlane::server
