kvlane_part(memory SOURCES host_buffer.cc USES core)
