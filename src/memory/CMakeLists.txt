kvlane_part(memory SOURCES allocation.cc host_buffer.cc shared_buffer.cc USES core)
