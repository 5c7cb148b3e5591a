kvlane_part(memory SOURCES host_buffer.cc shared_buffer.cc USES core)
