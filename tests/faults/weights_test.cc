// Pulls of weights under the faults that hand-offs meet.
#include <csignal>

#include "tests/faults/peer.h"

namespace kvlane::test {
namespace {

using testing::StartsWith;

TEST_P(Faults, WeightsOutlastALostLinkButNotDamageOrTheirTrainersDeath) {
  Peer& trainer = add();
  Peer& server = add();
  const auto pull = [&] {
    server.pull_weights(trainer.offer_weights());
    return server.wait_for_weights();
  };
  for (const char* passing : {"none", "fail", "repeat"}) {
    server.fault(4, passing);
    EXPECT_EQ(pull(), "ok") << passing;
    EXPECT_EQ(trainer.wait(), "ok") << passing;
  }
  server.fault(4, "flip", 5000);
  EXPECT_THAT(pull(), StartsWith("corrupt"));
  EXPECT_THAT(trainer.wait(), StartsWith("corrupt"));
  EXPECT_TRUE(hands_off(trainer, server));

  trainer.fault(3, "signal", SIGKILL);  // By itself, since two links' windows hold all chunks.
  EXPECT_THAT(pull(), StartsWith("peer_lost"));
  EXPECT_EQ(server.idle(), "ok");
}

TEST_P(Faults, AFrozenServerHoldsUpNeitherAnotherNorTheTrainer) {
  Peer& trainer = add();
  Peer& frozen = add();
  Peer& other = add();
  const Offered offered = trainer.offer_weights(/*readers=*/2);
  frozen.fault(2, "signal", SIGSTOP);
  frozen.pull_weights(offered);
  frozen.await_signal();
  other.pull_weights(offered);
  EXPECT_EQ(other.wait_for_weights(), "ok");
  trainer.ask("cancel 0");
  EXPECT_THAT(trainer.wait(), StartsWith("cancelled"));
  frozen.signal(SIGCONT);
  // The trainer has reused its memory, so the server may succeed only on what was sent before.
  EXPECT_THAT(frozen.wait_for_weights(), StartsWith("cancelled"));
}

}  // namespace
}  // namespace kvlane::test
