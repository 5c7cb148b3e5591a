kvlane_part(memory SOURCES file_buffer.cc host_buffer.cc huge_pages.cc shared_buffer.cc USES core)
