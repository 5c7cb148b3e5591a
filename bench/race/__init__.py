"""kvlane, NIXL, Mooncake and the machine's ceilings, turn about on the same work."""
