// The two ends of a link: a window of slots, kept by credits.
//
// On one host the sender writes chunks into a ring that the receiver has mapped, and UCX carries
// only the signals. Elsewhere, or if the ring can't be had, UCX carries the chunks too.
#pragma once

#include <memory>

#include "transport/transport.h"
#include "transport/ucx/context.h"
#include "transport/ucx/worker.h"

namespace kvlane::transport::ucx {

// Each closes `worker` when it is destroyed.
std::unique_ptr<Sender> make_sender(Context& context, Worker& worker, bool same_host,
                                    const LinkEvents& events);
std::unique_ptr<Link> make_receiver(Worker& worker, const LinkEvents& events);

}  // namespace kvlane::transport::ucx
